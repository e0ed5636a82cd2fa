"""An output as data: literal bytes, with holes for the tensors."""

import json
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from zlib_ng.zlib_ng import crc32

from distavg.formats.blocks import Checkpoint, Slot, Tensor
from distavg.storage import File

_NO_CRC = "--------"


class SlotOf(Protocol):
    def __call__(self, tensor: Tensor, *, row_major: bool = False, dtype: str | None = None) -> Slot:
        """A tensor's place in the output. A sink may ask for an order, and for the dtype of weights."""


@dataclass
class Contents:
    """What an output is to hold."""

    reference: Checkpoint
    tree: Any
    sections: dict[str, dict[str, Any]]  # Each as a flat state dict.
    wrapped: dict[str, dict[str, Any]]  # The same, with the wrappers that `only` takes off.
    only: str | None  # The section that `tree` is, if the rest was left out.
    slot: SlotOf
    dtype: str | None
    keep_optimizer: bool
    notices: list[str]
    pickles: dict[bytes, bytes] = field(default_factory=dict)  # The outputs of a sweep share theirs.


class Sink(Protocol):
    """Receives the bytes of `slots`, in that order, and ends in `commit` or `abort`."""

    slots: list[Slot]
    size: int

    def open(self, tick: Callable[[], None]) -> None:
        """`tick` is for signs of progress, during long work that needs no tensor."""

    def write(self, data: memoryview) -> None: ...
    def commit(self) -> None: ...
    def abort(self) -> None: ...


class Hole:
    """`size` bytes of a slot, from `start` on. `crc` is that of the `filled` bytes that it has so far."""

    __slots__ = ("crc", "filled", "size", "slot", "start")

    def __init__(self, slot: Slot, start: int, size: int) -> None:
        self.slot, self.start, self.size = slot, start, size
        self.crc = self.filled = 0


class Later(NamedTuple):
    """Bytes that depend on holes. At the start of a file, they are made again when the file is complete."""

    size: int
    make: Callable[[], bytes]


Script = list[bytes | Hole | Later | File]  # A File is copied.


def size_of(script: Script) -> int:
    return sum(len(item) if isinstance(item, bytes) else item.size for item in script)


def holes_of(scripts: dict[str, Script]) -> list[Hole]:
    return [item for script in scripts.values() for item in script if isinstance(item, Hole)]


@dataclass
class Record:
    """What an output says of itself. Unless it `is_final`, it gains a CRC of the output's `holes`."""

    fields: dict[str, Any]
    is_final: bool = False
    holes: list[Hole] | None = None

    def text(self, indent: int | None = None) -> str:
        """Its length is the same before and after the holes are filled."""
        return json.dumps(
            self.fields if self.is_final else self.fields | {"crc32": self._crc()}, indent=indent
        )

    def _crc(self) -> str:
        if self.holes is None or any(hole.filled < hole.size for hole in self.holes):
            return _NO_CRC
        crcs = [hole.crc for hole in self.holes]
        return f"{crc32(struct.pack(f'<{len(crcs)}I', *crcs)):08x}"

    @staticmethod
    def has_crc(fields: dict[str, Any]) -> bool:
        return bool(fields.get("crc32", _NO_CRC) != _NO_CRC)


def later(make: Callable[[], bytes]) -> Later:
    """For bytes that have their length already."""
    return Later(len(make()), make)
