"""What a path stands for, however it is spelled."""

import os
import posixpath

from distavg.storage import paths


def identity(path: str) -> str:
    """The same text for every way to one file: links, bind mounts, caches, a scheme's aliases."""
    path = _canonical(path)
    if archive := paths.container(path):
        return f"{path.partition('::')[0]}::{identity(archive)}"
    if paths.is_url(path):
        return path
    try:
        found = os.stat(path)
    except OSError:
        return os.path.abspath(path) if os.path.islink(path) else os.path.realpath(path)
    # A filesystem without inode numbers gives 0 for all.
    return f"{found.st_dev}:{found.st_ino}" if found.st_ino else os.path.realpath(path)


def lineage(path: str) -> list[str]:
    """The identities of a path and of all that holds it, innermost first."""
    path = _canonical(path)
    if archive := paths.container(path):
        return [identity(path), *lineage(archive)]
    if paths.is_url(path):
        scheme, _, rest = path.partition("?")[0].partition("://")  # An object holds its versions.
        names = rest.split("/")
        return [path, *(f"{scheme}://{'/'.join(names[:count])}" for count in range(len(names), 0, -1))]
    folders = [os.path.realpath(path)]
    while folders[-1] != "/":
        folders.append(posixpath.dirname(folders[-1]))
    return [identity(folder) for folder in folders]


def _canonical(path: str) -> str:
    if not paths.is_url(path):
        return path
    from distavg.storage import connections  # Importing fsspec takes as long as a small job.

    return connections.canonical(path)
