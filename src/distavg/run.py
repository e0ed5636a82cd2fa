"""The steps of a run: find, select, plan, lay out, fill. `Run.average` takes them in turn."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from distavg.discovery.catalog import Catalog
from distavg.discovery.inputs import find_checkpoints
from distavg.errors import redact
from distavg.formats.checkpoint import Extents
from distavg.options import Inputs, Options, PathLike
from distavg.planning import headers as source_headers
from distavg.planning import planner, summary
from distavg.planning.adapters import choosing
from distavg.planning.output_plan import OutputPlan, RunPlan
from distavg.planning.tasks import TaskList, make_tasks
from distavg.planning.template import Scope
from distavg.ranks import connect
from distavg.ranks.communicator import Communicator
from distavg.ranks.meter import Meter
from distavg.report import Output, Plan, Report
from distavg.selection import sweeps
from distavg.selection.choices import Selection
from distavg.selection.select import select
from distavg.sinks.base import Action, Sink, Target
from distavg.sinks.targets import file_targets
from distavg.threads import in_thread

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from distavg.engine.source_reader import SourceReaders
    from distavg.engine.stream import Outcome

Progress = Callable[[int, int], None]  # The bytes read so far and in all, by all ranks.


class Job(NamedTuple):
    """A plan whose outputs each have a target. It no longer holds their trees."""

    task_list: TaskList
    extents: dict[int, Extents]  # As in the plan.
    targets: Sequence[Target]
    summary: Plan


@contextlib.contextmanager
def start(
    options: Options, group: "ProcessGroup | Communicator | None" = None, catalog: Catalog | None = None
) -> Iterator["Run"]:
    """In a group, every rank takes the same steps, and one rank's error is raised on all."""
    with connect(options, group) as comm, comm.sharing_failures():
        yield Run(options, comm, catalog)


