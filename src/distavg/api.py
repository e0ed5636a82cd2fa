"""`average` and `plan`: what the command runs, and what `--dry-run` shows."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from distavg.engine.run import Job, Progress, prepare, run
from distavg.engine.team import Team
from distavg.options import Inputs, Options, PathLike, resolve
from distavg.planning.catalog import Catalog
from distavg.planning.selection import select
from distavg.planning.targets import to_files
from distavg.report import Plan, Report
from distavg.storage import paths

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from typing_extensions import Unpack


def average(
    inputs: Inputs,
    output: PathLike | None = None,
    *,
    group: "ProcessGroup | Team | None" = None,
    progress: Progress | None = None,
    **options: "Unpack[Options]",
) -> Report:
    """Average checkpoints into `output`, which appears whole or not at all.

    `inputs` are checkpoints, list files, run folders or globs. With a process `group`, every rank of it
    makes this call, and every rank gets the report or the error. `progress` is called now and then with
    the bytes read so far and in all.
    """
    return execute(make_job(inputs, output, resolve(options)), group, progress)


def plan(inputs: Inputs, output: PathLike | None = None, **options: "Unpack[Options]") -> Plan:
    """What `average` would do, from headers alone. It refuses all that headers can show to be wrong."""
    job = make_job(inputs, output, resolve(options))._replace(destination=partial(to_files, is_dry_run=True))
    _, prepared = prepare(job, Team("cpu", job.options["timeout"]), Catalog(job.options))
    assert prepared
    return prepared.plan


def make_job(inputs: Inputs, output: PathLike | None, options: Options) -> Job:
    path = paths.clean(output) + "/" * os.fspath(output).endswith("/") if output else None
    return Job(options, lambda catalog: select(inputs, path, options, catalog))


def execute(job: Job, group: "ProcessGroup | Team | None" = None, progress: Progress | None = None) -> Report:
    with _team(group, job.options) as team:
        return run(job, team, progress)


@contextlib.contextmanager
def _team(group: "ProcessGroup | Team | None", options: Options) -> Iterator[Team]:
    if isinstance(group, Team):
        yield group
        return
    with contextlib.closing(team_for(options, group)) as team:
        yield team


def team_for(options: Options, group: "ProcessGroup | None" = None) -> Team:
    # Alone, `auto` means the CPU: reading is the limit, and starting CUDA takes longer than it saves.
    if group is None and not options["backend"] and options["device"] != "cuda":
        return Team("cpu", options["timeout"])
    from distavg.engine import group as groups

    if group is not None:
        return groups.adopt(group, options)
    return groups.alone(options) if options["backend"] else Team(groups.current_gpu(), options["timeout"])
