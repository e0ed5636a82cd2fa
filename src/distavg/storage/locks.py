"""Locks that end with their process, however that ends."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator

from distavg.errors import OutputError
from distavg.storage import paths
from distavg.storage.local_writes import writing

LOCK = ".lock"


def try_lock(descriptor: int, kind: int = fcntl.LOCK_EX) -> bool:
    """False if another run holds the lock. A filesystem without locks cannot object."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


@contextlib.contextmanager
def locked_folder(folder: str, wait_seconds: float) -> Iterator[None]:
    """Make the folder, and have it alone. If it ends up empty, it is removed. A URL has no lock."""
    if paths.is_url(folder):
        yield
        return
    path, deadline = os.path.join(folder, LOCK), time.monotonic() + wait_seconds
    with writing(folder):
        while (descriptor := _take(path)) is None:
            if time.monotonic() >= deadline:
                raise OutputError(f"Another distavg is working in {folder}. End it, or choose another -o.")
            time.sleep(0.05)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.remove(path)
        os.close(descriptor)
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def _take(path: str) -> int | None:
    """A holder removes the file as it leaves, so a lock counts only on the file that has the name now."""
    with contextlib.suppress(FileNotFoundError):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "ab") as file:
            if try_lock(file.fileno()) and os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                return os.dup(file.fileno())
    return None
