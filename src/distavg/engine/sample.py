"""A small fixed sample of the weights, which tells how far the checkpoints lie apart."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from distavg.engine import arrays as backends
from distavg.engine.arrays.base import Arrays
from distavg.engine.buckets import Piece, TensorRange
from distavg.engine.reading import read_piece
from distavg.engine.source_reader import SourceReaders
from distavg.errors import listing
from distavg.formats.dtypes import SIZES
from distavg.planning.rules import Rule
from distavg.planning.tasks import Task

_TENSORS = 12
_NUMBERS = 256
_FEWEST_NUMBERS = 64
_AHEAD = 16
_UNRELATED = 0.25  # Independent initialisations correlate at 0, give or take 1 / sqrt(_NUMBERS).

Samples = dict[int, dict[int, Any]]  # By source, then by number: the shards of a tensor share its name.


class Likeness(NamedTuple):
    reference: int
    correlations: dict[int, list[float]]  # By source: with the reference, in each sampled tensor.


class Sampler:
    """Takes its numbers from the pieces as they pass, so an average reads nothing for it."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        averaged = [
            task for task in tasks if task.recipe.rule is Rule.AVERAGE and task.count and not task.computed
        ]
        # A cast is an average of one, such as the base's, and tells nothing.
        averaged = [
            task for task in averaged if any(len(row.coefficients) > 1 for row in task.recipe.rows)
        ] or averaged
        matrices = [task for task in averaged if len(task.shape) > 1 and task.count >= _FEWEST_NUMBERS]
        self._has_matrices = bool(matrices)
        chosen = matrices or averaged
        self.tasks = chosen[:: -(-len(chosen) // _TENSORS) or 1]
        self.reference = self.tasks[0].recipe.rows[0].verbatim_source if self.tasks else 0
        # From the middle: the first rows of an embedding tend to be padding.
        self._starts = {id(task): max(0, task.count - _NUMBERS) // 4 * 2 for task in self.tasks}
        self._numbers = {id(task): number for number, task in enumerate(self.tasks)}
        self.samples: Samples = {}

    def _pieces(self) -> list[Piece]:
        """The sample alone."""
        ranges = [
            TensorRange(task, self._starts[id(task)], min(_NUMBERS, task.count), 0) for task in self.tasks
        ]
        return [Piece(tensor.task.recipe, [tensor], tensor.count) for tensor in ranges]

    def sample_spans(self, piece: Piece) -> list[tuple[Task, int, int]]:
        """Where in the piece's bytes the sample lies."""
        size, sample_spans = SIZES[piece.recipe.read], []
        for task, first, count, at, _ in piece.ranges:
            skip = self._starts.get(id(task), -1) - first
            if 0 <= skip < count:
                sample_spans.append((task, (at + skip) * size, (at + min(count, skip + _NUMBERS)) * size))
        return sample_spans

    def take(self, source: int, task: Task, data: memoryview, piece: Piece, arrays: Arrays) -> None:
        values = arrays.to_numpy(arrays.widen(data, piece.recipe.read, piece.recipe.sum))
        self.samples.setdefault(source, {})[self._numbers[id(task)]] = values.astype(np.float32)

    def read_alone(self, readers: SourceReaders) -> None:
        """Read the sample that an average would take in passing, and nothing else."""
        pieces = self._pieces()
        arrays = backends.choose(self.tasks, "cpu", _NUMBERS * SIZES["float64"])
        readers.probe(range(len(readers.paths)), self.tasks)
        with readers, arrays.piece():
            for piece in pieces:
                sources = list(piece.recipe.rows[0].coefficients)
                reads = read_piece(piece, ((readers.get(source), None) for source in sources), arrays, _AHEAD)
                for source, reading in zip(sources, reads, strict=True):
                    self.take(source, piece.ranges[0].task, reading.data, piece, arrays)

    def likeness(self, samples: Samples) -> Likeness:
        """Vectors tell nothing, since a norm's weights are nearly constant."""
        found: dict[int, list[float]] = {source: [] for source in samples}
        for ours, theirs in _beside(samples, self.reference) if self._has_matrices else ():
            ours, theirs = ours - ours.mean(), theirs - theirs.mean(1, keepdims=True)
            with np.errstate(all="ignore"):
                product = (theirs * ours).sum(1) / np.sqrt((theirs**2).sum(1) * (ours**2).sum())
            for source, value in zip(samples, np.nan_to_num(product, nan=1, posinf=1, neginf=1), strict=True):
                found[source].append(float(value))
        return Likeness(self.reference, found)


def _beside(samples: Samples, reference: int) -> Iterator[tuple[Any, Any]]:
    """For each sampled tensor: the reference's numbers, and a row for each source."""
    for number, taken in sorted(samples.get(reference, {}).items()):
        ours = np.nan_to_num(taken, posinf=0, neginf=0).astype(np.float64)
        theirs = [of_source.get(number, ours) for of_source in samples.values()]
        yield ours, np.nan_to_num(np.array(theirs, np.float64), posinf=0, neginf=0)


def distances(samples: Samples, reference: int) -> dict[int, float]:
    """By source: |x - reference| / |reference|."""
    squares, norm = np.zeros(len(samples)), 0.0
    for ours, theirs in _beside(samples, reference):
        squares += ((theirs - ours) ** 2).sum(1)
        norm += (ours**2).sum()
    with np.errstate(all="ignore"):
        relative = np.nan_to_num(np.sqrt(squares / norm), posinf=0)
    return dict(zip(samples, relative.tolist(), strict=True)) if reference in samples else {}


def notices(likenesses: Sequence[Likeness], paths: Sequence[str]) -> list[str]:
    """Each likeness is of other tensors. The median over all of them counts."""
    unrelated = []
    for source, path in enumerate(paths):
        values = sorted(value for likeness in likenesses for value in likeness.correlations.get(source, ()))
        if values and values[(len(values) - 1) // 2] < _UNRELATED:
            unrelated.append(path)
    if not unrelated:
        return []
    reference = paths[likenesses[0].reference]
    return [
        f"The weights of {listing(unrelated, 3)} look unrelated to those of {reference}. "
        "If these come from different initialisations, their average will load but will not work."
    ]
