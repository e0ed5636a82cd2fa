"""Compare the inputs' configs."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from distavg import frameworks
from distavg.errors import MismatchError, listing
from distavg.frameworks import peft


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


def differing(keys: Iterable[str], ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    """A setting that is absent equals one that is empty or off."""
    return [key for key in keys if (ours.get(key) or None) != (theirs.get(key) or None)]


def _differences(theirs: Any, ours: Any, ignored: re.Pattern[str] | None = None) -> str:
    ours, theirs = _settings(ours), _settings(theirs)
    keys = [key for key in differing(ours | theirs, ours, theirs) if not (ignored and ignored.fullmatch(key))]
    return listing(f"{key} is {theirs.get(key)!r}, not {ours.get(key)!r}" for key in keys)


def compare(configs: dict[str, dict[str, Any]], reference: str, notify: Callable[[str], None]) -> None:
    """`configs` has each input's config files, by the input's path. Adapters' are not compared."""
    for name, config in configs[reference].items():
        if name.endswith(frameworks.ADAPTER_CONFIGS):
            continue
        for path, files in configs.items():
            if differences := _differences(files.get(name, config), config):
                notify(f"The reference's {name} is kept. In {path}, {differences}.")
                break


def require_same_adapter(
    theirs: Mapping[str, Any], ours: Mapping[str, Any], path: str, reference: str
) -> None:
    """Each has its configs by prefix."""
    for prefix, config in ours.items():
        if differences := _differences(theirs.get(prefix, config), config, peft.OF_TRAINING):
            raise MismatchError(
                f"The adapters {path} and {reference} have different configs ({differences}), so their "
                "tensors cannot be averaged one by one. LoRAs can be without --factors and --keep-optimizer."
            )
