"""Put the checkpoints in order, oldest first, and refuse where the order matters and is not known."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

from distavg import storage
from distavg.discovery import globs, names
from distavg.discovery.alike import grouped, likeness
from distavg.discovery.candidates import Candidate
from distavg.errors import Advice, InputError, listing
from distavg.options import Options
from distavg.storage import paths

Positions = dict[Candidate, Any]  # Of those that have one.


def oldest_first(
    candidates: list[Candidate], options: Options, notify: Callable[[str], None]
) -> list[Candidate]:
    """Equals stay as listed, and one whose place is unknown stays where it is."""
    if options["order"] == "listed":
        return candidates
    if options["order"] == "mtime":
        return sorted(candidates, key=_mtime)
    _, positions = positions_of(candidates)
    if options["order"] == "step" and len(set(positions.values())) < len(candidates):
        by_time = Advice.use(order="mtime")
        raise InputError(
            f"--order step needs a different step or epoch for each checkpoint. Try {by_time}.",
            advice=[by_time],
        )
    placed = iter(sorted(positions, key=positions.__getitem__))
    ordered = [next(placed) if candidate in positions else candidate for candidate in candidates]
    if ordered != candidates and not options["order"] and any(c.is_listed for c in candidates):
        notify("The checkpoints were put in the order of their steps. --order listed keeps yours.")
    return ordered


def positions_of(candidates: list[Candidate]) -> tuple[str, Positions]:
    """By the best measure that all have, or else by the one that some have. And its name."""
    steps: Positions = {c: c.info.step for c in candidates if c.info.step is not None}
    epochs: Positions = {c: c.info.epoch for c in candidates if c.info.epoch is not None}
    times: Positions = {c: c.info.time for c in candidates if c.info.time}
    count = len(candidates)
    if any(candidate.problem for candidate in candidates) and (by_name := _by_names(candidates)):
        return "step", by_name  # A name and an envelope need not count alike.
    if len(steps) == count:
        if len(epochs) == count and _restart_in_each_epoch(candidates):
            return "step", {candidate: (epochs[candidate], step) for candidate, step in steps.items()}
        return "step", steps
    are_comparable = len({candidate.info.is_guess for candidate in candidates}) == 1
    if len(epochs) == count and are_comparable:
        return "epoch", {
            c: (epoch, c.info.time if len(times) == count else ()) for c, epoch in epochs.items()
        }
    if len(times) == count:
        return "time", times
    return ("step", steps) if steps else ("epoch", epochs)


def _by_names(candidates: list[Candidate]) -> Positions | None:
    if len({likeness(candidate.name) for candidate in candidates}) > 1:
        return None
    roles = (names.Role.EPOCH, names.Role.STEP, names.Role.BARE)
    numbers = {c: (c.name.time, *(c.name.integers(role) for role in roles)) for c in candidates}
    return numbers if len(set(numbers.values())) == len(candidates) else None


def _restart_in_each_epoch(candidates: list[Candidate]) -> bool:
    """Whether one series has steps that do not rise with its epochs."""
    if len({(candidate.run, candidate.name.pattern.label) for candidate in candidates}) > 1:
        return False
    steps_repeat = len({candidate.info.step for candidate in candidates}) < len(candidates)
    if not steps_repeat and any(candidate.name.position[1] is None for candidate in candidates):
        return False  # Rather, a resumed run has begun to count its epochs anew.
    pairs = sorted((candidate.info.epoch or 0, candidate.info.step or 0) for candidate in candidates)
    return any(a[0] < b[0] and a[1] >= b[1] for a, b in pairwise(pairs))


def require_known(candidates: list[Candidate], options: Options, needed_by: str) -> None:
    if options["order"] or len(candidates) < 2:
        return
    unit, positions = positions_of(candidates)
    unplaced = [candidate for candidate in candidates if candidate not in positions]
    which = listing(candidate.file.path for candidate in unplaced)
    averages = [c for c in candidates if c.is_average or names.is_named_as_average(paths.name(c.file.path))]
    if 0 < len(averages) < len(candidates) and positions and len(set(positions.values())) < len(candidates):
        rest = Advice.give(*(candidate.file.path for candidate in candidates if candidate not in averages))
        why = f"{listing(c.file.path for c in averages)} is an earlier average. Leave it out"
        raise _unknown_order(needed_by, why, [rest])
    if positions and unplaced:
        rest = Advice.give(*(candidate.file.path for candidate in positions))
        why = f"the {unit} of {which} is unknown, unlike the others'. Leave that out"
        raise unplaced[0].problem or _unknown_order(needed_by, why, [rest])
    if unplaced and not all(c.is_listed for c in candidates) and not _are_numbered_in_turn(candidates):
        raise _unknown_order(
            needed_by, f"nothing gives the steps of {which}. List them from the oldest on", []
        )
    listed = [candidate.file.path for candidate in unplaced]
    if listed and listed == sorted(listed) and listed != (by_number := paths.in_natural_order(listed)):
        why = (
            f"nothing gives the steps of {which}, and a shell puts 10 before 9. List them from the oldest on"
        )
        raise _unknown_order(needed_by, why, [Advice.give(*by_number)])
    for first, *equals in grouped(positions, positions.__getitem__).values():
        if equals:
            each = _each_run(candidates, positions)
            why = f"{first.file.path} and {equals[0].file.path} differ, and have the same {unit}. "
            why += f"Give one run ({listing(map(str, each))})" if each else "List those of one run"
            raise first.problem or _unknown_order(needed_by, why, each)


def repeated_steps(chosen: list[Candidate]) -> list[str]:
    """A notice, if files of one folder are several series. A shell's `*` gives them as if they were meant."""
    groups = grouped(
        (c for c in chosen if c.moment and c.weight is None and c.profile is None),
        lambda c: (c.run, c.moment),
    ).values()
    repeated = [group for group in groups if len(group) > 1]
    if len(repeated) < 2:
        return []
    example = listing(candidate.file.path for candidate in repeated[0])
    return [
        f"{len(repeated):,} steps have several checkpoints each, as {example}. All are averaged together."
    ]


def _unknown_order(needed_by: str, why: str, advice: list[Advice]) -> InputError:
    listed, by_time = Advice.use(order="listed"), Advice.use(order="mtime")
    return InputError(
        f"{needed_by} needs the order, but {why}, or say what oldest means, with {listed} or {by_time}.",
        advice=[*advice, listed, by_time],
    )


def _are_numbered_in_turn(candidates: list[Candidate]) -> bool:
    """As the folders are that a glob gave, where no word says what their numbers count."""
    folders = [names.parse(candidate.file.path) for candidate in candidates]
    counts = {name.texts(names.Role.BARE) for name in folders}
    return (
        len(set(map(likeness, folders))) == 1
        and len(counts) == len(candidates)
        and len({c.run for c in candidates}) > 1
    )


def _each_run(candidates: list[Candidate], positions: Positions) -> list[Advice]:
    runs = grouped(candidates, lambda candidate: (candidate.run, candidate.name.pattern.label)).values()
    if any(len({positions[candidate] for candidate in run}) < len(run) or len(run) < 2 for run in runs):
        return []
    return [globs.advice_for(run, candidates) for run in runs]


def _mtime(candidate: Candidate) -> float:
    file = candidate.file
    members = storage.children(file.path).values() if file.is_folder else ()
    return max((member.mtime for member in members), default=file.mtime)
