"""From what the user typed to the checkpoints that it stands for. Discovery starts here."""

import os

from distavg import frameworks, limits, storage
from distavg.discovery import folders, list_files, names
from distavg.discovery.candidates import Candidate, Found
from distavg.discovery.catalog import Catalog
from distavg.discovery.list_files import Line
from distavg.discovery.series import one_series
from distavg.errors import InputError, MissingFileError, NoInputsError
from distavg.formats import registry
from distavg.frameworks import conventions
from distavg.options import Inputs
from distavg.storage import File, paths


def find_checkpoints(inputs: Inputs, catalog: Catalog) -> Found:
    arguments = [
        os.fspath(given) for given in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)
    ]
    if not arguments:
        raise NoInputsError("There are no checkpoints to average: the list of inputs is empty.")
    found = Found()
    lines: list[Line] = []
    for list_file, its_lines in storage.each(_lines_of, arguments, arguments[0]):
        lines += its_lines
        if list_file:
            found.protected.append(list_file)
    _refuse_missing(lines)
    for more in storage.each(lambda line: _checkpoints_of(line, catalog), lines, lines[0].matches[0].path):
        found.extend(more)
    if len(found.candidates) > limits.CHECKPOINTS:
        raise InputError(f"There are more than the limit of {limits.CHECKPOINTS:,} checkpoints.")
    _refuse_repeats(found.candidates)
    unreadable = [candidate.info for candidate in found.candidates if candidate.problem]
    names.interpret_bare_numbers([candidate.info for candidate in found.candidates], unreadable)
    return found


def _lines_of(argument: str) -> tuple[File | None, list[Line]]:
    """The list file that an argument names, and its lines. Any other argument is a line by itself."""
    if argument == "-":
        return None, list_files.read(None)
    line = list_files.find(argument)
    if line.matches and not line.is_glob and _is_list(line.matches[0]):
        return line.matches[0], list_files.read(line.matches[0])
    return None, [line]


def _is_list(file: File) -> bool:
    name = paths.name(file.path)
    is_named_as_checkpoint = registry.SUFFIX.search(name) and not frameworks.SIDE_FILE.fullmatch(name)
    return not (
        file.is_folder or file.is_dangling or is_named_as_checkpoint or registry.is_checkpoint_file(file)
    )


def _checkpoints_of(line: Line, catalog: Catalog) -> Found:
    file = line.matches[0]
    if line.is_glob:
        found = one_series(folders.search_matches(line.matches), line.text, catalog)
    elif file.is_folder and not folders.is_checkpoint(file, children := storage.children(file.path)):
        # The files of one step, such as model.pt and ema.pt, are no soup.
        is_step = conventions.is_step_folder(paths.name(file.path))
        found = one_series(folders.search_run(children), line.text, catalog, may_be_soup=not is_step)
        found.run_folders.append(file)
    else:
        found = Found([catalog.candidate(file)], protected=[file])
    if line.weight is not None and len(found.candidates) > 1:
        raise InputError(
            f"{line.text} has one coefficient, but stands for {len(found.candidates)} checkpoints."
        )
    found.candidates[0].weight = line.weight
    return found


def _refuse_missing(lines: list[Line]) -> None:
    missing = [line.text for line in lines if not line.matches]
    if len(missing) == 1:
        raise MissingFileError(f"{missing[0]}: No such file or directory.")
    if missing:
        raise MissingFileError(f"{len(missing):,} inputs cannot be found:", missing)


def _refuse_repeats(candidates: list[Candidate]) -> None:
    first: dict[str, Candidate] = {}
    for candidate in candidates:
        path = candidate.file.path
        earlier = first.setdefault(storage.identity(path), candidate)
        if earlier is not candidate:
            alias = f" (once as {earlier.file.path})" if earlier.file.path != path else ""
            raise InputError(
                f"{path} is listed twice{alias}. To give it a larger share, list it once and "
                "use coefficients: --weights, or a number after each path in a list file."
            )
