"""Find the one series of checkpoints among the files of a run folder or a glob."""

import posixpath
import re
import shlex
from collections import Counter

from distavg import frameworks, storage
from distavg.discovery import names, twins
from distavg.discovery.candidates import Candidate, Found
from distavg.discovery.catalog import Catalog
from distavg.discovery.names import ANY_NUMBER
from distavg.errors import InputError, NoInputsError, listing
from distavg.formats.registry import SUFFIX
from distavg.frameworks import conventions
from distavg.report import DANGLING, PassedOver
from distavg.storage import File, paths

Patterns = dict[Candidate, str]  # Each one's path from their common folder, without its numbers.


def one_series(files: list[File], given: str, catalog: Catalog, may_be_soup: bool = True) -> Found:
    """`given` is what the user typed. A soup is several checkpoints that form no series."""
    files = paths.in_natural_order(
        (file for file in files if not frameworks.SIDE_FILE.fullmatch(paths.name(file.path))),
        key=lambda file: SUFFIX.sub("", file.path),
    )
    patterns = _patterns(storage.each(catalog.candidate, files, given))
    found = _checkpoints_among(patterns)
    if series := _pattern_of_series(found.candidates, patterns, given):
        _keep_series(found, series, patterns)
    elif not may_be_soup and len(found.candidates) > 1:
        models = listing(paths.name(candidate.file.path) for candidate in found.candidates)
        raise InputError(
            f"{given} is one step with several models: {models}. Give the files, or a glob for one."
        )
    twins.count_once(found, catalog)
    if not found.candidates:
        passed = listing(f"{paths.name(other.path)} ({other.reason})" for other in found.passed_over)
        advice = f"Passed over: {passed}." if passed else "If they lie deeper, give their folder or a glob."
        raise NoInputsError(f"{given} holds no checkpoints. {advice}")
    return found


def _patterns(candidates: list[Candidate]) -> Patterns:
    whole = {candidate: paths.flat(candidate.file.path) for candidate in candidates}
    root = posixpath.commonpath(list(map(posixpath.dirname, whole.values())) or [""])
    patterns = {
        candidate: names.pattern_of(posixpath.relpath(path, root)) for candidate, path in whole.items()
    }
    # A dangling link in the place of a step's folder stands for what the other steps' folders hold.
    in_folder = {posixpath.dirname(pattern): pattern for pattern in patterns.values()}
    return {
        candidate: in_folder.get(pattern, pattern) if candidate.file.is_dangling else pattern
        for candidate, pattern in patterns.items()
    }


def _checkpoints_among(patterns: Patterns) -> Found:
    """One that cannot be read stays a candidate if it is named like a checkpoint, or like one that can."""
    readable = {pattern for candidate, pattern in patterns.items() if not candidate.problem}
    found = Found()
    for candidate, pattern in patterns.items():
        file, name = candidate.file, paths.name(candidate.file.path)
        if candidate.is_average or names.is_named_as_average(name):
            found.passed_over.append(PassedOver(file.path, "an earlier average"))
            continue
        found.protected.append(file)
        is_named_as_checkpoint = pattern in readable or SUFFIX.search(name)
        if frameworks.RECOVERY_FILE.fullmatch(name):
            found.passed_over.append(PassedOver(file.path, "a recovery file"))
        elif file.is_dangling and not (ANY_NUMBER in pattern and is_named_as_checkpoint):
            found.passed_over.append(PassedOver(file.path, DANGLING))
        elif not candidate.has_sections:
            found.passed_over.append(PassedOver(file.path, "no model tensors"))
        elif is_named_as_checkpoint:
            found.candidates.append(candidate)
    return found


def _pattern_of_series(candidates: list[Candidate], patterns: Patterns, given: str) -> str | None:
    numbered = [candidate for candidate in candidates if ANY_NUMBER in patterns[candidate]]
    sizes = Counter(patterns[candidate] for candidate in numbered)
    series = [pattern for pattern, size in sizes.items() if size > 1]
    if not series and len(sizes) > 1 and _are_of_one_step(numbered):  # As G_100.pth and D_100.pth are.
        series = [pattern for pattern in sizes if re.search(rf"[-_]{ANY_NUMBER}(\.[a-z]+)*$", pattern)]
    if len(series) > 1:
        examples = {patterns[candidate]: candidate for candidate in reversed(numbered)}
        globs = listing(_glob(examples[pattern], pattern) for pattern in series)
        raise InputError(f"{given} holds {len(series)} series of checkpoints. Choose one: {globs}")
    unnumbered = [patterns[candidate] for candidate in candidates if ANY_NUMBER not in patterns[candidate]]
    if len(sizes) == 1 and all(map(conventions.ALIAS.search, unnumbered)):  # A series that has just begun.
        series = list(sizes)
    return series[0] if series else None


def _are_of_one_step(candidates: list[Candidate]) -> bool:
    infos = (candidate.info for candidate in candidates)
    steps = {info.bare_numbers[-1] if info.bare_numbers else info.step for info in infos}
    return len(steps) == 1 and None not in steps


def _glob(example: Candidate, pattern: str) -> str:
    folder = example.file.path
    for _ in pattern.split("/"):
        folder = paths.parent(folder)
    return shlex.quote(
        paths.join(folder, pattern.replace(f"={ANY_NUMBER}", "=*").replace(ANY_NUMBER, "[0-9]*"))
    )


def _keep_series(found: Found, series: str, patterns: Patterns) -> None:
    for candidate in found.candidates:
        if patterns[candidate] != series:
            reason = "not of the series" if ANY_NUMBER in patterns[candidate] else "unnumbered"
            found.passed_over.append(
                PassedOver(candidate.file.path, DANGLING if candidate.file.is_dangling else reason)
            )
    found.candidates = [candidate for candidate in found.candidates if patterns[candidate] == series]
