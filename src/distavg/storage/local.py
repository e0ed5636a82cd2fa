"""The local filesystem, as an input: listings and whole files, without fsspec in between."""

import errno
import glob as globbing
import os
import stat as modes

from distavg.errors import InputError, MissingFileError, OutputError
from distavg.storage import depth
from distavg.storage.base import File


def unreadable(path: str, error: OSError) -> InputError:
    missing = isinstance(error, FileNotFoundError | NotADirectoryError) or error.errno == errno.ENAMETOOLONG
    return (MissingFileError if missing else InputError)(f"{path}: {error.strerror}.")


def check_not_dangling(file: File) -> None:
    if file.is_dangling:
        raise MissingFileError(f"{file.path} is a dangling link: what it leads to is gone, or out of reach.")


def stat(path: str) -> File:
    try:
        found = os.lstat(path)
    except OSError as error:
        raise unreadable(path, error) from None
    if modes.S_ISLNK(found.st_mode):
        try:
            found = os.stat(path)
        except OSError:
            return File(path, 0, "", 0, is_dangling=True)
    is_folder = modes.S_ISDIR(found.st_mode)
    return File(
        path,
        found.st_size,
        str(found.st_mtime_ns),
        found.st_mtime,
        is_folder,
        is_stream=not (is_folder or modes.S_ISREG(found.st_mode)),
        # No program can set the change time. The device's number is left out: it differs between nodes.
        fingerprint=f"{found.st_ino} {found.st_ctime_ns}" if found.st_ino else "",
    )


def children(path: str) -> list[File]:
    try:
        return _existing([os.path.join(path, name) for name in os.listdir(path)])
    except OSError as error:
        raise unreadable(path, error) from None


def glob(pattern: str) -> list[File]:
    """A dangling link in the place of a folder on the way is given too, since it may have held a match."""
    found = [path.rstrip("/") for path in globbing.glob(pattern, recursive=True)]
    folders = pattern
    while found and globbing.has_magic(folders := os.path.dirname(folders)) and "**" not in folders:
        found += [path for path in globbing.glob(folders) if not os.path.exists(path)]
    return _existing(found)


def _existing(paths: list[str]) -> list[File]:
    """Files that a live run has just rotated away drop out."""
    return [file for file in depth.each(_stat_or_none, paths) if file]


def _stat_or_none(path: str) -> File | None:
    try:
        return stat(path)
    except InputError:
        return None


def read_all(file: File, most: int) -> bytes:
    check_not_dangling(file)
    try:
        with open(file.path, "rb") as stream:
            return stream.read(most)
    except OSError as error:
        raise unreadable(file.path, error) from None


def has_gaps(file: File) -> bool:
    try:
        with open(file.path, "rb", buffering=0) as stream:
            return stream.seek(0, os.SEEK_HOLE) < file.size
    except OSError:
        return False


def remove(path: str) -> None:
    try:
        (os.rmdir if os.path.isdir(path) else os.remove)(path)
    except OSError as error:
        raise OutputError(f"{path} could not be removed: {error.strerror}.") from None
