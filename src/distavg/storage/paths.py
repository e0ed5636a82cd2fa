"""Local paths and fsspec URLs as text. Nothing here touches storage."""

import os
import posixpath
import re
from collections.abc import Sequence

from distavg.errors import redact

_URL = re.compile(r"[a-zA-Z][\w+.-]*(::.*)?://")


def is_url(path: str) -> bool:
    return "://" in path and _URL.match(path) is not None


def is_http(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def clean(path: str | os.PathLike[str]) -> str:
    """The form in which paths are passed around: `~` expanded, and local files without a scheme."""
    text = os.path.expanduser(re.sub(r"^(file|local)://", "", os.fspath(path)))
    return text if is_url(text) else text.rstrip("/") or text[:1]


def _without_query(path: str) -> tuple[str, str]:
    head, mark, query = path.partition("?") if is_http(path) else (path, "", "")
    return head.rstrip("/") or head, mark + query


def name(path: str) -> str:
    return posixpath.basename(_without_query(path)[0])


def parent(path: str) -> str:
    head, query = _without_query(path)
    return posixpath.dirname(head) + query


def join(folder: str, child: str) -> str:
    head, query = _without_query(folder)
    return posixpath.join(head, child) + query


def absolute(path: str) -> str:
    return path if is_url(path) else os.path.abspath(path)


def identity(path: str) -> str:
    """The same text for every spelling of one path, through links too."""
    return redact(path).rstrip("/") if is_url(path) else os.path.realpath(path)


def is_pattern(path: str) -> bool:
    return re.search(r"[*?\[]", _without_query(path)[0]) is not None


def relative_names(paths: Sequence[str]) -> list[str]:
    """Names that are fit to publish: relative to the common folder, and without credentials."""
    parts = [redact(absolute(path)).rstrip("/").split("/") for path in paths]
    shared = len(os.path.commonprefix([each[:-1] for each in parts]))  # noqa: RUF071 (these are lists)
    # Paths that share only the root would give away users' and hosts' names.
    return ["/".join(each[shared:] if shared > 1 else each[-2:]).lstrip("/") for each in parts]
