"""Any fsspec URL: range reads with retries in, an upload that is committed at the end out."""

import contextlib
import posixpath
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import Any, TypeVar

import fsspec
import tenacity

from distavg.errors import DistavgError, InputError, MissingFileError, OutputError
from distavg.storage import paths
from distavg.storage.base import Buffer, File

T = TypeVar("T")

ATTEMPTS = 6
_PART_BYTES = 16 << 20
_MOST_PARTS = 9_000  # S3 allows 10,000.
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "md5Hash", "Content-MD5", "Digest")
_TIME_KEYS = ("LastModified", "Last-Modified", "last_modified", "mtime", "updated", "created")
_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "hf": "huggingface-hub"}
_PACKAGES |= dict.fromkeys(("http", "https"), "aiohttp requests")
_REQUESTS = ThreadPoolExecutor(32, thread_name_prefix="distavg-request")


def _connect(url: str) -> tuple[Any, str]:
    try:
        filesystem, path = fsspec.core.url_to_fs(url)
    except ImportError as error:
        package = _PACKAGES.get(url.partition(":")[0])
        advice = f"pip install {package}" if package else error
        raise InputError(f"{url} needs a back end that is not installed: {advice}") from None
    except Exception as error:
        raise InputError(f"{url}: {error}") from None
    return filesystem, path


def _is_missing(error: BaseException) -> bool:
    # fsspec reports every failed HTTP look-up as a missing file, with the truth as its cause.
    cause = error.__cause__
    from_http = type(cause).__module__.startswith("aiohttp") or isinstance(cause, TimeoutError)
    return isinstance(error, FileNotFoundError) and (not from_http or getattr(cause, "status", 0) == 404)


def _is_transient(error: BaseException) -> bool:
    status = getattr(error, "status", None) or getattr(error.__cause__, "status", None)
    if isinstance(status, int) and status >= 400:
        return status >= 500 or status in (408, 429)
    final = DistavgError | PermissionError | ValueError | TypeError | NotImplementedError
    return isinstance(error, Exception) and not isinstance(error, final) and not _is_missing(error)


def _patiently(url: str, request: Callable[[], T]) -> T:
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        wait=tenacity.wait_exponential(0.2) + tenacity.wait_random(0, 0.1),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        reraise=True,
    )
    try:
        return retrying(request)
    except DistavgError:
        raise
    except Exception as error:  # Each back end has errors of its own.
        if _is_missing(error):
            raise MissingFileError(f"{url}: No such file or directory.") from None
        reason = error.__cause__ if isinstance(error, FileNotFoundError) else error
        raise InputError(f"{url} could not be read: {reason or type(reason).__name__}") from None


def _mtime(info: dict[str, Any]) -> float:
    time = next((info[key] for key in _TIME_KEYS if info.get(key)), 0.0)
    if isinstance(time, str):
        is_iso = time[:4].isdigit()
        time = datetime.fromisoformat(time.replace("Z", "+00:00")) if is_iso else parsedate_to_datetime(time)
    return time.timestamp() if isinstance(time, datetime) else float(time)


def _file(url: str, info: dict[str, Any]) -> File:
    is_page = paths.is_http(url) and (info.get("mimetype") == "text/html" and "." not in paths.name(url))
    is_folder = info["type"] == "directory" or is_page or url.endswith("/")
    version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), str(_mtime(info)))
    is_stream = info.get("size") is None and not is_folder
    return File(url, info.get("size") or 0, version, _mtime(info), is_folder, is_stream)


def stat(url: str) -> File:
    filesystem, path = _connect(url)
    filesystem.invalidate_cache(path)
    return _file(url, _patiently(url, lambda: filesystem.info(path)))


def _listed(urls: list[str], infos: list[dict[str, Any]]) -> list[File]:
    if urls and paths.is_http(urls[0]):  # An index page gives names alone.
        return list(_REQUESTS.map(stat, urls))
    return [_file(url, info) for url, info in zip(urls, infos, strict=True)]


def children(url: str) -> list[File]:
    filesystem, path = _connect(url)
    filesystem.invalidate_cache(path)
    listed = _patiently(url, lambda: filesystem.ls(path, detail=True))
    named = {
        paths.name(info["name"]) + "/" * (paths.is_http(url) and info["type"] == "directory"): info
        for info in listed
        if info["name"].rstrip("/") != path.rstrip("/") and "/?" not in info["name"]
    }
    return _listed([paths.join(url, name) for name in named], list(named.values()))


def glob(pattern: str) -> list[File]:
    filesystem, path = _connect(pattern)
    filesystem.invalidate_cache()
    found = _patiently(pattern, lambda: filesystem.glob(path, detail=True))
    # Matches come back without the scheme and the host, which the pattern's fixed start still has.
    root, inner = pattern, path
    while paths.is_pattern(inner):
        root, inner = posixpath.dirname(root), posixpath.dirname(inner)
    urls = [paths.join(root, name.removeprefix(inner).lstrip("/")) for name in found]
    return _listed(urls, list(found.values()))


