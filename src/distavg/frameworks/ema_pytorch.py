"""ema-pytorch, whose wrapper holds the live model, the average, and two counters."""

import re
from collections.abc import Collection

from distavg.frameworks.base import Evidence, Framework, TensorNames, TrainingInfo


def _is_counter(name: str, names: Collection[str]) -> bool:
    wrapper, dot, last = name.rpartition(".")
    return last in ("step", "initted") and f"{wrapper}{dot}initted" in names


def _unwrap(names: dict[str, str]) -> dict[str, str]:
    if "initted" not in names or not any(name.startswith("ema_model.") for name in names):
        return names
    return {
        saved: name.removeprefix("ema_model.")
        for saved, name in names.items()
        if name.startswith("ema_model.")
    }


def _describe(evidence: Evidence, info: TrainingInfo) -> None:
    """A post-hoc snapshot is PROFILE.STEP.pt. The step inside it is a float16, which cannot count far."""
    if "initted" in evidence.envelope and (name := re.fullmatch(r"\d+\.(\d+)\.pt", evidence.name)):
        info.step = int(name[1])


FRAMEWORK = Framework(
    "ema-pytorch",
    describe=_describe,
    unwrap=_unwrap,
    counters=(TensorNames(("step", "initted"), _is_counter),),
)
