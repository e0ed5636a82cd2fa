"""A sum whose rounding error does not grow with the number of its terms."""

from distavg.engine.arrays.base import Array, Arrays

BLOCK = 32  # The most terms that are added plainly. Their error stays under 1e-6 of a float32 sum.


class Accumulator:
    """The first block of terms goes straight into `total`, and each later one into `block`.

    When a block is full it is added to the total, and keeps what that addition rounded away (Kahan's
    compensation, once a block). So `block` is needed only for more than `BLOCK` terms.
    """

    def __init__(self, arrays: Arrays, total: Array, block: Array | None, dtype: str) -> None:
        self._arrays, self._total, self._block, self._dtype = arrays, total, block, dtype
        self._count = 0

    def place_for(self, weight: float) -> Array | None:
        """A first term that needs no scaling can be put straight into the total, which saves a pass."""
        return self._total if self._count == 0 and weight == 1 else None

    def add(self, values: Array, weight: float) -> None:
        if self._count >= 2 * BLOCK and self._count % BLOCK == 0:
            self._fold()
        target = self._total if self._count < BLOCK else self._block
        if values is not target:
            self._arrays.add(target, values, weight, is_first=self._count in (0, BLOCK))
        self._count += 1

    def _fold(self) -> None:
        gained = self._arrays.scratch("term", len(self._total), self._dtype)
        gained[...] = self._total
        self._total += self._block
        gained -= self._total  # Negated.
        self._block += gained

    def finish(self) -> None:
        if self._count > BLOCK:
            self._total += self._block
        elif not self._count:
            self._total[...] = -0.0  # To add it changes nothing, not even another zero's sign.
