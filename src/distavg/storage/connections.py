"""From a URL to its fsspec back end, and what we know of that back end."""

import contextlib
import posixpath
import threading
from collections import defaultdict
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from typing import Any, NamedTuple

import fsspec
from fsspec.implementations.dirfs import DirFileSystem

from distavg.errors import DistavgError, InputError, MissingFileError, without_user
from distavg.storage import paths, retries

_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "hf": "huggingface-hub"}
_PACKAGES |= dict.fromkeys(("http", "https"), "aiohttp requests")
# By the scheme at the end of the chain: the archives on one FTP server share its connection too.
_LOCKS: dict[str, threading.RLock] = defaultdict(threading.RLock)


class Connection(NamedTuple):
    filesystem: Any
    path: str
    lock: "threading.RLock | None"  # For a back end that is not known to be safe in several threads.

    def turn(self) -> AbstractContextManager[Any]:
        """Surrounds each use of the back end."""
        return self.lock or contextlib.nullcontext()

    def reconnect(self) -> None:
        """After a failure. Back ends with one connection, such as FTP, do not do that themselves."""
        if self.lock and hasattr(self.filesystem, "_connect"):
            with self.lock, contextlib.suppress(Exception):
                self.filesystem._connect()

    def exclusively(self) -> "Connection":
        """For a request that must never run twice at once."""
        return self._replace(lock=_LOCKS[scheme_of(self.filesystem)])


def scheme_of(filesystem: Any) -> str:
    """One name for a scheme and its aliases."""
    protocol = filesystem.protocol
    return str(protocol if isinstance(protocol, str) else protocol[0])


def connect(url: str) -> Connection:
    """Caches are passed by: we read each byte once, and a cache does not notice that its file has changed."""
    direct = paths.uncached(url)
    innermost = direct.rpartition("::")[2]
    scheme = innermost.partition("://")[0] if paths.is_url(innermost) else "file"
    try:
        if paths.container(direct):
            return _connect_to_archive(direct, _LOCKS[scheme])
        filesystem, path = fsspec.core.url_to_fs(direct)
    except DistavgError:
        raise
    except ImportError as error:
        advice = f"pip install {_PACKAGES[scheme]}" if scheme in _PACKAGES else error
        raise InputError(f"{url} needs a back end that is not installed: {advice}") from None
    except FileNotFoundError:
        raise MissingFileError(f"{url}: No such file or directory.") from None
    except Exception as error:
        raise InputError(f"{url}: {error}") from None
    while isinstance(filesystem, DirFileSystem):
        filesystem, path = filesystem.fs, posixpath.join(filesystem.path, path).rstrip("/")
    is_thread_safe = filesystem.async_impl or scheme == "hf"
    return Connection(filesystem, path, None if is_thread_safe else _LOCKS[scheme])


def _connect_to_archive(url: str, lock: threading.RLock) -> Connection:
    scheme, _, member = url.partition("::")[0].partition("://")
    archive = paths.container(url)
    outer = connect(archive)
    outer.filesystem.invalidate_cache(outer.path)
    state = fsspec.utils.tokenize(retries.read(archive, outer, lambda: outer.filesystem.info(outer.path)))
    open_archive = partial(_archive, f"{scheme}://::{archive}", state)
    filesystem = retries.read(archive, outer, open_archive) if paths.is_url(archive) else open_archive()
    member = member.strip("/")
    if filesystem.exists(".") and member.partition("/")[0] != ".":  # `tar -C folder .` names them so.
        member = f"./{member}".rstrip("/")
    return Connection(filesystem, member, lock)


@lru_cache(16)
def _archive(root: str, state: str) -> Any:
    """Opening an archive reads its index, so that is done once for each `state` of it."""
    return fsspec.core.url_to_fs(root)[0]


def canonical(url: str) -> str:
    """One spelling for all of a URL's. If it leads to a local file, that is its path."""
    direct = paths.uncached(url)
    if archive := paths.container(direct):
        scheme, _, member = direct.partition("::")[0].partition("://")
        return f"{scheme}://{posixpath.normpath(member).strip('/')}::{paths.clean(archive)}"
    if paths.is_http(direct):
        return without_user(direct).rstrip("/")
    filesystem, path, _ = connect(direct)
    if scheme_of(filesystem) == "file":
        return path
    options = filesystem.storage_options
    server = ":".join(str(options[key]) for key in ("host", "port") if options.get(key))
    return f"{scheme_of(filesystem)}://{posixpath.join(server, path.strip('/'))}"
