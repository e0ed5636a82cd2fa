"""ignite's Checkpoint handler. In its names a higher score is always better, so users negate a loss."""

from distavg.frameworks import conventions
from distavg.frameworks.base import Evidence, Framework, TrainingInfo


def _describe(evidence: Evidence, info: TrainingInfo) -> None:
    if "trainer" not in evidence.envelope:
        return
    length = evidence.count(evidence.envelope, "trainer.epoch_length")
    if not length or info.step is None:
        return
    info.epoch = -(-info.step // length)
    for metric, score in evidence.in_name(evidence.name).scores.items():
        if score < 0 or conventions.direction(metric) is None:
            info.modes[metric] = "max"


FRAMEWORK = Framework("ignite", steps=("trainer.iteration",), describe=_describe)
