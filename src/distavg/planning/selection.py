"""Decide once, on rank 0: which checkpoints, with which coefficients, for which outputs, on which ranks."""

import itertools
import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from distavg import limits, storage
from distavg.errors import InputError, UsageError, listing
from distavg.options import SWEEPS, Inputs, Options, spelled, values
from distavg.planning import coefficients, filters
from distavg.planning.catalog import Catalog
from distavg.planning.inputs import find_checkpoints
from distavg.planning.series import DANGLING, Candidate, Found
from distavg.report import PassedOver
from distavg.storage import File, paths

_FIELD = re.compile(r"\{(" + "|".join(name.replace("_", "[-_]") for name in SWEEPS) + r")\}")
_DOMINANT = 0.5


class Source(NamedTuple):
    """A checkpoint that will be read. Everything after selection knows it by its place in the list."""

    file: File
    step: int | None = None
    epoch: int | None = None
    score: float | None = None


@dataclass
class Choice:
    """One output. `options` has one value for each option that can sweep."""

    path: str | None
    options: Options
    coefficients: dict[int, float]  # Oldest first, none of them 0.
    reference: int


@dataclass
class Selection:
    sources: list[Source]
    choices: list[Choice]
    base: int | None = None
    passed_over: list[PassedOver] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    protected: list[File] = field(default_factory=list)
    runs: list[File] = field(default_factory=list)
    is_part: bool = False  # Of a larger job, whose options may name what these sources lack.

    def slices(self, ranks: int) -> list[list[int]]:
        """Disjoint, and as even as can be. Rank 0 gets each source whose bytes may go out as they are."""
        own = {each for choice in self.choices for each in (choice.reference, list(choice.coefficients)[-1])}
        slices = [sorted(own), *([] for _ in range(ranks - 1))]
        for source in range(len(self.sources)):
            if source not in own and source != self.base:
                min(reversed(slices), key=len).append(source)
        slices[0] += [] if self.base is None else [self.base]
        return [sorted(each) for each in slices]


def select(inputs: Inputs, output: str | None, options: Options, catalog: Catalog) -> Selection:
    sweep = expand_sweep(output, options)
    return choose(find_checkpoints(inputs, catalog), sweep, options)


def choose(found: Found, sweep: list[tuple[str | None, Options]], options: Options) -> Selection:
    notices = [doubt for each in found.candidates for doubt in each.peek.facts.doubts]
    _bind_weights(found.candidates, options)
    candidates = filters.ordered(found.candidates, options, notices.append)
    metric = options["metric"] and filters.metric_name(candidates, options["metric"])
    shares = []
    for _, own in sweep:
        chosen = filters.narrowed(candidates, own | {"metric": metric}, notices.append)
        weighted = zip(chosen, _coefficients(chosen, own, notices), strict=True)
        shares.append({each: coefficient for each, coefficient in weighted if coefficient})
    if not all(shares):
        raise UsageError("All coefficients are 0.")
    used = [each for each in candidates if any(each in share for share in shares)]
    for each in used:
        if each.peek.problem:
            raise each.peek.problem
    if averages := [each.file.path for each in used if each.peek.is_average]:
        notices += [f"These inputs are averages themselves: {listing(averages)}."] * (
            len(averages) < len(used)
        )
    if len(candidates) == 1:
        notices.append(
            f"{candidates[0].file.path} is the only checkpoint, so there is nothing to average it with."
        )
    numbers = {each: number for number, each in enumerate(used)}
    choices = []
    for (path, own), share in zip(sweep, shares, strict=True):
        numbered = {numbers[each]: coefficient for each, coefficient in share.items()}
        choices.append(Choice(path, own, numbered, max(numbered)))
    found.passed_over += [
        PassedOver(each.file.path, DANGLING if each.file.is_dangling else "not chosen")
        for each in candidates
        if each not in numbers
    ]
    selection = Selection([_source(each, metric) for each in used], choices, None, found.passed_over, notices)
    selection.protected, selection.runs = found.protected, found.runs
    if options["base"]:
        add_base(selection, storage.stat(paths.clean(options["base"])))
    return selection


def add_base(selection: Selection, base: File) -> None:
    selection.base = len(selection.sources)
    selection.sources.append(Source(base))
    selection.protected.append(base)


def _source(candidate: Candidate, metric: str | None) -> Source:
    known = candidate.peek.facts
    score = known.scores.get(metric or "", math.nan)
    return Source(candidate.file, known.step, known.epoch, score if math.isfinite(score) else None)


