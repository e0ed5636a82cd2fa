"""`--parallel tensors`: each rank sums its range of every checkpoint, and writes that range of the outputs.

`fill_share` is a rank's work and `complete` ends it. Between them travel receipts: as messages in a group,
and as files between the parts of a job that was split.
"""

import contextlib
import dataclasses
from collections import ChainMap
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from distavg import storage
from distavg.engine import shares, stream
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
from distavg.threads import in_thread


class Reserved(NamedTuple):
    """An output whose files are there, empty, for all to fill."""

    root: str
    layout: str  # Its digest.


class Receipt(NamedTuple):
    findings: stream.Findings
    written: list[Written]  # For each output that is written.


def average(run: Run, inputs: Inputs, output: PathLike | None, progress: Progress | None) -> Report:
    comm = run.comm
    selection = run.find_and_select(inputs, output)
    plan = run.plan(selection)
    targets = comm.on_rank_0(lambda: file_targets(plan) if plan else []) or []
    if comm.any(any(target.action is Action.COMPARE for target in targets)):
        # An output is compared from front to back, with the sum of one process.
        whole = comm.on_rank_0(lambda: schedule(plan, targets) if plan else None)
        return run.fill(selection, whole, progress, on_rank_0_alone=True)
    extents = dict(ChainMap(*comm.gather(run.own_extents(selection))))
    common = comm.broadcast(plan and dataclasses.replace(plan, extents=extents | plan.extents))
    with contextlib.ExitStack() as cleanup:
        for target in targets:
            cleanup.callback(target.draft.abort)
        reserved = comm.broadcast(comm.on_rank_0(lambda: list(map(_reserve, targets))))
        job = comm.on_each_rank(lambda: job_for(common, reserved, targets))
        if job.task_list.tasks:
            run.show_progress(progress, job.summary.bytes_to_read)
        receipts = comm.gather(fill_share(run, selection, job, reserved, comm.rank, comm.size))

        def publish() -> Report:
            _check_arrived(receipts, reserved)
            outcome = complete(
                targets, reserved, receipts, [source.file.path for source in selection.sources]
            )
            for target in targets:
                if target.action is Action.WRITE:
                    target.draft.commit()
            return run.report(job.summary, outcome)

        report = comm.on_rank_0(publish)
    return comm.broadcast(report)


def _reserve(target: FileTarget) -> Reserved | None:
    if target.action is Action.SKIP:
        return None
    return Reserved(target.draft.reserve(target.layout.sizes), target.layout.digest())


def job_for(plan: RunPlan, reserved: Sequence[Reserved | None], known: Sequence[FileTarget] = ()) -> Job:
    """Each writer lays the outputs out by itself, unless it has their targets. None: it is already done."""
    targets = known or [lay_out(output) for output in plan.outputs]
    check_layouts(targets, reserved)
    ranged = [
        dataclasses.replace(
            target, sink=RangeSink(target.path, target.layout), action=Action.WRITE if place else Action.SKIP
        )
        for target, place in zip(targets, reserved, strict=True)
    ]
    return schedule(plan, ranged)


def check_layouts(targets: Sequence[FileTarget], reserved: Sequence[Reserved | None]) -> None:
    for target, place in zip(targets, reserved, strict=True):
        if place and target.layout.digest() != place.layout:
            raise OutputError(
                f"{target.path} would not be laid out here as it was planned. Has a file of the reference "
                "changed, or do the nodes have different versions of distavg?"
            )


def fill_share(
    run: Run, selection: Selection, job: Job, reserved: Sequence[Reserved | None], number: int, count: int
) -> Receipt:
    """Sum and write the `number`-th of `count` shares of a job from `job_for`."""
    comm, tasks = run.comm, job.task_list.tasks
    sinks = [t.sink for t in job.targets if t.action is Action.WRITE and isinstance(t.sink, RangeSink)]

    def assign() -> shares.Share:
        share = shares.share_of(tasks, len(sinks), number, count)
        for sink, place, span in zip(sinks, filter(None, reserved), share.spans, strict=True):
            sink.assign(Assignment(place.root, number, count, span, len(sinks)))
        return share

    share = comm.on_each_rank(assign)
    with contextlib.ExitStack() as cleanup:
        for sink in sinks:
            cleanup.callback(sink.abort)
        cleanup.callback(comm.meter.cancel)
        comm.wait([in_thread(partial(sink.open, comm.meter.advance)) for sink in sinks])
        readers = run.readers(selection, job.task_list, job.extents)
        findings = stream.stream_share(tasks, share, readers, sinks, comm)
        cleanup.pop_all()
    written = [sink.written for sink in sinks]
    account = dataclasses.replace(findings.account, rank=number, bytes_written=sum(w.size for w in written))
    return Receipt(findings._replace(account=account), written)


def complete(
    targets: Sequence[FileTarget],
    reserved: Sequence[Reserved | None],
    receipts: Sequence[Receipt],
    sources: Sequence[str],
) -> stream.Outcome:
    """Check all shares together, and make the drafts ready to be published. `sources` are their paths."""
    outcome = stream.conclude([receipt.findings for receipt in receipts], sources)
    wanted = [(place, target) for place, target in zip(reserved, targets, strict=True) if place]
    size = sum(
        ranges.complete(
            target.path, target.layout, place.root, [receipt.written[number] for receipt in receipts]
        )
        for number, (place, target) in enumerate(wanted)
    )
    first = outcome.ranks[0]
    outcome.ranks[0] = dataclasses.replace(first, bytes_written=first.bytes_written + size)
    return outcome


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
