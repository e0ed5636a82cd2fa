"""Bring one piece of each source into a buffer, in the output's order, with a CRC for each part."""

import bisect
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from distavg.engine.arrays import Arrays
from distavg.engine.buckets import Part, Piece
from distavg.engine.gather import gather
from distavg.engine.sources import Segment, Source
from distavg.formats.blocks import Shape, Stored, same_order, span
from distavg.formats.dtypes import SIZES, scalar


class _Route(NamedTuple):
    """How one layout fills one buffer."""

    segments: list[Segment]
    buffers: list[memoryview]  # One for each segment.
    size: int
    parts: list[memoryview]
    part_of: list[int] | None  # For each segment the part that it is, if each is exactly one.
    detours: list[Part]  # What is not stored as it is wanted.


@lru_cache(256)
def _runs(stored: Stored, strides: Shape) -> list[tuple[int, int, int, int]] | None:
    """Each block as a run of the output's bytes (start, end, record, offset), if each is one."""
    size, runs = SIZES[stored.dtype], []
    for block in stored.blocks:
        count = math.prod(block.shape)
        if (
            block.negated
            or not same_order(block.shape, block.strides, strides)
            or span(block.shape, strides) != count
        ):
            return None
        start = sum(index * stride for index, stride in zip(block.origin or (), strides, strict=False))
        runs.append((start * size, (start + count) * size, block.record, block.offset))
    return sorted(runs)


def _route(piece: Piece, layout: int, buffer: memoryview) -> _Route:
    dtype = piece.recipe.read
    size = SIZES[dtype]
    found: list[tuple[int, int, int, int]] = []  # Segments, each with its place in the buffer.
    detours, parts, numbers = [], [], {}
    for number, part in enumerate(piece.parts):
        task, first, count, at, _ = part
        first, count, at = first * size, count * size, at * size
        stored = task.stored[layout]
        parts.append(buffer[at : at + count])
        numbers[at, count] = number
        block = stored.blocks[0]
        if stored.dtype == dtype and block.strides == task.strides and block.origin is block.negated is None:
            found.append((block.record, block.offset + first, count, at))
        elif scalar(stored.dtype) == dtype and (runs := _runs(stored, task.strides)):
            for start, end, record, offset in runs[
                bisect.bisect(runs, (first + 1,)) - 1 : bisect.bisect(runs, (first + count,))
            ]:
                low, high = max(start, first), min(end, first + count)
                found.append((record, offset + low - start, high - low, at + low - first))
        else:
            detours.append(part)
    joined: list[tuple[int, int, int, int]] = []
    for record, offset, length, at in sorted(found):
        last = joined[-1] if joined else None
        if last and last[0] == record and last[1] + last[2] == offset and last[3] + last[2] == at:
            joined[-1] = (record, last[1], last[2] + length, last[3])
        else:
            joined.append((record, offset, length, at))
    part_of = [numbers.get((at, length), -1) for _, _, length, at in joined]
    return _Route(
        [segment[:3] for segment in joined],
        [buffer[at : at + length] for _, _, length, at in joined],
        sum(segment[2] for segment in joined),
        parts,
        None if -1 in part_of else part_of,
        detours,
    )


def read_piece(
    piece: Piece, sources: Iterable[tuple[Source, memoryview]], arrays: Arrays, ahead: int = 1
) -> Iterator[list[int]]:
    """Fill each source's buffer in turn, and yield its CRCs. Buffers may be one and the same."""
    routes: dict[tuple[int, int], _Route] = {}
    asked: deque[tuple[Source, memoryview, _Route, list[Callable[[], None]]]] = deque()
    for source, buffer in sources:
        key = (source.layout, id(buffer))
        route = routes.get(key) or routes.setdefault(key, _route(piece, source.layout, buffer))
        asked.append((source, buffer, route, source.begin(route.segments, route.buffers)))
        if len(routes) > 8:
            routes.clear()
        if len(asked) >= ahead:
            yield _complete(piece, arrays, *asked.popleft())
    while asked:
        yield _complete(piece, arrays, *asked.popleft())


def _complete(
    piece: Piece,
    arrays: Arrays,
    source: Source,
    buffer: memoryview,
    route: _Route,
    reads: list[Callable[[], None]],
) -> list[int]:
    for read in reads:
        read()
    for part in route.detours:
        _detour(piece, part, source, buffer, arrays)
    crcs = list(map(crc32, route.parts))
    if not source.has_crcs:
        source.account((), (), route.size)
    elif route.part_of is None:
        source.account(route.segments, list(map(crc32, route.buffers)), route.size)
    else:
        source.account(route.segments, [crcs[part] for part in route.part_of], route.size)
    return crcs


def _detour(piece: Piece, part: Part, source: Source, buffer: memoryview, arrays: Arrays) -> None:
    """Permute, and widen if the sources' dtypes differ, so that equal values give equal bytes."""
    stored, wanted = part.task.stored[source.layout], piece.recipe.read
    own = scalar(stored.dtype)
    out = buffer[part.at * SIZES[wanted] : (part.at + part.count) * SIZES[wanted]]
    raw = out if own == wanted else memoryview(bytearray(part.count * SIZES[own]))
    first = part.start * SIZES[own] // SIZES[stored.dtype]
    gather(stored, part.task.strides, first, raw, source.fetch, part.spill, source)
    if own != wanted:
        arrays.narrow(arrays.widen(raw, own, wanted), out, wanted)
