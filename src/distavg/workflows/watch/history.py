"""The checkpoints that a running average has counted, and how each is known again."""

from distavg import storage
from distavg.discovery.candidates import Candidate
from distavg.discovery.catalog import Catalog
from distavg.discovery.listings import Listings
from distavg.frameworks.base import TrainingInfo
from distavg.storage import File, paths
from distavg.workflows.watch import hashes, leads
from distavg.workflows.watch.readiness import Readiness, versions_of
from distavg.workflows.watch.state import Counted, State, stored_path


class History:
    """Each counted checkpoint as a candidate, though its files may be long gone."""

    def __init__(self, state: State) -> None:
        self.entries = {_as_candidate(entry): entry for entry in state.counted}
        for candidate in self.entries:
            leads.correct(candidate, state.leads)
        self._by_path = {entry.path: candidate for candidate, entry in self.entries.items()}
        self.present: set[Candidate] = set()  # Those that were found in the run, unchanged.
        self._crcs: dict[Candidate, hashes.Crcs] = {}
        self._samples: dict[Candidate, str] = {}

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
        self.entries[counted] = entry._replace(crcs=self.entries[counted].crcs)
        self.present.add(counted)

    def have_equal_weights(self, one: Candidate, other: Candidate, catalog: Catalog) -> bool:
        """Samples alone decide only for a counted one that is gone, and has left no CRCs."""
        if self.samples(one, catalog) != self.samples(other, catalog):
            return False
        ours, theirs = self.crcs(one, catalog), self.crcs(other, catalog)
        return not (ours and theirs) or hashes.agree(ours, theirs)

    def samples(self, checkpoint: Candidate, catalog: Catalog) -> str:
        if checkpoint in self.entries:
            return self.entries[checkpoint].weights
        if checkpoint not in self._samples:
            self._samples[checkpoint] = hashes.sample_digest(catalog.index(checkpoint.file))
        return self._samples[checkpoint]

    def crcs(self, checkpoint: Candidate, catalog: Catalog) -> hashes.Crcs:
        entry = self.entries.get(checkpoint)
        if entry and (entry.crcs or checkpoint not in self.present):
            return entry.crcs
        if checkpoint not in self._crcs:
            self._crcs[checkpoint] = hashes.crcs_of(catalog.index(checkpoint.file))
        return self._crcs[checkpoint]


def _as_candidate(entry: Counted) -> Candidate:
    candidate = Candidate.named(File(entry.path, entry.size, entry.version, 0))
    candidate.info = TrainingInfo(entry.step, entry.epoch, tuple(entry.time))
    candidate.states_position = entry.states_position
    return candidate


def describe(checkpoint: Candidate, readiness: Readiness, samples: str) -> Counted:
    """What the state is to say of it, but for the CRCs, which take a read of its weights."""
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
        weights=samples,
        crcs={},
    )
