"""Write a local file in large blocks, each of which is on its way while the next one fills."""

import concurrent.futures
import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from concurrent.futures import Future

from distavg.buffers import aligned, copy
from distavg.errors import OutputError
from distavg.storage.base import Buffer
from distavg.threads import in_thread

PAGE = 64 << 10  # The largest page that a node's cache is likely to have.
_BLOCK_BYTES = 16 << 20  # For a lone output. It fills a link of 3 GB/s that takes 5 ms a request.
_LEAST_BLOCK_BYTES = 1 << 20
_CLOSE_SECONDS = 5


@contextlib.contextmanager
def writing(output: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(f"{output} could not be written: {error.strerror}.") from None


class FileWriter:
    """Blocks go past the page cache where the filesystem allows. Filling it takes longer than writing."""

    def __init__(self, path: str, flags: int, size: int, files_at_once: int = 1) -> None:
        block = max(2 * _BLOCK_BYTES // (files_at_once + 1), _LEAST_BLOCK_BYTES)
        block = min(block, max(size // 8, _LEAST_BLOCK_BYTES), size + PAGE) // PAGE * PAGE
        self._block, self._other_block = aligned(block), aligned(block)
        self._offset = self._filled = 0  # Where the block goes, and how much it holds.
        self._sending: Future[None] | None = None
        self._is_direct = hasattr(os, "O_DIRECT")
        self._descriptor = os.open(path, os.O_WRONLY | flags, 0o666)

    def write(self, data: Buffer) -> None:
        end = self._filled + len(data)
        if len(data) < PAGE and end < len(self._block):  # A zip has many of these.
            self._block[self._filled : end], self._filled = data, end
            return
        rest = memoryview(data)
        while rest:
            count = min(len(rest), len(self._block) - self._filled)
            copy(self._block[self._filled : self._filled + count], rest[:count])
            self._filled, rest = self._filled + count, rest[count:]
            if self._filled == len(self._block):
                self._send()

    def take_back_partial_page(self) -> bytes:
        """What was written since the last multiple of `PAGE`, if the writing began at one."""
        end, self._filled = self._filled, self._filled // PAGE * PAGE
        return bytes(self._block[self._filled : end])

    def last_bytes(self, count: int) -> bytes:
        """At most `count` of those that were written last, and at least one."""
        if self._filled:
            return bytes(self._block[: self._filled][-count:])
        return bytes(self._other_block[-count:])

    def seek(self, offset: int) -> None:
        if offset != self._offset + self._filled:
            self._send()
            self._offset = offset

    def flush(self) -> None:
        self._wait()
        self._put(self._block[: self._filled], self._offset)
        self._offset, self._filled = self._offset + self._filled, 0

    def overwrite_start(self, data: bytes) -> None:
        """After a `flush`."""
        os.pwrite(self._descriptor, data, 0)

    def finish(self) -> None:
        """All is on the storage, where other nodes see it."""
        self.flush()
        os.fsync(self._descriptor)
        descriptor, self._descriptor = self._descriptor, -1
        os.close(descriptor)

    def close(self) -> None:
        """Give up. Under a write that hangs the file stays open, or its descriptor could become another's."""
        if self._sending and not concurrent.futures.wait([self._sending], _CLOSE_SECONDS).done:
            return
        descriptor, self._descriptor = self._descriptor, -1
        with contextlib.suppress(OSError):  # Also if it is finished.
            os.close(descriptor)

    def _send(self) -> None:
        self._wait()
        data, offset = self._block[: self._filled], self._offset
        self._sending = in_thread(lambda: self._put(data, offset))
        self._block, self._other_block = self._other_block, self._block
        self._offset, self._filled = offset + len(data), 0

    def _wait(self) -> None:
        if self._sending:
            self._sending.result()

    def _put(self, data: memoryview, offset: int) -> None:
        is_large = len(data) >= _LEAST_BLOCK_BYTES
        done = self._put_directly(data[: len(data) // PAGE * PAGE], offset) if is_large else 0
        while done < len(data):
            done += os.pwrite(self._descriptor, data[done:], offset + done)
        if is_large and not self._is_direct and hasattr(os, "posix_fadvise"):
            # Starts the write-back without waiting for it, which leaves little to the final sync.
            # It also frees the pages that are on disk by now, for the next writes to use again.
            start = max(0, offset - 2 * _BLOCK_BYTES)
            os.posix_fadvise(self._descriptor, start, offset + done - start, os.POSIX_FADV_DONTNEED)

    def _put_directly(self, data: memoryview, offset: int) -> int:
        """Returns how much of it was written."""
        if not self._is_direct:
            return 0
        try:
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, os.O_DIRECT)
            return os.pwrite(self._descriptor, data, offset)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                raise
            self._is_direct = False
            return 0
        finally:
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, 0)
