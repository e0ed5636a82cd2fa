"""stable-baselines3. A checkpoint is a zip."""

import io
from collections.abc import Iterator

from distavg.frameworks.base import Evidence, Framework, LogRows, Row, TrainingInfo

_STEP = "time/total_timesteps"


def _describe(evidence: Evidence, info: TrainingInfo) -> None:
    if "data" not in evidence.members or "policy.pth" not in evidence.members:
        return
    data = evidence.member("data", "json")
    if (step := evidence.count(data, "num_timesteps")) is None:
        return
    info.step = step
    # Callbacks save and evaluate before a step's update. What is saved after `learn` has had it.
    is_by_callback = evidence.name == "best_model.zip" or evidence.name.endswith("_steps.zip")
    if is_by_callback or step < (evidence.count(data, "_total_timesteps") or 0):
        info.logs.append(LogRows("progress.csv", _STEP, (step,)))
        info.logs.append(LogRows("evaluations.npz", _STEP, (step,), parse=_evaluations))


def _evaluations(data: bytes) -> Iterator[Row]:
    import numpy as np  # Only for this log.

    arrays = np.load(io.BytesIO(data), allow_pickle=False)
    columns = {
        "results": "eval/mean_reward",
        "ep_lengths": "eval/mean_ep_length",
        "successes": "eval/success_rate",
    }
    means = {name: arrays[key].mean(axis=1).tolist() for key, name in columns.items() if key in arrays}
    for index, step in enumerate(arrays["timesteps"].tolist()):
        yield {_STEP: step} | {name: values[index] for name, values in means.items()}


FRAMEWORK = Framework("stable-baselines3", describe=_describe, side_files=(r".*\.npz",))
