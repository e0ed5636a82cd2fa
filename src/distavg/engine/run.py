"""One run, from top to bottom: select, index, sum, publish."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from distavg.engine.meter import Meter
from distavg.engine.team import Team
from distavg.formats.script import Sink
from distavg.options import Options
from distavg.planning import plan as planning
from distavg.planning.catalog import Catalog
from distavg.planning.plan import Prepared
from distavg.planning.selection import Selection
from distavg.planning.targets import Destination, to_files
from distavg.report import Report
from distavg.threads import in_thread

Progress = Callable[[int, int], None]  # The bytes read so far and in all, by all ranks.


class Job(NamedTuple):
    options: Options
    select: Callable[[Catalog], Selection]
    destination: Destination = to_files
    main_only: bool = False  # Without `only`, take the main section as if it had been named.


def run(job: Job, team: Team, progress: Progress | None = None) -> Report:
    with team.sharing_failures():
        report = _run(job, team, progress)
    return team.share(report)


def _run(job: Job, team: Team, progress: Progress | None) -> Report | None:
    """Only rank 0 gets the report."""
    from distavg.engine.stream import stream  # With it comes NumPy, which a dry run can do without.

    started = time.perf_counter()
    team.meter = Meter()
    catalog = Catalog(job.options, team.meter.advance)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(setattr, team.meter, "cancelled", True)
        selection, prepared = prepare(job, team, catalog)
        work, total = team.share((prepared.work, prepared.plan.bytes_to_read) if prepared else None)
        sinks = prepared.sinks if prepared else []
        if progress and work.tasks:
            team.on_progress = lambda done: progress(min(done, total), total)
        for sink in sinks:
            cleanup.callback(sink.abort)
        team.wait([in_thread(partial(sink.open, team.meter.advance)) for sink in sinks])
        outcome = stream(selection, work, sinks, catalog, team)
        team.call(partial(_commit, sinks))
    if prepared is None:
        return None
    plan = prepared.as_carried_out()
    fields = {field.name: getattr(plan, field.name) for field in dataclasses.fields(plan)}
    fields["notices"] = plan.notices + outcome.notices
    return Report(**fields, backend=team.backend, ranks=outcome.ranks, seconds=time.perf_counter() - started)


def _commit(sinks: list[Sink]) -> None:
    for sink in sinks:
        sink.commit()


def prepare(job: Job, team: Team, catalog: Catalog) -> tuple[Selection, Prepared | None]:
    """Everything that headers can decide. Only rank 0 gets the plan."""
    selection = team.share(team.lead(lambda: job.select(catalog)))
    templates = team.lead(lambda: planning.open_templates(selection, catalog))
    mine = selection.slices(team.size)[team.rank]
    headers = team.gather(team.call(lambda: planning.read_headers(selection, mine, catalog)))
    return selection, team.lead(
        lambda: planning.prepare(selection, headers, templates or {}, catalog, job.destination, job.main_only)
    )
