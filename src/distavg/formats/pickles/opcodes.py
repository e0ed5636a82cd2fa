"""A pickle's opcodes, found without unpickling it."""

import pickle
import re
from collections import Counter
from collections.abc import Iterator

_TEXT_SIZES = range(1, 24)  # A longer text ends a run of short opcodes.
_SHORT = b"|".join(
    [
        rb"[qhK\x80\x82].|[()*\x85-\x89RQtNu}\]abeodls012\x81\x8f-\x94\x97\x98]|r...\x00|[G\x95].{8}",
        rb"[Jj\x84]....|[M\x83]..",
        rb"X(?:%b)" % b"|".join(rb"\x%02x\0\0\0.{%d}" % (size, size) for size in _TEXT_SIZES),
        rb"\x8c(?:%b)" % b"|".join(rb"\x%02x.{%d}" % (size, size) for size in _TEXT_SIZES),
        rb"[ci][^\n]*\n[^\n]*\n|[FILPSVg][^\n]*\n|p\d{1,7}\n",
    ]
)
_RUN = re.compile(rb"(?:%b){0,4096}" % _SHORT, re.DOTALL)
_SAMPLED_BYTES = 4096  # Of a run that is longer, only the first eighth is counted.
_LENGTH_BYTES = dict.fromkeys(b"UC\x8c\x8a", 1) | dict.fromkeys(b"TXB\x8b", 4)
_LENGTH_BYTES |= dict.fromkeys(b"\x8d\x8e\x96", 8)


def stretches(data: bytes, start: int = 0) -> Iterator[tuple[int, int, int]]:
    """Cut the pickle that begins at `start` into (start, middle, end), or raise EOFError or ValueError.

    Short opcodes go up to the middle. The rest, if any, is one opcode that states its length, or the last.
    """
    while True:
        middle = end = _RUN.match(data, start).end()  # type: ignore[union-attr]
        if middle >= len(data):
            raise EOFError("its pickle is cut short")
        if width := _LENGTH_BYTES.get(data[middle]):
            end += 1 + width + int.from_bytes(data[middle + 1 : middle + 1 + width], "little")
        elif data[middle] == pickle.STOP[0]:
            yield start, middle, middle + 1
            return
        elif middle == start:
            raise (EOFError if len(data) - middle < 1024 else ValueError)("its pickle is not valid")
        yield start, middle, end
        start = min(end, len(data))


def end_of_pickle(data: bytes, start: int = 0) -> int:
    return max(end for _, _, end in stretches(data, start))


def tallies(data: bytes) -> Iterator[Counter[int]]:
    """About how often each opcode occurs: so far after each megabyte, and last in all of the pickle."""
    each = re.compile(rb"(?=(.))(?:%b)" % _SHORT, re.DOTALL)
    tally: Counter[int] = Counter()
    whole: list[bytes] = []
    eighths: list[bytes] = []
    reported = 0
    for start, middle, end in stretches(data):
        if middle - start < _SAMPLED_BYTES:
            whole += each.findall(data, start, middle)
        else:
            eighths += each.findall(data, start, start + (middle - start) // 8)
        if end > middle:
            whole.append(data[middle : middle + 1])
        if end - reported > 1 << 20 or data[middle:end] == pickle.STOP:
            for opcodes, factor in ((b"".join(whole), 1), (b"".join(eighths), 8)):
                tally.update({opcode: factor * opcodes.count(opcode) for opcode in set(opcodes)})
            whole, eighths, reported = [], [], end
            yield tally
