"""This process as one of possibly many ranks: who speaks, signals, and how it ends."""

import contextlib
import json
import os
import signal
import sys
import time
from typing import TYPE_CHECKING, NoReturn

from distavg.cli.terminal import printable, say
from distavg.errors import redact
from distavg.options import Options

if TYPE_CHECKING:
    from distavg.engine.team import Team

_LINGER_SECONDS = 3


class Process:
    class Signalled(BaseException):
        """Raised in the main thread, so that unfinished outputs are removed on the way out."""

    def __init__(self) -> None:
        self.is_launched = {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()
        self.team: Team | None = None
        self._is_ending = False

    @property
    def speaks(self) -> bool:
        return self.team.speaks if self.team else not self.is_launched or os.environ["RANK"] == "0"

    def join(self, options: Options) -> "Team":
        if self.is_launched:
            from distavg.engine.group import join
        else:
            from distavg.api import team_for as join  # type: ignore[assignment]
        self.team = join(options)
        self.catch_signals()
        return self.team

    def catch_signals(self) -> None:
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, _: object) -> None:
        if not (self._is_ending or (self.team and self.team.failed)):
            self._is_ending = True
            raise self.Signalled(signal.Signals(number).name)

    def interrupted(self, name: str) -> NoReturn:
        # When a rank dies, torchrun signals the others. So the signal may not be the news.
        reason = f"Ended by {name}."
        if self.team and self.team.size > 1:
            reason = str(self.team.lost(f"Rank {self.team.rank} was ended by {name}."))
        self.fail(reason, 128 + signal.Signals[name])

    def fail(self, message: str, status: int) -> NoReturn:
        self._is_ending = True
        if self.speaks:
            say(f"distavg: error: {redact(message)}")
        if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # torchrun shows it as the root cause.
            text = (
                f"distavg: {printable(redact(message))}"
                if self.speaks
                else "distavg failed; see the root cause."
            )
            stamp = {"timestamp": str(int(time.time()) + 60 * (not self.speaks))}  # The earliest wins.
            with contextlib.suppress(OSError), open(path, "w") as file:
                json.dump({"message": {"message": text, "extraInfo": stamp}}, file)
        if path and not self.speaks:  # Or torchrun would end the rank that speaks before it has spoken.
            signal.signal(signal.SIGTERM, lambda *_: self.exit(status))
            time.sleep(_LINGER_SECONDS)
        self.exit(status)

    def exit(self, status: int) -> NoReturn:
        """Without the interpreter's teardown, which is slow with torch and waits for threads that hang."""
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)
