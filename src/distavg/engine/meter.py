"""How far a rank has come. Its threads advance the meter, and the main thread reads it."""

import threading


class Cancelled(BaseException):
    """Ends a worker whose run has failed."""


class Meter:
    def __init__(self) -> None:
        self.bytes = 0
        self.steps = 0  # Any sign of progress, which is what tells slow from stuck.
        self.cancelled = False
        self._lock = threading.Lock()

    def advance(self, size: int = 0) -> None:
        if self.cancelled:
            raise Cancelled
        with self._lock:
            self.bytes += size
            self.steps += 1
