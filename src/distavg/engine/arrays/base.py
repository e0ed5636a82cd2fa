"""The few array operations that the sum is written in."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

Array = Any  # A flat np.ndarray or torch.Tensor.


class Arrays(Protocol):
    """Every thread has scratch space of its own, enough for one piece. All versions round alike."""

    def staging(self, number: int) -> memoryview:
        """Host memory to read a piece into. Each is made when it is first asked for."""

    def host(self, size: int) -> memoryview:
        """Page-aligned memory to read into."""

    def memory(self, size: int) -> Array:
        """Bytes on the device."""

    def view(self, memory: Array, start: int, count: int, dtype: str) -> Array: ...

    def scratch(self, use: str, count: int, dtype: str) -> Array:
        """This thread's space on the device for one `use`. That of "term" lasts until the next `add`."""

    def widen(self, data: memoryview, dtype: str, wide: str, out: Array | None = None) -> Array:
        """The numbers on the device: in `out`, or else valid until this thread's next call."""

    def add(self, total: Array, values: Array, weight: float, is_first: bool) -> None: ...

    def divide(self, total: Array, divisor: float) -> None: ...

    def narrow(self, values: Array, out: memoryview, dtype: str) -> None:
        """Round to nearest, into host memory."""

    def extremes(self, values: Array) -> tuple[float, float]:
        """The least and the greatest, or NaN."""

    def to_numpy(self, values: Array) -> Array: ...

    def piece(self) -> AbstractContextManager[None]:
        """Surrounds a thread's work on one piece, which is complete on leaving."""

    def session(self) -> AbstractContextManager[None]:
        """Surrounds the whole run."""
