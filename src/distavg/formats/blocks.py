"""A tensor as blocks of stored bytes, and the arithmetic of shapes and strides."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from distavg import limits
from distavg.formats.dtypes import SIZES

Shape = tuple[int, ...]


class Block(NamedTuple):
    """A box of a tensor, stored in one extent. It names no file, so like checkpoints have equal blocks."""

    extent: int
    offset: int  # In bytes, from the start of the extent.
    origin: Shape | None  # None: the box is the whole tensor.
    shape: Shape
    strides: Shape
    negated: tuple[bool, bool] | None = None  # torch's lazy sign flips, for the real and imaginary parts.

    @property
    def is_whole(self) -> bool:
        """Whether it is the whole tensor, with its values as they are stored."""
        return self.origin is None and self.negated is None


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


def checked_shape(values: Iterable[Any]) -> Shape:
    """A shape, strides or offsets from a header, or ValueError if no tensor could have them."""
    shape = tuple(values)
    if len(shape) > limits.DIMENSIONS or not all(type(n) is int and 0 <= n < 2**62 for n in shape):
        raise ValueError("a tensor has an impossible shape")
    return shape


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
