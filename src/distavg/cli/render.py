"""Plans, reports and inspections as lines of text."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from distavg.cli.terminal import size, table
from distavg.errors import counted, listing
from distavg.report import NOT_CHOSEN, Output, PassedOver, Plan, Report

if TYPE_CHECKING:
    from distavg.workflows.inspection import Inspection

_MOST_ROWS = 12


def _contributions(output: Output, most: int | None) -> list[str]:
    rows: list[tuple[object, ...]] = [
        (m.path, m.step, m.epoch, m.score, f"{m.coefficient:.10g}") for m in output.checkpoints
    ]
    if most and len(rows) > most:
        rows[most // 2 : -most // 2] = [(f"({len(rows) - most} more)", "", "", "", "")]
    return table([("checkpoint", "step", "epoch", "score", "coefficient"), *rows])


def _entries(output: Output) -> Iterator[str]:
    for action in ("averaged", "copied", "left out"):
        names = [
            f"{each.entry} ({counted(each.tensors, 'tensor')}, {size(each.bytes)})"
            if each.tensors
            else each.entry
            for each in output.entries
            if each.action == action
        ]
        if names:
            yield f"  {action + ':':9} {listing(names, _MOST_ROWS)}"


def _passed_over(passed_over: list[PassedOver], most: int) -> Iterator[str]:
    for reason in dict.fromkeys(each.reason for each in passed_over):
        yield f"Passed over ({reason}): {listing((e.path for e in passed_over if e.reason == reason), most)}"


def _notices(notices: list[str]) -> Iterator[str]:
    return (f"Notice: {notice}" for notice in notices)


def plan(plan: Plan) -> Iterator[str]:
    for output in plan.outputs:
        state = "is already done" if output.already_done else f"would be written ({size(output.bytes)})"
        yield f"{output.path} {state}, from {counted(len(output.checkpoints), 'checkpoint')}:"
        yield from _contributions(output, None)
        yield from _entries(output)
    yield from _passed_over(plan.passed_over, _MOST_ROWS)
    yield from _notices(plan.notices)
    yield f"To read: {size(plan.bytes_to_read)}. To write: {size(plan.bytes_to_write)}."


def report(report: Report) -> Iterator[str]:
    yield from _passed_over([each for each in report.passed_over if each.reason != NOT_CHOSEN], 3)
    written = [output for output in report.outputs if not output.already_done]
    for output in report.outputs:
        first, count = output.checkpoints[0].path, counted(len(output.checkpoints), "checkpoint")
        if output.already_done:
            yield f"{output.path} is already done: it is the average of {count}, as they are now."
            continue
        between = f"{first} to {output.checkpoints[-1].path}" if len(output.checkpoints) > 1 else first
        yield f"Averaged {count} ({between}) into {output.path} ({size(output.bytes)})"
        if (
            len({each.coefficient for each in output.checkpoints}) > 1
            or output.checkpoints[0].score is not None
        ):
            yield from _contributions(output, _MOST_ROWS if len(written) == 1 else 4)
    if written:
        yield from _entries(written[-1])
    yield from _notices(report.notices)
    if not written:
        return
    read, verified = (
        sum(getattr(rank, name) for rank in report.ranks) for name in ("bytes_read", "bytes_verified")
    )
    device = "CPU" if report.ranks[0].device == "cpu" else "GPU"
    where = (
        f"the {device}"
        if report.backend == "none"
        else f"{counted(len(report.ranks), device + ' rank')} over {report.backend}"
    )
    checked = "all" if verified == read else size(verified) if verified else "none"
    speed = size(read / report.seconds)
    yield f"Read {size(read)} in {report.seconds:.2f} s ({speed}/s) on {where}; CRCs verified {checked}."


def inspection(found: "Inspection") -> Iterator[str]:
    is_run = len(found.checkpoints) > 1
    yield f"{found.reference}: {found.format}{' (the reference)' if is_run else ''}"
    rows = [
        (
            s.name or "(bare)",
            f"{s.tensors:,}",
            f"{s.parameters:,}",
            ", ".join(f"{n} {d}" for d, n in s.dtypes.items()),
        )
        for s in found.sections
    ]
    yield from table([("section", "tensors", "parameters", "dtypes"), *rows])
    if ties := [" = ".join(names) for section in found.sections for names in section.ties]:
        yield f"  tied: {listing(dict.fromkeys(ties))}"
    if found.optimizers:
        yield f"  optimizer state: {listing(found.optimizers)}"
    if record := found.record:
        yield f"An average by distavg (options: {record.get('options') or 'the defaults'}):"
        recorded = [each for each in record.get("checkpoints", ()) if isinstance(each, dict)]
        columns = ("path", "step", "coefficient")
        yield from table([columns, *([each.get(column) for column in columns] for each in recorded)])
    metrics = list(dict.fromkeys(name for each in found.checkpoints for name in each.scores))
    shown = metrics[: 6 if is_run else _MOST_ROWS]
    yield ""
    yield from table(
        [
            ("checkpoint", "step", "epoch", *shown, "coefficient", "distance"),
            *(
                (
                    e.path,
                    e.step,
                    e.epoch,
                    *map(e.scores.get, shown),
                    e.coefficient if is_run else None,
                    e.distance,
                )
                for e in found.checkpoints
            ),
        ]
    )
    if metrics != shown:
        yield f"Further scores, in --json: {listing(metrics[len(shown) :], 40)}"
    for each in found.checkpoints:
        if each.differences:
            yield f"Differs: {each.path}: {'; '.join(each.differences)}"
    yield from _passed_over(found.passed_over, _MOST_ROWS)
    yield from _notices(found.notices)
