"""The averages that a search tries."""

from dataclasses import replace
from typing import Any, NamedTuple, cast

from distavg.discovery.candidates import Candidate, Found
from distavg.discovery.catalog import Catalog
from distavg.discovery.inputs import checkpoints_in, read_arguments
from distavg.errors import InputError, UsageError, redact, spelled
from distavg.options import SWEEPS, Inputs, MethodOptions, Options, SelectionOptions, resolve, values
from distavg.selection import filters, order, ranking, sweeps
from distavg.selection.choices import Selection
from distavg.selection.select import named, select
from distavg.selection.sweeps import Variant
from distavg.storage import paths

_DEFAULTS: dict[str, Any] = dict(resolve({}))
_WITHOUT_FILTERS = {name: _DEFAULTS[name] for name in SelectionOptions.__annotations__ if name != "order"}
_WITHOUT_METHOD = {name: _DEFAULTS[name] for name in MethodOptions.__annotations__}


class Average(NamedTuple):
    """One candidate. Its selection has one choice."""

    name: str
    selection: Selection


class Averages:
    """The inputs are found once, so a run that goes on meanwhile changes no candidate.

    Those that are `for_a_model` keep an adapter's rank.
    """

    def __init__(self, inputs: Inputs, options: Options, for_a_model: bool) -> None:
        self.options, self.catalog, self._for_a_model = options, Catalog(options), for_a_model
        self._arguments = read_arguments(inputs)
        self.found = checkpoints_in(self._arguments, self.catalog, options)
        self.notices = list(self.found.notices)
        self._ordered = order.oldest_first(self.found.candidates, options, self.notices.append)

    def selected(self) -> list[Candidate]:
        """What the selection options leave, oldest first."""
        if swept := self._swept():
            raise UsageError(f"A greedy soup is no sweep. Give {spelled(swept[0])} one value.")
        options = self._with_full_metric(self.found, self.options)
        return filters.narrow(self._ordered, options, self.notices.append)

    def newest(self) -> Average | None:
        """Within the bounds on steps and epochs. None, if the order is not known."""
        checkpoints = filters.within_bounds(self._ordered, self.options)
        are_snapshots = self.options["method"] == "posthoc-ema"  # Then each step has several.
        return (
            self.alone(checkpoints[-1], " (newest)")
            if are_snapshots or self._has_order(checkpoints)
            else None
        )

    def each_alone(self) -> list[Average]:
        """In place of the newest, if any may be that."""
        self.notices.append("The checkpoints' order is not known, so each was tried. --order gives them one.")
        return list(map(self.alone, filters.within_bounds(self._ordered, self.options)))

    def _has_order(self, checkpoints: list[Candidate]) -> bool:
        try:
            order.require_known(checkpoints, self.options, "A search")
        except InputError:
            return False
        return True

    def best(self) -> Average | None:
        """By `--metric`. It may be a file such as best.pt, which is no part of the series."""
        if not (self.options["metric"] or self.options["scores"]):
            return None
        options = _changed(self.options, best=["1"])
        found = checkpoints_in(self._arguments, Catalog(options), options)
        options = self._with_full_metric(found, options)
        checkpoints = order.oldest_first(found.candidates, options, lambda _: None)
        checkpoints = filters.within_bounds(checkpoints, options)
        ranked = ranking.best_first(checkpoints, options, self.notices.append)
        return self.alone(ranked[0], f" (best {options['metric']})") if ranked else None

    def alone(self, checkpoint: Candidate, remark: str = "") -> Average:
        _, names = paths.below_common_folder([c.file.path for c in (checkpoint, *self._ordered)])
        return self.mean_of([checkpoint], redact(names[0]) + remark)

    def mean_of(self, checkpoints: list[Candidate], name: str) -> Average:
        options = _changed(self.options, **_WITHOUT_METHOD)
        if self.options["method"] == "task-arithmetic":  # Its base would add nothing to a plain mean.
            options = _changed(options, method="task-arithmetic", weights=[str(1 / len(checkpoints))])
        in_order = [c for c in self._ordered if c in checkpoints] or checkpoints
        return self._of(in_order, options, name)

    def listed(self) -> list[Average]:
        """The sweep's. Without one, the method over the last 2, 4, 8 and so on of the selected, and all."""
        combinations = sweeps.combinations(self.options)
        swept, options = self._swept(), self.options
        has_coefficients = options["weights"] or options["weights_for"] or self._ordered[0].weight is not None
        if swept or has_coefficients or options["method"] == "posthoc-ema":
            return [self._as_asked(chosen, swept) for chosen in combinations]
        selected = self.selected()
        counts = [2**power for power in range(1, (len(selected) - 1).bit_length())]
        if not self._has_order(selected):
            counts = []
        among = f" of the best {len(selected)}" if options["best"] else ""
        everything = self._as_asked(combinations[0], [])
        name = "best" if options["best"] else "last" if options["last"] else "all"
        return [
            *(self._of(selected[-count:], options, f"last {count}{among}") for count in counts),
            everything._replace(name=f"{name} {len(selected)}"),
        ]

    def _swept(self) -> list[str]:
        return [name for name in SWEEPS if len(values(self.options, name)) > 1]

    def _as_asked(self, chosen: dict[str, str], swept: list[str]) -> Average:
        """What `distavg` would write with these options."""
        variant = sweeps.variant(None, self.options, chosen)
        name = ", ".join(f"{option} {chosen[option]}" for option in swept) or "as given"
        checkpoints = [replace(checkpoint) for checkpoint in self.found.candidates]  # They get the weights.
        return self._average(name, checkpoints, variant.options)

    def _of(self, checkpoints: list[Candidate], options: Options, name: str) -> Average:
        """Of just these. `--reference` holds if it is among them."""
        reference = self.options["reference"]
        if reference and not named(paths.clean(reference), checkpoints):
            reference = None
        options = _changed(options, **_WITHOUT_FILTERS | {"reference": reference})
        return self._average(name, [replace(checkpoint, weight=None) for checkpoint in checkpoints], options)

    def _average(self, name: str, checkpoints: list[Candidate], options: Options) -> Average:
        selection = select(replace(self.found, candidates=checkpoints), [Variant(None, options)], options)
        if len(selection.choices[0].coefficients) == 1:
            selection.notices = []  # That there is nothing to average it with is no news here.
        return Average(name, replace(selection, is_for_a_model=self._for_a_model))

    def _with_full_metric(self, found: Found, options: Options) -> Options:
        if not (options["metric"] or options["best"]):
            return options
        return _changed(options, metric=ranking.full_metric_name(found.candidates, options["metric"]))


def check_greedy(options: Options) -> None:
    given = cast(dict[str, Any], options)
    if names := [name for name, default in _WITHOUT_METHOD.items() if given[name] != default]:
        raise UsageError(f"A greedy soup is a plain mean, so it does not go with {spelled(names[0])}.")


def _changed(options: Options, **changes: Any) -> Options:
    return cast(Options, {**options, **changes})
