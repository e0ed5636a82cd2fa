"""An output head that one checkpoint omits, since there it is the embedding, while another has its own."""

from collections.abc import Mapping
from typing import Any

from distavg import frameworks
from distavg.formats.blocks import Stored


def embedding_for(name: str, head: Stored, tensors: Mapping[str, Stored]) -> Stored | None:
    """The one among `tensors` that the tensor `name` could be tied to."""
    if not frameworks.TIED_HEAD.fullmatch(name):
        return None
    fitting = {
        stored
        for other, stored in tensors.items()
        if stored.shape == head.shape and other != name and frameworks.EMBEDDING.fullmatch(other)
    }
    return fitting.pop() if len(fitting) == 1 else None


def is_tied(by_name: Mapping[str, Any] | None, default: bool) -> bool | None:
    """What a checkpoint's configs say. One that is silent has the `default`. None if it has no config."""
    configs = [config for config in (by_name or {}).values() if isinstance(config, dict)]
    stated = [bool(config[key]) for config in configs for key in frameworks.TIE_SETTINGS if key in config]
    return any(stated) if stated else default if configs else None
