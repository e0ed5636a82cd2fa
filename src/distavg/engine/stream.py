"""One rank's part in the sum, from its open files to its account of them."""

import contextlib
import threading
from collections.abc import Sequence
from typing import NamedTuple

from distavg import storage
from distavg.engine import arrays, sample
from distavg.engine.buckets import buckets, tuning_for
from distavg.engine.pipeline import Pipeline
from distavg.engine.reading import read_piece
from distavg.engine.sources import Source
from distavg.engine.summing import Summer
from distavg.engine.team import Team
from distavg.errors import listing, redact
from distavg.formats.dtypes import SIZES
from distavg.formats.script import Sink
from distavg.planning.catalog import Catalog
from distavg.planning.plan import Work
from distavg.planning.selection import Selection
from distavg.report import Rank
from distavg.storage import paths


class Outcome(NamedTuple):
    ranks: list[Rank]
    notices: list[str]


class _Sources(contextlib.AbstractContextManager["_Sources"]):
    """Opened when first needed. Rank 0 needs another rank's only to trace a value that is not finite."""

    def __init__(self, selection: Selection, work: Work, catalog: Catalog) -> None:
        self._selection, self._work, self._catalog = selection, work, catalog
        self.opened: dict[int, Source] = {}
        self._lock = threading.Lock()

    def __call__(self, number: int) -> Source:
        if number not in self.opened:
            with self._lock:
                file = self._selection.sources[number].file
                source = Source(file.path, self._catalog.index(file).records, self._work.layout_of[number])
                self.opened.setdefault(number, source)
        return self.opened[number]

    def __exit__(self, *_: object) -> None:
        for source in list(self.opened.values()):
            source.close()


def stream(selection: Selection, work: Work, sinks: Sequence[Sink], catalog: Catalog, team: Team) -> Outcome:
    """Fill the sinks, and check that no input changed meanwhile. Only rank 0 gets the whole outcome."""
    names = [redact(source.file.path) for source in selection.sources]
    mine = selection.slices(team.size)[team.rank]
    is_remote = any(map(paths.is_url, names))
    tuning = tuning_for(team.device != "cpu", is_remote, team.backend != "none", team.ranks_here)
    library = arrays.choose(work.tasks, team.device, tuning.most_numbers, tuning.piece_bytes)
    sampler = sample.Sampler(work.tasks)
    with _Sources(selection, work, catalog) as source, library.session():
        summer = Summer(library, source, mine, sampler, team.meter, tuning.ahead)
        with Pipeline(team, summer, library, sinks, tuning) as pipeline:
            pipeline.run(buckets(work.tasks, tuning))
        own = [source(number) for number in mine]
        team.call(lambda: storage.each(Source.check_unchanged, own, names[0]))
    read, verified = sum(each.bytes_read for each in own), sum(each.bytes_verified for each in own)
    account = Rank(team.rank, team.device, [names[number] for number in mine], read, verified)
    gathered = team.gather((account, sampler.samples))
    samples = {number: taken for _, theirs in gathered for number, taken in theirs.items()}
    newest = max(samples, default=0)
    notices = sample.notices(sample.distances(samples, newest), names, newest) if sampler.is_telling else []
    if summer.differing:
        differing = listing(map(repr, summer.differing))
        notices.append(
            f"These integer tensors differ between the checkpoints; the reference's are kept: {differing}."
        )
    return Outcome([account for account, _ in gathered], notices)


def sample_only(selection: Selection, work: Work, catalog: Catalog) -> sample.Sampler:
    """Read the sample that an average would take in passing, and nothing else."""
    sampler = sample.Sampler(work.tasks)
    pieces = sampler.pieces()
    sampled = [piece.parts[0].task._replace(count=piece.count) for piece in pieces]
    library = arrays.choose(sampled, "cpu", 4096, 32768)
    with _Sources(selection, work, catalog) as source, library.piece():
        for piece in pieces:
            numbers = list(piece.recipe.rows[0].coefficients)
            buffer = library.staging[: piece.count * SIZES[piece.recipe.read]]
            reads = read_piece(piece, ((source(number), buffer) for number in numbers), library, 16)
            for number, _ in zip(numbers, reads, strict=True):
                sampler.take(number, piece.parts[0].task.name, buffer, piece, library)
    return sampler
