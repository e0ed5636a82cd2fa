"""The checkpoints that a running average has counted, and how each is known again."""

import contextlib
import hashlib

from zlib_ng.zlib_ng import crc32

from distavg import storage
from distavg.discovery.candidates import Candidate
from distavg.discovery.catalog import Index
from distavg.discovery.listings import Listings
from distavg.discovery.sections import main_section
from distavg.formats.blocks import Block, Stored, span
from distavg.formats.checkpoint import Extents
from distavg.formats.dtypes import SIZES
from distavg.frameworks.base import TrainingInfo
from distavg.storage import File, paths
from distavg.workflows.watch.readiness import Readiness, versions_of
from distavg.workflows.watch.state import Counted, stored_path

_MOST_SAMPLES, _SAMPLE_BYTES = 512, 64


class History:
    """Each counted checkpoint as a candidate, though its files may be long gone."""

    def __init__(self, counted: list[Counted]) -> None:
        self.entries = {_as_candidate(entry): entry for entry in counted}
        self._by_path = {entry.path: candidate for candidate, entry in self.entries.items()}
        self.present: set[Candidate] = set()  # Those that were found in the run, unchanged.

    def recall(self, file: File) -> Candidate | None:
        """For the catalog, which then reads nothing of it."""
        if (candidate := self._by_path.get(stored_path(file.path))) is None:
            return None
        entry = self.entries[candidate]
        if len(self.entries) == 1 and len(versions_of(file, Listings())) > entry.files:
            self.entries.clear()  # Nothing told what the first folder was to hold. So it is counted anew.
            self._by_path.clear()
            return None
        largest = storage.look(paths.join(file.path, entry.member)) if entry.member else file
        if largest is None or (largest.size, largest.version) != (entry.size, entry.version):
            return None
        candidate.file, candidate.run = file, Candidate.run_of(file, candidate.name)
        self.present.add(candidate)
        return candidate

    def has_path(self, checkpoint: Candidate) -> bool:
        return stored_path(checkpoint.file.path) in self._by_path

    def has_lost_files(self, checkpoint: File, readiness: Readiness) -> bool:
        """Whether it is a counted one that is being deleted, or written again."""
        counted = self._by_path.get(stored_path(checkpoint.path))
        return counted in self.entries and len(readiness.versions(checkpoint)) < self.entries[counted].files

    def newest_intact(self, readiness: Readiness) -> Candidate | None:
        """The newest that is still there, with all its files."""
        there = (counted for counted in reversed(self.entries) if counted in self.present)
        return next((counted for counted in there if not self.has_lost_files(counted.file, readiness)), None)

    def replace(self, counted: Candidate, twin: Candidate, entry: Counted) -> None:
        """It has been renamed, copied or written again."""
        counted.file, counted.info = twin.file, twin.info
        self.entries[counted] = entry
        self.present.add(counted)


def _as_candidate(entry: Counted) -> Candidate:
    candidate = Candidate.named(File(entry.path, entry.size, entry.version, 0))
    candidate.info = TrainingInfo(entry.step, entry.epoch, tuple(entry.time))
    candidate.states_position = entry.states_position
    return candidate


def describe(checkpoint: Candidate, readiness: Readiness, by_step: bool) -> Counted:
    """What the state is to say of it. Unless it is known `by_step`, that takes a read of its weights."""
    file, index = checkpoint.file, readiness.catalog.index(checkpoint.file)
    weight_files = [member.on_storage for member in index.extents.files] if file.is_folder else [file]
    largest = max(weight_files, key=lambda member: member.size)
    member = paths.flat(largest.path)[len(paths.flat(file.path)) :].lstrip("/")
    step, epoch, time = checkpoint.own_position
    return Counted(
        path=stored_path(file.path),
        step=step,
        epoch=epoch,
        time=list(time),
        states_position=checkpoint.states_position,
        member=member,
        size=largest.size,
        version=largest.version,
        files=len(readiness.versions(file)),
        weights=_sample_digest(index),
        crc=None if by_step and checkpoint.moment else _crc(index),
    )


def _main_tensors(index: Index) -> list[Stored]:
    sections = index.schema.sections
    main = main_section(sections)
    by_name = sorted(sections[min(sections) if main is None else main].items())
    return [stored for _, stored in by_name if 0 not in stored.shape]


def _bytes_of(block: Block, dtype: str, extents: Extents) -> range:
    start = extents.start[block.extent] + block.offset
    return range(start, start + span(block.shape, block.strides) * SIZES[dtype])


def _crc(index: Index) -> int:
    extents, crc = index.extents, 0
    for stored in _main_tensors(index):
        for block in stored.blocks:
            file = extents.files[extents.file[block.extent]]
            for chunk in storage.chunks(file, _bytes_of(block, stored.dtype, extents)):
                crc = crc32(chunk, crc)
    return crc


def _sample_digest(index: Index) -> str:
    """Of some bytes from the middle of each tensor."""
    tensors, extents = _main_tensors(index), index.extents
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