def read_all(url: str, most: int) -> bytes:
    filesystem, path = _connect(url)
    return bytes(_patiently(url, lambda: filesystem.cat_file(path)))[:most]


def remove(url: str) -> None:
    filesystem, path = _connect(url)
    if filesystem.isfile(path):
        filesystem.rm_file(path)


@lru_cache(4096)
def _require_ranges(file: File) -> None:
    """A server that ignores Range would send the whole file for each read. This notices before the body."""
    filesystem, path = _connect(file.path)

    def probe() -> None:
        with filesystem.open(path, size=file.size, cache_type="none") as stream:
            try:
                stream.seek(1)
                stream.read(1)
            except ValueError:
                raise _no_ranges(file) from None

    _patiently(file.path, probe)


def _no_ranges(file: File) -> InputError:
    return InputError(
        f"{file.path}: the server ignores Range requests, so the file cannot be streamed. "
        "Download it first, or serve it from a server that supports them."
    )


class Reader:
    def __init__(self, file: File) -> None:
        self._file = file
        self._filesystem, self._path = _connect(file.path)
        self._settings = {}
        if paths.is_http(file.path) and file.size > 1:
            _require_ranges(file)
            # By default, aiohttp pauses the socket many times a range.
            self._settings["read_bufsize"] = 4 << 20

    def read(self, start: int, size: int) -> bytes:
        return _patiently(self._file.path, lambda: self._fetch(start, size)) if size else b""

    def _fetch(self, start: int, size: int) -> bytes:
        data: bytes = self._filesystem.cat_file(self._path, start=start, end=start + size, **self._settings)
        if len(data) != size:
            if stat(self._file.path)[1:3] != self._file[1:3]:
                raise InputError(f"{self._file.path} changed while it was being read.")
            if len(data) == self._file.size:
                raise _no_ranges(self._file)
            raise OSError(f"the server sent {len(data):,} bytes for a range of {size:,}")
        return data

    def begin(self, start: int, size: int, buffers: Sequence[memoryview]) -> Callable[[], None]:
        request = _REQUESTS.submit(self.read, start, size)

        def scatter() -> None:
            data = memoryview(request.result())
            for buffer in buffers:
                buffer[:], data = data[: len(buffer)], data[len(buffer) :]

        return scatter

    def close(self) -> None:
        """Connections belong to fsspec's filesystem, not to one file."""


class Draft:
    """Uploads that stay invisible until they are committed, which happens in the order of writing."""

    def __init__(self, url: str, replace: bool) -> None:
        self._url, self._replace = url, replace
        self._filesystem, self._path = _connect(url)
        self._uploads: dict[str, Any] = {}
        self._current: Any = None

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except DistavgError:
            raise
        except Exception as error:
            reason = "this kind of URL is read-only" if isinstance(error, NotImplementedError) else error
            raise OutputError(f"{self._url} could not be written: {reason}") from None

    def start(self, name: str, size: int) -> None:
        path = posixpath.join(self._path, name) if name else self._path
        with self._errors():
            self._finish_file()
            part = max(_PART_BYTES, -(-size // _MOST_PARTS // _PART_BYTES) * _PART_BYTES)
            self._current = self._filesystem.open(path, "wb", autocommit=False, block_size=part)
            self._uploads[path] = self._current

    def write(self, data: Buffer) -> None:
        with self._errors():
            self._current.write(data)

    def _finish_file(self) -> None:
        if self._current is not None:
            self._current.close()

    def commit(self) -> None:
        with self._errors():
            self._finish_file()
            self._filesystem.invalidate_cache()
            if self._filesystem.exists(self._path):
                if not self._replace:
                    raise OutputError(f"{self._url} appeared during the run, and is kept.")
                self._clear()
            published = []
            try:
                for path in list(self._uploads):
                    self._uploads[path].commit()
                    del self._uploads[path]
                    published.append(path)
            except BaseException:
                for path in reversed(published):
                    with contextlib.suppress(Exception):
                        self._filesystem.rm_file(path)
                raise

    def _clear(self) -> None:
        """Take an old folder apart in the reverse order of writing, so that no loader opens a mix."""
        old = set(self._filesystem.find(self._path))
        if self._path in self._uploads:
            old.discard(self._path)  # One object replaces another in one step.
        order = {path: index for index, path in enumerate(self._uploads)}
        for path in sorted(old, key=lambda path: -order.get(path, len(order))):
            self._filesystem.rm_file(path)

    def abort(self) -> None:
        while self._uploads:
            upload = self._uploads.popitem()[1]
            with contextlib.suppress(Exception):
                upload.discard()
                upload.closed = True  # Or the collector would flush it.
