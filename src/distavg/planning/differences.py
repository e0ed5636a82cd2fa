"""How two sets of tensors differ in names and shapes. Each caller decides which differences matter."""

from collections.abc import Mapping
from typing import NamedTuple

from distavg.formats.blocks import Shape, Stored
from distavg.planning.wrappers import pair_names

Shapes = Mapping[str, Shape | None]  # None fits any shape.


class Differences(NamedTuple):
    pairs: dict[str, str]  # For each of our names, theirs.
    lacking: list[str]  # Our names that they lack.
    extra: list[str]  # Their names that we lack.
    reshaped: list[str]  # Our names whose shape is another there.


def compare(ours: Shapes, theirs: Shapes, across_wrappers: bool = True) -> Differences:
    if across_wrappers and ours.keys() != theirs.keys():
        pairs = pair_names(ours, theirs)
    else:
        pairs = {name: name for name in ours if name in theirs}
    paired = set(pairs.values())
    return Differences(
        pairs,
        lacking=[name for name in ours if name not in pairs],
        extra=[name for name in theirs if name not in paired],
        reshaped=[
            name
            for name, their_name in pairs.items()
            if ours[name] != theirs[their_name] and None not in (ours[name], theirs[their_name])
        ],
    )


def shapes_of(tensors: Mapping[str, Stored]) -> Shapes:
    return {name: stored.shape for name, stored in tensors.items()}
