"""Can a model with these tensors be the one that a config describes? A config has no names to compare."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from distavg import frameworks
from distavg.errors import listing
from distavg.formats.blocks import Shape

_NUMBERED = re.compile(r"(.*?)\.(\d+)\.")
_EXTRA_LAYERS = 1  # A layer that predicts further tokens is not counted in the config.


def contradiction(shapes: Mapping[str, Shape], config: Mapping[str, Any]) -> str | None:
    """None is no proof that it is that model."""
    for pattern, owner in frameworks.FOREIGN_NAMES.items():
        if foreign := [name for name in shapes if re.search(pattern, name)]:
            return f"Its names, such as {foreign[0]!r}, are {owner}."
    width, depth = (
        next((config[key] for key in keys if type(config.get(key)) is int), None)
        for keys in (frameworks.WIDTH_SETTINGS, frameworks.DEPTH_SETTINGS)
    )
    if config.keys().isdisjoint(frameworks.VOCABULARY_SETTINGS):  # Other models count in their own ways.
        return None
    if width and not any(width in shape for shape in shapes.values()):
        return f"The config has a width of {width}, which no tensor of the average has."
    lengths = _lengths_of_lists(shapes)
    # A list of one may be a layer that is used many times.
    if depth and not any(length == 1 or 0 <= length - depth <= _EXTRA_LAYERS for length in lengths.values()):
        found = listing(f"{length} in {name}" for name, length in lengths.items()) if lengths else "none"
        return f"The config has {depth} layers, and the average has {found}."
    return None


def wrapper(shapes: Mapping[str, Shape]) -> str | None:
    """The attribute under which a trainer's module holds the whole model. A model's own head is outermost."""
    first, *others = {name.partition(".")[0] for name in shapes}
    heads = (name.partition(".")[2] for name in shapes)
    return first if not others and any(map(frameworks.OUTER_HEAD.fullmatch, heads)) else None


def _lengths_of_lists(shapes: Mapping[str, Shape]) -> dict[str, int]:
    numbers: dict[str, set[str]] = defaultdict(set)
    for match in filter(None, map(_NUMBERED.match, shapes)):
        numbers[match[1]].add(match[2])
    return {name: len(found) for name, found in numbers.items()}
