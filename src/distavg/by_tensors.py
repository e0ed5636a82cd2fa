"""`--parallel tensors`: each rank sums its range of every checkpoint, and writes that range of the outputs.

`fill_share` is a rank's work and `complete` ends it. Between them travel receipts: as messages in a group,
and as files between the parts of a job that was split.
"""

import contextlib
import dataclasses
from collections import ChainMap
from collections.abc import Sequence
from typing import NamedTuple

from distavg import storage
from distavg.engine import stream
from distavg.engine.shares import Share, share_of
from distavg.errors import OutputError
from distavg.options import Inputs, PathLike
from distavg.planning.output_plan import RunPlan
from distavg.report import Report
from distavg.run import Job, Progress, Run, schedule
from distavg.selection.choices import Selection
from distavg.sinks import ranges
from distavg.sinks.base import Action
from distavg.sinks.ranges import Assignment, RangeSink, Written
from distavg.sinks.targets import FileTarget, file_targets, lay_out


class Reserved(NamedTuple):
    """An output whose files are there, empty, for all to fill."""

    root: str
    layout: str  # Its digest.


class Receipt(NamedTuple):
    findings: stream.Findings
    written: list[Written]  # For each output that is written.


class Work(NamedTuple):
    """One writer's share of a job."""

    job: Job
    share: Share
    sinks: list[RangeSink]
    number: int


def average(run: Run, inputs: Inputs, output: PathLike | None, progress: Progress | None) -> Report:
    comm = run.comm
    selection = run.find_and_select(inputs, output)
    plan = run.plan(selection)
    extents = dict(ChainMap(*comm.gather(run.own_extents(selection))))
    targets: list[FileTarget] = []
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(_abort, targets)

        def prepare() -> tuple[RunPlan | None, list[Reserved | None]]:
            assert plan
            targets.extend(file_targets(plan))
            if any(target.action is Action.COMPARE for target in targets):
                return None, []
            return dataclasses.replace(plan, extents=extents | plan.extents), list(map(_reserve, targets))

        common, reserved = comm.broadcast(comm.on_rank_0(prepare))
        if common is None:  # An output is compared from front to back, with the sum of one process.
            whole = comm.on_rank_0(lambda: schedule(plan, targets) if plan else None)
            return run.fill(selection, whole, progress, on_rank_0_alone=True)
        work = comm.on_each_rank(lambda: work_for(common, reserved, comm.rank, comm.size, targets))
        if work.job.task_list.tasks:
            run.show_progress(progress, work.job.summary.bytes_to_read)
        receipts = comm.gather(fill_share(run, selection, work))

        def publish() -> Report:
            _check_arrived(receipts, reserved)
            outcome = stream.conclude(
                [each.findings for each in receipts], [s.file.path for s in selection.sources]
            )
            wanted = [(target, place) for target, place in zip(targets, reserved, strict=True) if place]
            for number, (target, place) in enumerate(wanted):
                complete(target, place, [each.written[number] for each in receipts], outcome)
            for target, _ in wanted:
                target.draft.commit()
            return run.report(work.job.summary, outcome)

        report = comm.on_rank_0(publish)
    return comm.broadcast(report)


def _abort(targets: Sequence[FileTarget]) -> None:
    for target in targets:
        target.draft.abort()


def _reserve(target: FileTarget) -> Reserved | None:
    if target.action is Action.SKIP:
        return None
    return Reserved(target.draft.reserve(target.layout.sizes), target.layout.digest())


def work_for(
    plan: RunPlan,
    reserved: Sequence[Reserved | None],
    number: int,
    count: int,
    known: Sequence[FileTarget] = (),
) -> Work:
    """The `number`-th of `count` shares. An output that is not reserved is already done.

    Each writer lays the outputs out by itself, unless their targets are `known` to it.
    """
    targets = known or [lay_out(output) for output in plan.outputs]
    check_layouts(targets, reserved)
    sinks = [RangeSink(target.path, target.layout) for target in targets]
    job = schedule(
        plan,
        [
            dataclasses.replace(target, sink=sink, action=Action.WRITE if place else Action.SKIP)
            for target, sink, place in zip(targets, sinks, reserved, strict=True)
        ],
    )
    wanted = [(sink, place) for sink, place in zip(sinks, reserved, strict=True) if place]
    share = share_of(job.task_list.tasks, len(wanted), number, count)
    for (sink, place), span in zip(wanted, share.spans, strict=True):
        sink.assign(Assignment(place.root, number, count, span, len(wanted)))
    return Work(job, share, [sink for sink, _ in wanted], number)


def check_layouts(targets: Sequence[FileTarget], reserved: Sequence[Reserved | None]) -> None:
    for target, place in zip(targets, reserved, strict=True):
        if place and target.layout.digest() != place.layout:
            raise OutputError(
                f"{target.path} would not be laid out here as it was planned. Either a file that it "
                "copies, of the reference or of --like, has changed: then split or run again. Or the nodes "
                "have different versions of distavg."
            )


def fill_share(run: Run, selection: Selection, work: Work) -> Receipt:
    job, share, sinks, number = work
    readers = run.readers(selection, job.task_list, job.extents)
    with contextlib.ExitStack() as cleanup:
        for sink in sinks:
            cleanup.callback(sink.abort)
        findings = stream.stream_share(job.task_list.tasks, share, readers, sinks, run.comm)
    written = [sink.written for sink in sinks]
    account = dataclasses.replace(findings.account, rank=number, bytes_written=sum(w.size for w in written))
    return Receipt(findings._replace(account=account), written)


def complete(target: FileTarget, place: Reserved, written: list[Written], outcome: stream.Outcome) -> None:
    """Make a draft ready to be published. What that takes is added to the first writer's account."""
    first, size = outcome.ranks[0], ranges.complete(target.path, target.layout, place.root, written)
    outcome.ranks[0] = dataclasses.replace(first, bytes_written=first.bytes_written + size)


def _check_arrived(receipts: Sequence[Receipt], reserved: Sequence[Reserved | None]) -> None:
    arrived = storage.each(lambda receipt: has_arrived(receipt, reserved), receipts)
    if not all(arrived):
        raise OutputError(
            f"What rank {arrived.index(False)} has written is not there. Does the output's filesystem let "
            "several nodes write to one file? If not, drop --parallel tensors."
        )


def has_arrived(receipt: Receipt, reserved: Sequence[Reserved | None]) -> bool:
    places = filter(None, reserved)
    return all(
        ranges.has_arrived(p.root, written) for p, written in zip(places, receipt.written, strict=True)
    )
