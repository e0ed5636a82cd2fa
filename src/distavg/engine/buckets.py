"""Cut the tasks into ranges. Pack those into pieces, which one thread sums, and those into buckets."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from distavg.engine.transposed import Pool, Store
from distavg.engine.tuning import RANGE_BYTES, RANGE_FOOTPRINT, Tuning
from distavg.formats.dtypes import SIZES
from distavg.planning.rules import Rule
from distavg.planning.tasks import Recipe, Task

_PAGE = 4096
_MOST_RANGES = 500  # With the gaps between them, they fit one preadv.


class TensorRange(NamedTuple):
    """`count` numbers of a task, from `start` on, which lie `at` numbers into their piece."""

    task: Task
    start: int
    count: int  # type: ignore[assignment]
    at: int
    store: Store | None = None  # Shared by the ranges of a task that has several.


@dataclass(eq=False)
class Piece:
    recipe: Recipe
    ranges: list[TensorRange] = field(default_factory=list)
    count: int = 0
    # Where its data lies in the bucket's memory, in bytes, and its checksums in the bucket's table.
    sums_at: list[int] = field(default_factory=list)
    results_at: list[int] = field(default_factory=list)
    verbatim_at: dict[int, int] = field(default_factory=dict)
    crcs_at: int = 0


@dataclass
class Bucket:
    """Without an all-reduce it `is_fused`: a piece is finished at once, while it is still in the cache.

    Then its sums and its verbatim bytes lie in its thread's own memory, and the bucket holds only results.
    """

    dtype: str
    is_fused: bool
    pieces: list[Piece] = field(default_factory=list)
    sum_bytes: int = 0
    host_bytes: int = 0
    crc_count: int = 0

    def add(self, piece: Piece) -> None:
        recipe = piece.recipe
        is_average = recipe.rule is Rule.AVERAGE
        work = Bucket(self.dtype, True) if self.is_fused and is_average else self
        for verbatim_source in dict.fromkeys(row.verbatim_source for row in recipe.rows):
            piece.verbatim_at[verbatim_source] = work._host(piece.count * SIZES[recipe.read])
        for row in recipe.rows:
            if is_average:
                piece.results_at.append(self._host(piece.count * SIZES[recipe.write]))
                piece.sums_at.append(work.sum_bytes)
                work.sum_bytes += _sum_bytes(piece)
            else:
                piece.results_at.append(piece.verbatim_at[row.verbatim_source])
        piece.crcs_at = self.crc_count
        self.crc_count += len(recipe.rows) * len(piece.ranges)
        self.pieces.append(piece)

    def has_room_for(self, piece: Piece, tuning: Tuning) -> bool:
        recipe = piece.recipe
        padding = 3 * _PAGE * len(recipe.rows)
        if self.is_fused:
            results = piece.count * len(recipe.rows) * SIZES[recipe.write]
            return self.host_bytes + results + padding <= tuning.result_bytes
        sums = _sum_bytes(piece) * len(recipe.rows)
        if sums and (self.sum_bytes + sums > tuning.sum_bytes or recipe.sum != self.dtype):
            return False
        size = piece.count * _footprint(recipe) + padding
        return self.sum_bytes + self.host_bytes + size <= tuning.bucket_bytes

    def _host(self, size: int) -> int:
        self.host_bytes += _padded(size, _PAGE)
        return self.host_bytes - _padded(size, _PAGE)


def _padded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _sum_bytes(piece: Piece) -> int:
    """For each row."""
    return _padded(piece.count * SIZES[piece.recipe.sum], 64) if piece.recipe.rule is Rule.AVERAGE else 0


def _footprint(recipe: Recipe) -> int:
    """The bytes of a bucket that each number takes."""
    kept = len({row.verbatim_source for row in recipe.rows}) * SIZES[recipe.read]
    if recipe.rule is not Rule.AVERAGE:
        return kept
    return kept + len(recipe.rows) * (SIZES[recipe.sum] + SIZES[recipe.write])


def _room(recipe: Recipe, read_bytes: int, footprint: int) -> int:
    """How many numbers fit both limits."""
    return min(read_bytes // max(2, SIZES[recipe.read]), footprint // _footprint(recipe) // 1024 * 1024)


def ranges(tasks: Sequence[Task]) -> Iterator[TensorRange]:
    """The cuts decide which numbers count as equal in all sources, so they depend on the tasks alone."""
    recipe, room, pool = None, 0, Pool()
    for task in tasks:
        if task.recipe is not recipe:
            recipe, room = task.recipe, _room(task.recipe, RANGE_BYTES, RANGE_FOOTPRINT)
        start, store = 0, None
        if task.count > room:
            # Whole slabs of the outermost axis, so that reads of a source in another order do not overlap.
            slab = 2 * max(task.strides)
            step, store = room - room % slab if slab <= room else room, Store(pool)
            while task.count - start > room:
                yield TensorRange(task, start, step, 0, store)
                start += step
        if task.count:
            yield TensorRange(task, start, task.count - start, 0, store)


def pieces(wanted: Iterable[TensorRange], tuning: Tuning) -> Iterator[Piece]:
    piece, room = None, 0
    for task, start, count, _, store in wanted:
        if piece and (
            piece.recipe is not task.recipe or count > room - piece.count or len(piece.ranges) == _MOST_RANGES
        ):
            yield piece
            piece = None
        if piece is None:
            piece, room = Piece(task.recipe), _room(task.recipe, tuning.piece_bytes, tuning.piece_footprint)
        piece.ranges.append(TensorRange(task, start, count, piece.count, store))
        piece.count += count
    if piece:
        yield piece


def buckets(wanted: Iterable[TensorRange], tuning: Tuning, is_fused: bool) -> Iterator[Bucket]:
    bucket = None
    for piece in pieces(wanted, tuning):
        if bucket and not bucket.has_room_for(piece, tuning):
            yield bucket
            bucket = None
        bucket = bucket or Bucket(piece.recipe.sum, is_fused)
        bucket.add(piece)
    if bucket:
        yield bucket
