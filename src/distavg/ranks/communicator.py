"""The ranks of a run, as the engine sees them. Here is one process by itself; `process_group.py` has several.

All work happens in threads. The main thread only waits, and meanwhile tells the other ranks how it is
going. So a slow rank is told from a dead one, and one rank's failure is soon every rank's.
"""

import concurrent.futures
import contextlib
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from distavg.errors import RankError, listing
from distavg.ranks.meter import Meter
from distavg.threads import in_thread

T = TypeVar("T")
TICK_SECONDS = 0.2


class Status(NamedTuple):
    busy: list[int]  # Ranks.
    steps: int
    bytes: int


class Communicator:
    rank = 0
    size = 1
    ranks_here = 1
    backend = "none"

    def __init__(self, device: str, timeout: float) -> None:
        self.device, self.timeout = device, timeout
        self.meter = Meter()
        self.on_progress: Callable[[int], None] = lambda _: None
        self._bytes = 0  # Read by all ranks, as last heard.
        self.failed = False
        self.speaks = self.rank == 0  # Whether this rank is the one to tell the user.

    def wait(self, futures: Collection["Future[Any]"], maxima: Any = None) -> None:
        """Return when every rank's futures are done; raise on every rank if one of them fails.

        `maxima`, an array that the futures fill, then holds the maximum over the ranks. It travels with
        the ranks' messages, which saves a round of them.
        """
        steps, since = -1, 0.0
        while True:
            status = self._exchange(*self._tick(futures), maxima)
            self._bytes = status.bytes
            if not status.busy:
                return
            if status.steps != steps:
                steps, since = status.steps, time.monotonic()
            elif self._agree(time.monotonic() - since > self.timeout):
                self.failed = True
                who = f"Rank {listing(map(str, status.busy))}" if self.size > 1 else "The run"
                raise RankError(
                    f"{who} made no progress for {self.timeout:g} seconds. Is the storage answering? "
                    "If it is merely slow, raise --timeout."
                )

    def _tick(self, futures: Collection["Future[Any]"]) -> tuple[bool, BaseException | None]:
        """Wait a moment. Returns whether this rank is still busy, and its error if it has one."""
        try:
            self.on_progress(self._bytes)
            done, pending = concurrent.futures.wait(futures, TICK_SECONDS, concurrent.futures.FIRST_EXCEPTION)
        except (Exception, KeyboardInterrupt) as error:
            return False, error
        errors = (future.exception() for future in futures if future in done)
        return bool(pending), next(filter(None, errors), None)

    @contextlib.contextmanager
    def sharing_failures(self) -> Iterator[None]:
        """Tell the other ranks of an error in this rank's main thread, which they would wait for in vain."""
        try:
            yield
        except Exception as error:
            if not self.failed:
                self._exchange(False, error, None)
            raise

    def on_each_rank(self, function: Callable[[], T]) -> T:
        """Each rank's own `function`."""

        def watched() -> T:
            with self.meter.watching_this_thread():
                return function()

        future = in_thread(watched)
        self.wait([future])
        return future.result()

    def on_rank_0(self, function: Callable[[], T]) -> T | None:
        """`function` on rank 0, while the others wait."""
        return self.on_each_rank(lambda: None if self.rank else function())

    def _exchange(self, is_busy: bool, error: BaseException | None, maxima: Any) -> Status:
        if error:
            self.failed = True
            raise error
        return Status([0] if is_busy else [], self.meter.steps(), self.meter.bytes)

    def _agree(self, opinion: bool) -> bool:
        """Rank 0's opinion: clocks differ."""
        return opinion

    def any(self, flag: bool) -> bool:
        """Whether it is true on any rank."""
        return flag

    def alone(self, timeout: float) -> "Communicator":
        """For work of this rank's that waits for no other, while this communicator watches over it."""
        alone = Communicator(self.device, timeout)
        alone.meter, alone.ranks_here = self.meter, self.ranks_here
        return alone

    def lost(self, reason: str) -> RankError:
        """The error for a run that has lost touch with its ranks. `reason` stands if none is gone."""
        return RankError(reason)

    def broadcast(self, value: T | None) -> T:
        """Rank 0's value."""
        assert value is not None
        return value

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and nothing on the others."""
        return [value]

    def all_reduce(self, sums: Any) -> "Future[None]":
        """Start to add up every rank's sums, in place."""
        return in_thread(lambda: None)

    def close(self) -> None:
        """Give back what it made for itself."""
