"""fvcore's checkpointer, and the log of detectron2, which uses it."""

from distavg.frameworks.base import Evidence, Framework, LogRows, TrainingInfo


def _describe(evidence: Evidence, info: TrainingInfo) -> None:
    if "iteration" not in evidence.envelope or info.step is None:
        return
    # The closing evaluation is logged one past the last iteration.
    steps = (info.step, info.step + 1) if evidence.name.endswith("_final.pth") else (info.step,)
    info.logs.append(LogRows("metrics.json", "iteration", steps))


FRAMEWORK = Framework("fvcore", describe=_describe)
