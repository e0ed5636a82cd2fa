"""`distavg inspect --plot`: score, coefficient and distance against step."""

import io
import math
import posixpath
import warnings

from distavg import storage
from distavg.cli.inspection import by_interest
from distavg.errors import OutputError, UsageError, printable
from distavg.sinks.files import write_file
from distavg.storage import paths
from distavg.workflows.inspection import Inspection

_FORMATS = ("png", "svg", "pdf")


def plot(found: Inspection, path: str) -> None:
    try:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator
    except ImportError:
        raise OutputError("--plot needs matplotlib: pip install matplotlib") from None
    kind = posixpath.splitext(paths.name(path))[1][1:].lower()
    if kind not in _FORMATS or ((existing := storage.look(paths.clean(path))) and existing.is_folder):
        raise UsageError(f"--plot takes the name of a {', '.join(_FORMATS)} file, not {path}.")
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
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They quote the characters that the font lacks.
        figure.savefig(image, format=kind, dpi=110)
    write_file(paths.clean(path), image.getvalue())
