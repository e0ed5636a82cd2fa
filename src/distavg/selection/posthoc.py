"""Post-hoc EMA (Karras et al., arXiv 2312.02696): the mix of stored EMAs that is closest to another."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Profile(NamedTuple):
    """An EMA at `step` that weights each step t before it in proportion to t^gamma."""

    step: int
    gamma: float


def gamma_of(sigma_rel: float) -> float:
    """Solve sigma_rel^2 = (g + 1) / ((g + 2)^2 (g + 3)), which falls as g grows, by bisection."""
    low, high = 0.0, 1 / sigma_rel
    for _ in range(200):
        g = (low + high) / 2
        low, high = (g, high) if (g + 1) / (g + 3) > (sigma_rel * (g + 2)) ** 2 else (low, g)
    return low


def _inner_product(one: Profile, other: Profile) -> float:
    """The integral of the product of two profiles, each of which has the area 1."""
    early, late = sorted((one, other))
    overlap: float = (early.step / late.step) ** late.gamma / late.step
    return (one.gamma + 1) * (other.gamma + 1) * overlap / (one.gamma + other.gamma + 1)


def fit(stored: Sequence[Profile], wanted: Profile) -> tuple[list[float], float]:
    """The least-squares coefficients (algorithm 3), and how far their profile is from the one wanted."""
    import numpy as np

    gram = np.array([[_inner_product(one, other) for other in stored] for one in stored])
    overlaps = np.array([_inner_product(one, wanted) for one in stored])
    coefficients = np.linalg.lstsq(gram, overlaps, rcond=None)[0]
    explained = float(coefficients @ overlaps) / _inner_product(wanted, wanted)
    return coefficients.tolist(), math.sqrt(max(0.0, 1 - explained))
