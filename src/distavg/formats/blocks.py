"""What every reader gives: a tree whose tensors say where their bytes lie."""

import contextlib
import math
import struct
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from distavg import storage
from distavg.formats.dtypes import SIZES
from distavg.storage import File

Shape = tuple[int, ...]


class Block(NamedTuple):
    """A box of a tensor, stored in one record. It names no file, so like checkpoints have equal blocks."""

    record: int
    offset: int  # In bytes, from the start of the record.
    origin: Shape | None  # None: the box is the whole tensor.
    shape: Shape
    strides: Shape
    negated: tuple[bool, bool] | None = None  # torch's lazy sign flips, for the real and imaginary parts.


class Stored(NamedTuple):
    dtype: str
    shape: Shape
    blocks: tuple[Block, ...]


class Tensor:
    """A leaf of a checkpoint's tree. Its identity tells it from an equal one."""

    __slots__ = ("requires_grad", "stored")

    def __init__(self, stored: Stored, requires_grad: bool = False) -> None:
        self.stored = stored
        self.requires_grad = requires_grad


class Records:
    """Where one checkpoint's records lie: runs of bytes, each with a CRC-32 (0 if it has none).

    Kept as columns, since a run can have millions.
    """

    def __init__(self) -> None:
        self.files: list[File] = []
        self.file = array("I")
        self.start = array("Q")
        self.size = array("Q")
        self.crc = array("I")

    def add_file(self, file: File) -> int:
        self.files.append(file)
        return len(self.files) - 1

    def add(self, file: int, start: int, size: int, crc: int = 0) -> int:
        self.file.append(file)
        self.start.append(start)
        self.size.append(size)
        self.crc.append(crc)
        return len(self.crc) - 1

    def read(self, record: int, offset: int, size: int) -> bytes:
        with contextlib.closing(storage.reader(self.files[self.file[record]])) as reader:
            return reader.read(self.start[record] + offset, size)


_STRUCT_CODES = {"float64": "d", "float32": "f", "float16": "e", "int64": "q", "int32": "i"}


@dataclass(eq=False)
class Checkpoint:
    """One input, from its headers. `records.files` has every file that its average depends on."""

    path: str
    format: str
    tree: Any
    records: Records
    record: str | None = None  # What distavg noted in it, if it is an average.
    metadata: dict[str, str] = field(default_factory=dict)
    configs: dict[str, Any] = field(default_factory=dict)

    def roots(self) -> dict[str, Any]:
        """The trees that were saved separately, by name."""
        return {"": self.tree}

    def locate(self, tensors: Iterable[Tensor]) -> None:
        """Fill in the blocks of these tensors, in a format where that takes further reads."""

    def unpack(self, value: Any) -> Any:
        """`value` with all that the format stores out of line read in."""
        return value

    def number(self, value: Any) -> float | None:
        """The value of a tensor with one element."""
        if not isinstance(value, Tensor) or math.prod(value.stored.shape) != 1:
            return None
        self.locate([value])
        dtype, _, (block,) = value.stored
        data = self.records.read(block.record, block.offset, SIZES[dtype])
        if dtype == "bfloat16":
            dtype, data = "float32", b"\0\0" + data
        return struct.unpack("<" + _STRUCT_CODES[dtype], data)[0] if dtype in _STRUCT_CODES else None


class Slot:
    """A tensor of an output. Tied names share one."""

    __slots__ = ("dtype", "shape", "size", "strides")

    def __init__(self, dtype: str, shape: Shape, strides: Shape) -> None:
        self.dtype = dtype
        self.shape = shape
        self.strides = strides
        self.size = math.prod(shape) * SIZES[dtype]


def byte_size(stored: Stored) -> int:
    return math.prod(stored.shape) * SIZES[stored.dtype]


@lru_cache(4096)
def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


def axis_order(strides: Shape) -> list[int]:
    """The axes from outermost to innermost."""
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


@lru_cache(4096)
def span(shape: Shape, strides: Shape) -> int:
    """How many elements lie from a strided box's first to its last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))


@lru_cache(4096)
def same_order(shape: Shape, strides: Shape, others: Shape) -> bool:
    return all(a == b for size, a, b in zip(shape, strides, others, strict=True) if size > 1)


@lru_cache(4096)
def dense_strides(shape: Shape, strides: Shape) -> Shape:
    """`strides` if they visit each element of a run once, and otherwise row-major ones."""
    expected = 1
    for axis in reversed(axis_order(strides)):
        if shape[axis] != 1 and (strides[axis] != expected or not shape[axis]):
            return row_major(shape)
        expected *= shape[axis]
    return strides
