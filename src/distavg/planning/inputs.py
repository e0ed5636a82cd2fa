"""From what the user typed to the checkpoints that it stands for."""

import os

from distavg import limits, storage
from distavg.errors import InputError, MissingFileError, NoInputsError
from distavg.formats import singlefile
from distavg.options import Inputs
from distavg.planning import facts, folders, frameworks, lists
from distavg.planning.catalog import Catalog
from distavg.planning.lists import Line
from distavg.planning.series import Candidate, Found, one_series
from distavg.storage import File, paths


def find_checkpoints(inputs: Inputs, catalog: Catalog) -> Found:
    texts = [os.fspath(each) for each in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
    if not texts:
        raise NoInputsError("There are no checkpoints to average: the list of inputs is empty.")
    found = Found([], [], [])
    lines: list[Line] = []
    for given, listed in storage.each(_expand, texts, texts[0]):
        lines += [given] if listed is None else listed
        found.protected += given.matches if listed else []
    if missing := [line.text for line in lines if not line.matches]:
        if len(missing) == 1:
            raise MissingFileError(f"{missing[0]}: No such file or directory.")
        raise MissingFileError(f"{len(missing):,} inputs cannot be found:", missing)
    for part in storage.each(lambda line: _checkpoints(line, catalog), lines, lines[0].matches[0].path):
        found.candidates += part.candidates
        found.passed_over += part.passed_over
        found.protected += part.protected
        found.runs += part.runs
    if len(found.candidates) > limits.CHECKPOINTS:
        raise InputError(f"There are more than the limit of {limits.CHECKPOINTS:,} checkpoints.")
    _refuse_repeats(found.candidates)
    unread = [each.peek.facts for each in found.candidates if each.peek.problem]
    facts.settle([each.peek.facts for each in found.candidates], unread)
    return found


def _expand(text: str) -> tuple[Line, list[Line] | None]:
    """An argument, and its lines if it is a list."""
    if text == "-":
        return Line(text, []), lists.read(None)
    line = lists.find(text)
    return line, lists.read(line.matches[0]) if line.matches and not line.is_glob and _is_list(
        line.matches[0]
    ) else None


def _is_list(file: File) -> bool:
    name = paths.name(file.path)
    if file.is_folder or file.is_dangling:
        return False
    if singlefile.SUFFIX.search(name) and not frameworks.SIDE_FILE.fullmatch(name):
        return False
    return not singlefile.is_checkpoint(file)


def _checkpoints(line: Line, catalog: Catalog) -> Found:
    file = line.matches[0]
    if line.is_glob:
        found = one_series(folders.matches(line.matches), line.text, catalog)
    elif file.is_folder and not folders.is_checkpoint(file, children := storage.children(file.path)):
        # The files of one step, such as model.pt and ema.pt, are no soup.
        is_step = frameworks.NAMED_STEP.fullmatch(paths.name(file.path)) is not None
        found = one_series(folders.contents(children), line.text, catalog, may_be_soup=not is_step)
        found.runs.append(file)
    else:
        found = Found([Candidate(file, catalog.peek(file))], [], [file])
    if line.weight is not None and len(found.candidates) > 1:
        raise InputError(
            f"{line.text} has one coefficient, but stands for {len(found.candidates)} checkpoints."
        )
    found.candidates[0].weight = line.weight
    return found


def _refuse_repeats(candidates: list[Candidate]) -> None:
    first: dict[str, Candidate] = {}
    for each in candidates:
        earlier = first.setdefault(storage.identity(each.file.path), each)
        if earlier is not each:
            alias = f" (once as {earlier.file.path})" if earlier.file.path != each.file.path else ""
            raise InputError(
                f"{each.file.path} is listed twice{alias}. To give it a larger share, list it once and "
                "use coefficients: --weights, or a number after each path in a list file."
            )
