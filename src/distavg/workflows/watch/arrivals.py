"""Sort out the checkpoints that a running average has not counted: new, the same again, or not whole."""

from collections.abc import Callable
from dataclasses import dataclass, field

from distavg.discovery.candidates import Candidate, Found
from distavg.errors import InputError, NoInputsError
from distavg.options import Options
from distavg.report import TWIN
from distavg.selection import filters, order
from distavg.workflows.watch import history as histories
from distavg.workflows.watch.history import History
from distavg.workflows.watch.readiness import Readiness
from distavg.workflows.watch.state import Counted, State, stored_path


@dataclass(kw_only=True)
class Arrivals:
    found: Found
    history: History
    state: State
    readiness: Readiness
    options: Options
    skip_earlier: bool
    folder: str  # The state's, for messages.
    notify: Callable[[str], None]
    whole: dict[Candidate, Counted] = field(default_factory=dict)  # The new ones, oldest first.
    unfinished: dict[Candidate, str] = field(default_factory=dict)  # With the reason.
    _uncounted: list[Candidate] = field(default_factory=list)  # Oldest first.

    def sort_out(self) -> None:
        uncounted = [c for c in self.found.candidates if c not in self.history.entries]
        for checkpoint in (*self.history.entries, *uncounted):
            checkpoint.run = ""  # Wherever they were found, they are of one run.
        self._uncounted = [c for c in self.in_order(uncounted) if c not in self.history.entries]
        for checkpoint in self._uncounted:
            if self.history.has_lost_files(checkpoint.file, self.readiness):
                continue
            is_newest = checkpoint is self._uncounted[-1]
            reason = self.readiness.why_unfinished(checkpoint, self._expected() if is_newest else ())
            try:
                if reason is None:
                    self.whole[checkpoint] = histories.describe(checkpoint, self.readiness)
            except InputError as error:
                reason = str(error)
            if reason:
                self.unfinished[checkpoint] = reason
        self._drop_known()
        self._drop_out_of_bounds()
        for checkpoint in self.whole:
            if checkpoint.problem:
                raise checkpoint.problem
        order.require_known([*self.history.entries, *self.whole], self.options, "A watch")

    def in_order(self, uncounted: list[Candidate]) -> list[Candidate]:
        """With the counted ones."""
        if self.options["order"] in ("listed", "mtime"):
            return [*self.history.entries, *order.oldest_first(uncounted, self.options, self.notify)]
        by_step: Options = self.options | {"order": None}
        return order.oldest_first([*self.history.entries, *uncounted], by_step, lambda _: None)

    def ready(self) -> list[Candidate]:
        """Only a mean can take one in later. For the other methods, all wait behind it while it is recent."""
        ready = []
        for checkpoint in self._uncounted:
            if checkpoint in self.whole:
                ready.append(checkpoint)
            elif checkpoint in self.unfinished and self._holds_up(checkpoint):
                break
        return ready

    def set_back(self, checkpoint: Candidate, reason: str) -> None:
        """It has turned out not to be whole."""
        del self.whole[checkpoint]
        self.unfinished[checkpoint] = reason

    def _holds_up(self, checkpoint: Candidate) -> bool:
        if self.options["method"] == "mean" or self.history.has_path(checkpoint):
            return False
        return self.readiness.is_there(checkpoint.file) and self.readiness.is_recent(checkpoint.file)

    def _expected(self) -> set[str]:
        kinds = [self.readiness.kinds_of_members(checkpoint.file) for checkpoint in self.whole]
        if self.history.entries:
            kinds.append(set(self.state.members))
        return set.intersection(*kinds) if kinds else set()

    def _drop_known(self) -> None:
        """Those that are counted under another name, or that lie where the average has already been."""
        history, is_by_step = self.history, self.options["order"] not in ("listed", "mtime")
        places = order.positions_of([*history.entries, *self.whole])[1] if is_by_step else {}
        if places and len(history.entries) == 1 and places.keys().isdisjoint(history.entries):
            history.entries.clear()  # It lay there alone before the run began, as a pretrained model does.
        last = max((c for c in history.entries if c in places), key=places.__getitem__, default=None)
        for checkpoint, entry in list(self.whole.items()):
            if counted := self._counted_as(checkpoint, entry, places):
                if counted not in history.present:
                    history.replace(counted, checkpoint, entry)
                else:
                    self.found.pass_over(checkpoint.file, f"{TWIN} {counted.file.path}")
            elif places and checkpoint not in places:
                self.found.pass_over(checkpoint.file, "unnumbered, with no step")
            elif last is None or places[checkpoint] > places[last] or self._may_come_late(checkpoint, places):
                continue
            elif self._is_no_restart(checkpoint):
                self.found.pass_over(checkpoint.file, "not newer than the average")
            else:
                raise histories.restart_error(checkpoint, last, self.folder)
            del self.whole[checkpoint]

    def _counted_as(self, checkpoint: Candidate, entry: Counted, places: order.Positions) -> Candidate | None:
        """Equal weights at different steps are no twins."""
        for counted, known in self.history.entries.items():
            if known.weights != entry.weights:
                continue
            if checkpoint in places and counted in places:
                if places[checkpoint] == places[counted]:
                    return counted
            elif (
                known.path == entry.path or checkpoint.name.pattern.is_alias or counted.name.pattern.is_alias
            ):
                return counted
        return None

    def _was_unfinished(self, checkpoint: Candidate) -> bool:
        return stored_path(checkpoint.file.path) in self.state.unfinished and not self.history.has_path(
            checkpoint
        )

    def _may_come_late(self, checkpoint: Candidate, places: order.Positions) -> bool:
        is_free = all(places.get(counted) != places[checkpoint] for counted in self.history.entries)
        return is_free and self.options["method"] == "mean" and self._was_unfinished(checkpoint)

    def _is_no_restart(self, checkpoint: Candidate) -> bool:
        is_stray = checkpoint.name.pattern.is_alias and not self.history.has_path(checkpoint)  # As best.pt.
        return self.skip_earlier or is_stray or self._was_unfinished(checkpoint)

    def _drop_out_of_bounds(self) -> None:
        try:
            inside = filters.within_bounds(list(self.whole), self.options) if self.whole else []
        except NoInputsError:
            inside = []
        self.whole = {checkpoint: self.whole[checkpoint] for checkpoint in inside}
