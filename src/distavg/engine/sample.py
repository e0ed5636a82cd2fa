"""A small fixed sample of the weights, which tells how far the checkpoints lie apart."""

from collections.abc import Sequence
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
_UNRELATED = 0.25  # Independent initialisations correlate at 0, give or take 1 / sqrt(_NUMBERS).

Samples = dict[int, dict[int, Any]]  # By source, then by number: the shards of a tensor share its name.


class Distance(NamedTuple):
    relative: float  # |x - reference| / |reference|
    correlation: float  # The median over the sampled tensors.


class Sampler:
    """Takes its numbers from the pieces as they pass, so an average reads nothing for it."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        averaged = [task for task in tasks if task.recipe.rule is Rule.AVERAGE and task.count]
        # A cast is an average of one, such as the base's, and tells nothing.
        averaged = [
            task for task in averaged if any(len(row.coefficients) > 1 for row in task.recipe.rows)
        ] or averaged
        matrices = [task for task in averaged if len(task.shape) > 1 and task.count >= _FEWEST_NUMBERS]
        self.is_telling = bool(matrices)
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
        sampled = [piece.ranges[0].task._replace(count=piece.count) for piece in pieces]
        arrays = backends.choose(sampled, "cpu", 4096, 32768)
        with readers, arrays.piece():
            for piece in pieces:
                sources = list(piece.recipe.rows[0].coefficients)
                buffer = arrays.staging[: piece.count * SIZES[piece.recipe.read]]
                reads = read_piece(piece, ((readers.get(source), buffer) for source in sources), arrays, 16)
                for source, _ in zip(sources, reads, strict=True):
                    self.take(source, piece.ranges[0].task, buffer, piece, arrays)


def distances(samples: Samples, reference: int) -> dict[int, Distance]:
    numbers = sorted(samples.get(reference, ()))
    sources = sorted(samples) if numbers else []
    squares, norm, correlations = np.zeros(len(sources)), 0.0, []
    with np.errstate(all="ignore"):
        for number in numbers:
            ours = np.nan_to_num(samples[reference][number], posinf=0, neginf=0).astype(np.float64)
            theirs = np.nan_to_num([samples[s].get(number, ours) for s in sources], posinf=0, neginf=0)
            squares += ((theirs - ours) ** 2).sum(1)
            norm += (ours**2).sum()
            ours, theirs = ours - ours.mean(), theirs - theirs.mean(1, keepdims=True)
            product = (theirs * ours).sum(1) / np.sqrt((theirs**2).sum(1) * (ours**2).sum())
            correlations.append(np.nan_to_num(product, nan=1, posinf=1, neginf=1))
        relative = np.nan_to_num(np.sqrt(squares / norm), posinf=0)
    middles = np.sort(correlations, 0)[(len(numbers) - 1) // 2] if numbers else []
    return {s: Distance(float(r), float(m)) for s, r, m in zip(sources, relative, middles, strict=True)}


def notices(found: dict[int, Distance], paths: Sequence[str], reference: int) -> list[str]:
    unrelated = [paths[source] for source, distance in found.items() if distance.correlation < _UNRELATED]
    if not unrelated:
        return []
    return [
        f"The weights of {listing(unrelated, 3)} look unrelated to those of {paths[reference]}. "
        "If these come from different initialisations, their average will load but will not work."
    ]
