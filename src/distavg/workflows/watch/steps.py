"""`update`: bring an average up to date once. `watch`: do that again and again."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from distavg.discovery.arguments import as_texts
from distavg.errors import InputError, MissingFileError, NoInputsError, UsageError, redact
from distavg.options import Inputs, Options, PathLike, resolve
from distavg.planning import summary
from distavg.report import PassedOver, Rank, Report
from distavg.run import Progress
from distavg.selection import sweeps
from distavg.workflows.watch import following, refusals, running
from distavg.workflows.watch.outputs import NOTHING_YET, Publisher

if TYPE_CHECKING:
    from typing_extensions import Unpack

# A trainer that renames or deletes while we look can cause any error. One that lasts is real.
_RETRY_SECONDS = (0.05, 0.25, 1.0)


def update(
    run: Inputs,
    output: PathLike,
    *,
    resumed: bool = False,
    progress: Progress | None = None,
    **given: "Unpack[Options]",
) -> Report:
    """Bring `output` up to date: the average of every checkpoint that has appeared in `run`.

    With `last` or `best`, it is the average of those instead. The report has no outputs while there is
    nothing to average yet. `resumed` says that the run has gone back to an earlier step, or
    goes on in another folder: what is counted stays, and later steps are added.
    """
    options, started = resolve(given), time.perf_counter()
    if not output or "-" in as_texts(run):
        raise UsageError("A watch needs -o, and a run that it can look at again, unlike the standard input.")
    if options["weights_for"]:
        raise UsageError("--weights-for needs a fixed list of checkpoints, so it does not go with a watch.")
    has_state = not (options["last"] or options["best"])
    if has_state:
        refusals.check_options(options)
    variants, pauses = sweeps.expand(output, options), list(_RETRY_SECONDS)
    publisher = Publisher(options["force"], progress, takes_over=resumed and not has_state)
    while True:
        try:
            if has_state:
                passed_over = running.Running(run, variants, options, resumed, publisher).update()
            else:
                passed_over = following.update(run, variants, options, publisher)
        except NoInputsError:
            publisher.notices.append(NOTHING_YET)
            passed_over = []
        except InputError:
            if not pauses:
                raise
            publisher.outputs.clear()
            time.sleep(pauses.pop(0))
            continue
        return _report(publisher, passed_over, time.perf_counter() - started)


def watch(run: Inputs, output: PathLike, interval: float, **options: Any) -> Iterator[Report]:
    """Without end. It may be started before the run's folder exists."""
    has_begun = False
    while True:
        try:
            report = update(run, output, **options)
            has_begun = True
        except MissingFileError as error:
            if has_begun:
                raise
            report = _report(Publisher(False, None, notices=[f"Waiting: {error}"]), [], 0)
        yield report
        time.sleep(interval)


def _report(publisher: Publisher, passed_over: list[PassedOver], seconds: float) -> Report:
    accounts = [report.ranks[0] for report in publisher.reports]
    rank = Rank(
        rank=0,
        device=accounts[0].device if accounts else "cpu",
        checkpoints=list(dict.fromkeys(path for account in accounts for path in account.checkpoints)),
        bytes_read=sum(account.bytes_read for account in accounts),
        bytes_verified=sum(account.bytes_verified for account in accounts),
    )
    return Report(
        outputs=publisher.outputs,
        passed_over=[other.redacted() for other in passed_over],
        notices=list(dict.fromkeys(map(redact, publisher.notices))),
        bytes_to_read=sum(report.bytes_to_read for report in publisher.reports),
        bytes_to_write=summary.bytes_to_write(publisher.outputs),
        backend=publisher.reports[0].backend if accounts else "none",
        ranks=[replace(rank, bytes_written=sum(account.bytes_written for account in accounts))],
        seconds=seconds,
    )
