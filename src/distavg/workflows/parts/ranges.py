"""Parts that divide the tensors.

The split makes each output's files, empty. A part fills its range of them, and leaves a receipt. The merge
checks the receipts, writes the few pages that the parts have left, and publishes.
"""

import contextlib
import fcntl
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

from distavg import by_tensors, storage
from distavg.by_tensors import Receipt, Reserved
from distavg.engine import buckets, stream
from distavg.errors import ChecksumError, OutputError
from distavg.planning.output_plan import OutputPlan, RunPlan
from distavg.report import Contribution, EntrySummary, Output, PassedOver, Plan, Report
from distavg.run import Job, Progress, Run, start
from distavg.selection.choices import Choice, Selection
from distavg.sinks import guard
from distavg.sinks.base import Action
from distavg.sinks.targets import FileTarget, file_targets, refuse_to_compare
from distavg.storage import locks, paths, staging
from distavg.storage.local_writes import writing
from distavg.workflows.parts import receipts
from distavg.workflows.parts.split_file import SplitFile


class RangesPlan(SplitFile):
    VERSION = 2

    @classmethod
    def check(cls, selection: Selection) -> None:
        """They can do all that one process can."""

    @classmethod
    def describe(cls, fields: dict[str, Any], plan: RunPlan, job: Job, parts: int) -> dict[str, Any]:
        outputs = [
            {
                "path": paths.absolute(target.path),
                "coefficients": list(output.choice.coefficients.items()),
                "overrides": [list(row.items()) for row in output.choice.overrides],
                "reference": output.choice.reference,
                "record": output.record,
                "layout": target.layout.digest() if target.action is Action.WRITE else None,
            }
            for output, target in zip(plan.outputs, job.targets, strict=True)
            if isinstance(target, FileTarget)
        ]
        most = sum(1 for _ in buckets.ranges(job.task_list.tasks))
        return fields | {
            "outputs": outputs,
            "parts": max(1, min(parts, most)),
            "for_merge": sorted({source for output in plan.outputs for source in _shaping(output, plan)}),
        }

    @classmethod
    def to_report(cls, summary: Plan) -> dict[str, Any]:
        return asdict(summary)

    @property
    def parts(self) -> range:
        return range(self.fields["parts"])

    @property
    def _reserved(self) -> list[Reserved | None]:
        return [
            output["layout"] and Reserved(self.draft_path(number), output["layout"])
            for number, output in enumerate(self.fields["outputs"])
        ]

    def prepare(self, targets: Sequence[FileTarget]) -> None:
        wanted = [(place, target) for place, target in zip(self._reserved, targets, strict=True) if place]
        for _, target in wanted:
            if staging.device_of(target.path) != staging.device_of(self.folder):
                self.remove()
                raise OutputError(
                    f"{target.path} would lie on another filesystem than {self.folder}, where the parts "
                    "write it. Choose an -o that is no link, and whose outputs share a filesystem."
                )
        if all(staging.is_reserved(place.root, target.layout.sizes) for place, target in wanted):
            self._remove_drafts(but=[self.draft_path("lock"), *(place.root for place, _ in wanted)])
            return
        self._remove_receipts()
        self._remove_drafts()
        for place, target in wanted:
            with writing(target.path):
                staging.reserve(place.root, target.layout.sizes)

    def _remove_receipts(self) -> None:
        for index in self.parts:
            with contextlib.suppress(FileNotFoundError):
                os.remove(paths.join(self.folder, f"part-{index}.json"))

    def _receipt(self, index: int) -> Receipt | None:
        """If the part is done, and what it has written is there."""
        places = self._places
        receipt = receipts.decode(self.read(f"part-{index}.json") or {}, self.fields["digest"], index)
        return receipt if receipt and by_tensors.has_arrived(receipt, places) else None

    @cached_property
    def _places(self) -> list[Reserved | None]:
        """Where the parts' bytes are. A merge that was interrupted may have published some outputs."""
        places: list[Reserved | None] = []
        for place, output in zip(self._reserved, self.fields["outputs"], strict=True):
            if place and os.path.lexists(place.root):
                places.append(place)
            elif _is_published(output):
                places.append(place and place._replace(root=output["path"]))
            else:
                what = "the files that the parts fill" if place else "an output that was already done"
                raise OutputError(
                    f"The plan in {self.folder} has lost {what}, {output['path']}. Split again."
                )
        return places

    @contextlib.contextmanager
    def _locked(self, kind: int, refusal: str) -> Iterator[None]:
        """Parts share the lock. So the merge publishes nothing that a second copy of one still has open."""
        with writing(self.folder):
            lock = os.open(self.draft_path("lock"), os.O_RDWR | os.O_CREAT, 0o666)
        try:
            if not locks.try_lock(lock, kind):
                raise OutputError(refusal)
            yield
        finally:
            os.close(lock)

    def has_part(self, index: int) -> bool:
        return self._receipt(index) is not None

    def problems(self) -> Iterator[str]:
        for index, is_done in enumerate(storage.each(self.has_part, self.parts)):
            if not is_done:
                yield f"part {index} is missing or incomplete"

    def _plan(self, run: Run, sources: Sequence[int]) -> RunPlan:
        """The job's plan, from these of its sources. The base is always read."""
        numbers = {source: number for number, source in enumerate(sources)}

        def renumbered(row: list[tuple[int, float]]) -> dict[int, float]:
            return {numbers[source]: value for source, value in row if source in numbers}

        choices = [
            Choice(
                output["path"],
                run.options,
                renumbered(output["coefficients"]),
                numbers[output["reference"]],
                list(map(renumbered, output["overrides"])),
            )
            for output in self.fields["outputs"]
        ]
        plan = run.plan_alone(
            self.selection(storage.each(self.unchanged_source, sources), choices), reads_weights=False
        )
        return plan.with_records(output["record"] for output in self.fields["outputs"])

    def run_part(self, index: int, progress: Progress | None) -> Report:
        merging = f"The parts in {self.folder} are being merged."
        with self._locked(fcntl.LOCK_SH, merging), start(self.options()) as run:
            done = self._receipt(index)
            receipt = done or self._fill(run, index, progress)
            pending = itertools.compress(self._summary().outputs, self._reserved)
            outputs = [
                replace(
                    output,
                    path=f"part {index} of {output.path}",
                    entries=[],
                    bytes=written.size,
                    already_done=bool(done),
                )
                for output, written in zip(pending, receipt.written, strict=True)
            ]
            account = receipt.findings.account
            if done:
                account = replace(account, bytes_read=0, bytes_verified=0, bytes_written=0)
            summary = Plan(outputs, [], [], account.bytes_read, account.bytes_written)
            return run.report(summary, stream.Outcome([account], []))

    def _fill(self, run: Run, index: int, progress: Progress | None) -> Receipt:
        if self._places != self._reserved:
            raise OutputError(
                f"Some outputs of the plan in {self.folder} are published already. Split again."
            )
        plan = self._plan(run, range(len(self.fields["sources"]) - bool(run.options["base"])))
        work = by_tensors.work_for(plan, self._reserved, index, len(self.parts))
        run.show_progress(progress, work.share.bytes_to_read)
        receipt = by_tensors.fill_share(run, plan.selection, work)
        if not self.is_current():
            raise OutputError(f"The plan in {self.folder} was merged or replaced while this part ran.")
        self.write(f"part-{index}.json", receipts.encode(receipt, self.fields["digest"], index))
        return receipt

    def merge(self, force: bool, progress: Progress | None) -> Report:
        running = f"A part of the plan in {self.folder} is still running. Merge when it has ended."
        with self._locked(fcntl.LOCK_EX, running):
            return self._merge(Run.for_headers(self.options(force=force)))

    def _merge(self, run: Run) -> Report:
        targets = file_targets(self._plan(run, self.fields["for_merge"]))
        refuse_to_compare(targets)
        by_tensors.check_layouts(targets, self._reserved)
        found = list(filter(None, storage.each(self._receipt, self.parts)))
        try:
            outcome = stream.conclude(
                [each.findings for each in found], [s["path"] for s in self.fields["sources"]]
            )
        except ChecksumError:
            self._remove_receipts()  # The reading may have been at fault, so nothing of it is kept.
            raise
        wanted = [(place, target) for place, target in zip(self._places, targets, strict=True) if place]
        with contextlib.ExitStack() as cleanup:
            for number, (place, target) in enumerate(wanted):
                if target.action is Action.WRITE and place in self._reserved:
                    cleanup.callback(target.draft.abort)
                    by_tensors.complete(target, place, [each.written[number] for each in found], outcome)
                    # In a thread, which no signal interrupts between two changes to the disk.
                    run.comm.on_each_rank(partial(_publish, target, place))
        summary = self._summary()
        outputs = [replace(o, path=t.path) for o, t in zip(summary.outputs, targets, strict=True)]
        return run.report(replace(summary, outputs=outputs), outcome)

    def _summary(self) -> Plan:
        planned = self.fields["report"]
        outputs = [
            replace(
                Output(**output),
                checkpoints=[Contribution(**fields) for fields in output["checkpoints"]],
                entries=[EntrySummary(**fields) for fields in output["entries"]],
            )
            for output in planned["outputs"]
        ]
        passed_over = [PassedOver(**fields) for fields in planned["passed_over"]]
        return replace(Plan(**planned), outputs=outputs, passed_over=passed_over)


def _is_published(output: dict[str, Any]) -> bool:
    file, digest = storage.look(output["path"]), output["record"]["digest"]
    return bool(file and digest and (guard.record_of(file) or {}).get("digest") == digest)


def _publish(target: FileTarget, place: Reserved) -> None:
    target.draft.adopt(place.root, target.layout.files)
    target.draft.commit()


def _shaping(output: OutputPlan, plan: RunPlan) -> list[int]:
    """The sources whose headers decide an output's layout: the reference, and one of each other schema."""
    sources = (*output.choice.coefficients, output.choice.reference)
    if output.template.adapter:  # Each adds to its rank.
        return list(sources)
    return list({plan.schema_of[source]: source for source in sources}.values())
