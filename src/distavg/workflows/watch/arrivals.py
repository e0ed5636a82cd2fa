"""Sort out the checkpoints that a running average has not counted: new, the same again, or not whole."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from distavg.discovery import names
from distavg.discovery.candidates import Candidate, Found
from distavg.errors import Advice, ChecksumError, InputError, NoInputsError
from distavg.options import Options
from distavg.report import TWIN
from distavg.selection import filters, order
from distavg.selection.order import Positions
from distavg.storage import File, paths
from distavg.workflows.watch import leads
from distavg.workflows.watch.gaps import notices_of_gaps
from distavg.workflows.watch.history import History, describe
from distavg.workflows.watch.readiness import Readiness
from distavg.workflows.watch.state import Counted, State, stored_path


@dataclass(kw_only=True)
class Arrivals:
    found: Found
    history: History
    state: State
    readiness: Readiness
    options: Options
    resumed: bool
    folder: str  # The state's, for messages.
    notify: Callable[[str], None]
    _uncounted: list[Candidate] = field(default_factory=list)  # Oldest first.
    _whole: dict[Candidate, Counted] = field(default_factory=dict)  # Those of them that are to be counted.
    _unfinished: dict[Candidate, str] = field(default_factory=dict)  # With the reason.

    def sort_out(self) -> None:
        counted = self.history.entries
        uncounted = [checkpoint for checkpoint in self.found.candidates if checkpoint not in counted]
        for checkpoint in (*counted, *uncounted):
            checkpoint.run = ""  # Wherever they were found, they are of one run.
        self._uncounted = [checkpoint for checkpoint in self.in_order(uncounted) if checkpoint not in counted]
        for checkpoint in self._uncounted:
            if not self.history.has_lost_files(checkpoint.file, self.readiness):
                self._examine(checkpoint)
        self._drop_known()
        self._drop_out_of_bounds()
        for checkpoint, entry in self._whole.items():
            if checkpoint.problem:
                raise checkpoint.problem
            if leads.is_open(checkpoint, self.state.leads) or not (self._is_by_step and checkpoint.moment):
                self._whole[checkpoint] = entry._replace(
                    crcs=self.history.crcs(checkpoint, self.readiness.catalog)
                )
        order.require_known([*counted, *self._whole], self.options, "A watch")

    def in_order(self, uncounted: list[Candidate]) -> list[Candidate]:
        """With the counted ones."""
        if not self._is_by_step:
            return [*self.history.entries, *order.oldest_first(uncounted, self.options, self.notify)]
        by_step: Options = self.options | {"order": None}
        return order.oldest_first([*self.history.entries, *uncounted], by_step, lambda _: None)

    def ready(self) -> list[Candidate]:
        """Those that can be counted now, oldest first."""
        ready = []
        for checkpoint in self._uncounted:
            if checkpoint in self._whole:
                ready.append(checkpoint)
            elif checkpoint in self._unfinished and self._holds_up_later_ones(checkpoint):
                break
        return ready

    def usual_members(self, new: Iterable[Candidate]) -> set[str]:
        """The kinds of files that these and all the counted ones have."""
        kinds = [self.readiness.kinds_of_members(checkpoint.file) for checkpoint in new]
        if self.history.entries:
            kinds.append(set(self.state.members))
        return set.intersection(*kinds) if kinds else set()

    def set_back_cause(self, error: InputError) -> bool:
        """Whether a sum has failed on one that was not whole after all. That one then waits."""
        damaged = f"{error.path}/" if isinstance(error, ChecksumError) else ""
        for checkpoint in self.ready():
            if damaged.startswith(f"{checkpoint.file.path}/") or self.readiness.has_changed(checkpoint.file):
                del self._whole[checkpoint]
                self._unfinished[checkpoint] = str(error)
                return True
        return False

    def mark_counted(self, new: list[Candidate], everything: list[Candidate]) -> None:
        """`everything` has the earlier ones too, in order."""
        seen = [*self._unfinished, *(Candidate.named(File(path, 0, "", 0)) for path in self.state.unfinished)]
        for notice in notices_of_gaps(list(self.history.entries), new, seen):
            self.notify(notice)
        entries = self.history.entries | {checkpoint: self._whole.pop(checkpoint) for checkpoint in new}
        self.history.entries = {checkpoint: entries[checkpoint] for checkpoint in everything}
        self.history.present.update(new)

    def report_uncounted(self) -> list[str]:
        """Say what waits, and what is lost. Returns the paths to look out for in the next update."""
        waiting = self._unfinished | dict.fromkeys(self._whole, "It waits for an earlier one.")
        there = {stored_path(file.path) for file in self.found.protected}
        for checkpoint, reason in waiting.items():
            file = checkpoint.file
            if not self.readiness.is_there(file):
                there.discard(stored_path(file.path))
            elif not self.history.has_path(checkpoint):
                what = (
                    f"Waiting for {file.path}"
                    if self.readiness.is_recent(file)
                    else f"{file.path} is not counted"
                )
                self.notify(f"{what}. {reason}")
        seen = dict.fromkeys([*self.state.unfinished, *(stored_path(c.file.path) for c in waiting)])
        counted = {entry.path for entry in self.history.entries.values()}
        uncounted = [path for path in seen if path not in counted]
        for path in uncounted:
            if path not in there and not self._was_renamed(path):
                self.notify(f"{path} was deleted before it could be read whole, and is not in the average.")
        return [path for path in uncounted if path in there]

    @property
    def _is_by_step(self) -> bool:
        return self.options["order"] not in ("listed", "mtime")

    def _examine(self, checkpoint: Candidate) -> None:
        """Only the newest may still lack files: the trainer has moved on from the others."""
        expected = self.usual_members(self._whole) if checkpoint is self._uncounted[-1] else ()
        try:
            if reason := self.readiness.why_unfinished(checkpoint, expected):
                self._unfinished[checkpoint] = reason
            else:
                samples = self.history.samples(checkpoint, self.readiness.catalog)
                self._whole[checkpoint] = describe(checkpoint, self.readiness, samples)
        except InputError as error:
            self._unfinished[checkpoint] = str(error)

    def _holds_up_later_ones(self, checkpoint: Candidate) -> bool:
        """Only a mean can take it in after them."""
        if self.options["method"] == "mean" or self.history.has_path(checkpoint):
            return False
        return self.readiness.is_there(checkpoint.file) and self.readiness.is_recent(checkpoint.file)

    def _was_renamed(self, path: str) -> bool:
        """As `tmp-checkpoint-5` is, once it is whole."""
        numbers = names.of_file(File(path, 0, "", 0)).numbers
        return bool(numbers) and any(counted.name.numbers == numbers for counted in self.history.entries)

    def _drop_known(self) -> None:
        """Those that are counted under another name, or that lie where the average has already been."""
        counted = self.history.entries
        places = order.positions_of([*counted, *self._whole])[1] if self._is_by_step else {}
        if len(counted) == 1 and self._first_is_superseded(next(iter(counted)), places):
            counted.clear()
        for checkpoint, entry in list(self._whole.items()):
            last = max((known for known in counted if known in places), key=places.__getitem__, default=None)
            if twin := self._counted_as(checkpoint, entry, places):
                is_stand_in = checkpoint in places or not places  # Or the state would lose its step.
                if twin in self.found.candidates or not is_stand_in:
                    self.found.pass_over(checkpoint.file, f"{TWIN} {paths.name(twin.file.path)}")
                else:
                    self.history.replace(twin, checkpoint, entry)
                    if places:
                        places[twin] = places[checkpoint]
            elif places and checkpoint not in places:
                self.found.pass_over(checkpoint.file, "unnumbered, with no step")
            elif last is None or places[checkpoint] > places[last] or self._may_come_late(checkpoint, places):
                continue
            elif self._awaits_its_twin(checkpoint, last, places):
                self._unfinished[checkpoint] = f"{last.file.path} had the same number, and other weights."
            elif self._is_no_restart(checkpoint):
                self.found.pass_over(checkpoint.file, "not newer than the average")
            else:
                raise self._restart_error(checkpoint, last)
            del self._whole[checkpoint]

    def _first_is_superseded(self, first: Candidate, places: Positions) -> bool:
        """It lay there alone: as a pretrained model does, or as `last.pt` before its twin in the series."""
        if places and first not in places:
            return True
        has_twin = any(self._counted_as(other, entry, places) for other, entry in self._whole.items())
        return has_twin and first in self.history.present and first not in self.found.candidates

    def _counted_as(self, checkpoint: Candidate, entry: Counted, places: Positions) -> Candidate | None:
        """Equal weights at different steps are no twins."""
        for counted, known in self.history.entries.items():
            if checkpoint in places and counted in places:
                is_twin = places[checkpoint] == places[counted] and known.weights == entry.weights
            else:
                is_twin = self.history.have_equal_weights(checkpoint, counted, self.readiness.catalog)
            if is_twin:
                return counted
        return None

    def _was_unfinished(self, checkpoint: Candidate) -> bool:
        was_seen = stored_path(checkpoint.file.path) in self.state.unfinished
        return was_seen and not self.history.has_path(checkpoint)

    def _may_come_late(self, checkpoint: Candidate, places: Positions) -> bool:
        is_free = all(places.get(counted) != places[checkpoint] for counted in self.history.entries)
        return is_free and self.options["method"] == "mean" and self._was_unfinished(checkpoint)

    def _awaits_its_twin(self, checkpoint: Candidate, last: Candidate, places: Positions) -> bool:
        """The next `last.pt` may show that its numbers lead."""
        may_be_next = leads.is_open(last, self.state.leads) and places[checkpoint] == places[last]
        return may_be_next and not leads.may_lead(checkpoint) and self.readiness.is_recent(checkpoint.file)

    def _is_no_restart(self, checkpoint: Candidate) -> bool:
        is_stray = checkpoint.name.pattern.is_alias and not self.history.has_path(checkpoint)  # As best.pt.
        return (
            self.resumed or is_stray or self._was_unfinished(checkpoint) or self._is_out_of_bounds(checkpoint)
        )

    def _is_out_of_bounds(self, checkpoint: Candidate) -> bool:
        try:
            return not filters.within_bounds([checkpoint], self.options)
        except NoInputsError:
            return True

    def _restart_error(self, checkpoint: Candidate, last: Candidate) -> InputError:
        resumed = Advice.use(resumed=True)
        reached = "{} {}".format(*last.moment) if last.moment else last.file.path
        return InputError(
            f"{checkpoint.file.path} is new, but the average has already reached {reached}. Did the run "
            f"restart from an earlier step? What is counted cannot be taken out. Pass {resumed} to keep it, "
            "and to go on once the run is past that. Or begin a new average: choose another -o, or remove "
            f"{self.folder} and the output.",
            advice=[resumed],
        )

    def _drop_out_of_bounds(self) -> None:
        try:
            inside = filters.within_bounds(list(self._whole), self.options) if self._whole else []
        except NoInputsError as error:
            inside = []
            if not self.history.entries:
                self.notify(f"Waiting: {error}")
        self._whole = {checkpoint: self._whole[checkpoint] for checkpoint in inside}
