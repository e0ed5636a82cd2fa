"""Which of a run's other checkpoints, such as `last.pt` and `best.pt`, join its series."""

from itertools import pairwise

from distavg.discovery import metrics, twins
from distavg.discovery.candidates import Candidate, Found, Series
from distavg.discovery.catalog import Catalog
from distavg.discovery.twins import Twins
from distavg.errors import InputError
from distavg.frameworks import conventions
from distavg.options import Options
from distavg.report import DANGLING


class Joiner:
    def __init__(self, catalog: Catalog, options: Options, found: Found, twins: Twins) -> None:
        self._catalog, self._options, self._found, self._twins = catalog, options, found, twins

    def in_range_of(self, series: Series, marked: Series) -> Series:
        """Such as `epoch_4_best.pt`, which stands in for a step that the series lacks."""
        moments = {candidate.moment for candidate in series if candidate.moment}
        example, pattern = series[-1], marked[0].name.pattern
        is_alike = (pattern.label, pattern.suffix) == (
            example.name.pattern.label,
            example.name.pattern.suffix,
        )
        if not (is_alike and moments) or example.info.is_guess or not self._fits(marked[0], example):
            return []
        unit, oldest = min(moments)
        placed = [
            other
            for other in marked
            if other.moment and not other.info.is_guess and other.moment not in moments
        ]
        return [
            other for other in placed if other.moment and other.moment[0] == unit and other.moment[1] > oldest
        ]

    def is_same_model(self, one: Candidate, other: Candidate) -> bool:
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

    def with_others(self, series: Series, others: list[Candidate]) -> Series:
        """The newest joins the series, and with --best so does any that has a score. No twin does."""
        readable = [candidate for candidate in series if not candidate.problem]
        wanted = metrics.meant(self._options["metric"], series + others) if self._options["best"] else []
        own = [other for other in others if _may_be_of(other, readable)]
        newest = _newest(readable, own)
        links = {candidate.file.fingerprint: candidate for candidate in readable}
        joined: list[Candidate] = []
        for other in sorted(others, key=lambda other: (other not in newest, len(other.name.pattern.label))):
            is_scored = other in own and not metrics.scores_of(other).keys().isdisjoint(wanted)
            if (linked := links.get(other.file.fingerprint)) and twins.are_one_file(other.file, linked.file):
                twins.merge(other, linked, self._found)
            elif not (is_scored or other in newest):
                self._found.pass_over(other.file, _why_not(other, other in own))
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
        if not self.is_same_model(other, member):
            return False
        theirs, ours = (self._catalog.index(candidate.file).schema.sections for candidate in (other, member))
        return conventions.SMOOTHED_WORDS.isdisjoint(conventions.words(" ".join(theirs.keys() - ours.keys())))


def _may_be_of(other: Candidate, series: Series) -> bool:
    """Whether its name lets it be of this run. With a word of its own, as `pretrained`, its step must too."""
    if other.problem or not series:
        return False
    ours, theirs = series[-1].name.pattern.label, other.name.pattern.label
    if "init" in other.name.pattern.text.lower() or not conventions.SMOOTHED_WORDS.isdisjoint(ours ^ theirs):
        return False
    if theirs <= ours:
        return True
    if not ours <= theirs:  # As `teacher` beside `student`.
        return False
    unit, at = other.moment or ("", 0)
    known = sorted(c.moment[1] for c in series if c.moment and c.moment[0] == unit)
    return not known or at <= known[-1] + max((b - a for a, b in pairwise(known)), default=known[-1])


def _newest(series: Series, others: list[Candidate]) -> list[Candidate]:
    """Those of the `others` whose own step shows that nothing is newer."""
    label = series[-1].name.pattern.label if series else frozenset()
    possible = [
        other
        for other in others
        if other.name.pattern.is_alias
        or not other.name.numbers
        or (other.name.pattern.label == label and not other.is_numbered)
    ]
    if any(candidate.info.is_guess for candidate in series):  # Its numbers may count something else.
        possible = [other for other in possible if "best" not in other.name.pattern.text.lower()]
    for unit in ("step", "epoch"):
        known = [getattr(candidate.info, unit) for candidate in series]
        theirs = {other: at for other in possible if (at := getattr(other.info, unit)) is not None}
        if known and None not in known and theirs:
            latest = max(theirs.values())
            return [other for other, at in theirs.items() if at == latest > max(known)]
    return []


def _why_not(other: Candidate, may_be_of_run: bool) -> str:
    if other.file.is_dangling:
        return DANGLING
    if not (other.moment or other.name.numbers):
        return "unnumbered, with no step"
    is_unnumbered = other.name.pattern.is_alias or not other.name.numbers
    return "not newer than the series" if may_be_of_run and is_unnumbered else "not of the series"
