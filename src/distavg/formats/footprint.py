"""Keep the memory that headers take in proportion to their size.

A value of two bytes in a file can be hundreds in Python. So a large header's values are counted before it is
parsed, and large headers are parsed one at a time.
"""

import contextlib
import gc
import threading
from collections import Counter
from collections.abc import Iterator

from distavg import limits
from distavg.errors import FormatError
from distavg.formats.pickles import opcodes

_SMALL_BYTES = 1 << 20  # Whatever a header of this size holds, it fits.
_TENSOR_BYTES = 160  # Of a header, for a tensor and its name.
_TENSOR_MEMORY = 6_000  # Tensors have a limit of their own, and so are granted this much each.
_COLLECT_BYTES = 16 << 20

# The bytes of memory that a pickle's opcodes lead to, by the time that the output's pickle is made.
_ATOMS, _NUMBERS, _TEXTS = b"NK\x88\x89)hjg", b"GJMFIL\x8a\x8b", b"XUTCBSV\x8c\x8d\x8e\x96"
_SEQUENCES, _TABLES, _CALLS, _MEMOS = b"]lt\x85\x86\x87", b"}d\x8f\x91", b"Roi\x81\x92", b"qrp\x94"
_COSTS = {_ATOMS: 9, _NUMBERS: 41, _TEXTS: 70, _SEQUENCES: 90, _TABLES: 200, _CALLS: 240, _MEMOS: 16}
_VALUES = _ATOMS + _NUMBERS + _TEXTS + _SEQUENCES + _TABLES + _CALLS
_TABLE_BATCHES, _TENSOR = b"u\x90", b"Q"
_ENTRY_MEMORY = 90

_large = threading.Lock()
_thread = threading.local()
_uncollected = 0


def check_pickle(data: bytes, path: str, storages: int = 0) -> None:
    if len(data) - storages * _TENSOR_BYTES < _SMALL_BYTES:
        return
    for tally in opcodes.tallies(data):
        values, tensors = _total(tally, _VALUES), _total(tally, _TENSOR)
        check_tensor_count(path, tensors)
        check_value_count(path, values - 20 * tensors)
        memory = sum(cost * _total(tally, kinds) for kinds, cost in _COSTS.items())
        # Each batch adds up to 1,000 entries to a dict or a set. The smallest has room for five.
        batches = _total(tally, _TABLE_BATCHES)
        memory += min(1000 * batches, max(0, values // 2 - 5 * batches)) * _ENTRY_MEMORY
        _check_memory(path, memory, len(data), tensors)


def _total(tally: Counter[int], kinds: bytes) -> int:
    return sum(tally[opcode] for opcode in kinds)


def check_json(data: bytes, path: str, tensors: int = 0) -> None:
    if len(data) - tensors * _TENSOR_BYTES >= _SMALL_BYTES:
        costs = {b"{": 190, b"[": 90, b",": 42, b'"': 15}
        _check_memory(path, sum(cost * data.count(mark) for mark, cost in costs.items()), len(data), tensors)


def _check_memory(path: str, memory: int, size: int, tensors: int) -> None:
    allowed = min(limits.VALUE_MEMORY + limits.VALUE_MEMORY_A_BYTE * size, limits.MOST_VALUE_MEMORY)
    if memory - tensors * _TENSOR_MEMORY > allowed:
        raise FormatError(
            f"{path} holds so many small values, such as a long log, that they would take over the limit of "
            f"{allowed / 1e6:,.0f} MB of memory. Save it without them, or with them in a tensor or an array."
        )


def check_tensor_count(path: str, count: int) -> None:
    if count > limits.TENSORS:
        raise FormatError(f"{path} has more than the limit of {limits.TENSORS:,} tensors.")


def check_value_count(path: str, count: int) -> None:
    if count > limits.VALUES:
        raise FormatError(f"{path} unfolds to more than the limit of {limits.VALUES:,} values.")


@contextlib.contextmanager
def one_checkpoint() -> Iterator[None]:
    """Surrounds a thread's work on one checkpoint's headers. If they are large, other large ones wait."""
    _thread.has_turn = False
    try:
        yield
    finally:
        if _thread.has_turn:
            _large.release()
        del _thread.has_turn


def before_reading(size: int) -> None:
    """Announce a header of `size` bytes."""
    global _uncollected
    if size < _SMALL_BYTES:
        return
    if getattr(_thread, "has_turn", None) is False:
        _thread.has_turn = _large.acquire()
    if _uncollected > _COLLECT_BYTES:  # An earlier tree that has a cycle is freed by nothing else.
        gc.collect()
        _uncollected = 0
    _uncollected += size
