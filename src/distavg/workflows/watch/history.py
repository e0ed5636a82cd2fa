"""The checkpoints that a running average has counted, and how each is known again."""

import contextlib
import hashlib

from distavg import storage
from distavg.discovery.candidates import Candidate
from distavg.discovery.catalog import Index
from distavg.discovery.listings import Listings
from distavg.discovery.sections import main_section
from distavg.formats.blocks import Stored, span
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

    def replace(self, counted: Candidate, twin: Candidate, entry: Counted) -> None:
        """It has been renamed, copied or written again."""
        counted.file = twin.file
        self.entries[counted] = entry
        self.present.add(counted)


def _as_candidate(entry: Counted) -> Candidate:
    candidate = Candidate.named(File(entry.path, entry.size, entry.version, 0))
    candidate.info = TrainingInfo(entry.step, entry.epoch, tuple(entry.time))
    candidate.states_position = entry.states_position
    return candidate


def describe(checkpoint: Candidate, readiness: Readiness) -> Counted:
    """What the state is to say of it."""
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
    )


def _sample_digest(index: Index) -> str:
    """Of some bytes from the middle of each tensor of the main section."""
    sections, extents = index.schema.sections, index.extents
    main = main_section(sections)
    tensors = [stored for _, stored in sorted(sections[min(sections) if main is None else main].items())]
    tensors = [stored for stored in tensors[:: len(tensors) // _MOST_SAMPLES + 1] if 0 not in stored.shape]
    with contextlib.ExitStack() as stack:
        readers = {
            number: stack.enter_context(contextlib.closing(storage.reader(extents.files[number])))
            for number in {extents.file[stored.blocks[0].extent] for stored in tensors}
        }

        def sample(stored: Stored) -> bytes:
            block = stored.blocks[0]
            size = span(block.shape, block.strides) * SIZES[stored.dtype]
            count = min(size, _SAMPLE_BYTES)
            start = extents.start[block.extent] + block.offset + (size - count) // 2
            return readers[extents.file[block.extent]].read(start, count) if count else b""

        samples = storage.each(sample, tensors, extents.files[0].path)
    return hashlib.sha256(b"".join(samples)).hexdigest()[:16]
