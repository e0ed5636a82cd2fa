"""A watch that averages every checkpoint that has appeared, also those that are gone by now."""

from dataclasses import dataclass, replace
from typing import Any

from distavg import storage
from distavg.discovery.candidates import Candidate, Found
from distavg.discovery.catalog import Catalog
from distavg.discovery.inputs import checkpoints_in, read_arguments
from distavg.errors import Advice, ChecksumError, InputError, NoInputsError, UsageError, redact, spelled
from distavg.options import Inputs, Options
from distavg.planning import record
from distavg.planning.adapters import choosing
from distavg.report import Contribution, PassedOver
from distavg.run import Run
from distavg.selection import methods
from distavg.selection.choices import Choice, Selection, Source
from distavg.selection.sweeps import Variant
from distavg.sinks.targets import file_targets
from distavg.storage import paths
from distavg.workflows.watch import history as histories
from distavg.workflows.watch import outputs, sums
from distavg.workflows.watch.arrivals import Arrivals
from distavg.workflows.watch.history import History
from distavg.workflows.watch.outputs import Publisher, Wanted
from distavg.workflows.watch.readiness import Readiness
from distavg.workflows.watch.state import State, folder_for, stored_path

_METHODS = ("mean", "wma", "ema", "step-ema", "power-ema")
_NOT_RUNNING = ("every", "reference", "weights", "no_normalize", "rank")


def check(options: Options) -> None:
    """Refuse what would change the shares of checkpoints that are gone."""
    given: dict[str, Any] = dict(options)
    unfit = [spelled(name) for name in _NOT_RUNNING if given[name]]
    if options["method"] not in _METHODS:
        unfit.insert(0, f"--method {options['method']}")
    if options["missing"] != "error":
        unfit.append("--missing average")
    if unfit:
        raise UsageError(
            f"{unfit[0]} has no running form. A watch can keep {', '.join(_METHODS)}. With --last N, it "
            "does any average of the checkpoints that are still there."
        )


