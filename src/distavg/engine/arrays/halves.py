"""bfloat16 and float16 to float32 and back, in whole-array integer operations.

NumPy has no bfloat16, and converts float16 one number at a time. These are exact, and round to nearest
even as torch does. They spare the most common jobs an import of torch, which takes longer than they do.
"""

from typing import Any

import numpy as np

_REBIAS = np.float32(2.0**112)  # Between the exponents of float16 and float32.
_LEAST_NORMAL = 0x38800000  # float16's, as float32 bits.


class Halves:
    """Works in three arrays of bytes, each with room for one more float32 than it will be given."""

    def __init__(self, wide: Any, first: Any, second: Any) -> None:
        # Writing 16 bits as a uint32, two bytes further on, fills the upper half of one float32 and clears
        # the lower half of the next, in a single pass.
        self._upper = wide[2:-2].view(np.uint32)
        self._bits = wide.view(np.uint32)
        self._spare = first.view(np.uint32), second.view(np.uint32)
        self._results = first[2:-2].view(np.uint32)  # Likewise, cut to 16 bits these are the upper halves.
        tiny = np.array([1], np.uint32).view(np.float32)
        self._has_subnormals = bool(tiny * _REBIAS)  # A library may have told this thread to flush them.

    def widen(self, halves: Any, dtype: str) -> Any:
        """From the numbers' bits, as uint16."""
        bits = self._bits[: len(halves)]
        values = bits.view(np.float32)
        bits[0] = 0
        if dtype == "float16" and not (self._has_subnormals and _are_finite(halves)):
            values[...] = halves.view(np.float16)
            return values
        self._upper[: len(halves)] = halves
        if dtype == "float16":
            signed = bits.view(np.int32)
            signed >>= 3
            bits &= 0x8FFFFFFF
            values *= _REBIAS
        return values

    def narrow(self, values: Any, out: Any, dtype: str) -> None:
        """From float32, to the bits as uint16. A NaN must be the usual one, or its payload could carry."""
        bits, result = values.view(np.uint32), self._spare[0][: len(values)]
        if dtype == "bfloat16":
            np.right_shift(bits, 16, out=result)
            result &= 1  # Ties go to even.
            result += 0x7FFF
            result += bits
            out[...] = self._results[: len(values)]
            return
        np.bitwise_and(bits, 0x7FFFFFFF, out=result)
        if result.max() >= 0x47800000 or not self._has_subnormals:  # 65536, or not finite.
            out.view(np.float16)[...] = values
            return
        # Adding 2^13 times a number's leading bit and taking it away again leaves it rounded to 11 bits.
        other = np.bitwise_and(result, 0x7F800000, out=self._spare[1][: len(values)])
        other.clip(_LEAST_NORMAL, 0x7F800000, out=other)
        other += 13 << 23
        magnitude = result.view(np.float32)
        magnitude += other.view(np.float32)
        magnitude -= other.view(np.float32)
        magnitude *= 1 / _REBIAS
        result <<= 3
        result |= np.bitwise_and(bits, 0x80000000, out=other)
        out[...] = self._results[: len(values)]


def _are_finite(float16_bits: Any) -> bool:
    return bool(float16_bits.view(np.int16).max() < 0x7C00 and float16_bits.max() < 0xFC00)
