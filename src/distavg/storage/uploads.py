"""An output at a URL: uploaded out of sight, and then published file by file.

A store cannot swap a folder. So the old files go before the first new one comes, and what a loader looks
for goes first and comes last: no mix ever exists, and no part loads. Meanwhile the manifest says that the
folder is unfinished, which lets the next run replace it.
"""

import contextlib
import posixpath
from collections.abc import Callable, Iterator

from distavg.errors import DistavgError, OutputError
from distavg.storage import files, manifest, retries, stores
from distavg.storage.base import Buffer, File, appeared
from distavg.storage.connections import connect
from distavg.storage.stores import Upload


class UploadDraft:
    def __init__(self, url: str, replace: bool) -> None:
        self._url, self._replace = url, replace
        self._connection = connect(url)
        self._uploads: dict[str, Upload] = {}  # By name, in the order of writing.
        self._current: Upload | None = None
        self._manifest = b""  # It is small, and is sent last.
        with self._step():
            self._store = stores.for_output(url, self._connection)

    @contextlib.contextmanager
    def _step(self) -> Iterator[None]:
        try:
            with self._connection.turn():
                yield
        except (DistavgError, MemoryError):
            raise
        except Exception as error:  # Each back end has errors of its own.
            reason = "this kind of URL is read-only" if isinstance(error, NotImplementedError) else error
            raise OutputError(f"{self._url} could not be written: {reason}") from None

    def _path(self, name: str) -> str:
        return posixpath.join(self._connection.path, name) if name else self._connection.path

    def start(self, name: str, size: int) -> None:
        self.finish()
        if name != manifest.NAME:
            with self._step():
                self._current = self._uploads[name] = self._store.begin(self._path(name), size)

    def write(self, data: Buffer) -> None:
        if self._current is None:
            self._manifest += data
            return
        with self._step():
            self._current.stream.write(data)

    def revise(self, data: bytes) -> None:
        """The start of the file has been sent."""

    def finish(self) -> None:
        if self._current:
            with self._step():
                self._current.stream.close()
            self._current = None

    def commit(self) -> None:
        with self._step():
            old = files.look(self._url)
            if old and not self._replace:
                raise appeared(self._url)
            self._store.check_whole(list(self._uploads.values()))
            is_folder = "" not in self._uploads
            if old and (old.is_folder or is_folder):  # One file replaces another in one step.
                self._remove_old(old)
            if is_folder:
                self._publish_folder()
            else:
                self._publish("")

    def _remove_old(self, old: File) -> None:
        if not old.is_folder:
            self._insist(lambda: self._store.remove(self._path("")))
            return
        found = manifest.own_files(self._url, self._uploads)
        old_manifest = files.read_text(found.pop(manifest.NAME)) if found else None
        names = list(found)
        self._put_manifest(manifest.unfinished(names))
        try:
            self._take_apart(names)
        except Exception:
            with contextlib.suppress(Exception):  # If nothing could be removed, it is the old output still.
                if old_manifest and all(files.look(file.path) for file in found.values()):
                    self._put_manifest(old_manifest.encode())
            raise

    def _publish_folder(self) -> None:
        names = list(self._uploads)
        self._put_manifest(manifest.unfinished(names))
        for count, name in enumerate(names, 1):
            try:
                self._publish(name)
            except Exception:
                with contextlib.suppress(Exception):
                    self._take_apart(names[:count])
                raise
        self._put_manifest(self._manifest)

    def _put_manifest(self, text: bytes) -> None:
        self._insist(lambda: self._store.put(self._path(manifest.NAME), text))

    def _publish(self, name: str) -> None:
        self._insist(lambda: self._store.publish(self._uploads[name]))
        del self._uploads[name]

    def _take_apart(self, names: list[str]) -> None:
        """In the reverse order of writing, and the manifest last."""
        for name in reversed(names):
            self._insist(lambda: self._store.remove(self._path(name)))  # noqa: B023
        for folder in sorted({folder for name in names for folder in manifest.parents(name)}, reverse=True):
            self._store.remove_folder(self._path(folder))
        self._insist(lambda: self._store.remove(self._path(manifest.NAME)))
        self._store.remove_folder(self._path(""))

    def abort(self) -> None:
        while self._uploads:
            with contextlib.suppress(Exception), self._connection.turn():
                self._store.discard(self._uploads.popitem()[1])

    def _insist(self, request: Callable[[], None]) -> None:
        """To give up in the middle of a commit costs the old output, so any failure is tried again."""
        retries.retried(self._connection, request, lambda error: isinstance(error, Exception))
