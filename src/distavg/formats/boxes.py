"""Tensors that are stored in pieces: do the pieces fit together, and which of them make up a box?"""

import bisect
import itertools
import math
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from distavg.formats.blocks import Block, Shape, Stored, row_major
from distavg.formats.dtypes import SIZES


class Box(NamedTuple):
    origin: Shape
    shape: Shape


def boxes_of_range(shape: Shape, first: int, end: int) -> Iterator[Box]:
    """The elements from `first` to `end` of a row-major array, in that order."""
    if not shape and first < end:
        yield Box((), ())
        return
    strides = row_major(shape)
    while first < end:
        origin = tuple(first // stride % size for stride, size in zip(strides, shape, strict=True))
        axis = next(a for a, stride in enumerate(strides) if first % stride == 0 and stride <= end - first)
        rows = min((end - first) // strides[axis], shape[axis] - origin[axis])
        yield Box(origin, (*(1,) * axis, rows, *shape[axis + 1 :]))
        first += rows * strides[axis]


def tile(shape: Shape, boxes: Collection[tuple[Shape, Shape]]) -> bool:
    """Whether they make up the tensor, without a gap or an overlap. None may be empty."""
    whole = ((0,) * len(shape), shape)
    if 0 in shape or len(boxes) < 2:
        return list(boxes) == ([] if 0 in shape else [whole])
    if any(len(origin) != len(shape) or len(box) != len(shape) for origin, box in boxes):
        return False
    axes = [
        axis for axis, size in enumerate(shape) if any(box[axis] != size or at[axis] for at, box in boxes)
    ]
    if len(axes) == 1:
        (axis,) = axes
        starts, ends = sorted(at[axis] for at, _ in boxes), sorted(at[axis] + box[axis] for at, box in boxes)
        return [*starts, shape[axis]] == [0, *ends]
    # They do if and only if their signed corners cancel, all but the tensor's own.
    corners: dict[Shape, int] = {}
    for sign, (origin, box) in [(-1, whole), *((1, each) for each in boxes)]:
        for far in itertools.product((0, 1), repeat=len(axes)):
            corner = tuple(origin[axis] + box[axis] * side for axis, side in zip(axes, far, strict=True))
            corners[corner] = corners.get(corner, 0) + sign * (-1) ** sum(far)
    return bool(axes) and not any(corners.values())


def joined(dtype: str, shape: Shape, blocks: Iterable[Block]) -> Stored | None:
    """None, unless the blocks make up the tensor. Of replicas, the first is read."""
    distinct: dict[tuple[Shape, Shape], Block] = {}
    for block in blocks:
        if 0 not in block.shape:
            distinct.setdefault((block.origin or (0,) * len(shape), block.shape), block)
    if not tile(shape, distinct):
        return None
    if len(distinct) == 1:
        return Stored(dtype, shape, tuple(block._replace(origin=None) for block in distinct.values()))
    return Stored(dtype, shape, tuple(distinct[box] for box in sorted(distinct)))


def cropped(stored: Stored, box: Box) -> Stored:
    """That box of a tensor, as a tensor of its own."""
    if box.shape == stored.shape:
        return stored
    # Blocks are sorted by their origins, so those that begin above the box tend to end above it too.
    blocks, top = stored.blocks, box.origin[0]
    low = max(0, bisect.bisect_right(blocks, top, key=_first_row) - 1)
    low = bisect.bisect_left(blocks, _first_row(blocks[low]), key=_first_row) if blocks else 0
    high = bisect.bisect_left(blocks, top + box.shape[0], key=_first_row)
    inside = _overlaps(blocks[low:high], box, SIZES[stored.dtype])
    if sum(math.prod(block.shape) for block in inside) != math.prod(box.shape):
        inside = _overlaps(blocks, box, SIZES[stored.dtype])
    if len(inside) == 1:
        inside = [inside[0]._replace(origin=None)]
    return Stored(stored.dtype, box.shape, tuple(inside))


def _first_row(block: Block) -> int:
    return block.origin[0] if block.origin else 0


def _overlaps(blocks: Iterable[Block], box: Box, item_size: int) -> list[Block]:
    found = []
    for block in blocks:
        corner = block.origin or (0,) * len(box.shape)
        low = tuple(map(max, box.origin, corner))
        ends = zip(box.origin, box.shape, corner, block.shape, strict=True)
        shape = tuple(min(a + m, b + n) - start for start, (a, m, b, n) in zip(low, ends, strict=True))
        if min(shape) > 0:
            skipped = sum((at - own) * step for at, own, step in zip(low, corner, block.strides, strict=True))
            origin = tuple(at - own for at, own in zip(low, box.origin, strict=True))
            found.append(
                block._replace(offset=block.offset + skipped * item_size, origin=origin, shape=shape)
            )
    return found
