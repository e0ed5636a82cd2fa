"""What numbers in names mean once the names are seen together."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import pairwise
from typing import TypeVar

from distavg.discovery.candidates import Candidate
from distavg.discovery.names import DASH, Name, Role
from distavg.frameworks import conventions

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def likeness(name: Name) -> tuple[str, str]:
    """It is the same for names that are alike but for their numbers."""
    return name.pattern.text, name.pattern.suffix


def interpret_numbers(candidates: Sequence[Candidate]) -> None:
    """A bare number serves as the step and as the epoch, unless the checkpoints show which it is."""
    for group in grouped(candidates, lambda candidate: likeness(candidate.name)).values():
        if len(group) < 2:
            continue
        _mend_positions(group)
        if Role.BARE not in group[0].name.pattern.roles:
            continue
        bare = [candidate.name.integers(Role.BARE) for candidate in group]
        if len({candidate.name.position for candidate in group}) > 1 or len(set(map(len, bare))) > 1:
            continue
        is_dated = len({candidate.name.time for candidate in group}) > 1
        columns = [] if is_dated else _counting_columns(bare)
        if len(columns) == 1:
            _assign(group, columns[0])
        elif not columns and len(set(bare)) > 1 and not _is_grid(bare):
            for candidate, own in zip(group, bare, strict=True):
                candidate.info.time += own


def _mend_positions(group: list[Candidate]) -> None:
    named = [candidate.name.position[0] for candidate in group]
    if len({candidate.info.step for candidate in group}) == 1 and len(set(named) - {None}) == len(group):
        for candidate, step in zip(group, named, strict=True):  # What all state alike is a setting.
            candidate.info.step = step
    keys = group[0].name.pattern.keys
    column = next((index for index, key in enumerate(keys) if key in conventions.EPOCH_WORDS), None)
    if column is not None and any(c.name.pattern.roles[column] is Role.OTHER for c in group):
        for candidate in group:  # Fractions of epochs give an order, and no epoch.
            candidate.info.time = (float(candidate.name.numbers[column].lstrip(DASH)),)
            candidate.info.epoch = candidate.info.epoch if candidate.states_position else None


def _counting_columns(rows: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Those that may be the step, if they give different orders. Even gaps settle that."""
    distinct = sorted(set(rows))
    columns = dict(enumerate(zip(*distinct, strict=True)))
    unique = {index: column for index, column in columns.items() if len(set(column)) == len(column) > 1}
    rising = [index for index, column in unique.items() if list(column) == sorted(column)]
    possible = rising[:1] + [index for index in unique if rising and index not in rising]
    even = [index for index in possible if len({b - a for a, b in pairwise(sorted(unique[index]))}) == 1]
    return [tuple(row[index] for row in rows) for index in even[:1] or possible]


def _is_grid(rows: list[tuple[int, ...]]) -> bool:
    """Whether they could as well be several series over the same steps."""
    return len({row[-1] for row in rows}) < len(set(rows))


def _assign(group: list[Candidate], numbers: tuple[int, ...]) -> None:
    pairs = list(zip(group, numbers, strict=True))
    for candidate in group:
        # All have the same position in their names, so that is a setting.
        if candidate.name.has_position and not candidate.states_position:
            candidate.info.step = candidate.info.epoch = None
    readable = [(candidate.info, number) for candidate, number in pairs if not candidate.problem]
    # A name and an envelope may count epochs from 0 and from 1.
    is_epoch = any(candidate.info.epoch is not None for candidate in group) and all(
        info.epoch is not None and abs(info.epoch - number) <= 1 for info, number in readable
    )
    fits_as_step = not is_epoch and all(info.step in (None, number) for info, number in readable)
    fits_as_epoch = all(info.epoch is None and info.step != number for info, number in readable)
    for candidate, number in pairs:
        info = candidate.info
        info.is_guess = info.step is None and info.epoch is None
        if info.step is None and fits_as_step:
            info.step = number
        if info.epoch is None and (is_epoch or fits_as_epoch):
            info.epoch = number


def scores_in_names(candidates: Sequence[Candidate]) -> None:
    """They are the weakest evidence."""
    written = {candidate: candidate.name.written_scores() for candidate in candidates}
    undashed = {
        (likeness(candidate.name), metric)
        for candidate, scores in written.items()
        for metric, text in scores.items()
        if text[0] != DASH
    }
    for candidate, scores in written.items():
        info = candidate.info
        for metric, text in scores.items():
            if metric in info.scores or metric.endswith(tuple(info.stale)):
                continue
            sign = (
                "-" if (likeness(candidate.name), metric) in undashed else _hyphen_in(candidate.name, metric)
            )
            if sign is None:
                info.doubts[metric] = "the hyphen before it in the name may or may not be a minus sign"
            else:
                info.scores[metric] = float(text.replace(DASH, sign))


def _hyphen_in(name: Name, metric: str) -> str | None:
    """The sign in `reward-52.3`, by how the name sets its other numbers off. None if that leaves a doubt."""
    text = name.pattern.text
    if conventions.OFTEN_NEGATIVE.isdisjoint(conventions.words(metric)) or "-\0" in text:
        return ""
    are_others_glued = len(name.numbers) > 1 and "-" not in text and "_\0" not in text
    return "-" if are_others_glued else None
