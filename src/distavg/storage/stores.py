"""How each kind of fsspec back end can take a file unseen, and then show it whole.

Only S3 is trusted to hold an upload back. On any other, a file gets a hidden name first, and the way to its
real name is tried out before any work.
"""

import contextlib
import posixpath
import secrets
import shutil
import time
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import fsspec

from distavg.errors import OutputError
from distavg.storage import paths
from distavg.storage.connections import Connection, scheme_of

_PART_BYTES = 16 << 20
_MOST_PARTS = 9_000  # S3 allows 10,000.
_LEAST_PART_BYTES = 5 << 20  # That stores take.
_COPY_BYTES_A_SECOND = 5e6  # A copy inside a store that is slower than this has failed.
_ABANDONED: list[Any] = []


class Upload(NamedTuple):
    stream: Any
    path: str  # Where it is to appear.
    size: int
    hidden: str = ""  # Where it lies until then, if it has a name.


class Store(Protocol):
    def begin(self, path: str, size: int) -> Upload: ...

    def check_whole(self, uploads: list[Upload]) -> None:
        """Refuse uploads that can no longer be published."""

    def publish(self, upload: Upload) -> None: ...

    def discard(self, upload: Upload) -> None: ...

    def put(self, path: str, data: bytes) -> None:
        """Write a small file, whole or not at all."""

    def remove(self, path: str) -> None:
        """Remove a file, if it is there."""

    def remove_folder(self, path: str) -> None:
        """Remove a folder, if the store has such things and it is empty."""


def for_output(url: str, connection: Connection) -> Store:
    filesystem, path, _ = connection
    if type(filesystem).__module__ == "s3fs.core":
        return _S3(filesystem)
    store = _HiddenNames(filesystem, path)
    if not store.can_publish():
        raise OutputError(
            f"{url} is on a back end that cannot replace a file in one step, so a failure would leave half "
            "of one. Write the average to disk, and copy it there."
        )
    return store


