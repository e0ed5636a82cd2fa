"""Parts that divide the checkpoints.

A part is the ordinary average of its slice, kept in the sum's dtype. The merge is one more weighted sum,
with the parts' shares for coefficients and the real reference for the structure.
"""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from distavg import storage
from distavg.errors import Advice, ChecksumError, FormatError, InputError, UsageError, listing
from distavg.formats.contents import Contents
from distavg.formats.layout import Layout
from distavg.planning import record
from distavg.planning.completion import NeedlessBase
from distavg.planning.output_plan import RunPlan
from distavg.planning.pairing import is_same_but_for_step
from distavg.planning.template import Scope
from distavg.report import Contribution, PassedOver, Plan, Report
from distavg.run import Job, Progress, schedule, start
from distavg.selection.choices import Choice, Selection, Source
from distavg.sinks import comparison, guard
from distavg.sinks.base import Action, Target
from distavg.sinks.files import FileSink
from distavg.storage import paths
from distavg.workflows import partial_sums
from distavg.workflows.parts.split_file import SplitFile


class SumsPlan(SplitFile):
    VERSION = 1

    @classmethod
    def check(cls, selection: Selection) -> None:
        choice = selection.choices[0]
        if len(selection.choices) > 1:
            raise _cannot("a sweep")
        if min(choice.coefficients.values()) < 0:  # A part's share could be 0.
            raise _cannot("negative coefficients")
        if choice.options["method"] == "task-arithmetic" or choice.overrides:
            raise _cannot("--weights-for" if choice.overrides else "task arithmetic")
        if choice.options["missing"] == "average":  # A part's share would differ from tensor to tensor.
            raise _cannot("--missing average")

    @classmethod
    def describe(cls, fields: dict[str, Any], plan: RunPlan, job: Job, parts: int) -> dict[str, Any]:
        (output,) = plan.outputs
        if output.template.adapter not in (None, {"update": "factors"}):
            raise _cannot("the updates of LoRAs")
        coefficients = output.choice.coefficients
        return fields | {
            "record": output.record,
            "sections": [name for name in output.contents.sections if name],
            "sources": [
                source | {"coefficient": coefficients.get(number)}
                for number, source in enumerate(fields["sources"])
            ],
            "slices": _slices(output.choice, parts),
        }

    @classmethod
    def to_report(cls, summary: Plan) -> dict[str, Any]:
        return {
            "notices": summary.notices,
            "passed_over": list(map(asdict, summary.passed_over)),
            "checkpoints": list(map(asdict, summary.outputs[0].checkpoints)),
            "metric": summary.outputs[0].metric,
        }

    @property
    def parts(self) -> range:
        return range(len(self.fields["slices"]))

    def _part_path(self, index: int) -> str:
        return paths.join(self.folder, f"part-{index}.pt")

    def _sources_of(self, index: int) -> list[dict[str, Any]]:
        return [self.fields["sources"][number] for number in self.fields["slices"][index]]

    def _share(self, index: int) -> float:
        return math.fsum(source["coefficient"] for source in self._sources_of(index))

    def _part_record(self, index: int) -> dict[str, Any]:
        """It covers all that decides the part, so mending one input costs one part."""
        digest = record.digest([self.fields["output"], self.fields["options"], self._sources_of(index)])
        return {"version": self.VERSION, "plan": digest, "part": index, "share": self._share(index)}

    def _record_found(self, index: int) -> dict[str, Any] | None:
        file = storage.look(self._part_path(index))
        return file and guard.record_of(file)

    def has_part(self, index: int) -> bool:
        return self._record_found(index) == self._part_record(index)

    def problems(self) -> Iterator[str]:
        records = list(map(self._part_record, self.parts))
        for index in self.parts:
            found = self._record_found(index)
            if found is None:
                yield f"part {index} is missing or incomplete"
            elif found not in records:
                yield f"part {index} is from another plan"
            elif found != records[index]:
                yield f"part {index} is a second copy of part {found['part']}"

    def run_part(self, index: int, progress: Progress | None) -> Report:
        # The merge does the rest. Only the real reference may have what --exclude and --section name.
        options = self.options(**partial_sums.WITHOUT_FORM)
        path, share = self._part_path(index), self._share(index)
        coefficients = {k: source["coefficient"] / share for k, source in enumerate(self._sources_of(index))}
        sources = storage.each(self.unchanged_source, self.fields["slices"][index])
        selection = Selection(sources, [Choice(path, options, coefficients, reference=len(sources) - 1)])
        with start(options) as run:
            plan = run.plan_alone(selection, Scope.PART)
            contents = plan.outputs[0].contents
            is_done = self.has_part(index) and comparison.is_intact(path, self._lay_out(index, contents))
            sink = FileSink(self._lay_out(index, contents), storage.draft(path, replace=True))
            job = schedule(plan, [Target(path, sink, action=Action.SKIP if is_done else Action.WRITE)])
            report = run.fill(selection, job, progress)
        # The split has told what the headers show. These are what only the weights do. They are for the
        # merge to repeat: few read the log of each task of an array.
        if notices := report.notices[len(job.summary.notices) :]:
            self.write(f"part-{index}.json", {"part": self._part_record(index), "notices": notices})
        return report

    def _notices_of(self, index: int) -> list[str]:
        fields = self.read(f"part-{index}.json") or {}
        return list(fields["notices"]) if fields.get("part") == self._part_record(index) else []

    def _lay_out(self, index: int, contents: Contents) -> Layout:
        """A section that is named for its step gets the reference's."""
        fields, reference = self.fields, self._sources_of(self.parts[-1])[-1]["path"]

        def rename(name: str) -> str:
            path = contents.form.path
            alike = [own for own in fields["sections"] if is_same_but_for_step(name, path, own, reference)]
            return name if name in alike or len(alike) != 1 else str(alike[0])

        dtype = fields["options"]["accumulate"]
        return partial_sums.lay_out(self._part_path(index), contents, dtype, self._part_record(index), rename)

    def merge(self, force: bool, progress: Progress | None) -> Report:
        try:
            try:
                return self._as_of_whole_job(self._sum_parts(force, progress))
            except NeedlessBase:  # Release 0.1.0 took such a plan.
                return self._as_of_whole_job(self._sum_parts(force, progress, base=None))
        except InputError as error:
            if isinstance(error, ChecksumError) and error.path in map(self._part_path, self.parts):
                storage.remove(error.path)  # Or `split` would go on counting it as done.
                raise FormatError(f"{error.path} was damaged, and is removed. Run that part again.") from None
            raise error.reworded(self._naming_sources) from None

    def _sum_parts(self, force: bool, progress: Progress | None, **changes: Any) -> Report:
        fields = self.fields
        options = self.options(section=fields["sections"], force=force, factors=True, **changes)
        parts = [Source(storage.stat(self._part_path(index))) for index in self.parts]
        shares = {index: self._share(index) for index in self.parts}
        selection = self.selection(
            [*parts, self.unchanged_source(fields["slices"][-1][-1])],
            [Choice(fields["output"], options, shares, reference=len(parts))],
        )
        with start(options) as run:
            plan = run.plan_alone(selection).with_records([fields["record"]])
            return run.fill(selection, run.lay_out(plan), progress)

    def _as_of_whole_job(self, report: Report) -> Report:
        """With the user's checkpoints in place of the parts, and all that the split and the parts said."""
        planned = self.fields.get("report", {})
        checkpoints = [Contribution(**fields) for fields in planned.get("checkpoints", ())] or [
            Contribution(source["path"], source["step"], None, None, source["coefficient"])
            for index in self.parts
            for source in self._sources_of(index)
        ]
        notices = [
            *planned.get("notices", ()),
            *(notice for index in self.parts for notice in self._notices_of(index)),
            *map(self._naming_sources, report.notices),
        ]
        return replace(
            report,
            outputs=[replace(report.outputs[0], checkpoints=checkpoints, metric=planned.get("metric"))],
            passed_over=[PassedOver(**fields) for fields in planned.get("passed_over", ())],
            notices=list(dict.fromkeys(notices)),
        )

    def _naming_sources(self, text: str) -> str:
        """What is said of a part is about the user's checkpoints."""
        for index in self.parts:
            sources = listing([source["path"] for source in self._sources_of(index)], 3)
            text = text.replace(self._part_path(index), f"part {index} (of {sources})")
        return text


def _cannot(what: str) -> UsageError:
    tensors = Advice.use(parallel="tensors")
    return UsageError(
        f"Parts cannot do {what} while they divide the checkpoints. Pass {tensors}.", advice=[tensors]
    )


def _slices(choice: Choice, parts: int) -> list[list[int]]:
    """The reference comes last."""
    sources = sorted(choice.coefficients, key=lambda source: source == choice.reference)
    total, count = len(sources), min(parts, len(sources))
    return [sources[total * part // count : total * (part + 1) // count] for part in range(count)]
