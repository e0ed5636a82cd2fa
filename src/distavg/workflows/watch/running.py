"""A watch that averages every checkpoint that has appeared, also those that are gone by now."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from distavg import storage
from distavg.discovery.candidates import Candidate, Found
from distavg.discovery.catalog import Catalog
from distavg.discovery.inputs import Arguments, checkpoints_in, read_arguments
from distavg.errors import InputError, MismatchError, NoInputsError, redact
from distavg.options import Inputs, Options
from distavg.planning import record
from distavg.report import Contribution, PassedOver
from distavg.run import Run
from distavg.selection import methods
from distavg.selection.choices import Choice, Selection, Source
from distavg.selection.sweeps import Variant
from distavg.sinks.targets import file_targets
from distavg.workflows.watch import leads, outputs, refusals, sums
from distavg.workflows.watch.arrivals import Arrivals
from distavg.workflows.watch.history import History
from distavg.workflows.watch.outputs import Publisher, Wanted
from distavg.workflows.watch.readiness import Readiness
from distavg.workflows.watch.state import State, folder_for


@dataclass
class Running:
    """It is used for one update."""

    inputs: Inputs
    variants: list[Variant]
    options: Options
    resumed: bool
    publisher: Publisher

    def __post_init__(self) -> None:
        self._output = str(self.variants[0].path).rstrip("/")
        self._folder = folder_for(self._output)

    def update(self) -> list[PassedOver]:
        """The state comes first: the outputs can be made from it again, and it cannot be from them."""
        storage.check_writable(self._output)
        arguments = read_arguments(self.inputs)
        with self._folder.held(self._output, arguments.list_files, self.options["timeout"]):
            stored = State.load(self._folder)
            state = self._starting_from(stored)
            arrivals = self._look(arguments, state)
            state = arrivals.state
            state = self._count(state if arrivals.history.entries else state.emptied(), arrivals)
            has_nothing_to_lose = stored is None or not stored.counted
            if state != stored and (state.counted or (state.unfinished and has_nothing_to_lose)):
                state.save(self._folder)
            if state.counted:
                self._publish(state, arrivals)
        return arrivals.found.passed_over

    def _starting_from(self, stored: State | None) -> State:
        new = State.new(self.inputs, self.options, self._folder)
        if stored is None:
            return new
        stored.remove_other_sums(self._folder)
        mismatch = refusals.mismatch(stored, new, self._folder.path, self.resumed)
        if mismatch and stored.counted and not self.options["force"]:
            raise mismatch
        return new if mismatch else replace(stored, runs=new.runs, options=new.options)

    def _look(self, arguments: Arguments, state: State) -> Arrivals:
        """If it finds that a file's numbers lead, it looks again, and that is in the arrivals' state."""
        history = History(state)
        catalog = Catalog(
            self.options, recall=history.recall, correct=partial(leads.correct, leads=state.leads)
        )
        try:
            found = checkpoints_in(arguments, catalog, self.options, list(history.entries))
        except NoInputsError:
            found = Found()
            self.publisher.notices.append(outputs.NOTHING_YET)
        seen = [*filter(None, map(catalog.seen, found.protected)), *history.entries]
        are_equal = partial(history.have_equal_weights, catalog=catalog)
        if more := leads.with_one_more(state.leads, list(dict.fromkeys(seen)), are_equal):
            return self._look(arguments, replace(state, leads=more))
        arrivals = Arrivals(
            found=found,
            history=history,
            state=state,
            readiness=Readiness(catalog, self.options["timeout"]),
            options=self.options,
            resumed=self.resumed,
            folder=self._folder.path,
            notify=self.publisher.notices.append,
        )
        arrivals.sort_out()
        return arrivals

    def _count(self, state: State, arrivals: Arrivals) -> State:
        while new := arrivals.ready():
            try:
                state = self._add(state, new, arrivals)
                break
            except InputError as error:
                if arrivals.set_back_cause(error):
                    continue
                if state.sums and isinstance(error, MismatchError):
                    raise refusals.misfit(error, state, self._folder.path) from None
                raise
        counted = list(arrivals.history.entries.values())
        return replace(state, counted=counted, unfinished=arrivals.report_uncounted())

    def _add(self, state: State, new: list[Candidate], arrivals: Arrivals) -> State:
        refusals.check_checkpoint(new[-1], arrivals.readiness.catalog, self.options)
        if not state.sums:
            self._check_outputs(state, new, arrivals)
            if self._folder.read() is None:
                state.save(self._folder)  # It shows that the folder is ours, before a sum lies there.
        everything = arrivals.in_order(new)
        shares = [_shares(everything, variant.options) for variant in self.variants]
        added = sums.add(state, self._folder.path, new, shares, self.options, self.publisher.progress)
        self.publisher.add(added.report)
        members = arrivals.usual_members(new)
        arrivals.mark_counted(new, everything)
        return replace(state, sums=added.sums, sections=added.sections, members=sorted(members))

    def _check_outputs(self, state: State, new: list[Candidate], arrivals: Arrivals) -> None:
        """Plan them from the first checkpoints, before there is a state that a slip in the options spoils."""
        choices, mean = [], dict.fromkeys(range(len(new)), 1 / len(new))
        for path, options in self.variants:
            refusals.check_place(str(path), new[-1], arrivals.readiness)
            outputs.check_replaceable(str(path), state.id, options["force"])
            choices.append(Choice(path, options | {"force": True}, mean, reference=len(new) - 1))
        selection = Selection([Source(checkpoint.file) for checkpoint in new], choices)
        self._complete(selection, arrivals.found, arrivals.found.protected)
        file_targets(Run.for_headers(self.options, arrivals.readiness.catalog).plan_alone(selection))

    def _complete(self, selection: Selection, found: Found, protected: list[storage.File]) -> None:
        selection.protected, selection.run_folders = list(protected), found.run_folders
        selection.add_base_and_like(self.options)

    def _publish(self, state: State, arrivals: Arrivals) -> None:
        """The newest checkpoint gives the form. An older one stands in, but is no reason to write again."""
        history, readiness = arrivals.history, arrivals.readiness
        newest, reference = next(reversed(history.entries)), history.newest_intact(readiness)
        mark = (
            {"reference": record.digest(readiness.versions(newest.file))[:16]} if reference is newest else {}
        )
        wanted = [self._wanted(state, number, history, mark) for number in range(len(self.variants))]
        due = {number: output for number, output in enumerate(wanted) if self.publisher.is_due(output)}
        if not due:
            return
        if reference is None:
            self.publisher.notices.append(
                "The output is behind: it takes its form from a checkpoint, and all that are counted are "
                "gone. It catches up with the next one."
            )
            return
        if reference is not newest:
            self.publisher.notices.append(
                f"{newest.file.path} is gone, so all that is not averaged is from {reference.file.path}."
            )
        self._write(state, due, reference, arrivals)

    def _wanted(self, state: State, number: int, history: History, of_reference: dict[str, str]) -> Wanted:
        path, options = self.variants[number]
        mark = {"id": state.id, "sum": state.sums[number], "options": outputs.options_digest(options)}
        checkpoints = [
            Contribution(redact(counted.file.path), counted.info.step, counted.info.epoch, None, share)
            for counted, share in _shares(list(history.entries), options).items()
        ]
        return Wanted(str(path), checkpoints, mark | of_reference)

    def _write(self, state: State, due: dict[int, Wanted], reference: Candidate, arrivals: Arrivals) -> None:
        refusals.check_checkpoint(reference, arrivals.readiness.catalog, self.options)
        variants = {number: self.variants[number] for number in due}
        selection, catalog = sums.as_outputs(state, self._folder.path, variants, reference.file)
        # Its own output is no checkpoint of the run, and to check that would take longer with each one.
        are_ours = all(outputs.mark_of(wanted.path).get("id") == state.id for wanted in due.values())
        self._complete(selection, arrivals.found, [reference.file] if are_ours else arrivals.found.protected)
        records = [_record(due[number], variants[number].options) for number in due]
        self.publisher.write(selection, list(due.values()), catalog, records)


def _shares(checkpoints: list[Candidate], options: Options) -> sums.Shares:
    coefficients = methods.coefficients_for(checkpoints, options, lambda _: None)
    return dict(zip(checkpoints, coefficients, strict=True))


def _record(wanted: Wanted, options: Options) -> dict[str, Any]:
    """In place of the sums, it has the checkpoints. No digest can stand for files that are gone."""
    return {
        "checkpoints": record.stated_checkpoints(wanted.checkpoints),
        "options": record.stated_options(options),
        "digest": None,
    }
