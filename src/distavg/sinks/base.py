"""What the engine fills, and what a job knows about it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from distavg.formats.contents import Slot


class Sink(Protocol):
    """Receives the bytes of `slots`, in that order, and ends in `commit` or `abort`."""

    slots: list[Slot]
    size: int

    def open(self, tick: Callable[[], None]) -> None:
        """`tick` is for signs of progress, during long work that needs no tensor."""

    def write(self, data: memoryview) -> None: ...
    def commit(self) -> None: ...
    def abort(self) -> None: ...


@dataclass(frozen=True)
class Target:
    """Where one output goes."""

    path: str
    sink: Sink
    has_envelope: bool = True
    already_done: bool = False  # Then the sink is never opened.
    is_compared: bool = False  # The sink only compares. If the run succeeds, the output was already done.
    notices: list[str] = field(default_factory=list)
