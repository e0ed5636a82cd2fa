"""A search as lines of text."""

from collections.abc import Iterator

from distavg.cli import render
from distavg.errors import counted
from distavg.workflows.search.steps import Search, Trial

_ROW = "  {:>12}  {:>11}  {:>8}  {}"
HEADING = _ROW.format("score", "checkpoints", "seconds", "candidate")


def row(trial: Trial) -> str:
    seconds = "earlier" if trial.seconds is None else f"{trial.seconds:.1f}"
    return _ROW.format(f"{trial.score:.6g}", len(trial.checkpoints), seconds, trial.name)


def conclusion(search: Search) -> Iterator[str]:
    yield from render.passed_over(search.passed_over, 3)
    yield from render.notices(search.notices)
    winner = search.candidates[search.winner]
    among = f"The winner of {counted(len(search.candidates), 'candidate')}"
    yield f"{among} is {winner.name}, with {winner.score:.6g}. It is in {search.output}."
    if search.winner == search.newest:
        yield "No average beats the newest checkpoint."
    elif search.newest is not None and search.margin is not None:
        newest = search.candidates[search.newest].score
        share = f" ({search.margin / abs(newest):.1%})" if newest else ""
        yield f"It beats the newest checkpoint, which has {newest:.6g}, by {search.margin:.3g}{share}."
