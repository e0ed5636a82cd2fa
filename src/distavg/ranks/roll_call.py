"""When the ranks lose touch, find out through the rendezvous store which of them are gone."""

import concurrent.futures
import threading
import time
from typing import Any

from distavg.errors import listing
from distavg.ranks.communicator import TICK_SECONDS
from distavg.threads import in_thread

_ANSWER_SECONDS = 2.0


class RollCall:
    """A thread on each rank waits for the alarm and then answers. A killed or stopped rank cannot."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._reason: str | None = None
        self._wake = threading.Event()
        self.is_under_way = False
        self._outcome = in_thread(self._attend)

    def raise_alarm(self, reason: str) -> tuple[str, bool]:
        """Returns what all ranks agree happened, and whether this one is to say so."""
        self._reason = reason
        self._wake.set()
        has_ended = concurrent.futures.wait([self._outcome], 2 * _ANSWER_SECONDS + 1).done
        if has_ended and not self._outcome.exception():
            speaker, _, text = self._outcome.result().partition(" ")
            return text, int(speaker) == self._rank
        if self._rank == 0:
            return reason, True
        return (
            f"Rank 0 or its node is gone: the rendezvous store there does not answer. {reason}",
            self._rank == 1,
        )

    def _attend(self) -> str:
        store = self._store
        while not self._wake.wait(TICK_SECONDS) and not store.check(["alarm"]):
            pass
        if self._wake.is_set() and self._reason is None:
            return ""
        self.is_under_way = True
        reason = store.compare_set("alarm", "", self._reason or "?").decode()
        store.set(f"here/{self._rank}", "1")
        absent = self._wait_for("here", list(range(self._size)))
        if absent:
            reason = f"Rank {listing(map(str, absent))} was killed or stopped, and no longer answers."
        present = [rank for rank in range(self._size) if rank not in absent]
        outcome: str = store.compare_set("outcome", "", f"{present[0]} {reason}").decode()
        store.set(f"heard/{self._rank}", "1")
        if self._rank == 0:  # The store may end with this process, and the others still need it.
            self._wait_for("heard", present)
        return outcome

    def _wait_for(self, key: str, ranks: list[int]) -> list[int]:
        """Returns those of the ranks that have not set the key in time."""
        deadline = time.monotonic() + _ANSWER_SECONDS
        while ranks and time.monotonic() < deadline:
            time.sleep(0.05)
            ranks = [rank for rank in ranks if not self._store.check([f"{key}/{rank}"])]
        return ranks

    def close(self) -> None:
        self._wake.set()
