"""`greedy_soup`: a greedy search whose candidates are state dicts."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import torch

from distavg.errors import MismatchError, NotFiniteError, listing
from distavg.frameworks import transformers
from distavg.options import Inputs, ModelOptions, Options
from distavg.planning.template import Scope
from distavg.run import start
from distavg.workflows import in_memory
from distavg.workflows.search.candidates import Average, Averages, check_greedy
from distavg.workflows.search.ranking import Ranking, add_greedy_soup, as_score

if TYPE_CHECKING:
    from typing_extensions import Unpack

StateDict = dict[str, Any]


@dataclass(frozen=True)
class Soup:
    checkpoints: list[str]  # In the order in which they went in, the best first.
    state_dict: StateDict
    score: float


def greedy_soup(
    inputs: Inputs,
    evaluate: Callable[[StateDict], float],
    *,
    only: str | None = None,
    **given: "Unpack[ModelOptions]",
) -> Soup:
    """Try the checkpoints from best to worst, and keep each that does not lower the soup's score.

    `evaluate` scores a state dict of the plain model; higher is better, and NaN is worst.
    """
    options = in_memory.for_memory(cast(Options, {**given, "only": only}))
    check_greedy(options)
    averages = Averages(inputs, options, for_a_model=True)
    checkpoints = averages.selected()
    reference = checkpoints[-1].file
    ties = _Ties(averages.catalog.index(reference).configs.get(transformers.CONFIG), reference.path)

    def read(average: Average) -> tuple[StateDict, list[str]]:
        with start(options, catalog=averages.catalog) as run:
            state_dict, notices = in_memory.to_objects(run, average.selection, Scope.MAIN_SECTION)
        return ties.completed(state_dict), notices

    def score_of(average: Average) -> float:
        try:
            state_dict, _ = read(average)
        except NotFiniteError:
            return math.nan
        return as_score(evaluate(state_dict))

    ranking = Ranking("max", score_of)
    soup = add_greedy_soup(ranking, averages, checkpoints)
    winner = ranking.scored[ranking.winner]
    state_dict, notices = read(winner.average)
    in_memory.warn(list(dict.fromkeys(averages.notices + notices)))
    return Soup([checkpoint.file.path for checkpoint in soup], state_dict, winner.score)


class _Ties:
    """A folder of transformers has a tied tensor under one name, and `load_state_dict` wants all."""

    def __init__(self, config: Any, path: str) -> None:
        self._path = path
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            model = transformers.empty_model(config)
            self._live: StateDict = model.state_dict(keep_vars=True) if model else {}
            self._renamed = transformers.saved_names(model) - self._live.keys() if model else set()

    def completed(self, saved: StateDict) -> StateDict:
        if renamed := [name for name in saved if name in self._renamed]:
            raise MismatchError(
                f"{self._path} has {listing(renamed, 3)}, which its model lacks. {transformers.RENAMED}"
            )
        by_tie = {id(tensor): saved[name] for name, tensor in self._live.items() if name in saved}
        for name, tensor in self._live.items():
            if id(tensor) in by_tie:
                saved.setdefault(name, by_tie[id(tensor)])
        return saved
