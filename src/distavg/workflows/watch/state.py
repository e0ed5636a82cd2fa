"""What a running average has counted, as it lies in OUTPUT.state beside the sums.

A change writes new sums under new names, and then replaces state.json in one step. So whenever a watch is
killed, the sums that state.json names hold exactly the checkpoints that it lists.
"""

import os
import secrets
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from distavg.discovery.arguments import as_texts
from distavg.errors import redact
from distavg.options import Inputs, Options
from distavg.storage import paths
from distavg.workflows.watch.leads import Leads
from distavg.workflows.work_folder import WorkFolder

VERSION = 1
SUM = "sum-"
# The other options shape only the output, which is made anew from the sums.
_OF_SUMS = (
    *("method", "decay", "warmup", "sigma_rel", "min_step", "max_step", "min_epoch", "max_epoch"),
    *("only", "section", "exclude", "accumulate", "keep_optimizer", "factors"),
)


class Counted(NamedTuple):
    """A checkpoint that is in the sums."""

    path: str
    # As it stated them, or its name did by itself.
    step: int | None
    epoch: int | None
    time: list[float]
    states_position: bool
    # Its largest file, by which a change is seen. The name is "" if that is all of it.
    member: str
    size: int
    version: str
    files: int  # How many it has.
    weights: str  # A hash of samples, by which it is known under another name.
    crcs: dict[str, int]  # Of each section, unless its step is enough to know it by.


@dataclass(frozen=True)
class State:
    runs: list[list[str]]  # Each input as an absolute path, and as seen from this folder.
    options: dict[str, Any]
    id: str = field(default_factory=lambda: secrets.token_hex(8))  # Its outputs have it in their records.
    counted: list[Counted] = field(default_factory=list)  # Oldest first.
    sums: list[str] = field(default_factory=list)  # A file for each output.
    sections: list[str] = field(default_factory=list)  # Their entries.
    members: list[str] = field(default_factory=list)  # The kinds of files that all the counted had.
    unfinished: list[str] = field(default_factory=list)  # Checkpoints that were seen, and were not whole.
    leads: Leads = field(default_factory=dict)  # Of files such as last.pt, whose numbers may be one off.

    @classmethod
    def new(cls, inputs: Inputs, options: Options, folder: WorkFolder) -> "State":
        given: dict[str, Any] = dict(options)
        numbers = {name: list(map(float, given[name])) for name in ("decay", "sigma_rel")}
        return cls(runs_of(inputs, folder.path), {name: given[name] for name in _OF_SUMS} | numbers)

    @classmethod
    def load(cls, folder: WorkFolder) -> "State | None":
        if (fields := folder.read()) is None:
            return None
        del fields["version"]
        fields["counted"] = [Counted(*row) for row in fields["counted"]]
        return cls(**fields)

    def save(self, folder: WorkFolder) -> None:
        folder.write(vars(self))
        self.remove_other_sums(folder)

    def remove_other_sums(self, folder: WorkFolder) -> None:
        for name in folder.names():
            if name.startswith(SUM) and name not in self.sums:
                folder.remove(name)
        folder.remove_drafts()

    def emptied(self) -> "State":
        return replace(self, counted=[], sums=[], sections=[], members=[])

    def has_other_run(self, now: "State") -> str | None:
        """A run that it was watching, and `now` is not. One may be added, and all may be moved together."""
        spellings = {spelling for run in now.runs for spelling in run}
        return next((run[0] for run in self.runs if spellings.isdisjoint(run)), None)


def folder_for(output: str) -> WorkFolder:
    return WorkFolder(paths.with_ending(output, ".state"), "state.json", VERSION)


def stored_path(path: str) -> str:
    return redact(paths.absolute(path))


def runs_of(inputs: Inputs, seen_from: str) -> list[list[str]]:
    runs = []
    for path in map(paths.clean, as_texts(inputs)):
        are_local = not (paths.is_url(path) or paths.is_url(seen_from))
        relative = [os.path.relpath(os.path.realpath(path), os.path.realpath(seen_from))] if are_local else []
        runs.append([stored_path(path), *relative])
    return runs
