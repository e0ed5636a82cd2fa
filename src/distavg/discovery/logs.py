"""Scores from a run's logs. A framework says which rows are a checkpoint's; here they are found and read."""

import math
import zipfile
from collections.abc import Iterable, Iterator, Sequence

from distavg import storage
from distavg.discovery import names, tables
from distavg.discovery.alike import grouped, likeness
from distavg.discovery.candidates import Candidate
from distavg.discovery.listings import Listings
from distavg.discovery.training_info import may_be_score
from distavg.errors import FormatError, InputError
from distavg.formats import inert
from distavg.frameworks.base import LogRows, Row
from distavg.storage import File, paths

Numbers = dict[str, float]  # A row, by column.
_LEVELS_UP = 3


def add_scores(candidates: Sequence[Candidate], searched: str | None, listings: Listings) -> None:
    """What a checkpoint says of itself stays. `searched` is the run folder that they were found in."""
    asked = [(candidate, wanted) for candidate in candidates for wanted in candidate.info.logs]
    groups = grouped(asked, lambda pair: (paths.parent(pair[0].file.path), pair[1].path, pair[1].column))
    tables_read: dict[tuple[str, str], dict[float, list[Numbers]]] = {}
    values = {value for _, wanted in asked for value in wanted.values}
    for (folder, ending, column), group in groups.items():
        try:
            logs = _logs_near(folder, ending, searched, listings)
            for log in logs:
                if (log.path, column) not in tables_read:
                    tables_read[log.path, column] = _rows_by_value(log, group[0][1], values)
        except InputError as error:
            for candidate, _ in group:
                candidate.info.notices.append(f"{error} It was not used.")
            continue
        for candidate, wanted in group:
            _add(candidate, wanted, {log.path: tables_read[log.path, column] for log in logs})


def _logs_near(folder: str, ending: str, searched: str | None, listings: Listings) -> list[File]:
    """The nearest above the checkpoints. Failing that, all in the run that are not another version's."""
    above = list(_folders_of_run(folder, searched))
    for place in above:
        if log := listings.look(place, ending):
            return [log]
    if searched is None:
        places = [child.path for child in listings.children(above[-1] or ".").values() if child.is_folder]
        places = places if "/" in ending else []  # Such a log lies in a folder of its own.
    else:
        places = [place for place in listings.seen(searched) if not _is_other_version(place, folder)]
    found = (listings.look(place, ending) for place in sorted(places))
    return [log for log in found if log]


def _folders_of_run(folder: str, searched: str | None) -> Iterator[str]:
    """It leaves a folder only if that was searched, or is named for checkpoints and not for a run."""
    for _ in range(_LEVELS_UP):
        yield folder
        name = paths.name(paths.absolute(folder))
        is_inside = searched is not None and paths.flat(folder).startswith(paths.flat(searched) + "/")
        if not (
            is_inside
            or names.is_plain_folder(name)
            or names.is_step_folder(name)
            or names.is_half_a_name(name)
        ):
            return
        folder = paths.parent(folder if paths.name(folder) == name else paths.absolute(folder))


def _is_other_version(place: str, folder: str) -> bool:
    """Whether two paths part at names such as version_0 and version_1."""
    pairs = zip(paths.flat(place).split("/"), paths.flat(folder).split("/"), strict=False)
    parting = next(((one, other) for one, other in pairs if one != other), None)
    return parting is not None and len({likeness(names.parse(name)) for name in parting}) == 1


def _rows_by_value(log: File, wanted: LogRows, values: set[int]) -> dict[float, list[Numbers]]:
    found: dict[float, list[Numbers]] = {}
    for row in wanted.adapt(_rows(log, wanted)):
        if (value := _number(row.get(wanted.column))) in values:
            numbers = ((name, _number(cell)) for name, cell in row.items())
            found.setdefault(value or 0, []).append({name: n for name, n in numbers if n is not None})
    return found


def _rows(log: File, wanted: LogRows) -> Iterable[Row]:
    if wanted.parse is None:
        return tables.rows(log, is_growing=True)
    try:
        return list(wanted.parse(storage.read_bytes(log)))
    except (ValueError, KeyError, IndexError, OSError, EOFError, zipfile.BadZipFile) as error:
        raise FormatError(f"{log.path} cannot be parsed: {error}.") from None


def _number(cell: object) -> float | None:
    return tables.to_number(cell) if isinstance(cell, str) else inert.as_number(cell)


def _add(candidate: Candidate, wanted: LogRows, logs: dict[str, dict[float, list[Numbers]]]) -> None:
    """In one log, or in one of each start, a later row wins: it was written with the file that is there."""
    info = candidate.info
    scores: dict[str, tuple[float, str, float | None]] = {}  # With the log and the step that each is from.
    for path, table in logs.items():
        if wanted.saved_at and paths.name(path.removesuffix(wanted.path)) > wanted.saved_at:
            continue
        for row in filter(wanted.applies, (row for value in wanted.values for row in table.get(value, ()))):
            step = row.get("step")
            for name, score in row.items():
                if name in info.scores or name == wanted.column or not may_be_score(name):
                    continue
                earlier, its_log, its_step = scores.get(name, (score, path, step))
                if its_step != step:
                    info.doubts[name] = f"{path} has it at several steps of that epoch"
                elif its_log != path and not wanted.saved_at and not math.isclose(earlier, score):
                    info.doubts[name] = f"{its_log} has {earlier:g}, and {path} has {score:g}"
                scores[name] = score, path, step
    info.scores |= {name: score for name, (score, _, _) in scores.items() if name not in info.doubts}
