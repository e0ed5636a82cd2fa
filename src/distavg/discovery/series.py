"""Find the one series among the checkpoints of a run or a glob, and what joins it."""

from collections.abc import Hashable, Sequence

from distavg import frameworks
from distavg.discovery import globs, metrics, names, twins
from distavg.discovery.alike import grouped, likeness
from distavg.discovery.candidates import Candidate, Found
from distavg.discovery.catalog import Catalog
from distavg.discovery.names import Role
from distavg.discovery.twins import Twins
from distavg.errors import Advice, InputError
from distavg.formats.registry import SUFFIX
from distavg.frameworks import conventions
from distavg.options import Options
from distavg.report import DANGLING
from distavg.storage import paths

Series = list[Candidate]


def checkpoints_among(candidates: Sequence[Candidate], found: Found) -> list[Candidate]:
    """One that cannot be read stays if it is named like a checkpoint, or like one that can."""
    readable = {likeness(candidate.name): candidate for candidate in candidates if not candidate.problem}
    # A dangling link in the place of a step's folder stands for what the other steps' folders hold.
    in_folder = {text.partition("/")[0]: example for (text, _), example in readable.items() if "/" in text}
    kept = []
    for candidate in candidates:
        file, name = candidate.file, paths.name(candidate.file.path)
        if file.is_dangling and (example := in_folder.get(candidate.name.pattern.text)):
            own = candidate.name.numbers
            candidate.name = names.Name(example.name.pattern, own + example.name.numbers[len(own) :])
        if candidate.is_average or names.is_named_as_average(name):
            found.pass_over(file, "an earlier average")
            continue
        found.protected.append(file)
        is_named_as_checkpoint = likeness(candidate.name) in readable or SUFFIX.search(name)
        if frameworks.RECOVERY_FILE.fullmatch(name):
            found.pass_over(file, "a recovery file")
        elif file.is_dangling and not (candidate.name.numbers and is_named_as_checkpoint):
            found.pass_over(file, DANGLING)
        elif not candidate.has_sections:
            found.pass_over(file, "no model tensors")
        elif is_named_as_checkpoint:
            kept.append(candidate)
        elif file.is_folder:
            found.pass_over(file, "no model tensors")
    return kept


def is_numbered(candidate: Candidate) -> bool:
    """Whether its name could be the first of a series, unlike `resnet50.pt`."""
    name = candidate.name
    return name.has_position or (bool(name.numbers) and not name.pattern.label)


class SeriesFinder:
    def __init__(self, catalog: Catalog, options: Options, found: Found) -> None:
        self._catalog, self._options, self._found = catalog, options, found
        self._twins = Twins(catalog)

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
        return self._with_others(series, others + strays)

    def _all_series(self, candidates: list[Candidate]) -> list[Series]:
        numbered = [candidate for candidate in candidates if candidate.name.numbers]
        groups = [
            part for alike in grouped(numbered, lambda c: likeness(c.name)).values() for part in _split(alike)
        ]
        plain = [group for group in groups if not group[0].name.pattern.is_alias]
        for possible in (plain, groups):
            if several := [group for group in self._merged(possible) if len(group) > 1]:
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
        if not self._is_same_model(ours[0], theirs[0]):
            return False
        at_step = {candidate.info.step: candidate for candidate in ours}
        shared = [
            (candidate, at_step[step]) for candidate in theirs if (step := candidate.info.step) in at_step
        ]
        if not all(self._twins.original_of(one, [other]) for one, other in shared[-2:]):
            return False
        return bool(shared) or own.pattern.label == their.pattern.label

    def _is_same_model(self, one: Candidate, other: Candidate) -> bool:
        try:
            ours, theirs = self._catalog.index(one.file), self._catalog.index(other.file)
        except InputError:
            return False
        if ours.schema is theirs.schema:
            return True
        common = twins.common_sections(ours, theirs)
        counts = {len(ours.schema.sections), len(theirs.schema.sections), len(common)}
        return (len(counts) == 1 or bool(self._options["only"] and common)) and all(
            sorted(stored.shape for stored in own.values())
            == sorted(stored.shape for stored in their.values())
            for own, their in common
        )

    def _with_others(self, series: Series, others: list[Candidate]) -> Series:
        """The newest joins the series, and with --best so does any that has a score. No twin does."""
        readable = [candidate for candidate in series if not candidate.problem]
        wanted = metrics.meant(self._options["metric"], series + others) if self._options["best"] else []
        newest = _newest(series, others)
        joined: list[Candidate] = []
        for other in sorted(others, key=lambda other: other not in newest):
            is_scored = not metrics.scores_of(other).keys().isdisjoint(wanted)
            if other.problem or not readable or not (is_scored or other in newest):
                reason = DANGLING if other.file.is_dangling else _why_not(other)
                self._found.pass_over(other.file, reason)
            elif original := self._twins.original_of(other, readable + joined):
                twins.merge(other, original, self._found)
            elif not self._fits(other, readable[-1]):
                self._found.pass_over(other.file, "another model")
            elif other.moment and any(other.moment == known.moment for known in series + joined):
                self._found.pass_over(other.file, f"other weights of {other.moment[0]} {other.moment[1]}")
            else:
                joined.append(other)
        return [c for c in joined if not c.moment] + series + [c for c in joined if c.moment]

    def _fits(self, other: Candidate, member: Candidate) -> bool:
        differing = other.name.pattern.label ^ member.name.pattern.label
        return differing.isdisjoint(conventions.SMOOTHED_WORDS) and self._is_same_model(other, member)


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
            if are_series and len(groups) > 1 and len(distinct) < len(alike):
                return groups
    return [alike]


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


