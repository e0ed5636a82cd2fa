"""Number a run's files alike. `last.pt` may state the epoch to go on with, beside its twin `epoch_4.pt`.

Such a file leads by 1, or by -1. That shows when it first has a twin, and from then on it is corrected.
"""

import contextlib
from collections.abc import Callable, Sequence

from distavg.discovery import names
from distavg.discovery.candidates import Candidate
from distavg.errors import InputError
from distavg.storage import paths

# By unit. A file's lead is the sum of two: that of all such files over the numbered ones, and its own.
Leads = dict[str, dict[str, int]]
_ALL = ""
Distance = dict[str, int]  # By unit.


def may_lead(checkpoint: Candidate) -> bool:
    is_numbered = names.parse(paths.name(checkpoint.file.path)).numbers  # A folder above it may be.
    return checkpoint.name.pattern.is_alias and checkpoint.states_position and not is_numbered


def is_open(checkpoint: Candidate, leads: Leads) -> bool:
    """Whether it may have a lead that is not known yet."""
    return may_lead(checkpoint) and not (_has(leads, _ALL) and _has(leads, _name(checkpoint)))


def correct(checkpoint: Candidate, leads: Leads) -> None:
    for unit, by_name in leads.items() if may_lead(checkpoint) else ():
        if (stated := getattr(checkpoint.info, unit)) is not None:
            setattr(checkpoint.info, unit, stated - by_name.get(_ALL, 0) - by_name.get(_name(checkpoint), 0))


def with_one_more(
    leads: Leads, checkpoints: Sequence[Candidate], are_equal: Callable[[Candidate, Candidate], bool]
) -> Leads | None:
    """If two of the `checkpoints`, as corrected so far, show another lead."""
    for alias in (checkpoint for checkpoint in checkpoints if is_open(checkpoint, leads)):
        for other, distance in _neighbours(alias, checkpoints):
            learnt = _name(alias) if may_lead(other) or _has(leads, _ALL) else _ALL
            with contextlib.suppress(InputError):  # One of them is not whole.
                if not _has(leads, learnt) and are_equal(alias, other):
                    settled = {_name(twin): 0 for twin in (alias, other) if may_lead(twin)}
                    return leads | {
                        unit: settled | leads.get(unit, {}) | {learnt: ahead}
                        for unit, ahead in distance.items()
                    }
    return None


def _name(checkpoint: Candidate) -> str:
    return checkpoint.name.pattern.text


def _has(leads: Leads, name: str) -> bool:
    return any(name in by_name for by_name in leads.values())


def _neighbours(alias: Candidate, checkpoints: Sequence[Candidate]) -> list[tuple[Candidate, Distance]]:
    """Those under other names that are at most one step and one epoch away, the nearest first."""
    found = [(other, _distance(alias, other)) for other in checkpoints if _name(other) != _name(alias)]
    return sorted((pair for pair in found if pair[1]), key=lambda pair: sum(map(abs, pair[1].values())))


def _distance(alias: Candidate, other: Candidate) -> Distance:
    """Empty, if it is more than one. A bare number may be either unit, so one is enough for it."""
    numbers = {unit: (getattr(alias.info, unit), getattr(other.info, unit)) for unit in ("step", "epoch")}
    ahead = {unit: own - their for unit, (own, their) in numbers.items() if None not in (own, their)}
    near = {unit: by for unit, by in ahead.items() if abs(by) <= 1}
    return near if near == ahead or other.info.is_guess else {}
