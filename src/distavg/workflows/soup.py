"""Greedy model soups (Wortsman et al., arXiv 2203.05482)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from distavg.discovery.catalog import Catalog
from distavg.discovery.inputs import find_checkpoints
from distavg.errors import InputError
from distavg.options import Inputs, resolve
from distavg.workflows.in_memory import read_weights, warn


@dataclass(frozen=True)
class Soup:
    checkpoints: list[str]  # In the order in which they went in, the best first.
    state_dict: dict[str, Any]
    score: float


def greedy_soup(
    inputs: Inputs, evaluate: Callable[[dict[str, Any]], float], *, only: str | None = None
) -> Soup:
    """Try the checkpoints from best to worst, and keep each that does not lower the soup's score.

    `evaluate` scores a state dict of the plain model; higher is better, and NaN is worst.
    """
    options = resolve({"only": only})
    paths = [each.file.path for each in find_checkpoints(inputs, Catalog(options), options).candidates]
    scores = {path: float(evaluate(read_weights([path], only)[0])) for path in paths}
    ranked = sorted((path for path in paths if not math.isnan(scores[path])), key=lambda path: -scores[path])
    if not ranked:
        raise InputError("Every checkpoint scored NaN, so there is no soup to make.")
    kept, best = ranked[:1], scores[ranked[0]]
    for path in ranked[1:]:
        score = float(evaluate(read_weights([*kept, path], only)[0]))
        if score >= best:
            kept, best = [*kept, path], score
    state_dict, notices = read_weights(sorted(kept, key=paths.index), only)
    warn(notices if len(kept) > 1 else [])
    return Soup(kept, state_dict, best)
