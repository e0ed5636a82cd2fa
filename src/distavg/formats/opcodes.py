"""A pickle's opcodes, found without unpickling it."""

import pickle
import re
from collections.abc import Iterator

_SHORT = (
    rb"[qhK\x80\x82].|[()*\x85-\x89RQtNu}\]abeodls012\x81\x8f-\x94\x97\x98]|r...\x00|[G\x95].{8}|[Jj\x84]....|[M\x83].."
    rb"|X(?:\x01\x00\x00\x00.|\x02\x00\x00\x00..|\x03\x00\x00\x00...)"
    rb"|[ci][^\n]*\n[^\n]*\n|[FILPSVg][^\n]*\n|p\d{1,7}\n"
)
_RUN = re.compile(rb"(?:%b){0,4096}" % _SHORT, re.DOTALL)
_EACH = re.compile(rb"(?=(.))(?:%b)" % _SHORT, re.DOTALL)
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


def in_batches(data: bytes) -> Iterator[bytes]:
    """The opcodes without their arguments, many thousands at a time."""
    batch: list[bytes] = []
    for start, middle, end in stretches(data):
        batch += _EACH.findall(data, start, middle)
        if end > middle:
            batch.append(data[middle : middle + 1])
        if len(batch) > 50_000:
            yield b"".join(batch)
            batch = []
    yield b"".join(batch)
