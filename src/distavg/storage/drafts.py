"""Begin an output. Whichever thread aborts it, and whenever, the output is the old one or the new one."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Mapping

from distavg.errors import OutputError
from distavg.storage import paths, staging
from distavg.storage.base import Buffer, Draft

_ABORT_SECONDS = 20  # Schedulers and torchrun kill 30 seconds after their first signal.


def check_writable(path: str) -> None:
    """Refuse the URLs that are known to take no output. The others are tried when the draft begins."""
    if paths.container(path):
        raise OutputError(f"{path} lies in an archive, which cannot be written. Choose another -o.")
    if paths.is_http(path):
        raise OutputError(f"{path} could not be written: this kind of URL is read-only.")
    if paths.uncached(path).startswith("hf://"):
        raise OutputError(
            f"{path} is on the Hugging Face hub, where each file would be published by itself. "
            "Write the average to disk, and send it with `hf upload`."
        )


def draft(path: str, replace: bool, at_once: int = 1) -> "ExclusiveDraft":
    """`at_once` outputs are written side by side, and share the memory for that."""
    check_writable(path)
    return ExclusiveDraft(path, replace, at_once)


class ExclusiveDraft:
    """A draft that does one step at a time, and none after it was aborted. Its first step creates it."""

    def __init__(self, path: str, replace: bool, at_once: int) -> None:
        self._path, self._replace, self._at_once = path, replace, at_once
        self._draft: Draft | None = None
        self._lock = threading.Lock()
        self._is_aborted = False

    @contextlib.contextmanager
    def _step(self) -> Iterator[Draft]:
        with self._lock:
            if self._is_aborted:
                raise OutputError(f"{self._path} was given up.")
            self._draft = self._draft or self._create()
            yield self._draft

    def _create(self) -> Draft:
        if not paths.is_url(self._path):
            return staging.LocalDraft(self._path, self._replace, self._at_once)
        from distavg.storage import uploads  # Importing fsspec takes as long as a small job.

        return uploads.UploadDraft(self._path, self._replace)

    def start(self, name: str, size: int) -> None:
        with self._step() as draft:
            draft.start(name, size)

    def write(self, data: Buffer) -> None:
        with self._lock:  # Not a `_step`, which would be slow for the many entries of a zip.
            if self._is_aborted or self._draft is None:
                raise OutputError(f"{self._path} was given up.")
            self._draft.write(data)

    def revise(self, data: bytes) -> None:
        with self._step() as draft:
            draft.revise(data)

    def finish(self) -> None:
        with self._step() as draft:
            draft.finish()

    def reserve(self, sizes: Mapping[str, int]) -> str:
        with self._step() as draft:
            assert isinstance(draft, staging.LocalDraft)
            return draft.reserve(sizes)

    def adopt(self, root: str, names: Iterable[str]) -> None:
        with self._step() as draft:
            assert isinstance(draft, staging.LocalDraft)
            draft.adopt(root, names)

    def commit(self) -> None:
        with self._step() as draft:
            draft.commit()

    def abort(self) -> None:
        """A commit that has begun runs to its end. A step that hangs is left, as a kill would leave it."""
        self._is_aborted = True
        if self._lock.acquire(timeout=_ABORT_SECONDS):
            try:
                if self._draft:
                    self._draft.abort()
            finally:
                self._lock.release()
