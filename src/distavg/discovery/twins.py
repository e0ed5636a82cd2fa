"""Count once what a run has twice: links to one file, and files that are named for one step."""

from zlib_ng.zlib_ng import crc32

from distavg import storage
from distavg.discovery import names
from distavg.discovery.candidates import Candidate, Found, TrainingInfo
from distavg.discovery.catalog import Catalog, Index
from distavg.errors import InputError
from distavg.formats.blocks import Block, span
from distavg.formats.checkpoint import Extents
from distavg.formats.dtypes import SIZES
from distavg.report import PassedOver
from distavg.storage import paths

_CHUNK_BYTES = 16 << 20


def count_once(found: Found, catalog: Catalog) -> None:
    first: dict[object, Candidate] = {}
    named = {candidate: names.info_from_name(candidate.file) for candidate in found.candidates}
    is_run = len({info.step for info in named.values()}) > 1  # Otherwise it may be a soup of one step.
    for candidate, info in named.items():
        path = candidate.file.path
        twin = first.setdefault(storage.identity(path), candidate)
        if twin is candidate:
            has_step = is_run and info.step is not None
            key = (
                (paths.parent(path), info.step, info.epoch) if has_step else (names.without_copy_mark(path),)
            )
            twin = first.setdefault(key, candidate)
        if twin is candidate or twin.problem or candidate.problem:
            continue
        if _checksums(catalog.index(twin.file)) == _checksums(catalog.index(candidate.file)):
            found.candidates.remove(candidate)
            found.passed_over.append(PassedOver(path, f"the same as {paths.name(twin.file.path)}"))
        elif twin.info.step == candidate.info.step and info != TrainingInfo():
            twin.problem = candidate.problem = InputError(
                f"{twin.file.path} and {path} are named for one step, but their weights differ. "
                "Do they come from two runs? List the checkpoints that you want."
            )


def _checksums(index: Index) -> dict[tuple[str, str], list[int]]:
    """Each tensor's shape, and a CRC for each of its blocks."""
    return {
        (section, name): [
            *stored.shape,
            *(_crc(block, stored.dtype, index.extents) for block in stored.blocks),
        ]
        for section, tensors in index.schema.sections.items()
        for name, stored in tensors.items()
    }


def _crc(block: Block, dtype: str, extents: Extents) -> int:
    """The block is read only if the file has none for it."""
    size, crc = span(block.shape, block.strides) * SIZES[dtype], 0
    if size == extents.size[block.extent] and extents.crc[block.extent]:
        return extents.crc[block.extent]
    for done in range(0, size, _CHUNK_BYTES):
        crc = crc32(extents.read(block.extent, block.offset + done, min(_CHUNK_BYTES, size - done)), crc)
    return crc
