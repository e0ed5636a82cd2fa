"""Parts that divide the tensors.

The split makes each output's files, empty. A part fills its range of them, and leaves a receipt. The merge
checks the receipts, writes the few pages that the parts have left, and publishes.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from distavg import by_tensors, storage
from distavg.by_tensors import Receipt, Reserved
from distavg.engine import buckets, stream
from distavg.errors import ChecksumError, OutputError
from distavg.planning.output_plan import OutputPlan, RunPlan
from distavg.report import Contribution, EntrySummary, Output, PassedOver, Plan, Report
from distavg.run import Job, Progress, Run, start
from distavg.selection.choices import Choice, Selection
from distavg.sinks.base import Action
from distavg.sinks.targets import FileTarget, file_targets, refuse_to_compare
from distavg.storage import paths, staging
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
            self._remove_drafts(but=(place.root for place, _ in wanted))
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
        receipt = receipts.decode(self.read(f"part-{index}.json") or {}, self.fields["digest"], index)
        return receipt if receipt and by_tensors.has_arrived(receipt, self._reserved) else None

    def has_part(self, index: int) -> bool:
        return self._receipt(index) is not None

    def problems(self) -> Iterator[str]:
        for index, is_done in enumerate(storage.each(self.has_part, self.parts)):
            if not is_done:
                yield f"part {index} is missing or incomplete"

    def _plan(self, run: Run, sources: Sequence[int]) -> RunPlan:
        """The job's plan, from these of its sources. The base is always read."""
        numbers = {source: number for number, source in enumerate(sources)}
        choices = [
            Choice(
                output["path"],
                run.options,
                {numbers[source]: value for source, value in output["coefficients"] if source in numbers},
                numbers[output["reference"]],
            )
            for output in self.fields["outputs"]
        ]
        plan = run.plan_alone(self.selection(storage.each(self.unchanged_source, sources), choices))
        records = (output["record"] for output in self.fields["outputs"])
        outputs = [
            replace(output, record=record) for output, record in zip(plan.outputs, records, strict=True)
        ]
        return replace(plan, outputs=outputs)

    def run_part(self, index: int, progress: Progress | None) -> Report:
        reserved = self._reserved
        if not all(os.path.lexists(place.root) for place in reserved if place):
            raise OutputError(f"{self.folder} has lost the files that the parts fill. Split again.")
        with start(self.options()) as run:
            done = receipt = self._receipt(index)
            if receipt is None:
                plan = self._plan(run, range(len(self.fields["sources"]) - bool(run.options["base"])))
                work = by_tensors.work_for(plan, reserved, index, len(self.parts))
                run.show_progress(progress, work.share.bytes_to_read)
                receipt = by_tensors.fill_share(run, plan.selection, work)
                self.write(f"part-{index}.json", receipts.encode(receipt, self.fields["digest"], index))
            pending = [
                output for output, place in zip(self._summary().outputs, reserved, strict=True) if place
            ]
            outputs = [
                replace(
                    output, path=f"part {index} of {output.path}", bytes=written.size, already_done=bool(done)
                )
                for output, written in zip(pending, receipt.written, strict=True)
            ]
            account = receipt.findings.account
            if done:
                account = replace(account, bytes_read=0, bytes_verified=0, bytes_written=0)
            summary = Plan(outputs, [], [], account.bytes_read, account.bytes_written)
            return run.report(summary, stream.Outcome([account], []))

    def merge(self, force: bool, progress: Progress | None) -> Report:
        run, reserved = Run.for_headers(self.options(force=force)), self._reserved
        plan = self._plan(run, self.fields["for_merge"])
        targets = file_targets(plan)
        refuse_to_compare(targets)
        by_tensors.check_layouts(targets, reserved)
        wanted = [(place, target) for place, target in zip(reserved, targets, strict=True) if place]
        found = list(filter(None, storage.each(self._receipt, self.parts)))
        try:
            outcome = by_tensors.complete(
                targets, reserved, found, [source["path"] for source in self.fields["sources"]]
            )
        except ChecksumError:
            self._remove_receipts()  # The reading may have been at fault, so nothing of it is kept.
            raise
        with contextlib.ExitStack() as cleanup:
            for place, target in wanted:
                if target.action is Action.WRITE:
                    cleanup.callback(target.draft.abort)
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


def _publish(target: FileTarget, place: Reserved) -> None:
    target.draft.adopt(place.root, target.layout.files)
    target.draft.commit()


def _shaping(output: OutputPlan, plan: RunPlan) -> list[int]:
    """The sources whose headers decide an output's layout: the reference, and one of each other schema."""
    sources = (*output.choice.coefficients, output.choice.reference)
    return list({plan.schema_of[source]: source for source in sources}.values())
