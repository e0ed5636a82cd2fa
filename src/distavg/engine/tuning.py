"""How much is under way at once. It bounds the memory, and has no bearing on the result."""

import os
from typing import NamedTuple

from distavg.storage import depth

# The most that one range of a tensor takes: of one source as read, and of a bucket. Any piece holds one.
RANGE_BYTES = 1 << 20
RANGE_FOOTPRINT = 8 << 20


class Tuning(NamedTuple):
    """Ranks that all-reduce must agree on the first two."""

    piece_bytes: int  # Of one source, as read.
    bucket_bytes: int  # Sums, results and kept bytes, over all outputs.
    threads: int
    ahead: int  # How many sources a thread has asked for at once.

    @property
    def piece_footprint(self) -> int:
        """The most of a bucket that one piece may take."""
        return max(self.bucket_bytes // 4, RANGE_FOOTPRINT)

    @property
    def result_bytes(self) -> int:
        """What a bucket is filled to if it holds only results: a few pieces for each thread."""
        return min(self.threads * self.piece_footprint, self.bucket_bytes) // 2

    @property
    def results_room(self) -> int:
        """Such a bucket's memory. It takes its first piece whatever the size, each row padded to pages."""
        return max(self.result_bytes, self.piece_footprint + (1 << 20))

    @property
    def sum_bytes(self) -> int:
        """The most of a bucket that its sums may take. They are all of it that lies on the device."""
        return max(self.bucket_bytes // 2, RANGE_FOOTPRINT)


def tuning_for(
    *, is_gpu: bool, is_far: bool, has_torch: bool, ranks_here: int, sources: int, outputs: int
) -> Tuning:
    """`is_far`: whether the sources are beyond the page cache. `sources`: how many this rank reads."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    share = max(1, cores // ranks_here)
    if is_gpu:  # The calls into torch are the limit, so pieces are large. More threads only take memory.
        return Tuning(8 << 20, 128 << 20, min(max(share, 2), 6), 2 if is_far else 1)
    if not is_far:  # A sweep needs more room for pieces of that size.
        return Tuning(1 << 20, (64 if outputs > 2 and not has_torch else 32) << 20, min(share, 8), 1)
    # Most of the time goes into waiting, so requests are large and many. torch takes 200 MB.
    requests = depth.IN_FLIGHT * 3 // 4 if has_torch else depth.IN_FLIGHT
    threads = min(max(share, requests // min(max(sources, 1), 8)), 4 if has_torch else 8)
    return Tuning(2 << 20, (16 if has_torch else 32) << 20, threads, requests // threads)
