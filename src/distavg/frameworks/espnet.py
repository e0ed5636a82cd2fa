"""ESPnet."""

import re

from distavg.frameworks.base import Evidence, Framework, TrainingInfo


def _describe(evidence: Evidence, info: TrainingInfo) -> None:
    """The weights of each epoch are bare, and the scores of all lie in the file for resuming."""
    if not evidence.wants_scores:
        return
    if "reporter" in evidence.envelope:
        resumable = evidence.envelope
    elif re.fullmatch(r"\d+epoch\.pth", evidence.name):
        resumable = evidence.neighbour("checkpoint.pth")
    else:
        return
    stats = evidence.mapping(resumable, "reporter.stats").get(info.epoch)
    for phase in ("train", "valid"):
        for name, value in evidence.mapping(stats, phase).items():
            if (score := evidence.number(value)) is not None:
                info.scores[f"{phase}.{name}"] = score


FRAMEWORK = Framework(
    "ESPnet", precedence=60, epochs=("reporter.epoch",), describe=_describe, averages=(r".*\.ave([._].*)?",)
)
