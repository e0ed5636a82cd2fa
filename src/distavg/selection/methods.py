"""The methods. Each gives the coefficients of some checkpoints, oldest first, in pure float64 maths."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from distavg.discovery.candidates import Candidate
from distavg.errors import Advice, InputError, UsageError, counted
from distavg.options import Options, values
from distavg.selection import order, posthoc

CURVES: dict[str, Callable[[float], float]] = {
    "linear": lambda x: 1 - x,
    "sqrt": lambda x: 1 - math.sqrt(x),
    "cosine": lambda x: (1 + math.cos(math.pi * x)) / 2,
}
_DOMINANT = 0.5
_FOR_ANY_ORDER = ("mean", "task-arithmetic", "posthoc-ema")


@dataclass
class Series:
    """What a method is given: the checkpoints, and the options of one output."""

    checkpoints: list[Candidate]
    options: Options
    notify: Callable[[str], None]

    @property
    def count(self) -> int:
        return len(self.checkpoints)

    def number(self, option: str) -> float:
        """The value of an option that can sweep."""
        return float(values(self.options, option)[0])

    def steps(self, needed_by: str) -> list[int]:
        """Their training steps, which must be known and must rise."""
        steps: list[int] = []
        for checkpoint in self.checkpoints:
            step, path = checkpoint.info.step, checkpoint.file.path
            if step is None:
                has = "none" if checkpoint.info.epoch is None else "only an epoch"
                raise checkpoint.problem or InputError(
                    f"--method {needed_by} needs training steps, and {path} has {has}. "
                    "Put the step in its name (step_1000.pt), or use plain --method ema."
                )
            if steps and step <= steps[-1]:
                raise InputError(
                    f"--method {needed_by} needs rising steps, but {path} is at step {step}, "
                    f"after a checkpoint at step {steps[-1]}."
                )
            steps.append(step)
        return steps


Method = Callable[[Series], list[float]]
METHODS: dict[str, Method] = {}


def method(function: Method) -> Method:
    """`--method` takes the function's name, with hyphens."""
    METHODS[function.__name__.replace("_", "-")] = function
    return function


def coefficients_for(chosen: list[Candidate], options: Options, notify: Callable[[str], None]) -> list[float]:
    """Those that the user gave, or else the method's."""
    if weights := [candidate.weight for candidate in chosen if candidate.weight is not None]:
        return as_given(weights, options)
    if options["method"] in _FOR_ANY_ORDER:
        return METHODS[options["method"]](Series(chosen, options, notify))
    order.require_known(chosen, options, f"--method {options['method']}")
    return [1.0] if len(chosen) == 1 else METHODS[options["method"]](Series(chosen, options, notify))


def as_given(weights: list[float], options: Options) -> list[float]:
    if not all(abs(weight) < 1e30 for weight in weights):
        raise UsageError("A coefficient is too large for a float32 sum.")
    return (
        weights if options["no_normalize"] or options["method"] == "task-arithmetic" else normalized(weights)
    )


def normalized(weights: Sequence[float]) -> list[float]:
    total = math.fsum(weights)
    if not total > 1e-6 * math.fsum(map(abs, weights)):
        raise UsageError(
            f"The coefficients sum to {total:g}, so they cannot be divided by their sum. "
            "Pass --no-normalize to use them as they are.",
            advice=[Advice.use(no_normalize=True)],
        )
    return [weight / total for weight in weights]


def sums_to_one(coefficients: Iterable[float]) -> bool:
    return abs(math.fsum(coefficients) - 1) < 1e-9


@method
def mean(series: Series) -> list[float]:
    return [1 / series.count] * series.count


@method
def ema(series: Series) -> list[float]:
    decays = [series.number("decay")] * (series.count - 1)
    if series.options["warmup"]:
        decays = [min(decays[0], (1 + step) / (10 + step)) for step in series.steps("ema --warmup")[1:]]
    advice = "ema decays once a checkpoint. For a decay per training step, use --method step-ema."
    return _noting_dominance(_unrolled(decays), series, advice)


@method
def step_ema(series: Series) -> list[float]:
    """An EMA that is updated on every step, each snapshot standing for the steps that led to it."""
    decays = [
        series.number("decay") ** (later - earlier) for earlier, later in pairwise(series.steps("step-ema"))
    ]
    advice = "This decay is too slow for the steps that the checkpoints span."
    return _noting_dominance(_unrolled(decays), series, advice)


@method
def wma(series: Series) -> list[float]:
    return normalized(range(1, series.count + 1))


@method
def wsm(series: Series) -> list[float]:
    """The merge that acts like a decay of the learning rate along a curve."""
    curve, count = CURVES[series.options["curve"] or "linear"], series.count
    return [curve(k / count) - curve((k + 1) / count) for k in range(count)]


@method
def power_ema(series: Series) -> list[float]:
    """The profile t^g of Karras et al. (arXiv 2312.02696), integrated between the snapshots."""
    steps, power = series.steps("power-ema"), posthoc.gamma_of(series.number("sigma_rel")) + 1
    return [b - a for a, b in pairwise([0.0, *((step / steps[-1]) ** power for step in steps)])]


@method
def posthoc_ema(series: Series) -> list[float]:
    """The fit of stored EMAs to the one that is wanted at the newest step."""
    gammas = [posthoc.gamma_of(float(width)) for width in values(series.options, "snapshot_sigma_rel")]
    profiles = {}
    for snapshot in series.checkpoints:
        if (snapshot.profile or 0) >= len(gammas):
            raise UsageError(
                f"{snapshot.file.path} is of profile {snapshot.profile}, counted from 0, and "
                f"--snapshot-sigma-rel gives {counted(len(gammas), 'width')}. Give each profile's."
            )
        if snapshot.info.step:  # At step 0 there is nothing to average yet.
            profiles[snapshot] = posthoc.Profile(snapshot.info.step, gammas[snapshot.profile or 0])
    if len(set(profiles.values())) < len(profiles) or not profiles:
        raise InputError(
            "--method posthoc-ema needs snapshots after step 0, of one run, and of different widths."
        )
    width, step = series.number("sigma_rel"), max(profiles.values()).step
    coefficients, residual = posthoc.fit(
        list(profiles.values()), posthoc.Profile(step, posthoc.gamma_of(width))
    )
    series.notify(
        f"The fit to --sigma-rel {width:g} at step {step} has a relative residual of {100 * residual:.3g}%."
    )
    fitted = dict(zip(profiles, coefficients, strict=True))
    return [fitted.get(snapshot, 0.0) for snapshot in series.checkpoints]


@method
def task_arithmetic(series: Series) -> list[float]:
    """It has only the coefficients that are given. What they leave of 1 is the base's."""
    raise UsageError("--method task-arithmetic needs --weights: one for each input, or one for all.")


def _unrolled(decays: Sequence[float]) -> list[float]:
    """Unroll e_k = d_k e_(k-1) + (1 - d_k) x_k, from e_1 = x_1. `decays` starts with d_2."""
    newest_first, remaining = [], 1.0
    for decay in reversed(decays):
        newest_first.append(remaining * (1 - decay))
        remaining *= decay
    return [remaining, *reversed(newest_first)]


def _noting_dominance(coefficients: list[float], series: Series, advice: str) -> list[float]:
    if coefficients[0] > _DOMINANT:
        decay = series.number("decay")
        series.notify(f"With --decay {decay:g}, the oldest checkpoint keeps {coefficients[0]:.1%}. {advice}")
    return coefficients
