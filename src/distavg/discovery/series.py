"""Find the one series among the checkpoints of a run or a glob."""

from collections.abc import Hashable
from itertools import pairwise

from distavg.discovery import globs, names
from distavg.discovery.alike import grouped, likeness
from distavg.discovery.candidates import Candidate, Found, Series
from distavg.discovery.catalog import Catalog
from distavg.discovery.joining import Joiner
from distavg.discovery.names import Role
from distavg.discovery.twins import Twins
from distavg.errors import InputError
from distavg.options import Options


class SeriesFinder:
    def __init__(self, catalog: Catalog, options: Options, found: Found) -> None:
        self._found, self._twins = found, Twins(catalog)
        self._joiner = Joiner(catalog, options, found, self._twins)

    def one_series(self, own: list[Candidate], strays: list[Candidate], given: str) -> list[Candidate]:
        """Without a series, all of `own` are taken. `given` is what the user typed."""
        several = self._all_series(own)
        if len(several) > 1:
            raise _several_series(several, own, given)
        if not several:
            for candidate in strays:
                self._found.pass_over(candidate.file, "outside the run's series")
            return self._twins.count_once(own, self._found)
        members = set(several[0])
        series = self._twins.count_once([candidate for candidate in own if candidate in members], self._found)
        _mark_clashes(series)
        others = [candidate for candidate in own if candidate not in members]
        return self._joiner.with_others(series, others + strays)

    def _all_series(self, candidates: list[Candidate]) -> list[Series]:
        numbered = [candidate for candidate in candidates if candidate.name.numbers]
        groups = [
            part for alike in grouped(numbered, lambda c: likeness(c.name)).values() for part in _split(alike)
        ]
        plain = [group for group in groups if not group[0].name.pattern.is_alias]
        if several := [group for group in self._merged(plain) if len(group) > 1]:
            for group in groups:
                if len(several) == 1 and group[0].name.pattern.is_alias:
                    several[0] += self._joiner.in_range_of(several[0], group)
            return several
        if several := [group for group in self._merged(groups) if len(group) > 1]:
            return several
        singles = [group[0] for group in plain or groups]
        if len(singles) > 1 and _are_models_of_one_step(singles):
            return [[candidate] for candidate in singles]
        others = [candidate for candidate in candidates if candidate not in singles]
        has_just_begun = len(singles) == 1 and all(other.name.pattern.is_alias for other in others)
        return [singles] if has_just_begun and not singles[0].name.pattern.is_alias else []

    def _merged(self, groups: list[Series]) -> list[Series]:
        """A run may name its checkpoints in two ways, as by epoch and by step, or by hand."""
        merged: list[Series] = []
        for group in sorted(groups, key=len, reverse=True):
            if host := next((host for host in merged[:4] if self._are_one_series(host, group)), None):
                host += group
            else:
                merged.append(list(group))
        return merged

    def _are_one_series(self, ours: Series, theirs: Series) -> bool:
        """They state their steps, are of one model, and agree wherever they have the same step."""
        own, their = ours[0].name, theirs[0].name
        both = [candidate for candidate in (*ours, *theirs) if not candidate.problem]
        if likeness(own) == likeness(their) or own.pattern.suffix != their.pattern.suffix:
            return False
        if not all(candidate.states_position and candidate.info.step is not None for candidate in both):
            return False
        if not self._joiner.is_same_model(ours[0], theirs[0]):
            return False
        at_step = {candidate.info.step: candidate for candidate in ours}
        shared = [
            (candidate, at_step[step]) for candidate in theirs if (step := candidate.info.step) in at_step
        ]
        if not all(self._twins.original_of(one, [other]) for one, other in shared[-2:]):
            return False
        return bool(shared) or own.pattern.label == their.pattern.label


def _split(alike: Series) -> list[Series]:
    """Alike names are several series if a number tells runs or ranks apart, or if their steps repeat."""
    roles = alike[0].name.pattern.roles
    if len(alike) < 2 or len(roles) < 2:
        return [alike]
    by_run = list(grouped(alike, lambda c: (c.name.texts(Role.RUN), c.name.texts(Role.PIECE))).values())
    if 1 < len(by_run) < len(alike) or (len(by_run) > 1 and _are_pieces(alike)):
        return [part for group in by_run for part in _split(group)]
    for column, role in enumerate(roles):
        if role not in (Role.STEP, Role.EPOCH):
            groups = list(grouped(alike, lambda c: c.name.numbers[column]).values())  # noqa: B023
            places = [[_place(candidate, column) for candidate in group] for group in groups]
            distinct = {place for own in places for place in own}
            are_series = all(len(set(own)) == len(own) > 1 for own in places)
            if are_series and len(groups) > 1 and (len(distinct) < len(alike) or _interleave(groups, column)):
                return groups
    return [alike]


def _interleave(groups: list[Series], column: int) -> bool:
    """Whether a setting, as in `bs32_step200` and `bs64_step150`, tells series over the same span apart."""
    pattern = groups[0][0].name.pattern
    key = pattern.keys[column]
    if pattern.label.isdisjoint((key, f"{key}s")) or any(not c.moment for group in groups for c in group):
        return False
    spans = sorted(sorted(c.moment for c in group if c.moment) for group in groups)
    return any(later[0] < earlier[-1] for earlier, later in pairwise(spans))


def _are_pieces(candidates: Series) -> bool:
    """Whether they are numbered from 0 as ranks are, and unlike the ranks of LoRAs."""
    pieces = [candidate.name.integers(Role.PIECE) for candidate in candidates]
    return all(pieces) and not all(map(any, pieces))


def _place(candidate: Candidate, without_column: int) -> Hashable:
    """Its step and epoch, or without either its other numbers."""
    numbers = candidate.name.numbers
    position = candidate.info.step, candidate.info.epoch
    return position if candidate.moment else numbers[:without_column] + numbers[without_column + 1 :]


def _are_models_of_one_step(singles: list[Candidate]) -> bool:
    """As G_100.pth and D_100.pth are."""
    ends = {c.name.numbers[-1] if c.name.pattern.text.endswith(("_\0", "-\0")) else None for c in singles}
    return _are_pieces(singles) or (len(ends) == 1 and None not in ends)


def _mark_clashes(series: Series) -> None:
    """Two of one step with different weights are from two runs, unless all are of that step."""
    placed = grouped(
        (c for c in series if c.moment and not c.problem), lambda c: (c.run, c.name.position, c.moment)
    )
    for (_, named, _), (first, *others) in placed.items():
        unmarked = {names.without_copy_mark(candidate.file.path) for candidate in (first, *others[:1])}
        is_copy = len(unmarked) == 1
        if others and (is_copy or (named[0] is not None and len({key[2] for key in placed}) > 1)):
            problem = InputError(
                f"{first.file.path} and {others[0].file.path} are named for one step, "
                "but their weights differ. Do they come from two runs? List the checkpoints that you want."
            )
            for candidate in (first, *others):
                candidate.problem = problem


def _several_series(several: list[Series], everything: list[Candidate], given: str) -> InputError:
    problems = [candidate.problem for series in several for candidate in series]
    if all(problems) and problems[0]:
        return problems[0]
    advice = [globs.advice_for(series, everything) for series in several]
    return InputError(
        f"{given} holds {len(several)} series of checkpoints. Choose one: {', '.join(map(str, advice))}",
        advice=advice,
    )
