"""What a join gives: whole tensors, and for each of the files which parts of them it holds."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distavg.errors import FormatError, listing
from distavg.formats.blocks import Tensor
from distavg.formats.boxes import Box


class View(NamedTuple):
    whole: Tensor
    box: Box | None = None


@dataclass
class RankFile:
    """A torch file of the reference, to be written again with parts of the average in it."""

    tree: Any
    shards: dict[Tensor, View] = field(default_factory=dict)  # For its tensors that are one box each.
    flat: dict[Tensor, list[View | int]] = field(default_factory=dict)  # A number is bytes of padding.
    is_optimizers: bool = False
    follows_tree: bool = False  # Whether it has the whole model's keys, and loses those that this does.


@dataclass
class Joined:
    tree: Any
    files: dict[str, RankFile]  # By name. Empty, if the shards are never written again.
    is_only_for_resuming: bool = False  # Whether its files hold no weights without the optimizer's.


def lacks_ranks(path: str, names: Collection[str]) -> FormatError:
    return FormatError(
        f"{path} lacks {listing(names)}: each rank's file is needed. Is it still being written?"
    )
