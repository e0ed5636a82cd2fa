"""`distavg.json` in a folder output. It lists the folder's files, and so says what may be deleted."""

import json
import posixpath
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from distavg.errors import InputError, OutputError, listing
from distavg.storage import files, paths
from distavg.storage.base import File

NAME = "distavg.json"


class Manifest(NamedTuple):
    files: list[str]  # In the order of writing.
    is_unfinished: bool  # A commit to a store began, and did not end.


def unfinished(names: list[str]) -> bytes:
    return json.dumps({"version": 1, "unfinished": True, "files": names}, indent=2).encode() + b"\n"


def read(folder: str) -> Manifest | None:
    """None, if distavg did not write the folder."""
    file = files.look(paths.join(folder, NAME))
    if file is None or file.is_folder or file.is_dangling:
        return None
    try:
        fields = json.loads(files.read_text(file))
    except (ValueError, RecursionError):
        return None
    names = fields.get("files") if isinstance(fields, dict) else None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        return None
    return Manifest(names, fields.get("unfinished") is True)


def check_finished(folder: str) -> None:
    if (manifest := read(folder)) and manifest.is_unfinished:
        raise InputError(
            f"{folder} is an average that was not finished. Run the command that wrote it again."
        )


def own_files(folder: str, new_names: Iterable[str]) -> dict[str, File]:
    """The files of a folder that may be replaced, in the order of writing. Any other folder is an error.

    If its manifest is damaged, the `new_names` that are about to be written stand in for it.
    """
    manifest = read(folder)
    if manifest is None and files.look(paths.join(folder, NAME)) is None:
        if paths.is_url(folder) and not files.children(folder):
            return {}  # All that a commit has left if it ended right after it made the folder.
        raise OutputError(
            f"{folder} is a folder that distavg did not write, so it is never replaced. "
            "Give -o the name of the output itself."
        )
    own, gained = sort_out(folder, manifest.files if manifest else new_names)
    if gained:
        raise OutputError(
            f"{folder} has gained {listing(gained, 20)}, which distavg did not write, so it is not replaced. "
            "Move that out of it, or choose another -o."
        )
    return own


def sort_out(folder: str, written: Iterable[str]) -> tuple[dict[str, File], list[str]]:
    """The files that are left of those that were written, and the names of all else in the folder."""
    names = dict.fromkeys([*written, NAME])
    found = dict(_walk(folder, "", {parent for name in names for parent in parents(name)}))
    gained = sorted(name for name, file in found.items() if file.is_folder or name not in names)
    return {name: found[name] for name in names if name in found}, gained


def parents(name: str) -> Iterator[str]:
    """The folders that a relative name passes through, innermost first."""
    while (name := posixpath.dirname(name)).strip("/"):
        yield name


def _walk(folder: str, prefix: str, own_folders: set[str]) -> Iterator[tuple[str, File]]:
    """A folder that is not among `own_folders` is given, but not entered."""
    for name, file in files.children(folder).items():
        if file.is_folder and prefix + name in own_folders and not files.is_link(file.path):
            yield from _walk(file.path, f"{prefix}{name}/", own_folders)
        else:
            yield prefix + name, file
