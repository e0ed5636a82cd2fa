"""Which of the places in a folder is the run, and what else belongs to it."""

from typing import NamedTuple

from distavg.discovery import globs, names
from distavg.discovery.alike import grouped, likeness
from distavg.discovery.candidates import Candidate, Found
from distavg.discovery.places import Place
from distavg.errors import Advice, InputError


class Run(NamedTuple):
    own: list[Candidate]  # In its own folder.
    strays: list[Candidate]  # Of the same run, above or beside that folder.


Places = list[tuple[Place, list[Candidate]]]


def the_run(places: Places, given: str, found: Found) -> Run:
    """The outermost series is the run. Two, of which neither lies inside the other, are an error."""
    places = [(place, candidates) for place, candidates in places if candidates]
    runs = _outermost([pair for pair in places if _has_series(*pair)]) or _outermost(
        [pair for pair in places if _has_series(*pair, or_begun=True)]
    )
    if runs:
        runs += [pair for pair in places if _is_rival(pair, runs)]
    else:
        runs = _numbered_folders(places) or _outermost(places)
    if len(runs) > 1:
        raise _several_runs(runs, given)
    if not runs:
        return Run([], [])
    ((home, own),) = runs
    strays = []
    for place, candidates in places:
        if place is not home and _is_part_of(place, home):
            strays += candidates
        elif place is not home:
            for candidate in candidates:
                found.pass_over(candidate.file, "outside the run's series")
    return Run(own, strays)


def _has_series(place: Place, candidates: list[Candidate], or_begun: bool = False) -> bool:
    """Names such as `best_3.pt` or `best/` make a series only where there is no other."""
    if or_begun:
        return any(candidate.is_numbered for candidate in candidates)
    is_for_aliases = bool(place.parts) and names.is_alias_folder(place.parts[-1])
    numbered = [c for c in candidates if c.name.numbers and not c.name.pattern.is_alias]
    groups = grouped(numbered, lambda candidate: likeness(candidate.name)).values()
    return not is_for_aliases and any(len(group) > 1 for group in groups)


def _numbered_folders(places: Places) -> Places:
    """Such as `try_1` and `try_2`. A `final.pt` above them does not make them count for less."""
    groups = grouped(places, lambda pair: likeness(names.parse("/".join(pair[0].parts)))).values()
    return [pair for group in groups if len(group) > 1 for pair in group]


def _outermost(places: Places) -> Places:
    """A folder such as `checkpoints` stands level with the one that holds it."""
    return [
        (place, candidates)
        for place, candidates in places
        if not any(
            place.is_inside(outer) and not _is_level_with(place, outer, candidates) for outer, _ in places
        )
    ]


def _is_level_with(inner: Place, outer: Place, candidates: list[Candidate]) -> bool:
    rest = inner.parts[len(outer.parts) :]
    is_for_checkpoints = all(names.is_plain_folder(part) and not names.is_alias_folder(part) for part in rest)
    return is_for_checkpoints and _has_series(inner, candidates)


def _is_rival(pair: tuple[Place, list[Candidate]], runs: Places) -> bool:
    """Another run beside the series, which has just begun or keeps only its last and its best."""
    place, candidates = pair
    if any(place is run or place.is_inside(run) or run.is_inside(place) for run, _ in runs):
        return False
    if any(_is_part_of(place, run) for run, _ in runs):
        return False
    is_parallel = any(_are_parallel(place, run) for run, _ in runs)
    return is_parallel or any(c.is_numbered or c.name.pattern.is_alias for c in candidates)


def _parting(place: Place, home: Place) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The two paths from where they part."""
    pairs = zip(place.parts, home.parts, strict=False)
    shared = next((n for n, (ours, theirs) in enumerate(pairs) if ours != theirs), None)
    shared = min(len(place.parts), len(home.parts)) if shared is None else shared
    return place.parts[shared:], home.parts[shared:]


def _are_parallel(place: Place, home: Place) -> bool:
    ours, theirs = _parting(place, home)
    return likeness(names.parse(ours[0])) == likeness(names.parse(theirs[0])) or (
        len(ours) > 1 and ours[1:] == theirs[1:]
    )


def _is_part_of(place: Place, home: Place) -> bool:
    """Whether the way from the series to it leads up a little, and down only through plain names."""
    down, up = _parting(place, home)
    return all(map(names.is_plain_folder, down)) and (len(up) <= 1 or all(map(names.is_plain_folder, up)))


def _several_runs(runs: Places, given: str) -> InputError:
    folders = [place.folder.path for place, _ in runs]
    is_nested = any(place.is_inside(other) for place, _ in runs for other, _ in runs)
    if is_nested or any(_has_series(place, candidates, or_begun=True) for place, candidates in runs):
        each = [
            globs.advice_for(candidates, candidates) if is_nested else Advice.give(place.folder.path)
            for place, candidates in runs
        ]
        return InputError(
            f"{given} holds {len(runs)} runs. Give one of them, or several if one resumes another:",
            map(str, each),
            advice=each,
        )
    together = Advice.give(*folders)
    return InputError(
        f"{given} holds {len(runs)} runs, or checkpoints whose steps nothing gives. "
        f"To average across them, give them all: {together}",
        advice=[together],
    )
