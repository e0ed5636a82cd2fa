"""One rank's share of the sum, from its open files to its account of them. The engine starts here."""

from collections.abc import Sequence
from typing import NamedTuple

from distavg import storage
from distavg.engine import arrays, sample
from distavg.engine.buckets import buckets, tuning_for
from distavg.engine.pipeline import Pipeline
from distavg.engine.source_reader import SourceReader, SourceReaders
from distavg.engine.summing import Summer
from distavg.errors import listing, redact
from distavg.planning.tasks import Task
from distavg.ranks.communicator import Communicator
from distavg.report import Rank
from distavg.sinks.base import Sink
from distavg.storage import paths


class Outcome(NamedTuple):
    ranks: list[Rank]
    notices: list[str]


def stream(
    tasks: Sequence[Task], readers: SourceReaders, mine: list[int], sinks: Sequence[Sink], comm: Communicator
) -> Outcome:
    """Sum the sources in `mine`, fill the sinks, and check that no input changed meanwhile.

    Only rank 0 has sinks, and only it gets the whole outcome.
    """
    names = [redact(path) for path in readers.paths]
    tuning = tuning_for(
        comm.device != "cpu", any(map(paths.is_url, names)), comm.backend != "none", comm.ranks_here
    )
    backend = arrays.choose(tasks, comm.device, tuning.most_numbers, tuning.piece_bytes)
    sampler = sample.Sampler(tasks)
    with readers, backend.session():
        summer = Summer(backend, readers.get, mine, sampler, comm.meter, tuning.ahead)
        with Pipeline(comm, summer, backend, sinks, tuning) as pipeline:
            pipeline.run(buckets(tasks, tuning))
        own = [readers.get(source) for source in mine]
        comm.on_each_rank(lambda: storage.each(SourceReader.finish, own, names[0]))
    account = Rank(
        rank=comm.rank,
        device=comm.device,
        checkpoints=[names[source] for source in mine],
        bytes_read=sum(reader.bytes_read for reader in own),
        bytes_verified=sum(reader.bytes_verified for reader in own),
    )
    gathered = comm.gather((account, sampler.samples))
    samples = {source: taken for _, of_rank in gathered for source, taken in of_rank.items()}
    newest = sampler.reference
    notices = sample.notices(sample.distances(samples, newest), names, newest) if sampler.is_telling else []
    if summer.differing:
        differing = listing(map(repr, summer.differing))
        notices.append(
            f"These integer tensors differ between the checkpoints; the reference's are kept: {differing}."
        )
    return Outcome([account for account, _ in gathered], notices)
