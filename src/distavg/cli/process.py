"""This process as one of possibly many ranks: who speaks, signals, and how it ends."""

import contextlib
import gc
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from distavg.cli.terminal import say
from distavg.errors import DistavgError

if TYPE_CHECKING:
    from distavg.options import Options
    from distavg.ranks.communicator import Communicator

_LINGER_SECONDS = 3


class Process:
    class Signalled(BaseException):
        """Raised in the main thread, so that unfinished outputs are removed on the way out."""

    def __init__(self) -> None:
        self.is_launched = {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()
        self.comm: Communicator | None = None
        self.signalled: str | None = None
        self.environment = dict(os.environ)  # As it came, for a command of the user's.
        self.is_endless = False  # Then a signal is how it is meant to end.
        self._is_ending = False
        _open_standard_streams()
        _handle(signal.SIGINT, lambda *_: self.interrupted("SIGINT"))  # There is nothing to clean up yet.
        if not any("://" in argument for argument in sys.argv):
            gc.disable()  # Until `collect_garbage`. Headers are millions of objects, and no garbage.
        # We use no BLAS, and its threads are slow to start.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

    def collect_garbage(self) -> None:
        """From now on. Requests leave cycles behind, and those that fail leave their buffers in them."""
        if not gc.isenabled():
            gc.freeze()
            gc.enable()

    @property
    def speaks(self) -> bool:
        return self.comm.speaks if self.comm else not self.is_launched or os.environ["RANK"] == "0"

    def join(self, options: "Options") -> "Communicator":
        if self.is_launched:
            from distavg.ranks.rendezvous import join_torchrun as join
        else:
            from distavg.ranks import communicator_for as join  # type: ignore[assignment]
        self.comm = join(options)
        self.catch_signals()
        return self.comm

    def catch_signals(self) -> None:
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            _handle(number, self._on_signal)
        sys.unraisablehook = self._on_unraisable

    def _on_signal(self, number: int, _: object) -> None:
        if not (self._is_ending or (self.comm and self.comm.failed)):
            self._is_ending, self.signalled = True, signal.Signals(number).name
            raise self.Signalled

    def _on_unraisable(self, unraisable: "sys.UnraisableHookArgs") -> None:
        """A signal that lands in a finalizer is swallowed there, and so is sent again."""
        if not (isinstance(unraisable.exc_value, self.Signalled) and self.signalled):
            sys.__unraisablehook__(unraisable)
            return
        self._is_ending = False
        threading.Timer(0.01, os.kill, (os.getpid(), signal.Signals[self.signalled])).start()

    def interrupted(self, name: str) -> NoReturn:
        if self.is_endless:
            say(f"Stopped by {name}.")
            self.exit(128 + signal.Signals[name])
        # When a rank dies, torchrun signals the others. So the signal may not be the news.
        error = DistavgError(f"Ended by {name}.")
        if self.comm and self.comm.size > 1:
            error = self.comm.lost(f"Rank {self.comm.rank} was ended by {name}.")
        self.fail(error, 128 + signal.Signals[name])

    def fail(self, error: DistavgError, status: int) -> NoReturn:
        self._is_ending = True
        if self.speaks:
            say(*f"distavg: error: {error}".split("\n"))
        if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # torchrun shows it as the root cause.
            text = f"distavg: {error}" if self.speaks else "distavg failed; see the root cause."
            delay = 0 if self.speaks else 60  # The earliest wins.
            stamp = {"timestamp": str(int(time.time()) + delay)}
            with contextlib.suppress(OSError), open(path, "w") as file:
                json.dump({"message": {"message": text, "extraInfo": stamp}}, file)
        if path and not self.speaks:  # Or torchrun would end the rank that speaks before it has spoken.
            signal.signal(signal.SIGTERM, lambda *_: self.exit(status))
            time.sleep(_LINGER_SECONDS)
        self.exit(status)

    def exit(self, status: int) -> NoReturn:
        """Without the interpreter's teardown, which is slow with torch and waits for threads that hang."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, RuntimeError):  # The latter, if a signal came in mid-write.
                stream.flush()
        os._exit(status)


def _handle(number: int, handler: Callable[[int, object], None]) -> None:
    if signal.getsignal(number) is not signal.SIG_IGN:
        signal.signal(number, handler)


def _open_standard_streams() -> None:
    """A closed one becomes /dev/null. Or an output would get its descriptor, and with it others' messages."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
