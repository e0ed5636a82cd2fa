"""The floor: read the inputs' bytes and write and sync one input's worth, with no arithmetic and no format.

floor.py cached|far SHARE OUTPUT INPUT...

It reads the first SHARE of each file. From the cache, it has a thread for each core. Otherwise it keeps 48
direct reads in flight. It writes directly, in blocks of 16 MiB, meanwhile.
"""

import mmap
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PIECE, BLOCK = 1 << 20, 16 << 20


def _memory(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size + -size % (2 << 20), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _write(output: str, size: int) -> None:
    block = memoryview(_memory(min(size, BLOCK)))
    block[:] = os.urandom(4096) * (len(block) // 4096)
    descriptor = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    for start in range(0, size, BLOCK):
        os.pwrite(descriptor, block[: size - start + -size % 4096], start)
    os.fsync(descriptor)


def main(place: str, share: str, output: str, *inputs: str) -> None:
    files = [file for path in map(Path, inputs) for file in (path, *path.rglob("*")) if file.is_file()]
    sizes = [int(file.stat().st_size * float(share)) for file in files]
    is_far, local = place == "far", threading.local()

    def read(piece: tuple[int, int]) -> None:
        if not hasattr(local, "buffer"):
            local.buffer = memoryview(_memory(PIECE))[:PIECE]
        os.preadv(piece[1], [local.buffer], piece[0])

    writer = threading.Thread(target=_write, args=(output, sum(sizes) // len(inputs)))
    writer.start()
    with ThreadPoolExecutor(48 if is_far else len(os.sched_getaffinity(0))) as pool:
        opened = pool.map(lambda file: os.open(file, os.O_DIRECT if is_far else os.O_RDONLY), files)
        pieces = [
            (start, fd) for fd, size in zip(opened, sizes, strict=True) for start in range(0, size, PIECE)
        ]
        list(pool.map(read, sorted(pieces)))
    writer.join()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
