"""Work out, once for each schema, which stored bytes make up a piece and where they go in a buffer."""

import bisect
import math
from functools import lru_cache
from typing import NamedTuple

from distavg.engine.buckets import Piece, TensorRange
from distavg.formats.blocks import Shape, Stored, same_order, span
from distavg.formats.dtypes import SIZES, scalar

_LARGE_BYTES = 64 << 10


class Segment(NamedTuple):
    """`size` bytes, from `offset` on in an extent, which go to `position` in a buffer."""

    extent: int
    offset: int
    size: int
    position: int

    def is_followed_by(self, other: "Segment") -> bool:
        """Both where it is stored and where it goes."""
        return (self.extent, self.offset + self.size, self.position + self.size) == (
            other.extent,
            other.offset,
            other.position,
        )


class Route(NamedTuple):
    """How the sources of one schema fill one buffer."""

    segments: list[Segment]  # In the order in which they are stored.
    segment_buffers: list[memoryview]
    size: int  # Of all the segments.
    range_buffers: list[memoryview]  # One for each of the piece's ranges.
    range_of: list[int] | None  # If each segment is exactly one range: which.
    indirect: list[TensorRange]  # Those that are not stored as they are wanted, and so have no segments.


def route(piece: Piece, schema: int, buffer: memoryview) -> Route:
    dtype = piece.recipe.read
    segments, indirect = [], []
    range_numbers: dict[tuple[int, int], int] = {}  # By position and size.
    range_buffers = []
    for number, wanted in enumerate(piece.ranges):
        position, size = wanted.at * SIZES[dtype], wanted.count * SIZES[dtype]
        range_numbers[position, size] = number
        range_buffers.append(buffer[position : position + size])
        if (found := _segments_of(wanted, wanted.task.stored[schema], dtype)) is None:
            indirect.append(wanted)
        else:
            segments += found
    segments = _joined(sorted(segments))
    range_of = [range_numbers.get((segment.position, segment.size), -1) for segment in segments]
    return Route(
        segments=segments,
        segment_buffers=[buffer[segment.position : segment.position + segment.size] for segment in segments],
        size=sum(segment.size for segment in segments),
        range_buffers=range_buffers,
        range_of=None if -1 in range_of else range_of,
        indirect=indirect,
    )


def _segments_of(wanted: TensorRange, stored: Stored, dtype: str) -> list[Segment] | None:
    """None, if the tensor is stored in another dtype or order."""
    item_size, strides, block = SIZES[dtype], wanted.task.strides, stored.blocks[0]
    start, size, position = wanted.start * item_size, wanted.count * item_size, wanted.at * item_size
    if stored.dtype == dtype and block.strides == strides and block.is_whole:
        return [Segment(block.extent, block.offset + start, size, position)]
    blocks = _blocks_as_segments(stored, strides) if scalar(stored.dtype) == dtype else None
    if not blocks:
        return None
    first = bisect.bisect_right(blocks, start, key=_position) - 1
    end = bisect.bisect_left(blocks, start + size, key=_position)
    segments = []
    for whole in blocks[first:end]:
        low, high = max(whole.position, start), min(whole.position + whole.size, start + size)
        segments.append(
            Segment(whole.extent, whole.offset + low - whole.position, high - low, position + low - start)
        )
    return segments


def _position(segment: Segment) -> int:
    return segment.position


@lru_cache(256)
def _blocks_as_segments(stored: Stored, strides: Shape) -> list[Segment] | None:
    """Each block, with its position in the output tensor. None, unless each is one run of bytes there."""
    item_size, segments = SIZES[stored.dtype], []
    for block in stored.blocks:
        count = math.prod(block.shape)
        if (
            block.negated
            or not same_order(block.shape, block.strides, strides)
            or span(block.shape, strides) != count
        ):
            return None
        first = sum(index * stride for index, stride in zip(block.origin or (), strides, strict=False))
        segments.append(Segment(block.extent, block.offset, count * item_size, first * item_size))
    return sorted(segments, key=_position)


def _joined(segments: list[Segment]) -> list[Segment]:
    """A large one stays apart, since the CRC of its range then serves for it too."""
    joined: list[Segment] = []
    for segment in segments:
        if joined and segment.size < _LARGE_BYTES and joined[-1].is_followed_by(segment):
            last = joined[-1]
            joined[-1] = Segment(last.extent, last.offset, last.size + segment.size, last.position)
        else:
            joined.append(segment)
    return joined
