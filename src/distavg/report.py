"""What `plan` and `average` return. `--json` prints the same fields."""

from dataclasses import dataclass, field
from typing import Literal

from distavg.errors import redact

# Reasons for passing a checkpoint over that more than one stage knows.
NOT_CHOSEN = "not chosen"
TWIN = "the same as"  # And a name.
DANGLING = "a dangling link"
# The one notice that nearly every training run gets.
NO_OPTIMIZER = "Optimizer state was left out. To resume training from the average, pass --keep-optimizer."


@dataclass(frozen=True)
class Contribution:
    """A checkpoint's share of one output."""

    path: str
    step: int | None
    epoch: int | None
    score: float | None
    coefficient: float


@dataclass(frozen=True)
class EntrySummary:
    """What happens to one entry or member of the reference, or to some of its tensors."""

    entry: str
    action: Literal["averaged", "copied", "left out"]
    tensors: int
    bytes: int
    reason: str = ""  # Why it is not averaged, where its name does not show that.
    names: list[str] = field(default_factory=list)  # Of a section's tensors that are copied: the first few.


@dataclass(frozen=True)
class PassedOver:
    path: str
    reason: str

    def redacted(self) -> "PassedOver":
        return PassedOver(redact(self.path), self.reason)


@dataclass(frozen=True)
class Output:
    path: str
    checkpoints: list[Contribution]
    reference: str
    entries: list[EntrySummary]
    bytes: int
    already_done: bool
    metric: str | None = None  # What the checkpoints' scores are of.


@dataclass(frozen=True)
class Plan:
    """What a run would do."""

    outputs: list[Output]
    passed_over: list[PassedOver]
    notices: list[str]
    bytes_to_read: int
    bytes_to_write: int


@dataclass(frozen=True)
class Rank:
    rank: int
    device: str
    checkpoints: list[str]
    bytes_read: int
    bytes_verified: int
    bytes_written: int = 0


@dataclass(frozen=True)
class Report(Plan):
    """What a run did. `backend` is "none" for one process without a process group."""

    backend: str
    ranks: list[Rank]
    seconds: float
