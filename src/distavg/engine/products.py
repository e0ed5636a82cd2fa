"""Compute tensors from LoRA factors. Those of a few layers are in memory at a time, and no whole product."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from distavg import storage
from distavg.engine import strided
from distavg.engine.arrays.numpy_arrays import NumpyArrays
from distavg.engine.buckets import Piece, TensorRange
from distavg.engine.source_reader import SourceReader
from distavg.errors import NotFiniteError
from distavg.formats.blocks import Stored, byte_size, row_major
from distavg.planning.tasks import Row
from distavg.planning.updates import Computed, Scale, Update

Readers = Callable[[int], SourceReader]
_LAYERS_KEPT = 3
_NOISE = 1e-9  # A singular value that is so much smaller than the factors is rounding.


class Pair(NamedTuple):
    """The matrix up @ down."""

    up: Any
    down: Any


class Products:
    """This rank's terms of the computed tensors. Where those are no sum of the ranks', the first has all."""

    def __init__(self, reader: Readers, mine: Collection[int], is_first: bool) -> None:
        self._reader, self._mine, self._is_first = reader, frozenset(mine), is_first
        self._kept: OrderedDict[Update, tuple[threading.Lock, dict[Row, Pair | None]]] = OrderedDict()
        self._lock = threading.Lock()

    def of(self, piece: Piece, row: Row) -> memoryview:
        """What a row adds to a piece, in the sum's dtype."""
        values = np.empty(piece.count, piece.recipe.sum)
        for wanted in piece.ranges:
            computed, out = wanted.task.computed, values[wanted.at : wanted.at + wanted.count]
            assert computed
            if pair := self._pair(computed, row, piece.recipe.sum):
                _fill(out, wanted, computed, pair)
            else:
                out[...] = -0.0  # To add it changes nothing.
        return values.data.cast("B")

    def _pair(self, computed: Computed, row: Row, dtype: str) -> Pair | None:
        with self._lock:
            lock, by_row = self._kept.setdefault(computed.update, (threading.Lock(), {}))
            self._kept.move_to_end(computed.update)
            if len(self._kept) > _LAYERS_KEPT:
                self._kept.popitem(last=False)
        with lock:
            if row not in by_row:
                by_row[row] = self._compute(computed, row.of_updates, dtype)
            return by_row[row]

    def _compute(self, computed: Computed, coefficients: Mapping[int, float], dtype: str) -> Pair | None:
        update = computed.update
        is_stacked = update.is_stacked(coefficients)
        sources = [source for source in coefficients if source in update.factors]
        own = [source for source in sources if (source in self._mine if is_stacked else self._is_first)]
        if not own:
            return None
        unit = _scale(computed.scale, lambda: self._reader(computed.reference))
        if update.averages_factors:
            return _of_mean_factors(update, coefficients, self._reader, dtype)
        weights = {source: coefficients[source] / unit for source in sources}
        if is_stacked:
            if computed.part not in ("up", "down"):  # A product needs no room for the other ranks' factors.
                weights = {source: weights[source] for source in own}
            return _stacked(update, weights, own, self._reader, dtype)
        up, down = _reduced(_stacked(update, weights, own, self._reader, "float64"), update, len(own))
        return Pair(up.astype(dtype), down.astype(dtype))


