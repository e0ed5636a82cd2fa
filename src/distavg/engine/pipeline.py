"""Keep reading, summing, all-reducing and writing going at once, on different buckets."""

import concurrent.futures
import contextlib
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from distavg.engine.arrays.base import Arrays
from distavg.engine.buckets import Bucket, Piece, TensorRange, buckets
from distavg.engine.summing import UNSEEN_CRC, BucketMemory, Summer
from distavg.engine.tuning import Tuning
from distavg.formats.dtypes import SIZES
from distavg.ranks.communicator import Communicator
from distavg.sinks.base import Sink

_SPACES = 4  # One bucket is read while one is all-reduced, one finished and one written.
GRACE_SECONDS = 2


class _Summing(NamedTuple):
    """A bucket whose pieces this rank is adding up."""

    bucket: Bucket
    space: BucketMemory
    summed: list["Future[None]"]


class Pipeline(contextlib.AbstractContextManager["Pipeline"]):
    def __init__(
        self, comm: Communicator, summer: Summer, arrays: Arrays, sinks: Sequence[Sink], tuning: Tuning
    ) -> None:
        self._comm, self._summer, self._arrays = comm, summer, arrays
        self._sinks, self._tuning = sinks, tuning
        self._summers = ThreadPoolExecutor(tuning.threads, "distavg-sum")
        self._finishers = ThreadPoolExecutor(2, "distavg-finish")
        self._writers = [ThreadPoolExecutor(1, "distavg-write") for _ in sinks]
        self._writing: deque[list[Future[None]]] = deque()
        self._summing: deque[_Summing] = deque()
        self._is_fused = comm.backend == "none"
        self._own = threading.local()

    def run(self, wanted: Iterable[TensorRange]) -> None:
        spaces: list[BucketMemory] = []
        for number, bucket in enumerate(buckets(wanted, self._tuning, self._is_fused)):
            if len(spaces) < _SPACES:
                size = self._tuning.results_room if self._is_fused else self._tuning.bucket_bytes
                host = self._arrays.host(size if self._sinks else 1)
                sums = None if self._is_fused else self._arrays.memory(self._tuning.sum_bytes)
                spaces.append(BucketMemory(host, host, sums, None))
            space = spaces[number % _SPACES]
            space.crcs = np.full((2, bucket.crc_count), UNSEEN_CRC)
            summed = [self._summers.submit(self._add_up, piece, space) for piece in bucket.pieces]
            self._summing.append(_Summing(bucket, space, summed))
            if len(self._summing) > 1:
                self._pass_on_oldest()
        while self._summing:
            self._pass_on_oldest()
        self._comm.wait([future for futures in self._writing for future in futures])

    def _add_up(self, piece: Piece, space: BucketMemory) -> None:
        with self._arrays.piece():
            if not self._is_fused:
                return self._summer.add_up(piece, space)
            if not hasattr(self._own, "sums"):
                self._own.sums = self._arrays.memory(self._tuning.piece_footprint)
                self._own.verbatim = self._arrays.host(self._tuning.piece_footprint)
            verbatim = self._own.verbatim if piece.sums_at else space.host
            space = BucketMemory(space.host, verbatim, self._own.sums, space.crcs)
            self._summer.add_up(piece, space)
            return self._summer.finish(piece, space)

    def _finish(self, piece: Piece, space: BucketMemory, reduced: list["Future[None]"]) -> None:
        for future in reduced:
            future.result()
        with self._arrays.piece():
            self._summer.finish(piece, space)

    def _pass_on_oldest(self) -> None:
        """Wait until the oldest bucket is summed, and start all that follows for it."""
        bucket, space, summed = self._summing[0]
        # The next bucket needs a free space, and gets that of the oldest one that is being written.
        needs_space = len(self._writing) == _SPACES - 2
        self._comm.wait([*summed, *self._writing[0]] if needs_space else summed, space.crcs)
        if needs_space:
            self._writing.popleft()
        self._summing.popleft()
        reduced = self._start_all_reduce(bucket, space)
        finished = self._start_finishing(bucket, space, reduced)
        written = [
            writer.submit(self._write, output, bucket, space, finished)
            for output, writer in enumerate(self._writers)
        ]
        self._writing.append(reduced + finished + written)

    def _start_all_reduce(self, bucket: Bucket, space: BucketMemory) -> list["Future[None]"]:
        count = bucket.sum_bytes // SIZES[bucket.dtype]
        if self._is_fused or not count:
            return []
        return [self._comm.all_reduce(self._arrays.view(space.sums, 0, count, bucket.dtype))]

    def _start_finishing(
        self, bucket: Bucket, space: BucketMemory, reduced: list["Future[None]"]
    ) -> list["Future[None]"]:
        """One future for each piece, unless they are finished already or this rank writes nothing."""
        if self._is_fused or not self._sinks:
            return []
        return [self._finishers.submit(self._finish, piece, space, reduced) for piece in bucket.pieces]

    def _write(
        self, output: int, bucket: Bucket, space: BucketMemory, finished: list["Future[None]"]
    ) -> None:
        for number, piece in enumerate(bucket.pieces):
            if finished:
                finished[number].result()
            for row, at in zip(piece.recipe.rows, piece.results_at, strict=True):
                if row.output == output:
                    self._comm.meter.advance()
                    self._sinks[output].write(space.host[at : at + piece.count * SIZES[piece.recipe.write]])

    def __exit__(self, kind: object, *_: object) -> None:
        """After a failure, workers stop at their next step. One that hangs in a read is left behind."""
        if kind is not None:
            self._comm.meter.cancel()
        running = [
            future for futures in (*self._writing, *(f.summed for f in self._summing)) for future in futures
        ]
        for pool in (self._summers, self._finishers, *self._writers):
            pool.shutdown(wait=kind is None, cancel_futures=True)
        concurrent.futures.wait([future for future in running if not future.cancelled()], GRACE_SECONDS)
