"""A sum that is not finite or does not fit its dtype: read the piece again, and mend it or name the cause."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from distavg.engine.arrays.base import Array, Arrays
from distavg.engine.buckets import Piece
from distavg.engine.reading import read_piece
from distavg.engine.source_reader import SourceReader
from distavg.errors import Advice, InputError, NotFiniteError
from distavg.formats.dtypes import DTYPES
from distavg.planning.tasks import Row

_NONE = -1


@dataclass
class _Suspects:
    """What the sources hold where the sum is out of range. Each array has a value for each place."""

    places: Any  # In the piece.
    exact_sum: Any  # In float64.
    first_value: Any  # The first source's.
    is_shared: Any  # Whether all sources have that value.
    culprit: Any  # The first source whose value is not finite, or _NONE.
    culprits_value: Any


def mend(piece: Piece, row: Row, total: Array, arrays: Arrays, reader: Callable[[int], SourceReader]) -> None:
    """What all inputs share is kept, such as a mask's -inf. What only overflowed is summed in float64."""
    recipe = piece.recipe
    limit = DTYPES[recipe.write].limit or math.inf
    result = arrays.to_numpy(total).astype(np.float64)
    places = np.flatnonzero(~(np.abs(result) < limit))
    if row.of_updates:
        raise _overflow(piece, places[0], result[places[0]])
    result[places] = 0 if recipe.has_padding else _mended(piece, row, places, limit, arrays, reader)
    total[...] = arrays.widen(result.astype(recipe.sum).data.cast("B"), recipe.sum, recipe.sum)


def _mended(
    piece: Piece, row: Row, places: Any, limit: float, arrays: Arrays, reader: Callable[[int], SourceReader]
) -> Any:
    recipe, suspects = piece.recipe, _read_again(piece, row, places, arrays, reader)
    was_finite = suspects.culprit == _NONE
    if (index := _first(~was_finite & ~suspects.is_shared)) is not None:
        source = reader(int(suspects.culprit[index]))
        source.check_unchanged()
        what = "a NaN" if np.isnan(suspects.culprits_value[index]) else "an infinity"
        raise NotFiniteError(
            f"{source.path}: {_name_at(piece, suspects.places[index])!r} holds {what} that the other "
            "checkpoints do not share. Did the run diverge? Leave that checkpoint out."
        )
    is_kept = suspects.is_shared if row.keeps_equal else ~was_finite
    mended = np.where(is_kept, suspects.first_value, suspects.exact_sum)
    # A NaN becomes the usual one, which no rounding can turn into a number.
    mended[np.isnan(mended) & ~was_finite] = np.nan
    overflows = was_finite & ~(np.abs(mended) < limit)
    if not DTYPES[recipe.write].has_infinity:
        overflows |= np.isinf(mended)
    if (index := _first(overflows)) is not None:
        raise _overflow(piece, suspects.places[index], mended[index])
    return mended


def _overflow(piece: Piece, place: int, value: float) -> InputError:
    return InputError(
        f"{_name_at(piece, place)!r} comes to {value:.6g}, which overflows {piece.recipe.write}. "
        "Choose a wider --dtype."
    )


def _read_again(
    piece: Piece, row: Row, places: Any, arrays: Arrays, reader: Callable[[int], SourceReader]
) -> _Suspects:
    recipe, count = piece.recipe, len(places)
    suspects = _Suspects(
        places, np.zeros(count), None, np.ones(count, bool), np.full(count, _NONE), np.zeros(count)
    )
    reads = read_piece(piece, ((reader(source), None) for source in row.coefficients), arrays)
    for (source, coefficient), reading in zip(row.coefficients.items(), reads, strict=True):
        piece_values = arrays.to_numpy(arrays.widen(reading.data, recipe.read, recipe.sum))
        values = piece_values[places].astype(np.float64)
        if suspects.first_value is None:
            suspects.first_value = values
        suspects.exact_sum += coefficient * values
        are_both_nan = np.isnan(values) & np.isnan(suspects.first_value)
        suspects.is_shared &= (values == suspects.first_value) | are_both_nan
        is_first_culprit = ~np.isfinite(values) & (suspects.culprit == _NONE)
        suspects.culprit[is_first_culprit] = source
        suspects.culprits_value[is_first_culprit] = values[is_first_culprit]
    return suspects


def check_variance(piece: Piece, values: Any) -> None:
    if (index := _first(values < 0)) is not None:
        keep = Advice.use(exclude=f"*{piece.recipe.variance}")
        raise InputError(
            f"With these negative coefficients, {_name_at(piece, index)!r} comes to {values[index]:.3g}, "
            "and a variance cannot be negative. "
            f"Pass {keep} to keep the reference's.",
            advice=[keep],
        )


def _first(flags: Any) -> int | None:
    return int(flags.argmax()) if flags.any() else None


def _name_at(piece: Piece, place: int) -> str:
    return piece.ranges[bisect.bisect([tensor.at for tensor in piece.ranges], place) - 1].task.name
