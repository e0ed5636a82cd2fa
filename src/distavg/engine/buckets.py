"""Cut the tasks into pieces (one thread sums one) and buckets (the unit of all-reduce and writing)."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from distavg.engine.strided import Spill
from distavg.formats.dtypes import SIZES
from distavg.planning.rules import Rule
from distavg.planning.tasks import Recipe, Task

_PAGE = 4096
_MOST_RANGES = 500  # With the gaps between them, they fit one preadv.


class Tuning(NamedTuple):
    """The sizes that bound memory. All ranks must agree on the first two."""

    piece_bytes: int  # Of one source, as read.
    bucket_bytes: int  # Sums, results and kept bytes, over all outputs.
    threads: int
    ahead: int  # How many sources a thread has asked for at once.

    @property
    def piece_footprint(self) -> int:
        """The most of a bucket that one piece may take."""
        return self.bucket_bytes // 4

    @property
    def sum_bytes(self) -> int:
        """The most of a bucket that its sums may take. They are all of it that lies on the device."""
        return self.bucket_bytes // 2

    @property
    def most_numbers(self) -> int:
        return self.piece_bytes // 2


def tuning_for(is_gpu: bool, is_remote: bool, is_group: bool, ranks_here: int) -> Tuning:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    share = max(1, cores // ranks_here)
    if is_gpu:  # The calls into torch are the limit, so pieces are large. More threads only take memory.
        return Tuning(8 << 20, 128 << 20, min(max(share, 2), 6), 2 if is_remote else 1)
    if is_remote:  # Most of the time goes into waiting, so requests are large and many.
        # A group has torch and the sums in memory too.
        return Tuning(2 << 20, 16 << 20, 3, 8) if is_group else Tuning(2 << 20, 32 << 20, 4, 8)
    return Tuning(1 << 20, 32 << 20, min(share, 8), 1)


class TensorRange(NamedTuple):
    """`count` numbers of a task, from `start` on, which lie `at` numbers into their piece."""

    task: Task
    start: int
    count: int  # type: ignore[assignment]
    at: int
    spill: Spill | None = None  # Shared by the ranges of a task that has several.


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
    dtype: str
    pieces: list[Piece] = field(default_factory=list)
    sum_bytes: int = 0
    host_bytes: int = 0
    crc_count: int = 0

    def add(self, piece: Piece) -> None:
        recipe = piece.recipe
        for verbatim_source in dict.fromkeys(row.verbatim_source for row in recipe.rows):
            piece.verbatim_at[verbatim_source] = self._host(piece.count * SIZES[recipe.read])
        for row in recipe.rows:
            if recipe.rule is Rule.AVERAGE:
                piece.results_at.append(self._host(piece.count * SIZES[recipe.write]))
                piece.sums_at.append(self.sum_bytes)
                self.sum_bytes += _sum_bytes(piece)
            else:
                piece.results_at.append(piece.verbatim_at[row.verbatim_source])
        piece.crcs_at = self.crc_count
        self.crc_count += len(recipe.rows) * len(piece.ranges)
        self.pieces.append(piece)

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


def pieces(tasks: Sequence[Task], tuning: Tuning) -> Iterator[Piece]:
    piece, room = None, 0
    for task in tasks:
        if not task.count:
            continue
        if piece and (
            piece.recipe is not task.recipe
            or task.count > room - piece.count
            or len(piece.ranges) == _MOST_RANGES
        ):
            yield piece
            piece = None
        if piece is None:
            piece = Piece(task.recipe)
            room = tuning.piece_bytes // max(2, SIZES[task.recipe.read])
            room = min(room, tuning.piece_footprint // _footprint(task.recipe) // 1024 * 1024)
        start, spill = 0, None
        if task.count > room:
            # Whole slabs of the outermost axis, so that reads of a source in another order do not overlap.
            slab = 2 * max(task.strides)
            step, spill = room - room % slab if slab <= room else room, Spill()
            while task.count - start > room:
                yield Piece(task.recipe, [TensorRange(task, start, step, 0, spill)], step)
                start += step
        piece.ranges.append(TensorRange(task, start, task.count - start, piece.count, spill))
        piece.count += task.count - start
    if piece:
        yield piece


def buckets(tasks: Sequence[Task], tuning: Tuning) -> Iterator[Bucket]:
    bucket = None
    for piece in pieces(tasks, tuning):
        recipe = piece.recipe
        size = piece.count * _footprint(recipe) + 3 * _PAGE * len(recipe.rows)
        sums = _sum_bytes(piece) * len(recipe.rows)
        if bucket and (
            bucket.sum_bytes + bucket.host_bytes + size > tuning.bucket_bytes
            or (sums and (bucket.sum_bytes + sums > tuning.sum_bytes or recipe.sum != bucket.dtype))
        ):
            yield bucket
            bucket = None
        bucket = bucket or Bucket(recipe.sum)
        bucket.add(piece)
    if bucket:
        yield bucket
