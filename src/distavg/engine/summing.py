"""The sum of one piece: add up this rank's sources, and on rank 0 turn the total into output bytes."""

import math
import operator
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from distavg.engine.accumulator import BLOCK, Accumulator
from distavg.engine.arrays.base import Array, Arrays
from distavg.engine.buckets import Piece
from distavg.engine.nonfinite import check_variance, mend
from distavg.engine.products import Products
from distavg.engine.reading import read_piece
from distavg.engine.sample import Sampler
from distavg.engine.source_reader import SourceReader
from distavg.formats.dtypes import DTYPES, SIZES
from distavg.planning.rules import Rule, quantized_error
from distavg.planning.tasks import Row
from distavg.ranks.meter import Meter

UNSEEN_CRC = -(2**32)


@dataclass
class BucketMemory:
    """One bucket's memory."""

    host: memoryview  # For the results.
    verbatim: memoryview
    sums: Array
    # For each row and range, the greatest CRC seen and the negated least. All-reduced with MAX.
    crcs: Any


class _Terms(NamedTuple):
    """This rank's share of some rows."""

    uses: dict[int, list[tuple[int, float]]]  # By source: row and weight.
    places: list[list[int]]  # By row: where its sources are in `uses`.
    divisors: list[float]
    are_alike: bool  # Whether all rows have the same sources.


def _terms(rows: tuple[Row, ...], mine: frozenset[int]) -> _Terms:
    sources = sorted({source for row in rows for source in row.coefficients} & mine)
    are_alike = all(row.coefficients.keys() == rows[0].coefficients.keys() for row in rows)
    terms = _Terms({source: [] for source in sources}, [], [], are_alike)
    for number, row in enumerate(rows):
        # Equal shares are added as they are and divided once, which is faster and rounds less.
        is_mean = row.sums_to_one and not row.of_updates and len(set(row.coefficients.values())) == 1
        terms.divisors.append(len(row.coefficients) if is_mean else 1)
        terms.places.append([place for place, source in enumerate(sources) if source in row.coefficients])
        for place in terms.places[-1]:
            weight = 1.0 if is_mean else row.coefficients[sources[place]]
            terms.uses[sources[place]].append((number, weight))
    return terms


