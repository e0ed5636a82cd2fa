"""One rank's share of the sum, from its open files to its account of them. The engine starts here."""

import concurrent.futures
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from distavg import storage
from distavg.engine import arrays, checksums, sample
from distavg.engine.buckets import TensorRange, ranges
from distavg.engine.pipeline import GRACE_SECONDS, Pipeline
from distavg.engine.products import Products
from distavg.engine.shares import Share
from distavg.engine.source_reader import SourceReader, SourceReaders
from distavg.engine.summing import Summer
from distavg.engine.tuning import tuning_for
from distavg.errors import listing, redact
from distavg.planning.tasks import Task
from distavg.ranks.communicator import Communicator
from distavg.report import Rank
from distavg.sinks.base import Sink
from distavg.threads import in_thread


class Outcome(NamedTuple):
    ranks: list[Rank]
    notices: list[str]


class Findings(NamedTuple):
    """What summing a share has shown. Only all shares together tell whether all is well."""

    account: Rank
    partly_seen: checksums.PartlySeen
    likeness: sample.Likeness
    differing: list[str]  # The watched tensors that are not the same in all sources.


def stream(
    tasks: Sequence[Task], readers: SourceReaders, mine: list[int], sinks: Sequence[Sink], comm: Communicator
) -> Outcome:
    """Sum all tasks over the sources in `mine`, all-reduce, and fill the sinks.

    Only rank 0 has sinks, and only it gets the whole outcome.
    """
    sampler = sample.Sampler(tasks)
    findings = _sum(tasks, ranges(tasks), readers, mine, sinks, sampler, comm, comm.backend != "none")
    (verified,) = comm.on_each_rank(lambda: checksums.verify([findings.partly_seen]))
    gathered = comm.gather((_with_verified(findings.account, verified), sampler.samples))
    samples = {source: taken for _, of_rank in gathered for source, taken in of_rank.items()}
    notices = _notices([sampler.likeness(samples)], findings.differing, readers.paths)
    return Outcome([account for account, _ in gathered], notices)


def stream_share(
    tasks: Sequence[Task], share: Share, readers: SourceReaders, sinks: Sequence[Sink], comm: Communicator
) -> Findings:
    """Sum one share of the tasks over all their sources, into sinks that it opens. No rank waits."""
    sampler, alone = sample.Sampler(tasks), comm.alone(timeout=math.inf)
    rows = {row for recipe in {wanted.task.recipe for wanted in share.ranges} for row in recipe.rows}
    sources = sorted({source for row in rows for source in row.coefficients | row.of_updates})
    own_tasks = list({id(wanted.task): wanted.task for wanted in share.ranges}.values())

    def work() -> Findings:
        for sink in sinks:
            sink.open(comm.meter.advance)
        return _sum(own_tasks, share.ranges, readers, sources, sinks, sampler, alone, comm.backend != "none")

    summed = in_thread(work)
    try:
        comm.wait([summed])
    except BaseException:
        comm.meter.cancel()
        concurrent.futures.wait([summed], GRACE_SECONDS)
        raise
    return summed.result()


def conclude(of_shares: Sequence[Findings], paths: Sequence[str]) -> Outcome:
    """Verify the CRCs that span several shares, and say what the weights have shown."""
    verified = checksums.verify(findings.partly_seen for findings in of_shares)
    accounts = [findings.account for findings in of_shares]
    differing = dict.fromkeys(name for findings in of_shares for name in findings.differing)
    return Outcome(
        list(map(_with_verified, accounts, verified)),
        _notices([findings.likeness for findings in of_shares], list(differing), paths),
    )


def _sum(
    tasks: Sequence[Task],
    wanted: Iterable[TensorRange],
    readers: SourceReaders,
    sources: list[int],
    sinks: Sequence[Sink],
    sampler: sample.Sampler,
    comm: Communicator,
    has_torch: bool,
) -> Findings:
    """It ends with a check that no input has changed meanwhile."""
    tuning = tuning_for(
        is_gpu=comm.device != "cpu",
        is_far=comm.any(comm.on_each_rank(lambda: readers.probe(sources, tasks))),
        has_torch=has_torch,
        ranks_here=comm.ranks_here,
        sources=len(sources),
        outputs=len(sinks),
    )
    backend = arrays.choose(tasks, comm.device, tuning.piece_bytes)
    products = Products(readers.get, sources, is_first=comm.rank == 0)
    with readers, backend.session():
        summer = Summer(backend, readers.get, sources, sampler, comm.meter, tuning.ahead, products)
        with Pipeline(comm, summer, backend, sinks, tuning) as pipeline:
            pipeline.run(wanted)
        own = [readers.get(source) for source in sources]
        comm.on_each_rank(lambda: storage.each(SourceReader.check_unchanged, own, readers.paths[0]))
    account = Rank(
        rank=comm.rank,
        device=comm.device,
        checkpoints=[redact(reader.path) for reader in own],
        bytes_read=sum(reader.bytes_read for reader in own),
        bytes_verified=sum(reader.bytes_verified for reader in own),
    )
    partly_seen = {extent: seen for reader in own for extent, seen in reader.partly_seen().items()}
    return Findings(account, partly_seen, sampler.likeness(sampler.samples), list(summer.differing))


def _with_verified(account: Rank, more: int) -> Rank:
    return dataclasses.replace(account, bytes_verified=min(account.bytes_verified + more, account.bytes_read))


def _notices(likenesses: list[sample.Likeness], differing: list[str], paths: Sequence[str]) -> list[str]:
    notices = sample.notices(likenesses, [redact(path) for path in paths])
    if differing:
        names = listing(map(repr, differing))
        notices.append(
            f"These integer tensors differ between the checkpoints; the reference's are kept: {names}."
        )
    return notices
