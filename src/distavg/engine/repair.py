"""A sum that is not finite, or does not fit: read the piece again, and mend it or name the cause."""

import bisect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from distavg.engine.arrays import Array, Arrays
from distavg.engine.buckets import Piece
from distavg.engine.reading import read_piece
from distavg.engine.sources import Source
from distavg.errors import InputError
from distavg.formats.dtypes import DTYPES, SIZES
from distavg.planning.tasks import Row


def _name_at(piece: Piece, index: int) -> str:
    return piece.parts[bisect.bisect([part.at for part in piece.parts], index) - 1].task.name


def repair(piece: Piece, row: Row, total: Array, arrays: Arrays, source: Callable[[int], Source]) -> None:
    """What all inputs share is kept, such as a mask's -inf. What only overflowed is summed in float64."""
    recipe = piece.recipe
    limit = DTYPES[recipe.write].limit or math.inf
    result = arrays.to_numpy(total).astype(np.float64)
    where = np.flatnonzero(~(np.abs(result) < limit))
    buffer = arrays.staging[: piece.count * SIZES[recipe.read]]
    sources = [source(number) for number in row.coefficients]
    exact, shared = np.zeros(len(where)), np.ones(len(where), bool)
    blamed = np.full(len(where), -1)  # For each number, the first source in which it is not finite.
    first = culprit = np.zeros(len(where))
    reads = read_piece(piece, ((each, buffer) for each in sources), arrays)
    for place, (coefficient, _) in enumerate(zip(row.coefficients.values(), reads, strict=True)):
        values = arrays.to_numpy(arrays.widen(buffer, recipe.read, recipe.sum))[where].astype(np.float64)
        first = first if place else values
        shared &= (values == first) | (np.isnan(values) & np.isnan(first))
        new = ~np.isfinite(values) & (blamed < 0)
        blamed[new], culprit = place, np.where(new, values, culprit)
        exact += coefficient * values
    for index in np.flatnonzero(~shared & (blamed >= 0))[:1]:
        sources[blamed[index]].check_unchanged()
        raise InputError(
            f"{sources[blamed[index]].path}: {_name_at(piece, where[index])!r} holds "
            f"{'a NaN' if np.isnan(culprit[index]) else 'an infinity'} that the other checkpoints do not "
            "share. Did the run diverge? Leave that checkpoint out."
        )
    mended = np.where(shared & ((blamed >= 0) | row.sums_to_one), first, exact)
    mended[np.isnan(mended) & (blamed >= 0)] = np.nan  # One that no rounding can turn into a number.
    has_infinity = recipe.write.endswith(("16", "32", "64", "e5m2"))
    unfit = np.where(blamed >= 0, np.isinf(mended) & (not has_infinity), ~(np.abs(mended) < limit))
    for index in np.flatnonzero(unfit)[:1]:
        raise InputError(
            f"{_name_at(piece, where[index])!r} comes to {mended[index]:.6g}, which overflows "
            f"{recipe.write}. Choose a wider --dtype."
        )
    result[where] = mended
    total[...] = arrays.widen(result.astype(recipe.sum).data.cast("B"), recipe.sum, recipe.sum)


def check_variance(piece: Piece, values: Any) -> None:
    for index in np.flatnonzero(values < 0)[:1]:
        raise InputError(
            f"With these negative coefficients, {_name_at(piece, index)!r} comes to {values[index]:.3g}, "
            "and a variance cannot be negative. Pass --exclude '*running_var' to keep the reference's."
        )
