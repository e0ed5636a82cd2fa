"""Look at files and read them, wherever they lie."""

import contextlib
import hashlib
import os
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from zlib_ng.zlib_ng import crc32

from distavg import limits
from distavg.errors import FormatError, InputError, MissingFileError
from distavg.storage import depth, local, local_reads, paths
from distavg.storage.base import Distance, File, Inside, MemberReader, Reader

_CHUNK_BYTES = 2 << 20
_CHUNKS_AHEAD = 8
_CHANCE = random.Random()  # The global one is the caller's.
_SAMPLES, _SAMPLE_BYTES = 8, 8 << 10


class _Backend(Protocol):
    def stat(self, path: str, /) -> File: ...
    def children(self, path: str, /) -> list[File]: ...
    def glob(self, pattern: str, /) -> list[File]: ...
    def read_all(self, file: File, most: int, /) -> bytes: ...
    def remove(self, path: str, /) -> None: ...


def _backend(path: str) -> _Backend:
    if not paths.is_url(path):
        return local
    from distavg.storage import remote  # Importing fsspec takes as long as a small job.

    return remote


def stat(path: str) -> File:
    return _backend(path).stat(path)


def look(path: str) -> File | None:
    """Like `stat`, for a path that need not exist."""
    try:
        return None if "\0" in path else stat(path)
    except MissingFileError:
        return None


def is_link(path: str) -> bool:
    return not paths.is_url(path) and os.path.islink(path)


def has_gaps(file: File) -> bool:
    """Whether a writer has set its size, and has not yet filled it. Only some filesystems can tell."""
    return not paths.is_url(file.path) and local.has_gaps(file)


def children(folder: str) -> dict[str, File]:
    return {paths.name(file.path): file for file in _backend(folder).children(folder)}


def glob(pattern: str) -> list[File]:
    return _backend(pattern).glob(pattern)


def remove(path: str) -> None:
    """Remove a file, or a folder that is empty."""
    _backend(path).remove(path)


def member_of(archive: File, name: str, start: int, size: int, crc: int | None = None) -> File:
    """A range of an archive, which can be read as any file can."""
    return archive._replace(
        path=paths.join(archive.path, name), size=size, inside=Inside(archive, start, crc)
    )


def distance(places: Sequence[tuple[File, range]]) -> Distance:
    """Where the bytes of three spans come from. Two decide, since one may lie beside a header."""
    found = [_distance(*place) for place in places[:2]]
    if len(set(found)) > 1:
        found += [_distance(*place) for place in places[2:]]
    return sorted(found)[len(found) // 2] if found else Distance.CACHE


def _distance(file: File, span: range) -> Distance:
    if paths.is_url(file.path):
        return Distance.NETWORK
    # Any byte, since those that an earlier run has probed are cached.
    offset = _CHANCE.choice(span or [0]) + (file.inside.start if file.inside else 0)
    return local_reads.distance(file.on_storage, offset)


def reader(file: File, distance: Distance = Distance.CACHE) -> Reader:
    """A URL is read at depth whatever the `distance`."""
    if file.inside:
        return MemberReader(reader(file.inside.archive, distance), file.inside.start)
    if not paths.is_url(file.path):
        return local_reads.reader(file, distance)
    from distavg.storage import remote

    return remote.reader(file)


def chunks(file: File, span: range | None = None) -> Iterator[memoryview]:
    """All of a file or a `span` of it, from front to back. It must not change meanwhile."""
    span = range(file.size) if span is None else span
    asked: deque[tuple[Callable[[], None], memoryview]] = deque()
    expected, crc = file.inside.crc if file.inside and len(span) == file.size else None, 0
    places = [(file, span)] * 3 if len(span) > _CHUNK_BYTES else []
    with contextlib.closing(reader(file, distance(places))) as source:
        for start in span[::_CHUNK_BYTES]:
            buffer = memoryview(bytearray(min(_CHUNK_BYTES, span.stop - start)))
            asked.append((source.begin(start, len(buffer), [buffer]), buffer))
            is_last = start + len(buffer) == span.stop
            while len(asked) > (0 if is_last else _CHUNKS_AHEAD):
                fill, buffer = asked.popleft()
                fill()
                crc = crc if expected is None else crc32(buffer, crc)
                yield buffer
    check_unchanged(file)
    if expected not in (None, crc):
        raise FormatError(f"{file.path} is damaged: it fails its CRC. Copy the archive again.")


def sample_digest(file: File) -> str:
    """A hash of some ranges, spread over the file. It tells two models apart, but proves no equality."""
    size = min(file.size, _SAMPLE_BYTES)
    starts = [(file.size - size) * number // (_SAMPLES - 1) for number in range(_SAMPLES)]
    with contextlib.closing(reader(file)) as source:
        samples = depth.each(lambda start: source.read(start, size), starts, file.path)
    return hashlib.sha256(b"".join(samples)).hexdigest()


def read_bytes(file: File) -> bytes:
    """The whole of a list file or a side file."""
    if file.size > limits.TEXT_BYTES:
        raise _too_long(file.path)
    if file.inside:
        return b"".join(chunks(file))
    return _backend(file.path).read_all(file, limits.TEXT_BYTES + 1)


def read_text(file: File) -> str:
    return decode(read_bytes(file), file.path)


def decode(data: bytes, source: str) -> str:
    if len(data) > limits.TEXT_BYTES:
        raise _too_long(source)
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{source} is not UTF-8 text (see byte {error.start}). If it is text, save it as UTF-8."
        ) from None


def _too_long(source: str) -> InputError:
    return InputError(f"{source} is over the limit of {limits.TEXT_BYTES >> 20} MiB for a text file.")


def check_unchanged(
    file: File, when: str = "during the run. Run again once nothing is writing to it."
) -> None:
    file = file.on_storage
    now = look(file.path)
    if now is None or (now.size, now.version) != (file.size, file.version):
        what = "vanished" if now is None else "changed"
        raise InputError(f"{file.path} {what} {when}")
