"""Local paths and fsspec URLs as text. Nothing here touches storage."""

import os
import posixpath
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from typing import Any, TypeVar

from distavg.errors import redact

T = TypeVar("T")

_URL = re.compile(r"[a-zA-Z][\w+.-]*(::.*)?://")
_CACHE = re.compile(r"(?:^|(?<=::))(simplecache|filecache|blockcache|cached)(://)?::")
_FOLDER_VIEW = "dir://"  # The one link of a chain that is neither a cache nor an archive.


def is_url(path: str) -> bool:
    return "://" in path and _URL.match(path) is not None


def uncached(url: str) -> str:
    """The URL without the caches in its chain."""
    return _CACHE.sub("", url) if "::" in url else url


def is_http(path: str) -> bool:
    return uncached(path).startswith(("http://", "https://"))


def container(path: str) -> str:
    """For `zip://member::archive` the archive, and otherwise ""."""
    member, _, archive = uncached(path).partition("::")
    return archive if is_url(member) and not member.startswith(_FOLDER_VIEW) else ""


def clean(path: str | os.PathLike[str]) -> str:
    """The form in which paths are passed around: `~` expanded, and local files without a scheme."""
    text = os.fspath(path)
    if uncached(text).startswith(("file://", "local://")):
        text = uncached(text).partition("://")[2]
    text = os.path.expanduser(text)
    return text if is_url(text) else text.rstrip("/") or text[:1]


def _split(path: str) -> tuple[str, str, str]:
    """A URL's scheme, its path, and its query or the rest of its chain. A local path is only a path."""
    if not is_url(path):
        return "", path.rstrip("/") or path, ""
    scheme, mark, rest = path.partition("://")
    inner, separator, tail = rest.partition("?" if is_http(path) else "::")
    return scheme + mark, inner.rstrip("/"), separator + tail


def name(path: str) -> str:
    if "://" not in path:
        return path.rstrip("/").rpartition("/")[2]
    return posixpath.basename(_split(path)[1])


@lru_cache(256)
def parent(path: str) -> str:
    scheme, inner, tail = _split(path)
    return scheme + posixpath.dirname(inner) + tail


def join(folder: str, child: str) -> str:
    scheme, inner, tail = _split(folder)
    return scheme + posixpath.join(inner, child) + tail


def with_ending(path: str, ending: str) -> str:
    """A name beside it that begins as its own does."""
    return join(parent(path), name(path) + ending)


def absolute(path: str) -> str:
    if not is_url(path):
        return os.path.abspath(path)
    scheme, inner, tail = _split(path)
    return f"{scheme}{inner}::{absolute(clean(tail[2:]))}" if tail.startswith("::") else path


def flat(path: str) -> str:
    """An absolute path in which an archive is one more folder. It is for names, and cannot be opened."""
    _, inner, tail = _split(path := absolute(path))
    return posixpath.join(flat(tail[2:]), inner.lstrip("/")) if tail.startswith("::") else path


def is_pattern(path: str) -> bool:
    return re.search(r"[*?\[]", _split(path)[1]) is not None


def draft_prefix(path: str) -> str:
    """How the hidden names of this output's drafts start, and no other output's."""
    own = posixpath.basename(path)
    short = own if len(own) <= 50 else f"{own[:42]}-{zlib.crc32(os.fsencode(own)):08x}"
    return f".{short}.distavg-"


def is_draft(name: str) -> bool:
    return name.startswith(".") and ".distavg-" in name


def in_natural_order(items: Iterable[T], key: Callable[[T], str] = str) -> list[T]:
    """`step_9` before `step_10`."""
    listed = list(items)
    return sorted(listed, key=lambda item: _natural_key()(key(item))) if len(listed) > 1 else listed


@cache
def _natural_key() -> Callable[[str], Any]:
    from natsort import natsort_keygen  # A job on a list of files does without it, and starts sooner.

    return natsort_keygen()


def below_common_folder(paths: Sequence[str]) -> tuple[str, list[str]]:
    """The folder that holds them all, and their names in it. Without one, "" and the paths themselves."""
    folder = parent(paths[0])
    scheme, inner, tail = _split(folder)
    parts = [_split(path) for path in paths]
    if any((part[0], part[2]) != (scheme, tail) for part in parts):
        return "", list(paths)
    while inner.strip("/") and not all(part[1].startswith(inner + "/") for part in parts):
        inner = posixpath.dirname(inner)
    if not inner.strip("/"):
        return "", list(paths)
    return scheme + inner + tail, [part[1][len(inner) + 1 :] for part in parts]


def relative_names(paths: Sequence[str]) -> list[str]:
    """Names that are fit to publish: relative to the common folder, and without credentials."""
    parts = [redact(flat(path)).rstrip("/").split("/") for path in paths]
    shared = len(os.path.commonprefix([each[:-1] for each in parts]))  # noqa: RUF071 (these are lists)
    # Paths that share only the root would give away users' and hosts' names.
    return ["/".join(each[shared:] if shared > 1 else each[-2:]).lstrip("/") for each in parts]
