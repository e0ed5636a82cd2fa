"""What numbers in names mean once the names are seen together."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from distavg.discovery.candidates import Candidate
from distavg.discovery.names import DASH, Name, Role
from distavg.frameworks import conventions
from distavg.frameworks.base import TrainingInfo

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
        if len(group) < 2 or Role.BARE not in group[0].name.pattern.roles:
            continue
        bare = [candidate.name.integers(Role.BARE) for candidate in group]
        if len({candidate.name.position for candidate in group}) > 1 or len(set(map(len, bare))) > 1:
            continue
        is_dated = len({candidate.name.time for candidate in group}) > 1
        if not is_dated and (numbers := _counting_column(bare)):
            _assign(group, numbers)
        elif len(set(bare)) > 1 and not _is_grid(bare):
            for candidate, own in zip(group, bare, strict=True):
                candidate.info.time += own


def _counting_column(rows: list[tuple[int, ...]]) -> tuple[int, ...]:
    """The first that tells the names apart and rises with them."""
    distinct = sorted(set(rows))
    for index, column in enumerate(zip(*distinct, strict=True)):
        if len(column) > 1 and list(column) == sorted(set(column)):
            return tuple(row[index] for row in rows)
    return ()


def _is_grid(rows: list[tuple[int, ...]]) -> bool:
    """Whether they could as well be several series over the same steps."""
    return len({row[-1] for row in rows}) < len(set(rows))


def _assign(group: list[Candidate], numbers: tuple[int, ...]) -> None:
    pairs = list(zip(group, numbers, strict=True))
    for candidate in group:
        if (
            candidate.name.has_position and not candidate.states_position
        ):  # All have it in their names, so it is a setting.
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
    """They are the weakest evidence. In `reward-52.3`, the hyphen is a sign if a name like it has none."""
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
            if metric not in info.scores:
                is_signed = (likeness(candidate.name), metric) in undashed
                info.scores[metric] = float(text.replace(DASH, "-" if is_signed else ""))
                if text[0] == DASH and not is_signed:
                    _doubt_sign(info, metric, candidate.name)


def _doubt_sign(info: TrainingInfo, metric: str, name: Name) -> None:
    may_be_negative = not conventions.OFTEN_NEGATIVE.isdisjoint(conventions.words(metric))
    if may_be_negative and "-" not in name.pattern.text:
        info.modes[metric] = ""
