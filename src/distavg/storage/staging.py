"""A local output: it grows in a hidden folder beside its place, and is then renamed."""

import contextlib
import errno
import functools
import operator
import os
import shutil
import stat as modes
import tempfile
from collections.abc import Iterable, Mapping

from distavg.storage import depth, manifest, paths
from distavg.storage.base import Buffer, appeared
from distavg.storage.local_writes import FileWriter, writing
from distavg.storage.locks import try_lock

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # From Linux's headers.
_ACL = "system.posix_acl_access"


class LocalDraft:
    """In the hidden folder, `new` is the output, and `lock` tells a live run from a killed one."""

    def __init__(self, path: str, replace: bool, at_once: int) -> None:
        self._path, self._replace, self._at_once = path, replace, at_once
        self._target = os.path.realpath(path)  # A link stays, and what it leads to is replaced.
        self._writer: FileWriter | None = None
        self._adopted_from: str | None = None
        self._names: list[str] = []
        with writing(self._path):
            if os.path.islink(self._target):
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
            self._staging, self._lock = _claim_staging(self._target)
        self._new = os.path.join(self._staging, "new")

    def start(self, name: str, size: int) -> None:
        self.finish()
        with writing(self._path):
            _make_folders(self._new, name, is_first=not self._names)
            self._writer = FileWriter(inside(self._new, name), os.O_CREAT | os.O_EXCL, size, self._at_once)
        self._names.append(name)

    def write(self, data: Buffer) -> None:
        assert self._writer
        try:
            self._writer.write(data)
        except OSError:
            with writing(self._path):
                raise

    def revise(self, data: bytes) -> None:
        assert self._writer
        with writing(self._path):
            self._writer.flush()
            try:
                self._writer.overwrite_start(data)
            except OSError as error:  # Some mounts of object stores take a file from front to back only.
                if error.errno not in (errno.EINVAL, errno.ESPIPE, errno.EOPNOTSUPP):
                    raise

    def finish(self) -> None:
        if self._writer:
            with writing(self._path):
                self._writer.finish()
            self._writer = None

    def reserve(self, sizes: Mapping[str, int]) -> str:
        """In place of writing: make the files for others to fill. Returns where they are."""
        with writing(self._path):
            reserve(self._new, sizes)
        self._names = list(sizes)
        return self._new

    def adopt(self, root: str, names: Iterable[str]) -> None:
        """In place of writing: take files that are complete. Without a commit, they go back to `root`."""
        with writing(self._path):
            os.rename(root, self._new)
        self._names, self._adopted_from = list(names), root

    def commit(self) -> None:
        folders = {folder for name in self._names for folder in ("", *manifest.parents(name)) if name}
        with writing(self._path):
            for folder in folders:
                _sync_folder(inside(self._new, folder))
            if self._replace and os.path.lexists(self._target):
                self._take_place_of_old(folders)
            else:
                self._take_free_place()
            self._adopted_from = None
            _sync_folder(os.path.dirname(self._target))
        self.abort()

    def _take_free_place(self) -> None:
        try:
            os.link(self._new, self._target)  # For a file, this refuses a name that is taken, in one step.
        except OSError:
            if os.path.lexists(self._target):
                raise appeared(self._path) from None
            os.rename(self._new, self._target)

    def _take_place_of_old(self, folders: set[str]) -> None:
        was_folder = os.path.isdir(self._target)
        old_names = list(manifest.own_files(self._path, self._names)) if was_folder else [""]
        _inherit_access(self._target, old_names, self._new, self._names)
        for folder in folders:
            if os.path.isdir(inside(self._target, folder)):
                _copy_access(inside(self._target, folder), inside(self._new, folder))
        if not (was_folder or folders):
            os.replace(self._new, self._target)
        elif not _exchange(self._new, self._target):
            os.rename(self._target, os.path.join(self._staging, "old"))
            os.rename(self._new, self._target)

    def abort(self) -> None:
        if self._writer:
            self._writer.close()
        if self._lock >= 0:
            with contextlib.suppress(OSError):  # Then it stays, for the next run to try.
                _restore_old(self._staging, self._target)
                if self._adopted_from:
                    os.rename(self._new, self._adopted_from)
                os.close(self._lock)  # First, since NFS cannot remove a folder with an open file.
                shutil.rmtree(self._staging, ignore_errors=True)
            self._lock = -1


def inside(root: str, name: str) -> str:
    """A file of an output. The name "" is the output itself."""
    return os.path.join(root, name) if name else root


