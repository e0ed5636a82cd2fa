"""ema-pytorch, whose wrapper holds the live model, the average, and two counters."""

from collections.abc import Collection

from distavg.frameworks.base import Framework, TensorNames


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


FRAMEWORK = Framework(
    "ema-pytorch", unwrap=_unwrap, counters=(TensorNames(("step", "initted"), _is_counter),)
)
