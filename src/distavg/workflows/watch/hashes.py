"""Hashes by which a checkpoint's weights are known under another name, also once it is gone."""

import contextlib
import hashlib

from zlib_ng.zlib_ng import crc32

from distavg import storage
from distavg.discovery.catalog import Index
from distavg.discovery.sections import main_section
from distavg.formats.blocks import Block, Stored, span
from distavg.formats.checkpoint import Extents
from distavg.formats.dtypes import SIZES

_MOST_SAMPLES, _SAMPLE_BYTES = 512, 64
Crcs = dict[str, int]  # By section, the main one first.


def crcs_of(index: Index) -> Crcs:
    """It reads all the weights."""
    return {
        section: _crc(index, section) for section in dict.fromkeys([_main(index), *index.schema.sections])
    }


def agree(ours: Crcs, theirs: Crcs) -> bool:
    """In the sections of one name, or else in the main ones."""
    if common := ours.keys() & theirs.keys():
        return all(ours[section] == theirs[section] for section in common)
    return next(iter(ours.values())) == next(iter(theirs.values()))


def _main(index: Index) -> str:
    main = main_section(index.schema.sections)
    return min(index.schema.sections) if main is None else main


def _tensors(index: Index, section: str) -> list[Stored]:
    by_name = sorted(index.schema.sections[section].items())
    return [stored for _, stored in by_name if 0 not in stored.shape]


def _bytes_of(block: Block, dtype: str, extents: Extents) -> range:
    start = extents.start[block.extent] + block.offset
    return range(start, start + span(block.shape, block.strides) * SIZES[dtype])


def _crc(index: Index, section: str) -> int:
    extents, crc = index.extents, 0
    for stored in _tensors(index, section):
        for block in stored.blocks:
            file = extents.files[extents.file[block.extent]]
            for chunk in storage.chunks(file, _bytes_of(block, stored.dtype, extents)):
                crc = crc32(chunk, crc)
    return crc


def sample_digest(index: Index) -> str:
    """Of some bytes from the middle of each tensor of the main section."""
    tensors, extents = _tensors(index, _main(index)), index.extents
    tensors = tensors[:: len(tensors) // _MOST_SAMPLES + 1]
    with contextlib.ExitStack() as stack:
        readers = {
            number: stack.enter_context(contextlib.closing(storage.reader(extents.files[number])))
            for number in {extents.file[stored.blocks[0].extent] for stored in tensors}
        }

        def sample(stored: Stored) -> bytes:
            block = stored.blocks[0]
            stored_at = _bytes_of(block, stored.dtype, extents)
            middle = stored_at[max(len(stored_at) - _SAMPLE_BYTES, 0) // 2 :][:_SAMPLE_BYTES]
            return readers[extents.file[block.extent]].read(middle.start, len(middle))

        samples = storage.each(sample, tensors, extents.files[0].path)
    return hashlib.sha256(b"".join(samples)).hexdigest()[:16]
