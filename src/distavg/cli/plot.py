"""`--plot`: a run's scores, coefficients and distances, or the scores of a search."""

import importlib.util
import io
import math
import posixpath
import warnings
from typing import TYPE_CHECKING

from distavg import storage
from distavg.cli.inspection import by_interest
from distavg.errors import OutputError, UsageError, printable
from distavg.sinks.files import write_file
from distavg.storage import paths
from distavg.workflows.inspection import Inspection

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from distavg.workflows.search.steps import Search

_FORMATS = ("png", "svg", "pdf")


def check(path: str) -> None:
    """Before the work whose result is to be drawn."""
    if importlib.util.find_spec("matplotlib") is None:
        raise OutputError("--plot needs matplotlib: pip install matplotlib")
    if _format(path) not in _FORMATS or (
        (existing := storage.look(paths.clean(path))) and existing.is_folder
    ):
        raise UsageError(f"--plot takes the name of a {', '.join(_FORMATS)} file, not {path}.")


def of_run(found: Inspection, path: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    rows = found.checkpoints
    unit = next(
        (u for u in ("step", "epoch") if all(getattr(row, u) is not None for row in rows)), "checkpoint"
    )
    positions = [getattr(row, unit, number) for number, row in enumerate(rows, 1)]
    metric = next(iter(by_interest(found)), None)
    panels = {printable(metric): [row.scores.get(metric) for row in rows]} if metric else {}
    panels |= {
        "coefficient": [row.coefficient for row in rows],
        "distance from\nthe reference": [row.distance for row in rows],
    }
    figure = Figure(figsize=(7, 1.9 * len(panels) + 0.5), layout="constrained")
    axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for panel, (label, values) in zip(axes, panels.items(), strict=True):
        heights = [math.nan if value is None else value for value in values]
        if label == "coefficient":
            panel.stem(positions, heights, basefmt="C7-")
        else:
            panel.plot(positions, heights, marker="o", markersize=4)
        panel.set_ylabel(label, parse_math=False)
        panel.grid(alpha=0.3)
    axes[-1].set_xlabel(unit)
    axes[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    _save(figure, path)


def of_search(search: "Search", path: str) -> None:
    from matplotlib.figure import Figure

    trials = search.candidates
    figure = Figure(figsize=(7, min(0.28 * len(trials) + 1, 100)), layout="constrained")
    axes = figure.subplots()
    colours = ["C3" if number == search.winner else "C0" for number in range(len(trials))]
    axes.scatter([trial.score for trial in trials], range(len(trials)), c=colours, zorder=3)
    if search.newest is not None and search.margin is not None:
        axes.axvline(trials[search.newest].score, color="C7", linestyle="--", linewidth=1)
    axes.set_yticks(range(len(trials)), [printable(trial.name) for trial in trials], parse_math=False)
    axes.set_ylim(len(trials) - 0.5, -0.5)
    axes.set_xlabel(f"score ({'lower' if search.goal == 'min' else 'higher'} is better; the winner is red)")
    axes.grid(alpha=0.3)
    _save(figure, path)


def _format(path: str) -> str:
    return posixpath.splitext(paths.name(path))[1][1:].lower()


def _save(figure: "Figure", path: str) -> None:
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They quote the characters that the font lacks.
        figure.savefig(image, format=_format(path), dpi=110)
    write_file(paths.clean(path), image.getvalue())
