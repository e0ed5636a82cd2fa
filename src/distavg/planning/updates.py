"""Tensors that are computed from LoRA factors, as data. `engine/products.py` computes them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from distavg.formats.blocks import Shape, Stored, byte_size


class Scale(NamedTuple):
    """`value`. Or, where the file has a tensor for it, that `alpha` divided by `rank`."""

    value: float = 1.0
    alpha: Stored | None = None
    rank: int = 1


class Factors(NamedTuple):
    """One input's update of one tensor: scale · up · down."""

    up: Stored
    down: Stored | None  # None: `up` is a bias, and the update by itself.
    scale: Scale

    @property
    def rank(self) -> int:
        return self.down.shape[0] if self.down else 1

    @property
    def shape(self) -> tuple[int, int]:
        """Of the update, as a matrix."""
        return self.up.shape[0], math.prod(self.down.shape[1:]) if self.down else 1

    @property
    def size(self) -> int:
        return sum(byte_size(stored) for stored in (self.up, self.down, self.scale.alpha) if stored)


@dataclass(frozen=True, eq=False)
class Update:
    """The weighted sum of the inputs' updates of one tensor."""

    name: str
    factors: dict[int, Factors]  # By source. One that is not here has no update.
    rank: int | None = None  # If it is to have no more than that.
    averages_factors: bool = False  # Whether it is the product of the factors' means instead.

    @property
    def shape(self) -> tuple[int, int]:
        return next(iter(self.factors.values())).shape

    def stacked_rank(self, sources: Iterable[int]) -> int:
        return sum(self.factors[source].rank for source in sources if source in self.factors)

    def is_stacked(self, sources: Iterable[int]) -> bool:
        """Whether it is these sources' factors side by side, so that ranks can each bring their own."""
        return not self.averages_factors and (self.rank is None or self.rank >= self.stacked_rank(sources))

    def loses(self, sources: Iterable[int]) -> bool:
        return self.rank is not None and self.rank < min(self.stacked_rank(sources), *self.shape)


class Computed(NamedTuple):
    """A tensor of an output, or what is added to one."""

    update: Update
    part: Literal["up", "down", "product", "transposed product"]
    shape: Shape
    scale: Scale = Scale()  # By which the output's loader will multiply. Its alpha lies in the reference.
    reference: int = 0


class Approximation(NamedTuple):
    """The updates of an output that cannot all be exact. How much they lose, only the weights show."""

    updates: list[Update]
    rank: int  # The greatest that is written.
    why: str | None  # If the user has not asked for that rank: why it is kept.
