"""The limit: range reads, a CRC, an add, a write and a sync, with no format and no checks around them.

bare.py numpy|torch DTYPE BYTES OUTPUT INPUT...

With - for OUTPUT it fills memory instead, and prints its own time, without the imports.
"""

import gc
import mmap
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from zlib_ng.zlib_ng import crc32

PIECE = 1 << 20


def main(library: str, dtype: str, size: str, output: str, *paths: str) -> None:
    gc.disable()
    xp = __import__(library)
    if library == "torch":
        xp.set_num_threads(1)
    started, inputs = time.perf_counter(), [os.open(path, os.O_RDONLY) for path in paths]
    if output == "-":
        memory = mmap.mmap(
            -1, int(size) + -int(size) % (2 * PIECE), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        )
        memory.madvise(mmap.MADV_HUGEPAGE)
    else:
        out = os.open(output, os.O_WRONLY | os.O_CREAT)
    local = threading.local()

    def piece(start: int) -> None:
        if not hasattr(local, "buffer"):
            local.buffer = mmap.mmap(-1, PIECE)
            local.values = xp.frombuffer(local.buffer, dtype=getattr(xp, dtype))
            local.total, local.wide = (xp.zeros(len(local.values), dtype=xp.float32) for _ in range(2))
        for number, descriptor in enumerate(inputs):
            os.preadv(descriptor, [local.buffer], start)
            crc32(local.buffer)
            if dtype != "float32":
                local.wide[...] = local.values
            if number:
                local.total += local.values if dtype == "float32" else local.wide
            else:
                local.total[...] = local.values
        local.total /= len(inputs)
        if output == "-":
            xp.frombuffer(memory, dtype=local.values.dtype, count=len(local.total), offset=start)[...] = (
                local.total
            )
            return
        local.values[...] = local.total
        os.pwrite(out, local.buffer, start)
        if start % (8 * PIECE) == 0 and start >= 16 * PIECE:
            os.posix_fadvise(out, start - 16 * PIECE, 8 * PIECE, os.POSIX_FADV_DONTNEED)

    with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
        list(pool.map(piece, range(0, int(size), PIECE)))
    if output == "-":
        print(f"seconds {time.perf_counter() - started}", flush=True)
    else:
        os.fsync(out)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
