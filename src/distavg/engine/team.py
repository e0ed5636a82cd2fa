"""The ranks of a run, as the engine sees them. Here is the team of one; group.py has the others.

All work happens in threads. The main thread only waits, and meanwhile tells the other ranks how it is
going. So a slow rank is told from a dead one, and one rank's failure is soon every rank's.
"""

import concurrent.futures
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from distavg.engine.meter import Meter
from distavg.errors import RankError, listing

T = TypeVar("T")
TICK_SECONDS = 0.2


class Status(NamedTuple):
    busy: list[int]  # Ranks.
    steps: int
    bytes: int


def in_thread(function: Callable[[], T]) -> "Future[T]":
    """A daemon thread, so that one that hangs cannot keep the process alive."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name="distavg", daemon=True).start()
    return future


class Team:
    rank = 0
    size = 1
    ranks_here = 1
    backend = "none"

    def __init__(self, device: str, timeout: float) -> None:
        self.device, self.timeout = device, timeout
        self.meter = Meter()
        self.on_progress: Callable[[int], None] = lambda _: None
        self.failed = False
        self.speaks = self.rank == 0  # Whether this rank is the one to tell the user.

    def wait(self, futures: Collection["Future[Any]"], maxima: Any = None) -> None:
        """Return when every rank's futures are done; raise on every rank if one of them fails.

        `maxima`, an array that the futures fill, then holds the maximum over the ranks. It travels with
        the ranks' messages, which saves a round of them.
        """
        steps, since = -1, 0.0
        while True:
            done, pending = concurrent.futures.wait(futures, TICK_SECONDS, concurrent.futures.FIRST_EXCEPTION)
            errors = (future.exception() for future in futures if future in done)
            status = self._exchange(bool(pending), next(filter(None, errors), None), maxima)
            self.on_progress(status.bytes)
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

    def call(self, function: Callable[[], T]) -> T:
        """Each rank's own `function`."""
        future = in_thread(function)
        self.wait([future])
        return future.result()

    def lead(self, function: Callable[[], T]) -> T | None:
        """`function` on rank 0, while the others wait."""
        return self.call(lambda: None if self.rank else function())

    def _exchange(self, is_busy: bool, error: BaseException | None, maxima: Any) -> Status:
        if error:
            self.failed = True
            raise error
        return Status([0] * is_busy, self.meter.steps, self.meter.bytes)

    def _agree(self, opinion: bool) -> bool:
        """Rank 0's opinion: clocks differ."""
        return opinion

    def lost(self, reason: str) -> RankError:
        """The error for a run that has lost touch with its ranks. `reason` stands if none is gone."""
        return RankError(reason)

    def share(self, value: T | None) -> T:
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
        """Give back what the team made for itself."""