@dataclass
class Running:
    """It is used for one update."""

    inputs: Inputs
    variants: list[Variant]
    options: Options
    skip_earlier: bool
    publisher: Publisher

    def __post_init__(self) -> None:
        self._output = str(self.variants[0].path).rstrip("/")
        self._folder, self._notify = folder_for(self._output), self.publisher.notices.append

    def update(self) -> list[PassedOver]:
        storage.check_writable(self._output)
        arguments = read_arguments(self.inputs)
        with self._folder.held(self._output, arguments.list_files, self.options["timeout"]):
            stored, state = self._load()
            history = History(state.counted)
            readiness = Readiness(Catalog(self.options, recall=history.recall), self.options["timeout"])
            try:
                found = checkpoints_in(arguments, readiness.catalog, self.options, list(history.entries))
            except NoInputsError as error:
                found = Found()
                self._notify(f"Waiting: {error}")
            arrivals = Arrivals(
                found=found,
                history=history,
                state=state,
                readiness=readiness,
                options=self.options,
                skip_earlier=self.skip_earlier,
                folder=self._folder.path,
                notify=self._notify,
            )
            arrivals.sort_out()
            state = self._count(state if history.entries else state.emptied(), arrivals)
            if state != stored and (state.counted or (state.unfinished and not (stored and stored.counted))):
                state.save(self._folder)
            if state.counted:
                self._publish(state, arrivals)
        return found.passed_over

    def _load(self) -> tuple[State | None, State]:
        """The state as it is stored, and as this update starts from it."""
        stored, new = State.load(self._folder), State.new(self.inputs, self.options, self._folder)
        if stored is None:
            return None, new
        stored.remove_other_sums(self._folder)
        if difference := _difference(stored, new):
            if stored.counted and not self.options["force"]:
                anew = Advice.use(force=True)
                raise UsageError(
                    f"{self._folder.path} holds an average {difference}. Give what it was begun with, "
                    f"choose another -o, or pass {anew} to discard it and begin anew.",
                    advice=[anew],
                )
            return stored, new
        state = replace(stored, runs=new.runs)
        return stored, state.emptied() if self._first_has_grown(state) else state

    def _first_has_grown(self, state: State) -> bool:
        """Nothing told what the first folder was to hold. If it has gained files, it is counted anew."""
        first = storage.look(state.counted[0].path) if len(state.counted) == 1 else None
        readiness = Readiness(Catalog(self.options), self.options["timeout"])
        return first is not None and len(readiness.versions(first)) > state.counted[0].files

    def _count(self, state: State, arrivals: Arrivals) -> State:
        history, readiness = arrivals.history, arrivals.readiness
        while new := arrivals.ready():
            try:
                state = self._add(state, new, arrivals)
                break
            except InputError as error:
                damaged = error.path if isinstance(error, ChecksumError) else ""
                culprits = [
                    checkpoint
                    for checkpoint in new
                    if f"{damaged}/".startswith(f"{checkpoint.file.path}/")
                    or readiness.has_changed(checkpoint.file)
                ]
                if not culprits:
                    raise
                arrivals.set_back(culprits[0], str(error))
        return replace(
            state, counted=list(history.entries.values()), unfinished=self._report_uncounted(state, arrivals)
        )

    def _add(self, state: State, new: list[Candidate], arrivals: Arrivals) -> State:
        history, readiness = arrivals.history, arrivals.readiness
        _check_adapters(new[-1], readiness.catalog, self.options)
        if not state.sums:
            self._check_outputs(state, new, arrivals)
            if self._folder.read() is None:
                state.save(self._folder)  # It shows that the folder is ours, before a sum lies there.
        everything = arrivals.in_order(new)
        shares = [self._shares(everything, variant.options) for variant in self.variants]
        added = sums.add(state, self._folder.path, new, shares, self.options, self.publisher.progress)
        self.publisher.reports.append(added.report)
        self.publisher.notices += added.report.notices
        self.publisher.notices += histories.gaps(list(history.entries), new, self._seen(state, arrivals))
        kinds = [readiness.kinds_of_members(checkpoint.file) for checkpoint in new]
        members = set.intersection(*kinds, *([set(state.members)] if state.sums else []))
        entries = history.entries | arrivals.whole
        history.entries = {checkpoint: entries[checkpoint] for checkpoint in everything}
        history.present.update(new)
        return replace(state, sums=added.sums, sections=added.sections, members=sorted(members))

    def _seen(self, state: State, arrivals: Arrivals) -> list[Candidate]:
        return [*arrivals.unfinished, *(Candidate.named(storage.File(p, 0, "", 0)) for p in state.unfinished)]

    def _shares(self, checkpoints: list[Candidate], options: Options) -> sums.Shares:
        coefficients = methods.coefficients_for(checkpoints, options, lambda _: None)
        return dict(zip(checkpoints, coefficients, strict=True))

    def _check_outputs(self, state: State, new: list[Candidate], arrivals: Arrivals) -> None:
        """Before there is a state that a slip in the options would spoil."""
        for variant in self.variants:
            outputs.check_replaceable(str(variant.path), state.id, self.options["force"])
        if any(checkpoint.weight is not None for checkpoint in new):
            raise UsageError("A list with coefficients has no running form. Give a watch the run's folder.")
        mean = dict.fromkeys(range(len(new)), 1 / len(new))
        choices = [
            Choice(path, options | {"force": True}, mean, len(new) - 1) for path, options in self.variants
        ]
        selection = Selection([Source(checkpoint.file) for checkpoint in new], choices)
        self._surround(selection, arrivals.found, arrivals.found.protected)
        file_targets(Run.for_headers(self.options, arrivals.readiness.catalog).plan_alone(selection))

    def _surround(self, selection: Selection, found: Found, protected: list[storage.File]) -> None:
        selection.protected, selection.run_folders = list(protected), found.run_folders
        selection.add_base_and_like(self.options)

    def _report_uncounted(self, state: State, arrivals: Arrivals) -> list[str]:
        """Returns the paths to look out for."""
        entries, readiness = arrivals.history.entries, arrivals.readiness
        reasons = {c: "It waits for an earlier one." for c in arrivals.whole if c not in entries}
        for checkpoint, reason in (arrivals.unfinished | reasons).items():
            path = checkpoint.file.path
            if readiness.is_there(checkpoint.file) and not arrivals.history.has_path(checkpoint):
                is_recent = readiness.is_recent(checkpoint.file)
                self._notify(
                    f"Waiting for {path}. {reason}" if is_recent else f"{path} is not counted. {reason}"
                )
        seen = [*state.unfinished, *(stored_path(c.file.path) for c in (*arrivals.unfinished, *reasons))]
        counted, unfinished = {entry.path for entry in entries.values()}, []
        for path in dict.fromkeys(seen):
            if path not in counted and storage.look(path):
                unfinished.append(path)
            elif path not in counted:
                self._notify(f"{path} was deleted before it could be read whole, and is not in the average.")
        return unfinished

    def _publish(self, state: State, arrivals: Arrivals) -> None:
        everything, readiness = list(arrivals.history.entries), arrivals.readiness
        newest = everything[-1]
        is_present = newest in arrivals.history.present and not arrivals.history.has_lost_files(
            newest.file, readiness
        )
        due: dict[int, Wanted] = {}
        for number, (path, options) in enumerate(self.variants):
            mark = {
                "id": state.id,
                "sum": state.sums[number][-8:],
                "options": outputs.options_digest(options),
            }
            if is_present:
                mark["reference"] = record.digest(readiness.versions(newest.file))[:16]
            checkpoints = [
                Contribution(redact(c.file.path), c.info.step, c.info.epoch, None, share)
                for c, share in self._shares(everything, options).items()
            ]
            if self.publisher.is_due(wanted := Wanted(str(path), checkpoints, mark)):
                due[number] = wanted
        if due and not is_present:
            self._notify(
                f"The output is behind: it takes its form from the newest checkpoint, and {newest.file.path} "
                "is gone. It catches up with the next one."
            )
        elif due:
            _check_adapters(newest, readiness.catalog, self.options)
            variants = {number: self.variants[number] for number in due}
            selection, catalog = sums.as_outputs(state, self._folder.path, variants, newest.file)
            are_ours = all(outputs.mark_of(wanted.path).get("id") == state.id for wanted in due.values())
            self._surround(selection, arrivals.found, [newest.file] if are_ours else arrivals.found.protected)
            records = [_record(due[number], variants[number].options) for number in due]
            self.publisher.write(selection, list(due.values()), catalog, records)


