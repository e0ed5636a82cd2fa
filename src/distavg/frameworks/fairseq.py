"""fairseq."""

import re

from distavg.frameworks.base import Evidence, Framework, TensorNames, TrainingInfo

_MARKER = re.compile(r"(.*\.)?_float_tensor|(en|de)coder\.version")
_SCORE = "extra_state.val_loss"


def _describe(evidence: Evidence, info: TrainingInfo) -> None:
    envelope = evidence.envelope
    if "extra_state" not in envelope:
        return
    # At the end of an epoch, the iterator has already moved on to the next.
    if ended := re.fullmatch(r"checkpoint(\d+)\.pt", evidence.name):
        info.epoch = int(ended[1])
    elif info.epoch and evidence.count(envelope, "extra_state.train_iterator.iterations_in_epoch") == 0:
        info.epoch -= 1
    if (score := info.scores.get(_SCORE)) is None:
        return
    # `val_loss` is whichever metric picks the best checkpoint.
    settings = evidence.at(envelope, "cfg.checkpoint") or envelope.get("args")
    metric = evidence.at(settings, "best_checkpoint_metric")
    maximizes = evidence.at(settings, "maximize_best_checkpoint_metric")
    best = evidence.number(evidence.at(envelope, "extra_state.best"))
    if not isinstance(maximizes, bool) and best is not None and best > score:
        maximizes = True
    for name in [_SCORE, metric] if isinstance(metric, str) else [_SCORE]:
        info.scores[name] = score
        if isinstance(maximizes, bool):
            info.modes[name] = "max" if maximizes else "min"


FRAMEWORK = Framework(
    "fairseq",
    precedence=4,
    sections=("extra_state.ema",),
    optimizers=("last_optimizer_state",),
    steps=("optimizer_history.-1.num_updates",),
    epochs=("extra_state.train_iterator.epoch",),
    scores=(_SCORE,),
    describe=_describe,
    counters=(TensorNames(("_float_tensor", "version"), lambda name, _: bool(_MARKER.fullmatch(name))),),
)
