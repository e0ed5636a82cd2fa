"""What an output may and may not replace."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from distavg import storage
from distavg.discovery.names import is_named_as_average
from distavg.errors import InputError, OutputError
from distavg.formats import registry
from distavg.formats.checkpoint import Need
from distavg.planning import record
from distavg.selection.choices import Selection
from distavg.storage import File, manifest, paths

_MEMBER_DEPTH = 3


def check_place(path: str, selection: Selection) -> File | None:
    """Refuse a path that must never be written. Returns what lies there now."""
    storage.check_writable(path)
    existing = storage.look(path)
    check_apart(path, selection.protected, exists=existing is not None)
    if existing is None or existing.is_dangling:
        return None
    if existing.is_stream:
        raise OutputError(f"{path} is a device or a pipe. An output is a file or a folder.")
    _check_not_read(existing, selection.protected)
    if _is_training_checkpoint(existing, selection.run_folders):
        raise _never_replaced(path)
    return existing


def check_apart(path: str, inputs: list[File], exists: bool = True) -> None:
    """Refuse a path that is an input, holds one or lies in one."""
    own, *above = storage.lineage(path)
    lineages = storage.each(
        lambda file: storage.lineage(file.path) if exists else [storage.identity(file.path)], inputs
    )
    for file, (other, *above_other) in zip(inputs, lineages, strict=True):
        if other == own:
            raise _never_replaced(path)
        if own in above_other or other in above:
            relation = "holds" if own in above_other else "lies inside"
            raise OutputError(f"{path} {relation} the input {file.path}. Choose another -o.")


def _check_not_read(existing: File, inputs: list[File]) -> None:
    """Refuse an output that has a file which an input reaches by another way."""
    doomed = {storage.identity(file.path) for file in _files_of(existing)}
    # To list folders at URLs is slow, and an average of ours is no member of a checkpoint there.
    lists_urls = not existing.is_folder and record_of(existing) is None
    for checkpoint in inputs:
        is_listed = lists_urls or not paths.is_url(checkpoint.path)
        for file in _members(checkpoint, _MEMBER_DEPTH if is_listed else 0):
            if storage.identity(file.path) in doomed or _may_be_one(existing, file):
                raise OutputError(
                    f"To replace {existing.path} would destroy the input {file.path}, which is the same "
                    "file by another name. Choose another -o."
                )


def _files_of(output: File) -> list[File]:
    if not output.is_folder:
        return [output]
    known = manifest.read(output.path)  # Without one, it is never replaced anyway.
    found = (storage.look(paths.join(output.path, name)) for name in (known.files if known else ()))
    return [file for file in found if file]


def _members(checkpoint: File, depth: int) -> Iterator[File]:
    if not checkpoint.is_folder:
        yield checkpoint
    elif depth:
        with contextlib.suppress(InputError):  # A live run may have rotated it away.
            for child in storage.children(checkpoint.path).values():
                yield from _members(child, depth - 1)


def _may_be_one(output: File, other: File) -> bool:
    """A server can show a file of this disk or of another server, or have links. Only the content tells."""
    if output.is_folder or other.is_dangling or output.size != other.size:
        return False
    if not (paths.is_url(output.path) or paths.is_url(other.path)):
        return False
    # Servers that show a disk give no tags. Object stores do, and have no links.
    may_be_linked = paths.is_url(output.path) and paths.is_url(other.path) and not output.fingerprint
    is_namesake = paths.name(output.path) == paths.name(other.path)
    return (is_namesake or may_be_linked) and storage.sample_digest(output) == storage.sample_digest(other)


def _is_training_checkpoint(file: File, runs: list[File]) -> bool:
    """Anywhere under a run folder, also where no series was looked for."""
    written = os.path.realpath(file.path) if storage.is_link(file.path) else file.path
    if file.is_folder or is_named_as_average(paths.name(written)):
        return False
    if not {storage.identity(run.path) for run in runs}.intersection(storage.lineage(file.path)):
        return False
    return registry.is_checkpoint_file(file) and record_of(file) is None


def record_of(file: File) -> dict[str, Any] | None:
    """The record of an output of ours, if its headers can be read."""
    try:
        return record.parse(registry.read(file, Need.EVIDENCE).record)
    except InputError:
        return None


def _never_replaced(path: str) -> OutputError:
    return OutputError(
        f"{path} is an input or a checkpoint of the run, so it is never replaced. Choose another -o."
    )
