"""What the engine fills, and what a job knows about it."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from distavg.formats.contents import Slot
from distavg.report import EntrySummary


class Sink(Protocol):
    """Receives the bytes of `slots`, in that order, and ends in `commit` or `abort`."""

    slots: list[Slot]
    size: int

    def open(self, tick: Callable[[], None]) -> None:
        """`tick` is for signs of progress, during long work that needs no tensor."""

    def write(self, data: memoryview) -> None: ...
    def commit(self) -> None: ...
    def abort(self) -> None: ...


class Action(enum.Enum):
    WRITE = enum.auto()
    COMPARE = enum.auto()  # The sink writes nothing. If the run succeeds, the output was already done.
    SKIP = enum.auto()  # The output is already done, and the sink is never opened.


@dataclass(frozen=True)
class Target:
    """Where one output goes."""

    path: str
    sink: Sink
    has_envelope: bool = True
    action: Action = Action.WRITE
    notices: list[str] = field(default_factory=list)
    members: list[EntrySummary] = field(default_factory=list)  # As in its layout.
