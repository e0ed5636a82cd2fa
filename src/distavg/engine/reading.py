"""Bring one piece of each source into a buffer, in the output's order, with a CRC for each of its ranges."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from distavg.engine import strided
from distavg.engine.arrays.base import Arrays
from distavg.engine.buckets import Piece, TensorRange
from distavg.engine.routes import Route, route
from distavg.engine.source_reader import SourceReader
from distavg.formats.dtypes import SIZES, scalar

_MOST_ROUTES = 8


class Reading(NamedTuple):
    """One piece of one source."""

    data: memoryview
    ranges: list[memoryview]
    known_crcs: list[int] | None  # If the source has CRCs, these were needed to verify them.

    def crcs(self) -> list[int]:
        """One for each range."""
        return self.known_crcs or list(map(crc32, self.ranges))


class _Request(NamedTuple):
    source: SourceReader
    buffer: memoryview
    route: Route
    reads: list[Callable[[], None]]  # Calling them fills the buffer.


def read_piece(
    piece: Piece, sources: Iterable[tuple[SourceReader, memoryview | None]], arrays: Arrays, ahead: int = 1
) -> Iterator[Reading]:
    """Yield each source's bytes in turn, while `ahead` sources are being read.

    Those of a source that brings no buffer last until the next are asked for.
    """
    size, turns = piece.count * SIZES[piece.recipe.read], itertools.cycle(range(1, ahead + 1))
    staged: dict[int, memoryview] = {}
    routes: dict[tuple[int, int], Route] = {}
    requests: deque[_Request] = deque()
    for source, buffer in sources:
        if buffer is None:
            turn = next(turns) if source.fills_at_once else 0
            buffer = staged.get(turn) or staged.setdefault(turn, arrays.staging(turn)[:size])
        key = (source.schema, id(buffer))
        way = routes.get(key) or routes.setdefault(key, route(piece, source.schema, buffer))
        requests.append(_Request(source, buffer, way, source.begin(way.segments, way.segment_buffers)))
        if len(routes) > _MOST_ROUTES + ahead:
            routes.clear()
        if len(requests) >= ahead:
            yield _complete(requests.popleft(), piece, arrays)
    while requests:
        yield _complete(requests.popleft(), piece, arrays)


def _complete(request: _Request, piece: Piece, arrays: Arrays) -> Reading:
    source, buffer, way, reads = request
    for read in reads:
        read()
    for wanted in way.indirect:
        _read_indirectly(wanted, piece.recipe.read, source, buffer, arrays)
    if not source.has_crcs:
        source.account((), (), way.size)
        return Reading(buffer, way.range_buffers, None)
    crcs = list(map(crc32, way.range_buffers))
    if way.range_of is None:
        source.account(way.segments, list(map(crc32, way.segment_buffers)), way.size)
    else:
        source.account(way.segments, [crcs[number] for number in way.range_of], way.size)
    return Reading(buffer, way.range_buffers, crcs)


def _read_indirectly(
    wanted: TensorRange, dtype: str, source: SourceReader, buffer: memoryview, arrays: Arrays
) -> None:
    """Permute, and widen if the sources' dtypes differ, so that equal values give equal bytes."""
    stored = wanted.task.stored[source.schema]
    stored_dtype = scalar(stored.dtype)
    out = buffer[wanted.at * SIZES[dtype] : (wanted.at + wanted.count) * SIZES[dtype]]
    raw = out if stored_dtype == dtype else memoryview(bytearray(wanted.count * SIZES[stored_dtype]))
    first = wanted.start * SIZES[stored_dtype] // SIZES[stored.dtype]
    strided.read_range(stored, wanted.task.strides, first, raw, source, wanted.store)
    if stored_dtype != dtype:
        arrays.narrow(arrays.widen(raw, stored_dtype, dtype), out, dtype)
