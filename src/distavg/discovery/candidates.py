"""What discovery hands to selection."""

from dataclasses import dataclass, field

from distavg.errors import InputError
from distavg.report import PassedOver
from distavg.storage import File


@dataclass
class TrainingInfo:
    """Where in its run a checkpoint was saved, and how good it is."""

    step: int | None = None
    epoch: int | None = None
    scores: dict[str, float] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)  # About side files that could not be used.
    bare_numbers: list[int] = field(default_factory=list)  # In its name, with no word to say what they count.

    def fill_from(self, weaker: "TrainingInfo") -> None:
        self.step = weaker.step if self.step is None else self.step
        self.epoch = weaker.epoch if self.epoch is None else self.epoch
        self.scores = weaker.scores | self.scores
        self.bare_numbers = weaker.bare_numbers


@dataclass(eq=False)
class Candidate:
    """A file or a folder that may be chosen."""

    file: File
    info: TrainingInfo
    has_sections: bool = True
    is_average: bool = False
    problem: InputError | None = None  # It is raised only if the checkpoint is chosen.
    weight: float | None = None  # A coefficient that the user gave.


@dataclass
class Found:
    candidates: list[Candidate] = field(default_factory=list)
    passed_over: list[PassedOver] = field(default_factory=list)
    protected: list[File] = field(default_factory=list)  # What no output may replace.
    run_folders: list[File] = field(default_factory=list)  # The folders that were searched.

    def extend(self, more: "Found") -> None:
        self.candidates += more.candidates
        self.passed_over += more.passed_over
        self.protected += more.protected
        self.run_folders += more.run_folders
