"""Host memory that is quick to read into."""

import contextlib
import ctypes
import mmap

_HUGE_PAGE = 2 << 20
_LONG_COPY = 128 << 10


def aligned(size: int) -> memoryview:
    """Anonymous pages. Reads into them are up to three times as fast as into a bytearray."""
    is_huge = size >= _HUGE_PAGE // 2 and hasattr(mmap, "MADV_HUGEPAGE")
    whole = size + -size % _HUGE_PAGE if is_huge else max(size, 1)
    try:
        pages = mmap.mmap(-1, whole, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"{whole:,} bytes could not be allocated") from error
    if is_huge:
        with contextlib.suppress(OSError):  # The last, partly used one stays small if it is a mere tail.
            is_mere_tail = 0 < size % _HUGE_PAGE < size // 2
            pages.madvise(mmap.MADV_HUGEPAGE, 0, whole - _HUGE_PAGE if is_mere_tail else whole)
    return memoryview(pages)[:size]


def copy(target: memoryview, source: memoryview) -> None:
    """As `target[:] = source`, but other threads run meanwhile."""
    if source.readonly or len(source) < _LONG_COPY:
        target[:] = source
        return
    ctypes.memmove(address(target), address(source), len(target))


def address(data: memoryview) -> int:
    """Of memory that is writable and not empty."""
    return ctypes.addressof(ctypes.c_char.from_buffer(data))
