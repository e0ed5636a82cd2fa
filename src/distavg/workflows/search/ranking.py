"""Score candidates one after another, and know which is the best so far."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from distavg.discovery.candidates import Candidate
from distavg.errors import EvaluationError, InputError
from distavg.workflows.search.candidates import Average, Averages

Goal = Literal["min", "max"]


class Scored(NamedTuple):
    average: Average
    score: float


@dataclass
class Ranking:
    """A score that is not finite loses to every other."""

    goal: Goal
    score_of: Callable[[Average], float]
    on_winner: Callable[[], None] = lambda: None  # The one that was scored last is the best so far.
    scored: list[Scored] = field(default_factory=list)
    _winner: int | None = None
    _numbers: dict[Hashable, int] = field(default_factory=dict)

    def add(self, average: Average, wins_ties: bool = False) -> int:
        """Returns its place in `scored`. An average that is there already is not scored again."""
        identity = _identity(average)
        if identity not in self._numbers:
            self.scored.append(Scored(average, self.score_of(average)))
            number = self._numbers[identity] = len(self.scored) - 1
            loss, least = self.loss(number), math.inf if self._winner is None else self.loss(self._winner)
            if loss < least or (wins_ties and loss == least < math.inf):
                self._winner = number
                self.on_winner()
        return self._numbers[identity]

    def loss(self, number: int) -> float:
        """The score, turned so that lower is better."""
        score = self.scored[number].score
        if not math.isfinite(score):
            return math.inf
        return score if self.goal == "min" else -score

    @property
    def winner(self) -> int:
        if self._winner is None:
            raise InputError("Every candidate scored NaN or an infinity, so there is no winner.")
        return self._winner


def as_score(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise EvaluationError(f"evaluate must return one number, and returned {value!r:.200}.") from None


def _identity(average: Average) -> Hashable:
    sources, (choice,) = average.selection.sources, average.selection.choices
    rows = (choice.coefficients, *choice.overrides)
    shares = (tuple((sources[source].file.path, share) for source, share in row.items()) for row in rows)
    return sources[choice.reference].file.path, *shares


def add_greedy_soup(ranking: Ranking, averages: Averages, checkpoints: list[Candidate]) -> list[Candidate]:
    """After Wortsman et al. (arXiv 2203.05482). Returns its checkpoints, in the order that they went in."""
    losses = {checkpoint: ranking.loss(ranking.add(averages.alone(checkpoint))) for checkpoint in checkpoints}
    best_first = sorted((c for c in checkpoints if losses[c] < math.inf), key=losses.__getitem__)
    soup, least = best_first[:1], min(losses.values())
    for checkpoint in best_first[1:]:
        name = f"soup of {len(soup)} + {averages.alone(checkpoint).name}"
        loss = ranking.loss(ranking.add(averages.mean_of([*soup, checkpoint], name), wins_ties=True))
        if loss <= least:
            soup, least = [*soup, checkpoint], loss
    return soup
