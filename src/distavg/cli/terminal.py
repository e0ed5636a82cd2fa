"""Text for people. Names come from files, so all of it passes through `printable`."""

import contextlib
import sys
import time
from collections.abc import Sequence
from typing import Any

from distavg.errors import OutputError, printable

_LOG_SECONDS = 10


def say(*lines: str) -> None:
    with contextlib.suppress(OSError):
        print(*map(printable, lines), sep="\n", file=sys.stderr, flush=True)


def show(*lines: str) -> None:
    """To stdout, for a person."""
    answer(*map(printable, lines))


def answer(*lines: str) -> None:
    """To stdout, where a program may be waiting for a path exactly as it is."""
    text = "".join(f"{printable(line) if sys.stdout.isatty() else line}\n" for line in lines)
    try:
        sys.stdout.buffer.write(text.encode(errors="surrogateescape"))
        sys.stdout.flush()
    except BrokenPipeError:
        pass  # The reader has seen enough.
    except OSError as error:
        raise OutputError(f"The standard output could not be written: {error.strerror}.") from None


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    """The first row is the heading. A column that has no values is dropped."""
    columns = [c for c in zip(*rows, strict=True) if any(cell not in (None, "") for cell in c[1:])]
    texts = [[_cell(cell) for cell in column] for column in columns]
    widths = [max(map(len, column)) for column in texts]
    padded = [[text.ljust(width) for text in column] for column, width in zip(texts, widths, strict=True)]
    return ["  " + "  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:.6g}" if isinstance(value, float) else printable(str(value))


class Progress:
    """A bar on a terminal, and a plain line now and then in a log. A quick run shows neither."""

    def __init__(self) -> None:
        self._started = self._shown = time.monotonic()
        self._bar: Any = None

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        if not sys.stderr.isatty():
            if now - self._shown >= _LOG_SECONDS and done:
                self._shown, left = now, (now - self._started) * (total - done) / done
                say(f"Read {size(done)} of {size(total)} ({done / total:.0%}), about {left:.0f} s left")
        elif self._bar is not None:
            self._bar.update(done - self._bar.n)
        elif now - self._started > 0.5:
            from tqdm import tqdm

            self._bar = tqdm(
                desc="Averaging", total=total, initial=done, unit="B", unit_scale=True, leave=False
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
