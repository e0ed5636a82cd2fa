"""An inspection as lines of text that fit the terminal."""

import re
import shutil
import textwrap
from collections.abc import Iterator

from distavg.cli import render
from distavg.cli.terminal import table
from distavg.errors import Advice, listing, printable
from distavg.frameworks import conventions
from distavg.storage import paths
from distavg.workflows.inspection import Inspection

_SHORTEST_NAME = 24


def lines(found: Inspection) -> Iterator[str]:
    width = shutil.get_terminal_size().columns
    for line in _lines(found, width):
        indent = "    " if line.startswith(" ") else "  "
        text = printable(line)
        yield from (
            [text]
            if len(text) <= width
            else textwrap.wrap(text, width, subsequent_indent=indent, break_on_hyphens=False)
        )


def _lines(found: Inspection, width: int) -> Iterator[str]:
    is_run = len(found.checkpoints) > 1
    folder, names = paths.below_common_folder([row.path for row in found.checkpoints])
    yield f"{found.reference}: {found.format}{' (the reference)' if is_run else ''}"
    sections = [
        (
            s.name or "(bare)",
            f"{s.tensors:,}",
            f"{s.parameters:,}",
            ", ".join(f"{n} {d}" for d, n in s.dtypes.items()),
        )
        for s in found.sections
    ]
    yield from table([("section", "tensors", "parameters", "dtypes"), *sections])
    if ties := [" = ".join(tied) for section in found.sections for tied in section.ties]:
        yield f"  tied: {listing(dict.fromkeys(ties))}"
    if found.optimizers:
        yield f"  optimizer state: {listing(found.optimizers)}"
    if record := found.record:
        yield f"An average by distavg ({_as_typed(record.get('options')) or 'with the defaults'}):"
        if "score" in record:
            yield f"  It won a search, with the score {record['score']}."
        recorded = [each for each in record.get("checkpoints", ()) if isinstance(each, dict)]
        columns = ("path", "step", "coefficient")
        yield from table([columns, *([each.get(column) for column in columns] for each in recorded)])
    yield f"In {folder}:" if is_run and folder else ""
    yield from _checkpoints(found, names, width)
    for name, row in zip(names, found.checkpoints, strict=True):
        if row.differences:
            yield f"Differs: {name}: {'; '.join(row.differences)}"
    yield from render.passed_over(found.passed_over, render.MOST_ROWS, folder)
    yield from render.notices(found.notices)


def _as_typed(options: object) -> str:
    return str(Advice((), options)) if isinstance(options, dict) else ""


def _checkpoints(found: Inspection, names: list[str], width: int) -> Iterator[str]:
    """With as many scores as fit. Long names give way to the first of them."""
    metrics = by_interest(found)
    longest = max(map(len, names))
    needed = max(map(len, _table(found, names, metrics[:1])))
    if needed > width:
        names = [_shortened(name, max(_SHORTEST_NAME, longest - (needed - width))) for name in names]
    count = min(1, len(metrics))
    while count < len(metrics) and max(map(len, _table(found, names, metrics[: count + 1]))) <= width:
        count += 1
    yield from _table(found, names, metrics[:count])
    if metrics[count:]:
        further = [_heading(metric, metrics) for metric in metrics[count:]]
        yield f"Further scores, for --metric and in --json: {listing(further, 40)}"


def _table(found: Inspection, names: list[str], metrics: list[str]) -> list[str]:
    is_run = len(found.checkpoints) > 1
    heading = (
        "checkpoint",
        "step",
        "epoch",
        *(_heading(metric, metrics) for metric in metrics),
        "coefficient",
        "distance",
    )
    rows = [
        (
            name,
            row.step,
            row.epoch,
            *map(row.scores.get, metrics),
            f"{row.coefficient:.4g}" if is_run else None,
            None if row.distance is None else f"{row.distance:.3g}",
        )
        for name, row in zip(names, found.checkpoints, strict=True)
    ]
    return table([heading, *rows])


def _heading(metric: str, shown: list[str]) -> str:
    """A long one goes without the entry that it was found in, which `--metric` does not need either."""
    short = metric.rpartition(".")[2]
    return short if len(metric) > 16 and sum(other.endswith(short) for other in shown) == 1 else metric


def _shortened(name: str, most: int) -> str:
    half = (most - 3) // 2
    return name if len(name) <= most else f"{name[:half]}...{name[-(most - 3 - half) :]}"


def by_interest(found: Inspection) -> list[str]:
    """The metric that was asked for, then the task's own, then validation losses. Last, unknown ones."""
    values: dict[str, set[float | None]] = {}
    for row in found.checkpoints:
        for name, score in row.scores.items():
            values.setdefault(name, set()).add(score)

    def rank(name: str) -> tuple[bool, ...]:
        words = set(conventions.words(re.sub(r"^\w*metrics\.", "", name)))
        is_constant = len(found.checkpoints) > 1 and len(values[name]) == 1
        is_known = not words.isdisjoint(conventions.METRIC_WORDS)
        is_secondary = not words.isdisjoint(("loss", "precision", "recall"))
        is_validation = not words.isdisjoint(conventions.VALIDATION_WORDS)
        return (
            name != found.metric,
            not is_known,
            is_constant,
            "train" in words,
            is_secondary,
            not is_validation,
        )

    return sorted(values, key=rank)
