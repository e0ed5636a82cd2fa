"""A watch's updates as lines of a log. Each says only what is news."""

from collections.abc import Iterator

from distavg.cli import render
from distavg.errors import counted
from distavg.report import NOT_CHOSEN, Output, Report
from distavg.storage import paths


class Log:
    def __init__(self) -> None:
        self._is_first = True
        self._said: set[str] = set()

    def news(self, report: Report) -> tuple[list[Output], list[str]]:
        """The outputs that are worth naming, and the lines."""
        outputs = [output for output in report.outputs if self._is_first or not output.already_done]
        lines = list(self._lines(report, outputs))
        self._is_first = False
        self._said = set(report.notices) if outputs else self._said.union(report.notices)
        return outputs, lines

    def _lines(self, report: Report, outputs: list[Output]) -> Iterator[str]:
        for output in outputs:
            newest = paths.name(output.checkpoints[-1].path)
            verb = "is up to date with" if output.already_done else "now has"
            yield f"{output.path} {verb} {counted(len(output.checkpoints), 'checkpoint')}, up to {newest}."
        if self._is_first:
            yield from render.passed_over([o for o in report.passed_over if o.reason != NOT_CHOSEN], 3)
        yield from render.notices([notice for notice in report.notices if notice not in self._said])
