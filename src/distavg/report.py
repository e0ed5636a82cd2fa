"""What `plan` and `average` return. `--json` prints the same fields."""

from dataclasses import dataclass
from typing import Literal

from distavg.errors import redact

# Reasons for passing a checkpoint over that more than one stage knows.
NOT_CHOSEN = "not chosen"
DANGLING = "a dangling link"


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
    """What happens to one entry of the reference, or to some of its tensors."""

    entry: str
    action: Literal["averaged", "copied", "left out"]
    tensors: int
    bytes: int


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


@dataclass(frozen=True)
class Report(Plan):
    """What a run did. `backend` is "none" for one process without a process group."""

    backend: str
    ranks: list[Rank]
    seconds: float