def reserve(root: str, sizes: Mapping[str, int]) -> None:
    """Make an output's files at their full size, so that every node agrees on where they end."""
    for number, name in enumerate(sizes):
        _make_folders(root, name, is_first=not number)

    def create(name: str) -> None:
        with open(inside(root, name), "xb") as file:
            file.truncate(sizes[name])

    depth.each(create, list(sizes))


def is_reserved(root: str, sizes: Mapping[str, int]) -> bool:
    def has_size(name: str) -> bool:
        return os.path.isfile(inside(root, name)) and os.path.getsize(inside(root, name)) == sizes[name]

    return all(depth.each(has_size, list(sizes)))


def discard(root: str) -> None:
    """Remove what `reserve` has made."""
    shutil.rmtree(root, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.remove(root)


def device_of(path: str) -> int:
    """The filesystem that a path lies on, or would. A rename cannot leave it."""
    path = os.path.realpath(path)
    return os.stat(path).st_dev if os.path.exists(path) else device_of(os.path.dirname(path))


def _make_folders(root: str, name: str, is_first: bool) -> None:
    """One level at a time, so that a draft that was swept away is never half made again."""
    if name and is_first:
        os.mkdir(root)
    for folder in reversed(list(manifest.parents(name))):
        with contextlib.suppress(FileExistsError):
            os.mkdir(inside(root, folder))


def _claim_staging(target: str) -> tuple[str, int]:
    """Clear away what killed runs to this path have left. Returns a new hidden folder, and its lock."""
    folder, prefix = os.path.dirname(target), paths.draft_prefix(target)
    os.makedirs(folder, exist_ok=True)
    for sibling in os.listdir(folder):
        if sibling.startswith(prefix):
            _remove_if_abandoned(os.path.join(folder, sibling), target)
    while True:  # Until it is locked, another run can take it for abandoned.
        staging = tempfile.mkdtemp(prefix=prefix, dir=folder)
        with contextlib.suppress(FileNotFoundError):
            lock = os.open(os.path.join(staging, "lock"), os.O_RDWR | os.O_CREAT)
            if try_lock(lock) and os.path.isdir(staging):
                return staging, lock
            os.close(lock)


def _remove_if_abandoned(staging: str, target: str) -> None:
    with contextlib.suppress(OSError), open(os.path.join(staging, "lock"), "ab") as lock:
        if try_lock(lock.fileno()):
            _restore_old(staging, target)
            # Renamed first: were its run alive after all, it fails rather than publish what is left.
            os.rename(staging, staging + "~")
            shutil.rmtree(staging + "~", ignore_errors=True)


def _restore_old(staging: str, target: str) -> None:
    """Undo a commit that ended between its two renames."""
    old, new = os.path.join(staging, "old"), os.path.join(staging, "new")
    is_between = os.path.lexists(old) and os.path.lexists(new) and not staging.endswith("~")
    if is_between and not os.path.lexists(target):
        os.rename(old, target)


def _exchange(one: str, other: str) -> bool:
    """Swap two paths in one step. False where that cannot be done, as on NFS."""
    import ctypes

    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = (_AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other), _RENAME_EXCHANGE)
    return renameat2 is not None and renameat2(*arguments) == 0


def _sync_folder(folder: str) -> None:
    with contextlib.suppress(OSError):  # Not every filesystem can.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _inherit_access(old: str, old_names: list[str], new: str, new_names: list[str]) -> None:
    """Each file is as private as its namesake was. One that has none is as private as any was."""
    old_files = {name: inside(old, name) for name in old_names if os.path.exists(inside(old, name))}
    strictest = functools.reduce(operator.and_, (os.stat(path).st_mode for path in old_files.values()))
    for name in new_names:
        path = inside(new, name)
        if name in old_files:
            _copy_access(old_files[name], path)
        else:
            with contextlib.suppress(OSError):
                os.chmod(path, os.stat(path).st_mode & (strictest & 0o077 | 0o700))


def _copy_access(old: str, new: str) -> None:
    """As far as the filesystem and our rights allow."""
    found = os.stat(old)
    with contextlib.suppress(OSError):
        os.chown(new, found.st_uid if os.geteuid() == 0 else -1, found.st_gid)
    with contextlib.suppress(OSError):
        os.chmod(new, modes.S_IMODE(found.st_mode))
    with contextlib.suppress(OSError, AttributeError):
        os.setxattr(new, _ACL, os.getxattr(old, _ACL))