def _fill(out: Any, wanted: TensorRange, computed: Computed, pair: Pair) -> None:
    task, shape = wanted.task, computed.shape
    origin = task.origin or (0,) * len(shape)
    box = tuple(slice(start, start + size) for start, size in zip(origin, task.shape, strict=True))
    if computed.part in ("up", "down"):
        factor, axis = (pair.up, 1) if computed.part == "up" else (pair.down, 0)
        if lacking := shape[axis] - factor.shape[axis]:
            factor = np.pad(factor, [(0, lacking * (axis == 0)), (0, lacking * (axis == 1))])
        out[...] = factor.reshape(shape)[box].reshape(-1)[wanted.start : wanted.start + wanted.count]
        return
    left, right = pair if computed.part == "product" else (pair.down.T, pair.up.T)
    left, rank = left[box[0]], len(right)
    right = right.reshape(rank, *shape[1:])[(slice(None), *box[1:])].reshape(rank, -1)
    columns = right.shape[1]
    first, skip = divmod(wanted.start, columns)
    rows = left[first : -(-(wanted.start + wanted.count) // columns)]
    if len(rows) * columns == wanted.count:
        np.matmul(rows, right, out=out.reshape(len(rows), columns))
    else:
        out[...] = (rows @ right).reshape(-1)[skip : skip + wanted.count]


def _read(source: SourceReader, stored: Stored, name: str) -> Any:
    """A whole tensor, in float64."""
    data = memoryview(bytearray(byte_size(stored)))
    strided.read_range(stored, row_major(stored.shape), 0, data, source, None)
    values = NumpyArrays(0).widen(data, stored.dtype, "float64", np.empty(math.prod(stored.shape)))
    if not np.isfinite(values).all():
        source.check_unchanged()
        raise NotFiniteError(
            f"{source.path}: {name} holds a NaN or an infinity. Did the run diverge? "
            "Leave that checkpoint out."
        )
    return values


def _scale(scale: Scale, source: Callable[[], SourceReader]) -> float:
    if scale.alpha is None:
        return scale.value
    (alpha,) = _read(source(), scale.alpha, "an alpha")
    return float(alpha / scale.rank) or 1.0  # kohya takes an alpha of 0 for the rank.


def _term(update: Update, number: int, reader: Readers) -> tuple[Pair, float]:
    """One source's factors as matrices, and their scale."""
    factors, source, name = update.factors[number], reader(number), f"the LoRA of {update.name!r}"
    up = _read(source, factors.up, name).reshape(-1, factors.rank)
    down = _read(source, factors.down, name) if factors.down else np.ones(1)
    return Pair(up, down.reshape(factors.rank, -1)), _scale(factors.scale, lambda: source)


def _stacked(
    update: Update, weights: Mapping[int, float], own: list[int], reader: Readers, dtype: str
) -> Pair:
    """[w₁s₁B₁ … wₙsₙBₙ] and [A₁; …; Aₙ], whose product is Σ wₖsₖBₖAₖ. Sources that are not `own` stay 0."""
    places, rank = {}, 0
    for source in weights:
        places[source] = slice(rank, rank + update.factors[source].rank)
        rank = places[source].stop
    rows, columns = update.shape
    stack = Pair(np.zeros((rows, rank), dtype), np.zeros((rank, columns), dtype))

    def place(source: int) -> None:
        (up, down), scale = _term(update, source, reader)
        stack.up[:, places[source]], stack.down[places[source]] = up * (weights[source] * scale), down

    storage.each(place, own, reader(own[0]).path)
    return stack


def _of_mean_factors(update: Update, coefficients: Mapping[int, float], reader: Readers, dtype: str) -> Pair:
    up, down, mean_scale = 0.0, 0.0, 0.0
    for source, coefficient in coefficients.items():
        term, scale = _term(update, source, reader)
        up, down = up + coefficient * term.up, down + coefficient * term.down
        mean_scale += coefficient * scale
    return Pair(np.asarray(up * mean_scale, dtype), np.asarray(down, dtype))


def _reduced(stack: Pair, update: Update, count: int) -> Pair:
    """The closest product of the update's rank, from the `count` sources' stacked factors."""
    (up, down), rank, (rows, columns) = stack, update.rank or 0, update.shape
    if len(down) % count == 0 and len(down) <= rank * count:
        downs = down.reshape(count, -1, columns)
        if (downs == downs[0]).all():  # It is frozen, and stays as it is. So does an up factor that is too.
            return Pair(up.reshape(rows, count, -1).sum(1), downs[0])
    if rank >= min(rows, columns):
        return Pair(up @ down, np.eye(columns)) if columns <= rows else Pair(np.eye(rows), up @ down)
    left, right = _root(up), _root(down.T)
    u, values, vt = np.linalg.svd(left @ right.T, full_matrices=False)
    is_signal = values[:rank] > _NOISE * np.linalg.norm(left) * np.linalg.norm(right)
    inverse_roots = np.where(is_signal, values[:rank], np.inf) ** -0.5
    return Pair(up @ (right.T @ vt[:rank].T * inverse_roots), (u[:, :rank] * inverse_roots).T @ left @ down)


def _root(factor: Any) -> Any:
    """A small R with factor = QR, for some Q with orthonormal columns, which is never formed.

    The product of two factors has the singular values of R₁R₂ᵀ. In float64, the Gram matrix gives them to
    more digits than float32 has, and several times as fast as a QR decomposition does.
    """
    if len(factor) <= factor.shape[1]:
        return factor
    values, vectors = np.linalg.eigh(factor.T @ factor)
    return np.sqrt(values.clip(0))[:, None] * vectors.T


def relative_error(
    updates: list[Update], coefficients: Mapping[int, float], reader: Readers, tick: Callable[[], None]
) -> float:
    """How much the updates lose by their ranks, all together, in the Frobenius norm."""
    lost = total = 0.0
    for update in updates:
        if weights := {source: value for source, value in coefficients.items() if source in update.factors}:
            up, down = _stacked(update, weights, list(weights), reader, "float64")
            squares = np.linalg.svd(_root(up) @ _root(down.T).T, compute_uv=False) ** 2
            total += squares.sum()
            lost += 0 if update.rank is None else squares[update.rank :].sum()
        tick()
    return math.sqrt(lost / total) if total else 0.0