def _record(wanted: Wanted, options: Options) -> dict[str, Any]:
    """In place of the sums, it has the checkpoints. No digest can stand for files that are gone."""
    names = paths.relative_names([checkpoint.path for checkpoint in wanted.checkpoints])
    checkpoints = [
        {"path": name, "step": checkpoint.step, "coefficient": checkpoint.coefficient}
        for name, checkpoint in zip(names, wanted.checkpoints, strict=True)
    ]
    return {"checkpoints": checkpoints, "options": record.stated_options(options), "digest": None}


def _difference(stored: State, new: State) -> str | None:
    if run := stored.has_other_run(new):
        return f"of {run}"
    for name, value in stored.options.items():
        if value != new.options[name]:
            is_absent = value is None or value is False or value == []
            return f"without {spelled(name)}" if is_absent else f"with {Advice((), {name: value})}"
    return None


def _check_adapters(checkpoint: Candidate, catalog: Catalog, options: Options) -> None:
    """An exact mean of LoRAs grows with each one."""
    index, only = catalog.index(checkpoint.file), options["only"]
    if not choosing.sections_of(index.adapters, only if only in index.schema.sections else None):
        return
    if options["base"]:
        raise UsageError("A watch cannot merge adapters as it goes. Drop --base, and merge its output.")
    if not (options["factors"] or options["keep_optimizer"]):
        factors = Advice.use(factors=True)
        raise UsageError(
            f"{checkpoint.file.path} has an adapter, whose exact average has no running form. Pass {factors} "
            "to average each factor by itself, as an EMA during training does.",
            advice=[factors],
        )