def _newest(series: Series, others: list[Candidate]) -> list[Candidate]:
    """Those of the `others` whose own step shows that nothing is newer."""
    readable = [candidate for candidate in series if not candidate.problem]
    possible = [other for other in others if other.name.pattern.is_alias or not is_numbered(other)]
    if any(candidate.info.is_guess for candidate in readable):  # Its numbers may count something else.
        possible = [other for other in possible if "best" not in other.name.pattern.text.lower()]
    for unit in ("step", "epoch"):
        known = [getattr(candidate.info, unit) for candidate in readable]
        theirs = {other: at for other in possible if (at := getattr(other.info, unit)) is not None}
        if known and None not in known and theirs:
            latest = max(theirs.values())
            return [other for other, at in theirs.items() if at == latest > max(known)]
    return []


def _why_not(other: Candidate) -> str:
    if other.name.numbers and not other.name.pattern.is_alias:
        return "not of the series"
    return "not newer than the series" if other.moment else "unnumbered, with no step"


def _mark_clashes(series: Series) -> None:
    """Two of one step with different weights are from two runs, unless all are of that step."""
    placed = grouped(
        (c for c in series if c.moment and not c.problem), lambda c: (c.run, c.name.position, c.moment)
    )
    for (_, named, _), (first, *others) in placed.items():
        is_copy = others and names.without_copy_mark(others[0].file.path) == names.without_copy_mark(
            first.file.path
        )
        if others and (is_copy or (named[0] is not None and len({key[2] for key in placed}) > 1)):
            problem = InputError(
                f"{first.file.path} and {others[0].file.path} are named for one step, "
                "but their weights differ. Do they come from two runs? List the checkpoints that you want."
            )
            for candidate in (first, *others):
                candidate.problem = problem


def advice_for(series: Series, everything: Sequence[Candidate]) -> Advice:
    """The inputs that give this series: a glob, if possible with its `last` and `best`, or else its files."""
    pattern = series[0].name.pattern
    aliases = [
        other
        for other in everything
        if other.name.pattern.is_alias
        and (other.name.pattern.label, other.name.pattern.suffix) == (pattern.label, pattern.suffix)
    ]
    for wanted in (dict.fromkeys(series + aliases), dict.fromkeys(series)):
        others = [other.file.path for other in everything if other not in wanted]
        if found := globs.matching([candidate.file.path for candidate in wanted], others):
            return Advice.give(found)
    return Advice.give(*(candidate.file.path for candidate in series))


def _several_series(several: list[Series], everything: list[Candidate], given: str) -> InputError:
    problems = [candidate.problem for series in several for candidate in series]
    if all(problems) and problems[0]:
        return problems[0]
    advice = [advice_for(series, everything) for series in several]
    return InputError(
        f"{given} holds {len(several)} series of checkpoints. Choose one: {', '.join(map(str, advice))}",
        advice=advice,
    )
