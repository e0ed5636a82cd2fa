"""What selection hands to planning, and to every rank."""

from dataclasses import dataclass, field
from typing import NamedTuple

from distavg import storage
from distavg.options import Options
from distavg.report import PassedOver
from distavg.selection.methods import sums_to_one
from distavg.storage import File, paths


class Source(NamedTuple):
    """A checkpoint that will be read. Everything after selection knows it by its place in the list."""

    file: File
    step: int | None = None
    epoch: int | None = None
    score: float | None = None


@dataclass
class Choice:
    """The sources of one output. `options` has one value for each option that can sweep."""

    path: str | None  # As the user gave it.
    options: Options
    coefficients: dict[int, float]  # By source, oldest first. One is 0 only if an override has another.
    reference: int
    overrides: list[dict[int, float]] = field(default_factory=list)  # For each glob of `--weights-for`.

    @property
    def keeps_equal(self) -> bool:
        """Whether what is the same in all sources stays so. A fit's coefficients sum to nearly 1."""
        return sums_to_one(self.coefficients.values()) or self.options["method"] == "posthoc-ema"


@dataclass
class Selection:
    sources: list[Source]
    choices: list[Choice]
    base: int | None = None
    passed_over: list[PassedOver] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    protected: list[File] = field(default_factory=list)  # What no output may replace.
    run_folders: list[File] = field(default_factory=list)  # The folders that were searched.
    like: File | None = None
    metric: str | None = None  # What the sources' scores are of.
    is_for_a_model: bool = (
        False  # Whether it is judged in a live model. An adapter keeps its rank at any loss.
    )

    def add_base_and_like(self, options: Options) -> None:
        if options["base"]:
            self.add_base(storage.stat(paths.clean(options["base"])))
        if options["like"]:
            self.add_like(storage.stat(paths.clean(options["like"])))

    def add_base(self, base: File) -> None:
        self.base = len(self.sources)
        self.sources.append(Source(base))
        self.protected.append(base)

    def add_like(self, like: File) -> None:
        """It is no source: only its form is used."""
        self.like = like
        self.protected.append(like)

    def verbatim_sources(self) -> set[int]:
        """Those whose bytes may go out as they are: the references, or the last source of a sum without."""
        kept = {choice.reference for choice in self.choices}
        for choice in self.choices:
            for row in (choice.coefficients, *choice.overrides):
                if not row.get(choice.reference):
                    kept.add(max(filter(row.get, row), default=choice.reference))
        return kept

    def slices(self, ranks: int) -> list[list[int]]:
        """Each rank's sources: disjoint, and as even as can be. Rank 0 writes, and has the verbatim ones."""
        kept = self.verbatim_sources()
        slices = [sorted(kept), *([] for _ in range(ranks - 1))]
        for source in range(len(self.sources)):
            if source not in kept and source != self.base:
                min(reversed(slices), key=len).append(source)
        if self.base is not None:
            slices[0].append(self.base)
        return [sorted(sources) for sources in slices]
