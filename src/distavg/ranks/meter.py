"""How far a rank has come. Its threads advance the meter, and the main thread reads it."""

import contextlib
import threading
import time
from collections.abc import Iterator


class Cancelled(BaseException):
    """Ends a worker whose run has failed."""


class Meter:
    def __init__(self) -> None:
        self.bytes = 0
        self._is_cancelled = False
        self._steps = 0
        self._clock: int | None = None  # Of the thread that is being watched.
        self._clock_reading = 0
        self._lock = threading.Lock()

    def advance(self, size: int = 0) -> None:
        if self._is_cancelled:
            raise Cancelled
        with self._lock:
            self.bytes += size
            self._steps += 1

    def cancel(self) -> None:
        """Each worker ends when it next advances."""
        self._is_cancelled = True

    @contextlib.contextmanager
    def watching_this_thread(self) -> Iterator[None]:
        """For work that does not advance the meter itself. A thread that hangs uses no processor time."""
        if hasattr(time, "pthread_getcpuclockid"):
            self._clock = time.pthread_getcpuclockid(threading.get_ident())
        try:
            yield
        finally:
            self._clock = None

    def steps(self) -> int:
        """A count that rises with any sign of progress, which is what tells slow from stuck."""
        if (clock := self._clock) is not None:
            with contextlib.suppress(OSError):  # The thread has just ended.
                reading = time.clock_gettime_ns(clock)
                with self._lock:
                    self._steps += reading != self._clock_reading
                self._clock_reading = reading
        return self._steps
