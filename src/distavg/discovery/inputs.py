"""From what the user typed to the checkpoints that it stands for. Discovery starts here."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from distavg import frameworks, limits, storage
from distavg.discovery import alike, list_files, logs, places, runs, screening, snapshots
from distavg.discovery.arguments import (
    as_texts,
    refuse_members,
    refuse_missing,
    refuse_pieces,
    refuse_repeats,
    saved_together,
    whole_folder,
)
from distavg.discovery.candidates import Candidate, Found
from distavg.discovery.catalog import Catalog
from distavg.discovery.folders import Folders
from distavg.discovery.list_files import Line
from distavg.discovery.places import Place
from distavg.discovery.series import SeriesFinder
from distavg.discovery.twins import Twins
from distavg.errors import InputError, NoInputsError, listing
from distavg.formats import registry
from distavg.options import Inputs, Options
from distavg.storage import File, paths


@dataclass
class _Input:
    """One checkpoint that the user named, one run folder, or the checkpoints that a glob matches."""

    text: str
    places: runs.Places = field(default_factory=list)
    searched: File | None = None  # The run folder.
    is_named: bool = False
    weight: float | None = None

    @property
    def candidates(self) -> list[Candidate]:
        return [candidate for _, candidates in self.places for candidate in candidates]


class Arguments(NamedTuple):
    """The inputs, with globs matched and lists read."""

    lines: list[Line]
    list_files: list[File]


def find_checkpoints(inputs: Inputs, catalog: Catalog, options: Options) -> Found:
    return checkpoints_in(read_arguments(inputs), catalog, options)


def checkpoints_in(
    arguments: Arguments, catalog: Catalog, options: Options, earlier: Sequence[Candidate] = ()
) -> Found:
    """`earlier` ones of the run, which may be gone, help to tell what the numbers in names count."""
    found, lines = Found(protected=list(arguments.list_files)), arguments.lines
    given = _Gatherer(catalog, found).inputs_of(lines)
    everything = [candidate for one in given for candidate in one.candidates]
    if len(everything) > limits.CHECKPOINTS:
        raise InputError(f"There are more than the limit of {limits.CHECKPOINTS:,} checkpoints.")
    alike.interpret_numbers(list(dict.fromkeys([*earlier, *everything])))
    if catalog.wants_scores:
        _add_scores(given, catalog)
    given_scores = None
    if options["scores"]:
        from distavg.discovery.given_scores import GivenScores

        given_scores = GivenScores(options)
        given_scores.attach(everything)
        found.protected += filter(None, [given_scores.file])
    finder = SeriesFinder(catalog, options, found)
    wants_snapshots = options["method"] == "posthoc-ema"
    for one in given:
        found.candidates += _checkpoints_of(one, None if wants_snapshots else finder, found)
    refuse_repeats(found.candidates)
    has_coefficients = (
        options["weights"] or options["weights_for"] or any(line.weight is not None for line in lines)
    )
    if len(given) > 1 and not (has_coefficients or wants_snapshots):
        named = saved_together([candidate for one in given if one.is_named for candidate in one.candidates])
        refuse_members(named)
        refuse_pieces(named)
        found.candidates = Twins(catalog).count_once(found.candidates, found)
    if given_scores:
        found.notices += given_scores.check(found.candidates)
    return found


def read_arguments(inputs: Inputs) -> Arguments:
    """A list may come through a pipe, so this can be done only once."""
    typed = as_texts(inputs)
    if folder := whole_folder(typed):
        return Arguments([Line(folder.path, [folder])], [])
    read = storage.each(_lines_of, typed, typed[0])
    lines = [line for _, its_lines in read for line in its_lines]
    refuse_missing(lines)
    return Arguments(lines, [list_file for list_file, _ in read if list_file])


def _lines_of(argument: str) -> tuple[File | None, list[Line]]:
    """The list file that an argument names, and its lines. Any other argument is a line by itself."""
    if argument == "-":
        return None, list_files.read(None)
    line = list_files.find(argument)
    if line.matches and not line.is_glob and _is_list(line.matches[0]):
        return line.matches[0], list_files.read(line.matches[0])
    if line.is_glob and (folder := whole_folder([file.path for file in line.matches])):
        line = Line(argument, [folder])
    return None, [line]


def _is_list(file: File) -> bool:
    name = paths.name(file.path)
    is_named_as_checkpoint = registry.SUFFIX.search(name) and not frameworks.SIDE_FILE.fullmatch(name)
    return not (
        file.is_folder or file.is_dangling or is_named_as_checkpoint or registry.is_checkpoint_file(file)
    )


class _Gatherer:
    """Reads all that may be a checkpoint."""

    def __init__(self, catalog: Catalog, found: Found) -> None:
        self._catalog, self._found, self._survey = catalog, found, Folders(catalog)

    def inputs_of(self, lines: list[Line]) -> list[_Input]:
        folders = [file for line in lines for file in line.matches if file.is_folder]
        self._checkpoints = set(places.checkpoints_among(folders, self._survey, is_listed=True))
        named = [
            line.matches[0] for line in lines if not line.is_glob and self._is_checkpoint(line.matches[0])
        ]
        self._read(named)  # At a URL, several at a time.
        return [one for line in lines for one in self._inputs_of(line)]

    def _is_checkpoint(self, file: File) -> bool:
        return not file.is_folder or file in self._checkpoints

    def _inputs_of(self, line: Line) -> list[_Input]:
        file = line.matches[0]
        if line.is_glob:
            return self._matches_of(line)
        if not self._is_checkpoint(file):
            return [self._run_in(file, line.text, line.weight)]
        candidate = self._catalog.candidate(file)
        candidate.is_listed, candidate.weight = True, line.weight
        self._found.protected.append(file)
        return [_Input(line.text, [(Place(file, (), [file]), [candidate])], is_named=True)]

    def _matches_of(self, line: Line) -> list[_Input]:
        """If it matches no checkpoint, each folder that it matches is a run."""
        matches = paths.in_natural_order(line.matches, key=lambda file: file.path)
        files = [
            file
            for file in matches
            if self._is_checkpoint(file) and not frameworks.SIDE_FILE.fullmatch(paths.name(file.path))
        ]
        candidates = screening.checkpoints_among(self._read(files), self._found)
        found = [self._run_in(file, file.path) for file in matches if not self._is_checkpoint(file)]
        found = [run for run in found if run.candidates]
        if found and not candidates:
            if line.weight is not None and len(found) > 1:
                raise _one_coefficient(line.text, len(found))
            found[0].weight = line.weight
            return found
        for run in found:
            for candidate in run.candidates:
                self._found.pass_over(candidate.file, "in a folder beside the checkpoints")
        return [_Input(line.text, [(Place(matches[0], (), files), candidates)], weight=line.weight)]

    def _run_in(self, folder: File, text: str, weight: float | None = None) -> _Input:
        self._found.run_folders.append(folder)
        run = _Input(text, searched=folder, weight=weight)
        for place in places.places_in(folder, self._survey):
            candidates = self._read(place.files, in_order=True)
            for candidate in candidates:
                candidate.run = folder.path
            run.places.append((place, screening.checkpoints_among(candidates, self._found)))
        return run

    def _read(self, files: list[File], in_order: bool = False) -> list[Candidate]:
        if in_order:
            files = paths.in_natural_order(files, key=lambda file: registry.SUFFIX.sub("", file.path))
        return storage.each(self._catalog.candidate, files, files[0].path) if files else []


def _add_scores(given: Iterable[_Input], catalog: Catalog) -> None:
    """From logs, and last from names. An average has none: those that it holds are its reference's."""
    by_run = alike.grouped(given, lambda one: one.searched and one.searched.path)
    for searched, inputs in by_run.items():
        candidates = [candidate for one in inputs for candidate in one.candidates]
        scored = [candidate for candidate in candidates if not candidate.is_average]
        logs.add_scores(scored, searched, catalog.listings)
        alike.scores_in_names(scored)


def _checkpoints_of(given: _Input, finder: SeriesFinder | None, found: Found) -> list[Candidate]:
    """Without a `finder`, its EMA snapshots."""
    if given.is_named and finder:
        return given.candidates
    own, strays = runs.the_run(given.places, given.text, found) if given.searched else (given.candidates, [])
    if finder is None:
        candidates = snapshots.among(own + strays, given.is_named, found)
    else:
        if not given.searched:
            refuse_members(saved_together(own))
        candidates = finder.one_series(own, strays, given.text)
    if not candidates:
        passed = listing(f"{paths.name(other.path)} ({other.reason})" for other in found.passed_over)
        advice = f"Passed over: {passed}." if passed else "If they lie deeper, give their folder or a glob."
        raise NoInputsError(f"{given.text} holds no checkpoints. {advice}")
    if given.weight is not None and len(candidates) > 1:
        raise _one_coefficient(given.text, len(candidates))
    candidates[0].weight = given.weight
    candidates[0].is_listed = len(candidates) == 1
    return candidates


def _one_coefficient(text: str, count: int) -> InputError:
    return InputError(f"{text} has one coefficient, but stands for {count} checkpoints.")
