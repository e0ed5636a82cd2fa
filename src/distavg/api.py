"""`average` and `plan`: what the command runs, and what `--dry-run` shows."""

from typing import TYPE_CHECKING

from distavg.options import Inputs, Options, PathLike, resolve
from distavg.ranks.communicator import Communicator
from distavg.report import Plan, Report
from distavg.run import Progress, Run, start

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from typing_extensions import Unpack


def average(
    inputs: Inputs,
    output: PathLike | None = None,
    *,
    group: "ProcessGroup | Communicator | None" = None,
    progress: Progress | None = None,
    **options: "Unpack[Options]",
) -> Report:
    """Average checkpoints into `output`, which appears whole or not at all.

    `inputs` are checkpoints, list files, run folders or globs. With a process `group`, every rank of it
    makes this call, and every rank gets the report or the error. `progress` is called now and then with
    the bytes read so far and in all.
    """
    with start(resolve(options), group) as run:
        if run.options["parallel"] == "tensors" and run.comm.backend != "none":
            from distavg import by_tensors  # With it comes NumPy, which a dry run can do without.

            return by_tensors.average(run, inputs, output, progress)
        return run.average(inputs, output, progress)


def plan(inputs: Inputs, output: PathLike | None = None, **options: "Unpack[Options]") -> Plan:
    """What `average` would do. It reads no weights of the inputs, and refuses what their headers rule out."""
    run = Run.for_headers(resolve(options))
    job = run.lay_out(run.plan(run.find_and_select(inputs, output), reads_weights=False), is_dry_run=True)
    assert job
    return job.summary
