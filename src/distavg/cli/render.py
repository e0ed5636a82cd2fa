"""Plans and reports as lines of text."""

from collections.abc import Iterator

from distavg.cli.terminal import size, table
from distavg.errors import counted, listing
from distavg.report import NOT_CHOSEN, TWIN, EntrySummary, Output, PassedOver, Plan, Report
from distavg.storage import paths

MOST_ROWS = 12


def _checkpoints(output: Output, most: int | None) -> tuple[str, list[str]]:
    """A phrase for them, and their table."""
    folder, names = paths.below_common_folder([chosen.path for chosen in output.checkpoints])
    rows: list[tuple[object, ...]] = [
        (name, chosen.step, chosen.epoch, chosen.score, f"{chosen.coefficient:.4g}")
        for name, chosen in zip(names, output.checkpoints, strict=True)
    ]
    if most and len(rows) > most:
        rows[most // 2 : -most // 2] = [(f"({len(rows) - most:,} more)", "", "", "", "")]
    heading = ("checkpoint", "step", "epoch", output.metric or "score", "coefficient")
    return counted(len(names), "checkpoint") + (f" in {folder}" if folder else ""), table([heading, *rows])


def _entries(output: Output) -> Iterator[str]:
    """A section stands under one heading, with what is copied of it."""
    averaged = {entry.entry for entry in output.entries if entry.action == "averaged"}
    copied = {
        entry.entry: entry for entry in output.entries if entry.action == "copied" and entry.entry in averaged
    }
    for action in ("averaged", "copied", "left out"):
        entries = [entry for entry in output.entries if entry.action == action]
        entries = [entry for entry in entries if action == "averaged" or entry.entry not in averaged]
        members: dict[str, list[str]] = {}  # By their reason.
        texts = []
        for entry in entries:
            if entry.reason and not entry.tensors:
                members.setdefault(entry.reason, []).append(entry.entry)
            else:
                texts.append(_entry(entry, copied.get(entry.entry)))
        groups = [listing(texts, MOST_ROWS), *(f"{listing(names)} ({why})" for why, names in members.items())]
        if entries:
            yield f"  {action + ':':9} {'; '.join(filter(None, groups))}"


def _entry(entry: EntrySummary, copied: EntrySummary | None) -> str:
    if not entry.tensors:
        return entry.entry
    details = f"{counted(entry.tensors, 'tensor')}, {size(entry.bytes)}"
    if copied:
        details += f"; {copied.tensors:,} more copied as {copied.reason}: {_names(copied)}"
    elif entry.reason:
        details += f"; {entry.reason}: {_names(entry)}"
    return f"{entry.entry} ({details})"


def _names(entry: EntrySummary) -> str:
    """Each layer's counter has the same last word."""
    endings = [name.rpartition(".")[2] for name in entry.names]
    short = (
        f"*.{ending}" if endings.count(ending) > 1 else name
        for name, ending in zip(entry.names, endings, strict=True)
    )
    return listing(dict.fromkeys(short), 3)


def passed_over(others: list[PassedOver], most: int, folder: str = "") -> Iterator[str]:
    by_reason: dict[str, list[str]] = {}
    has_many_twins = len({other.reason for other in others if other.reason.startswith(TWIN)}) > 3
    for other in others:
        reason = f"{TWIN} another" if has_many_twins and other.reason.startswith(TWIN) else other.reason
        by_reason.setdefault(reason, []).append(other.path.removeprefix(folder and folder + "/"))
    for reason, names in by_reason.items():
        yield f"Passed over ({reason}): {listing(names, most)}"


def notices(texts: list[str]) -> Iterator[str]:
    return (f"Notice: {notice}" for notice in texts)


def plan(plan: Plan) -> Iterator[str]:
    for output in plan.outputs:
        state = "is already done" if output.already_done else f"would be written ({size(output.bytes)})"
        phrase, rows = _checkpoints(output, None)
        yield f"{output.path} {state}, from {phrase}:"
        yield from rows
        yield from _entries(output)
    yield from passed_over(plan.passed_over, MOST_ROWS)
    yield from notices(plan.notices)
    yield f"To read: {size(plan.bytes_to_read)}. To write: {size(plan.bytes_to_write)}."


def report(report: Report, may_divide_tensors: bool = False) -> Iterator[str]:
    written = [output for output in report.outputs if not output.already_done]
    for output in report.outputs:
        phrase, rows = _checkpoints(output, MOST_ROWS if len(written) == 1 else 4)
        if output.already_done:
            yield f"{output.path} is already done: it is the average of {phrase}, as they are now."
        else:
            yield f"Averaged {phrase} into {output.path} ({size(output.bytes)}):"
            yield from rows
    if written:
        yield from _entries(written[-1])
    yield from passed_over([other for other in report.passed_over if other.reason != NOT_CHOSEN], 3)
    yield from notices(report.notices)
    if written:
        yield _speed(report)
    busy = sum(bool(rank.checkpoints) for rank in report.ranks)
    if written and may_divide_tensors and busy < len(report.ranks):
        yield from more_with_tensors(busy, len(report.ranks), "rank", written[0].path)


def more_with_tensors(busy: int, count: int, noun: str, output: str) -> Iterator[str]:
    if not paths.is_url(output):
        yield (
            f"There were checkpoints for only {busy} of the {counted(count, noun)}. "
            "With --parallel tensors, all would read and write."
        )


def _speed(report: Report) -> str:
    read = sum(rank.bytes_read for rank in report.ranks)
    verified = sum(rank.bytes_verified for rank in report.ranks)
    device = "CPU" if report.ranks[0].device == "cpu" else "GPU"
    where = (
        f"the {device}"
        if report.backend == "none"
        else f"{counted(len(report.ranks), device + ' rank')} over {report.backend}"
    )
    checked = f"; CRCs verified {'all' if verified == read else size(verified)}" if verified else ""
    return (
        f"Read {size(read)} in {report.seconds:.2f} s ({size(read / report.seconds)}/s) on {where}{checked}."
    )