def expand_sweep(template: str | None, options: Options) -> list[tuple[str | None, Options]]:
    """One output path and one set of options for each combination."""
    for decay in values(options, "decay"):
        if float(decay) > 1:
            raise UsageError(f"--decay lies between 0 and 1, not at {decay}.")
    for width in values(options, "sigma_rel"):
        if not 1e-6 <= float(width) <= coefficients.WIDEST_PROFILE:
            raise UsageError(f"--sigma-rel lies above 0 and below 0.2887, not at {width}.")
    given = {name: values(options, name) for name in SWEEPS if values(options, name)}
    count = math.prod(map(len, given.values()))
    if count > limits.OUTPUTS:
        raise UsageError(f"This sweep has {count} outputs, over the limit of {limits.OUTPUTS}.")
    for name in _FIELD.findall(template or ""):
        if name.replace("-", "_") not in given:
            raise UsageError(f"The output's name has {{{name}}}, but {spelled(name)} is not given.")
    sweep = []
    for combination in itertools.product(*given.values()):
        own = dict(zip(given, combination, strict=True))
        path = template and _FIELD.sub(lambda match: own[match[1].replace("-", "_")], template)  # noqa: B023
        sweep.append((path, cast(Options, {**options, **{name: [value] for name, value in own.items()}})))
    if len({path and paths.absolute(path) for path, _ in sweep}) < count:
        example = "".join(f"-{{{name}}}" for name in given if len(given[name]) > 1)
        raise UsageError(
            f"The {count} outputs of this sweep need {count} names. "
            f"Give each value once, and a template such as -o 'avg{example}.pt'."
        )
    return sweep


def _bind_weights(candidates: list[Candidate], options: Options) -> None:
    weights = values(options, "weights")
    listed = sum(each.weight is not None for each in candidates)
    if listed and (weights or options["method"] != "mean"):
        raise UsageError("The list has coefficients, so it goes with neither --weights nor --method.")
    if listed not in (0, len(candidates)):
        raise UsageError("Some of the inputs have coefficients, and some have none. Give all or none.")
    if weights and len(weights) != len(candidates):
        raise UsageError(f"--weights has {len(weights)} values, for {len(candidates)} checkpoints.")
    if options["no_normalize"] and not (weights or listed):
        raise UsageError("--no-normalize goes with --weights, or with coefficients in the list.")
    for each, weight in zip(candidates, weights, strict=False):
        each.weight = float(weight)


def _coefficients(chosen: list[Candidate], options: Options, notices: list[str]) -> list[float]:
    count, method = len(chosen), options["method"]
    if weights := [each.weight for each in chosen if each.weight is not None]:
        if not all(abs(weight) < 1e30 for weight in weights):
            raise UsageError("A coefficient is too large for a float32 sum.")
        return weights if options["no_normalize"] else coefficients.normalized(weights)
    if method == "mean" or count == 1:
        return coefficients.mean(count)
    if method == "wma":
        return coefficients.wma(count)
    if method == "wsm":
        return coefficients.wsm(options["curve"] or "linear", count)
    if method == "power-ema":
        return coefficients.power_ema(float(values(options, "sigma_rel")[0]), _steps(chosen, "power-ema"))
    decay = float(values(options, "decay")[0])
    if method == "step-ema":
        result = coefficients.step_ema(decay, _steps(chosen, "step-ema"))
        advice = "This decay is too slow for the steps that the checkpoints span."
    else:
        steps = _steps(chosen, "ema --warmup") if options["warmup"] else None
        result = coefficients.warm_ema(decay, steps) if steps else coefficients.ema([decay] * (count - 1))
        advice = "ema decays once a checkpoint. For a decay per training step, use --method step-ema."
    if result[0] > _DOMINANT:
        notices.append(f"With --decay {decay:g}, the oldest checkpoint keeps {result[0]:.1%}. {advice}")
    return result


def _steps(chosen: list[Candidate], method: str) -> list[int]:
    steps: list[int] = []
    for each in chosen:
        known = each.peek.facts
        if known.step is None:
            has = "only an epoch" if known.epoch is not None else "none"
            raise each.peek.problem or InputError(
                f"--method {method} needs training steps, and {each.file.path} has {has}. "
                "Put the step in its name (step_1000.pt), or use plain --method ema."
            )
        if steps and known.step <= steps[-1]:
            raise InputError(
                f"--method {method} needs rising steps, but {each.file.path} is at step {known.step}, "
                f"after a checkpoint at step {steps[-1]}."
            )
        steps.append(known.step)
    return steps