class Summer:
    def __init__(
        self,
        arrays: Arrays,
        reader: Callable[[int], SourceReader],
        mine: list[int],
        sampler: Sampler,
        meter: Meter,
        ahead: int,
        products: Products,
    ) -> None:
        self._arrays, self._reader, self._sampler = arrays, reader, sampler
        self._meter, self._ahead = meter, ahead
        self._products = products
        self._terms = cache(lambda rows: _terms(rows, frozenset(mine)))
        self.differing: dict[str, None] = {}  # The watched tensors that are not the same in all.

    def _totals(self, piece: Piece, space: BucketMemory) -> list[Array]:
        return [self._arrays.view(space.sums, at, piece.count, piece.recipe.sum) for at in piece.sums_at]

    def _accumulators(self, piece: Piece, space: BucketMemory, terms: _Terms) -> list[Accumulator]:
        totals, count, dtype = self._totals(piece, space), piece.count, piece.recipe.sum
        blocks: list[Array | None] = [None] * len(totals)
        if totals and len(terms.uses) >= BLOCK:
            room = self._arrays.scratch("blocks", len(totals) * count, dtype)
            blocks = [room[row * count : (row + 1) * count] for row in range(len(totals))]
        return [Accumulator(self._arrays, *pair, dtype) for pair in zip(totals, blocks, strict=True)]

    def _crcs(self, piece: Piece, space: BucketMemory, row: int) -> Any:
        start = piece.crcs_at + row * len(piece.ranges)
        return space.crcs[:, start : start + len(piece.ranges)]

    def add_up(self, piece: Piece, space: BucketMemory) -> None:
        arrays, recipe, terms = self._arrays, piece.recipe, self._terms(piece.recipe.rows)
        size, sample_spans = piece.count * SIZES[recipe.read], self._sampler.sample_spans(piece)
        sums, seen = self._accumulators(piece, space, terms), array("I")
        # Bytes that may go out unchanged are read straight to where they will be needed.
        kept = {source: space.verbatim[at : at + size] for source, at in piece.verbatim_at.items()}
        sources = ((self._reader(source), kept.get(source)) for source in terms.uses)
        all_differ = False
        for (source, uses), reading in zip(
            terms.uses.items(), read_piece(piece, sources, arrays, self._ahead), strict=True
        ):
            if not all_differ:
                crcs = reading.crcs()
                all_differ = terms.are_alike and bool(seen) and all(map(operator.ne, crcs, seen))
            seen.extend(crcs)  # Once each range is known to differ, further CRCs could tell no more.
            for task, start, end in sample_spans:
                self._sampler.take(source, task, reading.data[start:end], piece, arrays)
            if sums:
                row, weight = uses[0]
                values = arrays.widen(reading.data, recipe.read, recipe.sum, sums[row].place_for(weight))
                for row, weight in uses:
                    sums[row].add(values, weight)
            self._meter.advance(size)
        for accumulator, row_of_sum in zip(sums, recipe.rows, strict=False):
            if row_of_sum.of_updates:
                accumulator.add(arrays.widen(self._products.of(piece, row_of_sum), recipe.sum, recipe.sum), 1)
                self._meter.advance()
            accumulator.finish()
        table = np.array(seen, np.int64).reshape(-1, len(piece.ranges))
        for row, places in enumerate(terms.places):
            if places:
                own = table if len(places) == len(table) else table[places]
                self._crcs(piece, space, row)[:] = own.max(0), -own.min(0)

    def finish(self, piece: Piece, space: BucketMemory) -> None:
        recipe, totals = piece.recipe, self._totals(piece, space)
        for number, row in enumerate(recipe.rows):
            greatest, negated_least = self._crcs(piece, space, number).tolist()
            are_equal = [a == -b for a, b in zip(greatest, negated_least, strict=True)]
            if recipe.rule is Rule.AVERAGE:
                spans = list(_spans(piece, are_equal)) if row.keeps_equal else []
                self._finish_average(piece, space, number, totals[number], spans)
            elif not all(are_equal):
                names = [
                    tensor.task.name
                    for tensor, equal in zip(piece.ranges, are_equal, strict=True)
                    if not equal
                ]
                if recipe.rule is Rule.REQUIRE:
                    raise quantized_error(names[0])
                self.differing |= dict.fromkeys(names)

    def _finish_average(
        self, piece: Piece, space: BucketMemory, number: int, total: Array, equal_spans: list[tuple[int, int]]
    ) -> None:
        """Divide, check and cast. Where all sources have the same bytes, those are the result."""
        arrays, recipe, row = self._arrays, piece.recipe, piece.recipe.rows[number]
        size = SIZES[recipe.read]
        verbatim = space.verbatim[piece.verbatim_at[row.verbatim_source] :]
        out = space.host[piece.results_at[number] :][: piece.count * SIZES[recipe.write]]
        is_cast = recipe.read != recipe.write
        if is_cast or equal_spans != [(0, piece.count)]:
            if (divisor := self._terms(recipe.rows).divisors[number]) != 1:
                arrays.divide(total, divisor)
            for start, end in equal_spans:
                if is_cast:
                    total[start:end] = arrays.widen(
                        verbatim[start * size : end * size], recipe.read, recipe.sum
                    )
                else:  # It is overwritten below, and must not look like an overflow until then.
                    total[start:end] = 0
            self._check(piece, row, total)
            arrays.narrow(total, out, recipe.write)
        if not is_cast:
            for start, end in equal_spans:
                out[start * size : end * size] = verbatim[start * size : end * size]

    def _check(self, piece: Piece, row: Row, total: Array) -> None:
        least, greatest = self._arrays.extremes(total)
        limit = DTYPES[piece.recipe.write].limit or math.inf
        if not -limit < least <= greatest < limit:
            mend(piece, row, total, self._arrays, self._reader)
        if piece.recipe.variance:
            check_variance(piece, self._arrays.to_numpy(total))


def _spans(piece: Piece, flags: list[bool]) -> Iterator[tuple[int, int]]:
    """From where to where the flagged ranges lie in the piece, adjoining ones as one."""
    start = None
    for tensor, flag in zip(piece.ranges, flags, strict=True):
        if flag and start is None:
            start = tensor.at
        elif not flag and start is not None:
            yield start, tensor.at
            start = None
    if start is not None:
        yield start, piece.count