class Run:
    """The steps that only rank 0 needs the result of give None on the others."""

    def __init__(self, options: Options, comm: Communicator, catalog: Catalog | None = None) -> None:
        self.options, self.comm = options, comm
        comm.meter = Meter()
        self.catalog = catalog or Catalog(options, comm.meter.advance)
        self._started = time.perf_counter()

    @classmethod
    def for_headers(cls, options: Options, catalog: Catalog | None = None) -> "Run":
        """One process on the CPU, whatever the options say: for what needs no sum."""
        return cls(options, Communicator("cpu", options["timeout"]), catalog)

    def average(self, inputs: Inputs, output: PathLike | None, progress: Progress | None) -> Report:
        selection = self.find_and_select(inputs, output)
        plan = self.plan(selection)
        job = self.lay_out(plan)
        del plan  # Its trees can be large, and the sum needs none of them.
        return self.fill(selection, job, progress)

    def find_and_select(self, inputs: Inputs, output: PathLike | None) -> Selection:
        """Rank 0 decides, so that a run folder that is growing cannot split the ranks."""

        def decide() -> Selection:
            variants = sweeps.expand(output, self.options)
            found = find_checkpoints(inputs, self.catalog, self.options)
            return select(found, variants, self.options)

        return self.comm.broadcast(self.comm.on_rank_0(decide))

    def plan(
        self, selection: Selection, scope: Scope = Scope.ALL, reads_weights: bool = True
    ) -> RunPlan | None:
        """Each rank reads the headers of its own sources, and rank 0 refuses what they rule out."""
        comm, catalog = self.comm, self.catalog
        # First, since to open a checkpoint anew replaces its index.
        opened = comm.on_rank_0(lambda: planner.open_references(selection, catalog)) or {}
        gathered = comm.gather(
            comm.on_each_rank(lambda: source_headers.read(selection, self._mine(selection), catalog))
        )
        headers = [header for _, header in sorted(item for of_rank in gathered for item in of_rank.items())]

        def decide() -> RunPlan:
            interned = [header._replace(schema=catalog.intern(header.schema)) for header in headers]
            plan = planner.Planner(selection, interned, opened, scope, catalog).plan()
            for output in plan.outputs:
                if reads_weights and output.template.approximation:
                    plan.notices.append(self._judge(output, plan))
            return plan

        return comm.on_rank_0(decide)

    def _judge(self, output: OutputPlan, plan: RunPlan) -> str:
        """How much an adapter loses by its rank. It is known before anything is written."""
        from distavg.engine.products import relative_error

        assert output.template.approximation
        updates = output.template.approximation.updates
        readers = self.readers(plan.selection, plan, plan.extents)
        with readers:
            error = relative_error(updates, output.choice.coefficients, readers.get, self.comm.meter.advance)
        return choosing.judge(
            output.template.approximation, error, output.choice.path, plan.selection.is_for_a_model
        )

    def plan_alone(
        self, selection: Selection, scope: Scope = Scope.ALL, reads_weights: bool = True
    ) -> RunPlan:
        """For a run that has one rank."""
        plan = self.plan(selection, scope, reads_weights)
        assert plan
        return plan

    def lay_out(self, plan: RunPlan | None, is_dry_run: bool = False) -> Job | None:
        """Lay each output out as files. Its format decides the order of its tensors, and so of the tasks."""
        return self.comm.on_rank_0(lambda: schedule(plan, file_targets(plan, is_dry_run)) if plan else None)

    def fill(
        self,
        selection: Selection,
        job: Job | None,
        progress: Progress | None = None,
        on_rank_0_alone: bool = False,
    ) -> Report:
        """Sum into the job's targets. They are committed once every rank has found its inputs unchanged."""
        comm, mine = self.comm, self._mine(selection)
        if on_rank_0_alone:
            mine = [] if comm.rank else list(range(len(selection.sources)))
        task_list, total = comm.broadcast((job.task_list, job.summary.bytes_to_read) if job else None)
        sinks = [target.sink for target in job.targets if target.action is not Action.SKIP] if job else []
        if task_list.tasks:
            self.show_progress(progress, total)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(comm.meter.cancel)
            for sink in sinks:
                cleanup.callback(sink.abort)
            # The storage's answers take time that the import can use.
            opened = [in_thread(partial(sink.open, comm.meter.advance)) for sink in sinks]
            from distavg.engine.stream import stream  # With it comes NumPy, which a dry run can do without.

            comm.wait(opened)
            readers = self.readers(selection, task_list, job.extents if job else {})
            outcome = stream(task_list.tasks, readers, mine, sinks, comm)
            comm.on_each_rank(partial(_commit, sinks))
        report = None
        if job:
            outputs = list(map(_as_carried_out, job.summary.outputs, job.targets))
            size = summary.bytes_to_write(outputs)
            outcome.ranks[0] = dataclasses.replace(outcome.ranks[0], bytes_written=size)
            report = self.report(
                dataclasses.replace(job.summary, outputs=outputs, bytes_to_write=size), outcome
            )
        return comm.broadcast(report)

    def show_progress(self, progress: Progress | None, total: int) -> None:
        if progress:
            self.comm.on_progress = lambda done: progress(min(done, total), total)

    def report(self, plan: Plan, outcome: "Outcome") -> Report:
        return Report(
            **vars(dataclasses.replace(plan, notices=plan.notices + outcome.notices)),
            backend=self.comm.backend,
            ranks=outcome.ranks,
            seconds=time.perf_counter() - self._started,
        )

    def own_extents(self, selection: Selection) -> dict[int, Extents]:
        """Of the sources whose headers this rank has read."""
        return {s: self.catalog.index(selection.sources[s].file).extents for s in self._mine(selection)}

    def readers(
        self, selection: Selection, work: TaskList | RunPlan, planned: dict[int, Extents]
    ) -> "SourceReaders":
        """The catalog has this rank's own sources by now. Another's are read for a NaN or an SVD."""
        from distavg.engine.source_reader import SourceReaders

        files = [source.file for source in selection.sources]
        return SourceReaders(
            [file.path for file in files],
            work.schema_of,
            lambda source: planned.get(source) or self.catalog.index(files[source]).extents,
        )

    def _mine(self, selection: Selection) -> list[int]:
        return selection.slices(self.comm.size)[self.comm.rank]


def schedule(plan: RunPlan, targets: Sequence[Target]) -> Job:
    """Turn what the sinks want into tasks for the engine. There is one target for each output."""
    pairs = list(zip(plan.outputs, targets, strict=True))
    task_list = make_tasks(
        plan, [(output, target.sink.slots) for output, target in pairs if target.action is not Action.SKIP]
    )
    outputs = [_summarize(output, target, plan.selection) for output, target in pairs]
    notices = [notice for target in targets for notice in target.notices]
    return Job(task_list, plan.extents, targets, summary.of_run(plan, outputs, task_list.tasks, notices))


def _summarize(output: OutputPlan, target: Target, selection: Selection) -> Output:
    slots = list(dict.fromkeys(target.sink.slots))
    return Output(
        path=redact(target.path),
        checkpoints=summary.contributions(output.choice, selection.sources),
        reference=redact(selection.sources[output.choice.reference].file.path),
        entries=summary.entries(output.template, slots, target.has_envelope) + target.members,
        bytes=target.sink.size,
        already_done=target.action is Action.SKIP,
        metric=selection.metric,
    )


def _as_carried_out(output: Output, target: Target) -> Output:
    return dataclasses.replace(output, already_done=True) if target.action is Action.COMPARE else output


def _commit(sinks: list[Sink]) -> None:
    for sink in sinks:
        sink.commit()
