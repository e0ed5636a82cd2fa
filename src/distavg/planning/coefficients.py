"""Each checkpoint's share of an average, oldest first: pure float64 maths."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

from distavg.errors import UsageError

CURVES: dict[str, Callable[[float], float]] = {
    "linear": lambda x: 1 - x,
    "sqrt": lambda x: 1 - math.sqrt(x),
    "cosine": lambda x: (1 + math.cos(math.pi * x)) / 2,
}
WIDEST_PROFILE = 12**-0.5  # The sigma_rel of a plain mean over the whole run.


def normalized(weights: Sequence[float]) -> list[float]:
    total = math.fsum(weights)
    if not total > 1e-6 * math.fsum(map(abs, weights)):
        raise UsageError(
            f"The coefficients sum to {total:g}, so they cannot be divided by their sum. "
            "Pass --no-normalize to use them as they are."
        )
    return [weight / total for weight in weights]


def mean(count: int) -> list[float]:
    return [1 / count] * count


def ema(decays: Sequence[float]) -> list[float]:
    """Unroll e_k = d_k e_(k-1) + (1 - d_k) x_k, from e_1 = x_1. `decays` starts with d_2."""
    newest_first, remaining = [], 1.0
    for decay in reversed(decays):
        newest_first.append(remaining * (1 - decay))
        remaining *= decay
    return [remaining, *reversed(newest_first)]


def warm_ema(decay: float, steps: Sequence[int]) -> list[float]:
    return ema([min(decay, (1 + step) / (10 + step)) for step in steps[1:]])


def step_ema(decay: float, steps: Sequence[int]) -> list[float]:
    """An EMA that is updated on every step, each snapshot standing for the steps that led to it."""
    return ema([decay ** (later - earlier) for earlier, later in pairwise(steps)])


def wma(count: int) -> list[float]:
    return normalized(range(1, count + 1))


def wsm(curve: str, count: int) -> list[float]:
    """The merge that acts like a decay of the learning rate along `curve`."""
    return [CURVES[curve](k / count) - CURVES[curve]((k + 1) / count) for k in range(count)]


def power_ema(sigma_rel: float, steps: Sequence[int]) -> list[float]:
    """The profile t^g of Karras et al. (arXiv 2312.02696), integrated between the snapshots."""
    power = power_exponent(sigma_rel) + 1
    return [b - a for a, b in pairwise([0.0, *((step / steps[-1]) ** power for step in steps)])]


def power_exponent(sigma_rel: float) -> float:
    """Solve sigma_rel^2 = (g + 1) / ((g + 2)^2 (g + 3)), which falls as g grows, by bisection."""
    low, high = 0.0, 1 / sigma_rel
    for _ in range(200):
        g = (low + high) / 2
        low, high = (g, high) if (g + 1) / (g + 3) > (sigma_rel * (g + 2)) ** 2 else (low, g)
    return low
