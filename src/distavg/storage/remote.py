"""Any fsspec URL, as an input: listings and range reads."""

import contextlib
from collections.abc import Callable, Sequence
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import Any

import fsspec

from distavg.errors import InputError, OutputError, redact
from distavg.storage import archives, base, depth, local, local_reads, paths, retries
from distavg.storage.base import File
from distavg.storage.connections import connect

_TAG_KEYS = ("ETag", "etag", "generation", "blob_id", "md5Hash", "Content-MD5", "Digest")
_TIME_KEYS = ("LastModified", "Last-Modified", "last_modified", "mtime", "updated", "created")


def _mtime(info: dict[str, Any]) -> float:
    time = next((info[key] for key in _TIME_KEYS if info.get(key)), 0.0)
    if isinstance(time, str):
        is_iso = time[:4].isdigit()
        time = datetime.fromisoformat(time.replace("Z", "+00:00")) if is_iso else parsedate_to_datetime(time)
    return time.timestamp() if isinstance(time, datetime) else float(time)


def _file(url: str, info: dict[str, Any]) -> File:
    is_page = paths.is_http(url) and (info.get("mimetype") == "text/html" and "." not in paths.name(url))
    is_folder = info["type"] == "directory" or is_page or url.endswith("/")
    tag = next((str(info[key]) for key in _TAG_KEYS if info.get(key)), None)
    return File(
        url,
        info.get("size") or 0,
        tag or str(_mtime(info)),
        _mtime(info),
        is_folder,
        is_stream=info.get("size") is None and not is_folder,
        fingerprint=_fingerprint(url, tag),
    )


def _fingerprint(url: str, tag: str | None) -> str:
    """A web server may make its tag of the size and the time, so that it holds for one URL alone."""
    has_query = paths.is_http(url) and "?" in url  # It may choose the file, and may be a credential.
    return "" if tag is None or has_query else f"{redact(paths.uncached(url))} {tag}"


def stat(url: str) -> File:
    filesystem, path, _ = connection = connect(url)
    filesystem.invalidate_cache(path)
    if not filesystem.async_impl and "/" in path:  # Some look a file up in the listing of its folder.
        filesystem.dircache.pop(path.rpartition("/")[0] or "/", None)
    return _file(url, retries.read(url, connection, lambda: filesystem.info(path)))


def _listed(urls: list[str], infos: list[dict[str, Any]]) -> list[File]:
    if urls and paths.is_http(urls[0]):  # An index page gives names alone.
        return list(depth.requests().map(stat, urls))
    return [_file(url, info) for url, info in zip(urls, infos, strict=True)]


def children(url: str) -> list[File]:
    filesystem, path, _ = connection = connect(url)
    filesystem.invalidate_cache(path)
    listed = retries.read(url, connection, lambda: filesystem.ls(path, detail=True))
    folder_mark = "/" if paths.is_http(url) else ""
    named = {
        paths.name(info["name"]) + (folder_mark if info["type"] == "directory" else ""): info
        for info in listed
        if info["name"].rstrip("/") != path.rstrip("/") and "/?" not in info["name"]
    }
    return _listed([paths.join(url, name) for name in named], list(named.values()))


def glob(pattern: str) -> list[File]:
    filesystem, path, _ = connection = connect(pattern)
    filesystem.invalidate_cache()
    found = retries.read(pattern, connection, lambda: filesystem.glob(path, detail=True))
    # Matches come back without the scheme and the host, which the pattern's fixed start still has.
    root, inner = pattern, path
    while paths.is_pattern(inner):
        root, inner = paths.parent(root), paths.parent(inner)
    urls = [paths.join(root, name.removeprefix(inner).lstrip("/")) for name in found]
    return _listed(urls, list(found.values()))


def read_all(file: File, most: int) -> bytes:
    filesystem, path, _ = connection = connect(file.path)

    def read_stream() -> bytes:
        data = bytearray()
        with filesystem.open(path, block_size=0) as stream:
            while len(data) < most and (chunk := stream.read(most - len(data))):
                data += chunk
        return bytes(data)

    request = read_stream if file.is_stream else lambda: bytes(filesystem.cat_file(path))
    return retries.read(file.path, connection, request)


