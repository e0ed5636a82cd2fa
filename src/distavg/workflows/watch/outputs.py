"""A watch's outputs. It replaces those that it wrote, and knows from their records whether they are due."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from distavg import storage
from distavg.discovery.catalog import Catalog
from distavg.discovery.listings import Listings
from distavg.errors import OutputError, redact
from distavg.options import Options, RunOptions
from distavg.planning import record
from distavg.report import Contribution, Output, Report
from distavg.run import Progress, schedule, start
from distavg.selection.choices import Selection
from distavg.sinks import guard, targets
from distavg.storage import manifest
from distavg.workflows.watch.readiness import versions_of

NOTHING_YET = "Waiting: the run holds no checkpoints."


class Wanted(NamedTuple):
    """What one output is to be."""

    path: str
    checkpoints: list[Contribution]
    # For its record. The `id` is its watch's, and the others are digests of what it is made from.
    mark: dict[str, str]


def options_digest(options: Options) -> str:
    return record.digest({k: v for k, v in options.items() if k not in RunOptions.__annotations__})[:16]


def mark_of(path: str) -> dict[str, str]:
    """Empty, unless a watch's output lies there."""
    existing = storage.look(path.rstrip("/"))
    found = ((existing and guard.record_of(existing)) or {}).get("watch")
    return found if isinstance(found, dict) else {}


def check_replaceable(path: str, watch: str, force: bool) -> None:
    existing = storage.look(path := path.rstrip("/"))
    if not (force or existing is None or mark_of(path).get("id") == watch or targets.is_unfinished(existing)):
        raise targets.in_the_way(path, "is not this watch's")


@dataclass
class Publisher:
    force: bool
    progress: Progress | None
    takes_over: bool = False  # Whether it replaces what a watch with the same options made of another folder.
    outputs: list[Output] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    reports: list[Report] = field(default_factory=list)  # Of all that was summed.

    def add(self, report: Report) -> None:
        self.reports.append(report)
        self.notices += report.notices

    def is_due(self, wanted: Wanted) -> bool:
        """If it is not, the outputs or the notices say why. A mark that lacks a digest accepts any."""
        path, found = wanted.path.rstrip("/"), mark_of(wanted.path)
        if wanted.mark.items() <= found.items():
            size = sum(size for _, size, _ in versions_of(storage.stat(path), Listings()))
            reference = wanted.checkpoints[-1].path
            self.outputs.append(Output(redact(path), wanted.checkpoints, reference, [], size, True))
            return False
        is_continued = self.takes_over and found.get("options") == wanted.mark["options"]
        if found.get("id") != wanted.mark["id"] and not is_continued:
            check_replaceable(path, wanted.mark["id"], self.force)
        elif storage.stat(path).is_folder:
            try:
                manifest.own_files(path, ())
            except OutputError as refusal:
                self.notices.append(f"The output is behind: {refusal}")
                return False
        return True

    def write(
        self, selection: Selection, wanted: list[Wanted], catalog: Catalog, records: list[dict[str, Any]]
    ) -> None:
        """The selection has a choice for each of the `wanted`, whose record gains the fields in `records`."""
        choices = [replace(choice, options=choice.options | {"force": True}) for choice in selection.choices]
        with start(choices[0].options, catalog=catalog) as run:
            plan = run.plan_alone(replace(selection, choices=choices))
            plan = plan.with_records(
                output.record | fields | {"watch": one.mark}
                for output, one, fields in zip(plan.outputs, wanted, records, strict=True)
            )
            report = run.fill(plan.selection, schedule(plan, targets.file_targets(plan)), self.progress)
        self.add(report)
        self.outputs += (
            replace(output, checkpoints=one.checkpoints)
            for output, one in zip(report.outputs, wanted, strict=True)
        )
