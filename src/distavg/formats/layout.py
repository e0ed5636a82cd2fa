"""An output laid out in a format: files of literal bytes, with holes for the tensors.

Every item knows its size, so every offset is known before a weight is read.
"""

import json
import math
import os
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from zlib_ng.zlib_ng import crc32

from distavg.formats.contents import Slot
from distavg.report import EntrySummary
from distavg.storage import File

_PENDING_CRC = "--------"


class Hole:
    """`size` bytes of a slot, from `start` on. `crc` is that of the `filled` bytes that it has so far."""

    __slots__ = ("crc", "filled", "size", "slot", "start")

    def __init__(self, slot: Slot, start: int, size: int) -> None:
        self.slot, self.start, self.size = slot, start, size
        self.crc = self.filled = 0


class Deferred(NamedTuple):
    """Bytes that depend on holes. At the start of a file, they are made again when the file is complete."""

    size: int
    make: Callable[[], bytes]
    covers: float = math.inf  # How many of the bytes right before it are all that it depends on.


def deferred(make: Callable[[], bytes]) -> Deferred:
    """For bytes that have their length already."""
    return Deferred(len(make()), make)


FileLayout = list[bytes | Hole | Deferred | File]  # A File is copied.


def size_of(items: FileLayout) -> int:
    return sum(len(item) if isinstance(item, bytes) else item.size for item in items)


@dataclass
class Layout:
    """The files of a folder by name, in the order of writing, or one file under the name ""."""

    files: dict[str, FileLayout]
    notices: list[str] = field(default_factory=list)  # What the format had to leave out.
    members: list[EntrySummary] = field(default_factory=list)  # The reference's that hold no model.

    @property
    def is_folder(self) -> bool:
        return "" not in self.files

    @property
    def sizes(self) -> dict[str, int]:
        return {name: size_of(items) for name, items in self.files.items()}

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    def digest(self) -> str:
        """Equal for two layouts whose writers can fill the same files."""
        crc = 0
        for name, items in self.files.items():
            crc = crc32(os.fsencode(name), crc)
            for item in items:
                version = item.version if isinstance(item, File) else ""
                crc = crc32(item if isinstance(item, bytes) else f"{item.size} {version}".encode(), crc)
        return f"{crc:08x}"

    def holes(self) -> list[Hole]:
        return [item for items in self.files.values() for item in items if isinstance(item, Hole)]


class RecordText:
    """An output's record, as it is written. Unless it `is_final`, it gains a CRC and a list of files."""

    def __init__(self, fields: dict[str, Any], is_final: bool = False) -> None:
        self._fields, self._is_final = fields, is_final
        self._holes: list[Hole] | None = None

    def bind_layout(self, layout: Layout) -> None:
        """Say what it is the record of."""
        if not self._is_final:
            self._holes = layout.holes()
            if layout.is_folder:
                self._fields = self._fields | {"files": list(layout.files)}

    def text(self, indent: int | None = None) -> str:
        """Its length is the same before and after the holes are filled."""
        fields = self._fields if self._is_final else self._fields | {"crc32": self._crc()}
        return json.dumps(fields, indent=indent)

    def _crc(self) -> str:
        if self._holes is None or any(hole.filled < hole.size for hole in self._holes):
            return _PENDING_CRC
        crcs = [hole.crc for hole in self._holes]
        return f"{crc32(struct.pack(f'<{len(crcs)}I', *crcs)):08x}"


def has_crc(record: dict[str, Any]) -> bool:
    return bool(record.get("crc32", _PENDING_CRC) != _PENDING_CRC)