def remove(url: str) -> None:
    filesystem, path, _ = connection = connect(url)
    try:
        with connection.turn():
            if filesystem.isfile(path):
                filesystem.rm_file(path)
    except Exception as error:  # Each back end has errors of its own.
        raise OutputError(f"{url} could not be removed: {error}") from None


def reader(file: File) -> base.Reader:
    if archive := paths.clean(paths.container(file.path)):
        whole = reader(stat(archive)) if paths.is_url(archive) else local_reads.reader(local.stat(archive))
        if (start := archives.start_of(file.path, connect(file.path), whole)) is not None:
            return base.MemberReader(whole, start)
        whole.close()
    elif paths.is_http(file.path) and file.size > 1 and not _serves_ranges(file):
        if paths.uncached(file.path) == file.path:
            raise _no_ranges(file)
        return local_reads.reader(_download(file))
    return _Reader(file)


@lru_cache(4096)
def _serves_ranges(file: File) -> bool:
    """A server that ignores Range would send the whole file for each read. This notices before the body."""
    filesystem, path, _ = connection = connect(file.path)

    def probe() -> bool:
        with filesystem.open(path, size=file.size, cache_type="none") as stream:
            try:
                stream.seek(1)
                stream.read(1)
            except ValueError:
                return False
        return True

    return retries.read(file.path, connection, probe)


def _no_ranges(file: File) -> InputError:
    return InputError(
        f"{file.path}: the server ignores Range requests, so the file cannot be streamed. "
        "Download it first, or serve it from a server that supports them."
    )


@lru_cache(4096)
def _download(file: File) -> File:
    """A fresh copy, in the cache that the URL names."""
    cache, path = fsspec.core.url_to_fs(file.path)

    def fetch() -> str:
        with contextlib.suppress(FileNotFoundError):
            cache.pop_from_cache(path)
        with cache.open(path) as copy:
            return str(copy.name)

    return local.stat(retries.read(file.path, connect(file.path).exclusively(), fetch))


class _Reader:
    def __init__(self, file: File) -> None:
        self._file = file
        self._connection = connect(file.path)
        self._settings: dict[str, Any] = {}
        if paths.is_http(file.path):  # By default, aiohttp pauses the socket many times a range.
            self._settings["read_bufsize"] = 4 << 20
        elif _reads_ahead(self._connection.filesystem):
            self._settings["cache_type"] = "none"

    def read(self, start: int, size: int) -> bytes:
        if not size:
            return b""
        return retries.read(self._file.path, self._connection, lambda: self._fetch(start, size))

    def _fetch(self, start: int, size: int) -> bytes:
        filesystem, path, _ = self._connection
        data: bytes = filesystem.cat_file(path, start=start, end=start + size, **self._settings)
        if len(data) != size:
            now = stat(self._file.path)
            if (now.size, now.version) != (self._file.size, self._file.version):
                raise InputError(f"{self._file.path} changed while it was being read.")
            if len(data) == self._file.size:
                raise _no_ranges(self._file)
            raise OSError(f"the server sent {len(data):,} bytes for a range of {size:,}")
        return data

    def begin(self, start: int, size: int, buffers: Sequence[memoryview]) -> Callable[[], None]:
        request = depth.requests().submit(self.read, start, size)

        def scatter() -> None:
            data = memoryview(request.result())
            for buffer in buffers:
                buffer[:], data = data[: len(buffer)], data[len(buffer) :]

        return scatter

    def close(self) -> None:
        """Connections belong to fsspec's filesystem, not to one file."""


def _reads_ahead(filesystem: Any) -> bool:
    """Whether its range reads are fsspec's own, which go through a file with a cache."""
    return not filesystem.async_impl and type(filesystem).cat_file is fsspec.AbstractFileSystem.cat_file