def _part_size(size: int) -> int:
    return max(_PART_BYTES, -(-size // _MOST_PARTS // _PART_BYTES) * _PART_BYTES)


def _abandon(stream: Any) -> None:
    """Give a file up without closing it, since that is what publishes it."""
    if not stream.closed:
        with contextlib.suppress(Exception):
            stream.discard()
        try:
            stream.closed = True
        except AttributeError:
            _ABANDONED.append(stream)  # Or the collector would close it.


class _S3:
    """A multipart upload is invisible until it is completed."""

    def __init__(self, filesystem: Any) -> None:
        self._filesystem = filesystem

    def begin(self, path: str, size: int) -> Upload:
        stream = self._filesystem.open(path, "wb", autocommit=False, block_size=_part_size(size))
        return Upload(stream, path, size)

    def check_whole(self, uploads: list[Upload]) -> None:
        """No other run can touch them."""

    def publish(self, upload: Upload) -> None:
        upload.stream.commit()

    def discard(self, upload: Upload) -> None:
        upload.stream.closed = True  # Or the collector would flush it.
        upload.stream.discard()

    def put(self, path: str, data: bytes) -> None:
        self._filesystem.pipe_file(path, data)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._filesystem.rm_file(path)

    def remove_folder(self, path: str) -> None:
        """A folder is only the start of its objects' names."""


class _HiddenNames:
    """Files lie beside the output under hidden names. Each is then renamed, or else copied."""

    def __init__(self, filesystem: Any, output: str) -> None:
        self._filesystem = filesystem
        self._folder = posixpath.dirname(output)
        self._prefix = paths.draft_prefix(output)
        self._renames = type(filesystem).mv is not fsspec.AbstractFileSystem.mv
        filesystem.makedirs(self._folder, exist_ok=True)
        self._remove_leftovers()

    def _remove_leftovers(self) -> None:
        """Were their run alive after all, it fails at `check_whole`."""
        self._filesystem.invalidate_cache()
        with contextlib.suppress(FileNotFoundError):
            for path in self._filesystem.ls(self._folder, detail=False):
                if (name := posixpath.basename(path)).startswith(self._prefix):  # FTP gives names alone.
                    self.remove(posixpath.join(self._folder, name))

    def _hidden_name(self) -> str:
        return posixpath.join(self._folder, self._prefix + secrets.token_hex(8))

    @contextlib.contextmanager
    def _scratch_file(self) -> Iterator[str]:
        path = self._hidden_name()
        try:
            self.put(path, b"old")
            yield path
        finally:
            self.remove(path)

    def can_publish(self) -> bool:
        """Replace a scratch file, and see how that goes."""
        with self._scratch_file() as path:
            copies_whole = self._renames or scheme_of(self._filesystem) == "memory"
            if not (copies_whole or self._publishes_on_close(path)):
                return False
            self.put(path, b"new!")
            return self._size(path) == len(b"new!")

    def _publishes_on_close(self, path: str) -> bool:
        before = self._size(path)
        with self._filesystem.open(path, "wb", block_size=_LEAST_PART_BYTES) as stream:
            stream.write(bytes(_LEAST_PART_BYTES + 1))
            stream.flush()
            return self._size(path) == before

    def _size(self, path: str) -> int | None:
        self._filesystem.invalidate_cache()
        try:
            return int(self._filesystem.size(path))
        except FileNotFoundError:
            return None

    def begin(self, path: str, size: int) -> Upload:
        hidden = self._hidden_name()
        return Upload(self._filesystem.open(hidden, "wb", block_size=_part_size(size)), path, size, hidden)

    def check_whole(self, uploads: list[Upload]) -> None:
        if any(self._size(upload.hidden) != upload.size for upload in uploads):
            raise OSError("an upload is gone or cut short. Is another run writing to the same place?")

    def publish(self, upload: Upload) -> None:
        self._filesystem.makedirs(posixpath.dirname(upload.path), exist_ok=True)
        if self._renames:
            self._filesystem.mv(upload.hidden, upload.path)
        else:
            self._copy(upload)
            with contextlib.suppress(Exception):  # The next run to this place removes it.
                self.remove(upload.hidden)

    def _copy(self, upload: Upload) -> None:
        try:
            self._filesystem.cp_file(upload.hidden, upload.path)
        except NotImplementedError:
            self._copy_through_here(upload)
        # Azure may answer before it has copied.
        deadline = time.monotonic() + 30 + upload.size / _COPY_BYTES_A_SECOND
        while self._size(upload.path) != upload.size:
            if time.monotonic() > deadline:
                raise OSError("the store did not finish its copy of the upload")
            time.sleep(0.2)

    def _copy_through_here(self, upload: Upload) -> None:
        target = self._filesystem.open(upload.path, "wb", block_size=_part_size(upload.size))
        try:
            with self._filesystem.open(upload.hidden, "rb") as source:
                shutil.copyfileobj(source, target, _LEAST_PART_BYTES)
            target.close()
        finally:
            _abandon(target)

    def discard(self, upload: Upload) -> None:
        if isinstance(upload.stream, fsspec.spec.AbstractBufferedFile):
            upload.stream.closed = True  # What it still holds need not be sent.
        else:
            with contextlib.suppress(Exception):
                upload.stream.close()
        self.remove(upload.hidden)

    def put(self, path: str, data: bytes) -> None:
        upload = self.begin(path, len(data))
        try:
            upload.stream.write(data)
            upload.stream.close()
            self.publish(upload)
        except Exception:
            self.discard(upload)
            raise

    def remove(self, path: str) -> None:
        if self._size(path) is not None:
            with contextlib.suppress(FileNotFoundError):
                self._filesystem.rm_file(path)

    def remove_folder(self, path: str) -> None:
        # Not the top one: on Azure that would delete the container.
        with contextlib.suppress(Exception):
            if "/" in path and not self._filesystem.ls(path):
                self._filesystem.rmdir(path)
