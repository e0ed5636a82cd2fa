"""PyTorch Lightning."""

import posixpath
import re
from typing import Any

from distavg.frameworks import conventions
from distavg.frameworks.base import Evidence, Framework, LogRows, TrainingInfo

LOG = "metrics.csv"
_MODE = re.compile(r"'mode': '(min|max)'")  # In the key of a callback's state.
_BETWEEN_VALIDATIONS = re.compile(r"'every_n_train_steps': [1-9]|'train_time_interval': (?!None)")


def _describe(evidence: Evidence, info: TrainingInfo) -> None:
    envelope = evidence.envelope
    if not (evidence.wants_scores and "global_step" in envelope):
        return
    for key, state in evidence.mapping(envelope, "callbacks").items():
        if isinstance(state, dict) and "best_model_path" in state and isinstance(state.get("monitor"), str):
            is_validated = not conventions.VALIDATION_WORDS.isdisjoint(conventions.words(state["monitor"]))
            if is_validated and _BETWEEN_VALIDATIONS.search(str(key)):  # It notes the latest validation's.
                info.stale.add(state["monitor"])
            elif (score := evidence.number(_own_score(state, evidence, info))) is not None:
                info.scores[state["monitor"]] = score
            if mode := _MODE.search(str(key)):
                info.modes[state["monitor"]] = mode[1]
    is_lightning = "pytorch-lightning_version" in envelope or evidence.name.endswith(".ckpt")
    if is_lightning and (step := _logged_step(evidence, info)) is not None:
        info.logs.append(rows_at(step, info.epoch))


def _own_score(state: dict[str, Any], evidence: Evidence, info: TrainingInfo) -> Any:
    """`current_score` is that of the callback's latest save, which need not be this file."""
    if "best_k_models" not in state:  # Before 1.5.
        return state.get("current_score")
    saves = {_posix(path): score for path, score in evidence.mapping(state, "best_k_models").items()}
    folder = posixpath.normpath(_posix(state.get("dirpath")))
    for path, score in saves.items():
        below = path.removeprefix(folder + "/") if path.startswith(folder) else posixpath.basename(path)
        if evidence.path.endswith("/" + below):
            return score
    latest = next(reversed(saves), "")
    is_same_moment = info.step is not None and evidence.in_name(posixpath.basename(latest)).step == info.step
    return saves[latest] if is_same_moment else None


def _posix(path: object) -> str:
    return str(path).replace("\\", "/")


def _logged_step(evidence: Evidence, info: TrainingInfo) -> int | None:
    """The log counts batches from 0. `global_step` counts the finished steps of every optimizer."""
    fit_loop = evidence.mapping(evidence.envelope, "loops.fit_loop")
    batches = evidence.count(fit_loop.get("epoch_loop.state_dict"), "_batches_that_stepped")
    if not info.step:
        return None
    if batches is None or info.step - batches <= 1:
        return info.step - 1
    # Whether the latest batch is counted yet depends on the hook that saved the file.
    fitting = [count for count in (batches, batches + 1) if count and info.step % count == 0]
    return fitting[0] - 1 if len(fitting) == 1 else None


def rows_at(step: int, epoch: int | None) -> LogRows:
    """A file that is saved after the fit has its epoch one too high."""
    epochs = () if epoch is None else (None, epoch, epoch - 1)
    return LogRows(LOG, "step", (step,), lambda row: not epochs or row.get("epoch") in epochs)


FRAMEWORK = Framework(
    "Lightning",
    precedence=1,
    sections=("state_dict", "current_model_state"),
    optimizers=("optimizer_states",),
    envelope=("hyper_parameters", "callbacks", "loops"),
    steps=("global_step",),
    epochs=("epoch",),
    describe=_describe,
    envelope_members=("meta",),
    copy_marks=(r"-v\d+(?=\.[a-z]+$|$)",),
)
