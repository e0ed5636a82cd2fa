"""Compare the inputs' configs, and say what an average of adapters is."""

from collections.abc import Callable, Collection
from typing import Any

from distavg import frameworks
from distavg.errors import MismatchError, UsageError, listing
from distavg.selection.methods import sums_to_one


def _settings(config: Any) -> dict[str, Any]:
    settings = {
        key: value
        for key, value in (config.items() if isinstance(config, dict) else ())
        if not frameworks.VOLATILE_SETTING.fullmatch(key)
    }
    for key, value in settings.items():
        if frameworks.UNORDERED_SETTING.fullmatch(key) and isinstance(value, list):
            settings[key] = sorted(value, key=str)
    return settings


def compare(configs: dict[str, dict[str, Any]], reference: str, notify: Callable[[str], None]) -> None:
    """`configs` has each input's config files, by the input's path."""
    for name, config in configs[reference].items():
        ours = _settings(config)
        for path, files in configs.items():
            theirs = _settings(files.get(name, config))
            keys = [key for key in ours | theirs if (ours.get(key) or None) != (theirs.get(key) or None)]
            differences = listing(f"{key} is {theirs.get(key)!r}, not {ours.get(key)!r}" for key in keys)
            if keys and name.endswith(frameworks.ADAPTER_CONFIGS):
                raise MismatchError(
                    f"The adapters {path} and {reference} have different configs ({differences}). "
                    "Merge each into its model, and average the models."
                )
            if keys:
                notify(f"The reference's {name} is kept. In {path}, {differences}.")
                break


def check_adapter(
    names: Collection[str], coefficients: dict[int, float], notify: Callable[[str], None]
) -> None:
    if not any(map(frameworks.ADAPTER_TENSOR.fullmatch, names)):
        return
    if min(coefficients.values()) < 0 or not sums_to_one(coefficients.values()):
        raise UsageError(
            "An adapter's update is a product of two factors, so coefficients that are negative or do not "
            "sum to 1 would not scale it as you expect. Merge each into its model, and combine the models."
        )
    if len(coefficients) > 1:
        notify(
            "These are adapters: each LoRA factor was averaged on its own. The product of the means is not "
            "the mean of the products; it is close only for checkpoints of one run."
        )
