"""Keep reading, summing, all-reducing and writing going at once, on different buckets."""

import concurrent.futures
import contextlib
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from distavg.engine.arrays import Arrays
from distavg.engine.buckets import Bucket, Piece, Tuning
from distavg.engine.summing import NO_CRC, Space, Summer
from distavg.engine.team import Team
from distavg.formats.dtypes import SIZES
from distavg.formats.script import Sink

_SPACES = 4  # One bucket is read while one is all-reduced, one finished and one written.
_GRACE_SECONDS = 2


class _Flight(NamedTuple):
    bucket: Bucket
    space: Space
    summed: list["Future[None]"]


class Pipeline(contextlib.AbstractContextManager["Pipeline"]):
    def __init__(
        self, team: Team, summer: Summer, arrays: Arrays, sinks: Sequence[Sink], tuning: Tuning
    ) -> None:
        self._team, self._summer, self._arrays, self._sinks, self._tuning = (
            team,
            summer,
            arrays,
            sinks,
            tuning,
        )
        self._readers = ThreadPoolExecutor(tuning.threads, "distavg-sum")
        self._finishers = ThreadPoolExecutor(2, "distavg-finish")
        self._writers = [ThreadPoolExecutor(1, "distavg-write") for _ in sinks]
        self._writing: deque[list[Future[None]]] = deque()
        self._flights: deque[_Flight] = deque()
        # Without an all-reduce in between, a piece is finished while it is still in the cache.
        self._is_fused = team.backend == "none"
        self._own = threading.local()

    def run(self, buckets: Iterable[Bucket]) -> None:
        spaces: list[Space] = []
        for number, bucket in enumerate(buckets):
            if len(spaces) < _SPACES:
                host = self._arrays.host(self._tuning.bucket_bytes if self._sinks else 1)
                sums = None if self._is_fused else self._arrays.memory(self._tuning.sum_bytes)
                spaces.append(Space(host, sums, None))
            space = spaces[number % _SPACES]
            space.crcs = np.full((2, bucket.cells), NO_CRC)
            summed = [self._readers.submit(self._add_up, piece, space) for piece in bucket.pieces]
            self._flights.append(_Flight(bucket, space, summed))
            if len(self._flights) > 1:
                self._land()
        while self._flights:
            self._land()
        self._team.wait([future for futures in self._writing for future in futures])

    def _add_up(self, piece: Piece, space: Space) -> None:
        with self._arrays.piece():
            if not self._is_fused:
                return self._summer.add_up(piece, space)
            if not hasattr(self._own, "sums"):
                self._own.sums = self._arrays.memory(self._tuning.piece_footprint)
            space = Space(space.host, self._own.sums, space.crcs, holds_one_piece=True)
            self._summer.add_up(piece, space)
            return self._summer.finish(piece, space)

    def _finish(self, piece: Piece, space: Space, reduced: list["Future[None]"]) -> None:
        for future in reduced:
            future.result()
        with self._arrays.piece():
            self._summer.finish(piece, space)

    def _land(self) -> None:
        """Take the oldest bucket through the all-reduce, and free the space that the next one needs."""
        bucket, space, summed = self._flights[0]
        is_full = len(self._writing) == _SPACES - 2
        self._team.wait([*summed, *(self._writing[0] if is_full else ())], space.crcs)
        if is_full:
            self._writing.popleft()
        self._flights.popleft()
        reduced, finished = [], []
        if not self._is_fused:
            if count := bucket.sum_bytes // SIZES[bucket.dtype]:
                reduced.append(self._team.all_reduce(self._arrays.view(space.sums, 0, count, bucket.dtype)))
            for piece in bucket.pieces if self._sinks else ():
                finished.append(self._finishers.submit(self._finish, piece, space, reduced))
        writes = [
            w.submit(self._write, output, bucket, space, finished) for output, w in enumerate(self._writers)
        ]
        self._writing.append(reduced + finished + writes)

    def _write(self, output: int, bucket: Bucket, space: Space, finished: list["Future[None]"]) -> None:
        for number, piece in enumerate(bucket.pieces):
            if finished:
                finished[number].result()
            for row, at in zip(piece.recipe.rows, piece.results_at, strict=True):
                if row.output == output:
                    self._team.meter.advance()
                    self._sinks[output].write(space.host[at : at + piece.count * SIZES[piece.recipe.write]])

    def __exit__(self, kind: object, *_: object) -> None:
        """After a failure, workers stop at their next step. One that hangs in a read is left behind."""
        if kind is not None:
            self._team.meter.cancelled = True
        running = [
            future for futures in (*self._writing, *(f.summed for f in self._flights)) for future in futures
        ]
        for pool in (self._readers, self._finishers, *self._writers):
            pool.shutdown(wait=kind is None, cancel_futures=True)
        concurrent.futures.wait([future for future in running if not future.cancelled()], _GRACE_SECONDS)
