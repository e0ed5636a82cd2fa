"""What discovery hands to selection."""

from dataclasses import dataclass, field

from distavg.discovery import names
from distavg.discovery.names import Name
from distavg.errors import InputError
from distavg.frameworks.base import TrainingInfo
from distavg.report import PassedOver
from distavg.storage import File, paths


@dataclass(eq=False)
class Candidate:
    """A file or a folder that may be chosen."""

    file: File
    name: Name
    info: TrainingInfo
    has_sections: bool = True
    is_average: bool = False
    states_position: bool = False  # Whether its step or its epoch is known from more than its name.
    is_listed: bool = False  # Whether the user gave it, and so gave its place among the others.
    problem: InputError | None = None  # It is raised only if the checkpoint is chosen.
    weight: float | None = None  # A coefficient that the user gave.
    profile: int | None = None  # Which of a run's EMAs it is a snapshot of, if that is asked for.
    run: str = ""  # The folder that was searched for it, or else the one that its series would lie in.
    twins: list[File] = field(default_factory=list)  # Those that it stands for.
    given_scores: dict[str, float] = field(default_factory=dict)  # They win over those in `info`.
    given_doubts: dict[str, str] = field(default_factory=dict)
    # Its step, epoch and time as it gives them by itself, before it is seen among others.
    own_position: tuple[int | None, int | None, tuple[float, ...]] = (None, None, ())

    @classmethod
    def named(cls, file: File) -> "Candidate":
        """With no more than its path says."""
        name = names.of_file(file)
        return cls(file, name, TrainingInfo(*name.position, name.time), run=cls.run_of(file, name))

    @staticmethod
    def run_of(file: File, name: Name) -> str:
        """The folder above those that are part of its name."""
        folder = paths.parent(file.path)
        for _ in range(name.pattern.text.count("/")):
            folder = paths.parent(folder)
        return folder

    @property
    def is_numbered(self) -> bool:
        """Whether its name could be the first of a series, unlike `resnet50.pt`."""
        return self.name.has_position or (bool(self.name.numbers) and not self.name.pattern.label)

    @property
    def moment(self) -> tuple[str, int] | None:
        """Its step, or else its epoch."""
        if self.info.step is not None:
            return "step", self.info.step
        return None if self.info.epoch is None else ("epoch", self.info.epoch)


Series = list[Candidate]


@dataclass
class Found:
    candidates: list[Candidate] = field(default_factory=list)
    passed_over: list[PassedOver] = field(default_factory=list)
    protected: list[File] = field(default_factory=list)  # What no output may replace.
    run_folders: list[File] = field(default_factory=list)  # The folders that were searched.
    notices: list[str] = field(default_factory=list)

    def pass_over(self, file: File, reason: str) -> None:
        self.passed_over.append(PassedOver(file.path, reason))
