"""The three steps of an average in parts."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from distavg import storage
from distavg.discovery.catalog import Catalog
from distavg.errors import InputError, UsageError, listing, redact
from distavg.options import Options, PathLike, resolve
from distavg.planning import record
from distavg.report import Plan, Report
from distavg.run import Progress, Run, schedule
from distavg.selection.choices import Source
from distavg.sinks import guard
from distavg.sinks.base import Action
from distavg.sinks.targets import file_targets, refuse_to_compare
from distavg.storage import paths
from distavg.workflows.parts import split_file
from distavg.workflows.parts.ranges import RangesPlan
from distavg.workflows.parts.split_file import SplitFile
from distavg.workflows.parts.sums import SumsPlan

_KINDS: dict[str, type[SplitFile]] = {"checkpoints": SumsPlan, "tensors": RangesPlan}


@dataclass(frozen=True)
class Split:
    folder: str
    count: int
    pending: list[int] | None  # None: the output itself is already done.
    plan: Plan


def split(inputs: Sequence[str], output: PathLike | None, parts: int, given: Options) -> Split:
    """Check the job and write its plan beside the output. Finished parts that still fit it are kept."""
    options = resolve(given)
    kind, run = _KINDS[options["parallel"]], Run.for_headers(options)
    selection = run.find_and_select(inputs, output)
    kind.check(selection)
    plan = run.plan_alone(selection)
    targets = file_targets(plan)
    refuse_to_compare(targets)
    job = schedule(plan, targets)
    involved = (*(target.path for target in targets), *(source.file.path for source in selection.sources))
    if any(redact(path) != path for path in involved):
        raise UsageError(
            "A plan is a file, so its URLs cannot carry credentials. Put them in fsspec's configuration."
        )
    fields = {
        "output": paths.absolute(targets[0].path),
        "inputs": [redact(paths.absolute(paths.clean(given))) for given in inputs],
        "runs": [paths.absolute(folder.path) for folder in selection.run_folders],
        "sources": storage.each(lambda source: _describe(source, run.catalog), selection.sources),
    }
    if selection.like:
        options["like"] = paths.absolute(selection.like.path)
    planned, summary = kind.of(kind.describe(fields, plan, job, parts), options, job.summary), job.summary
    if all(target.action is Action.SKIP for target in targets):
        return Split(planned.folder, 0, None, summary)
    guard.check_apart(planned.folder, selection.protected)
    replaces_another = planned.save()
    planned.keep_private(targets)
    planned.prepare(targets)
    pending = [index for index in planned.parts if not planned.has_part(index)]
    if replaces_another:
        notice = f"This plan replaces a different one in {planned.folder}. "
        notice += f"Finished parts that still fit: {len(planned.parts) - len(pending)}."
        summary = replace(summary, notices=[*summary.notices, notice])
    return Split(planned.folder, len(planned.parts), pending, summary)


def _describe(source: Source, catalog: Catalog) -> dict[str, Any]:
    files = list(dict.fromkeys(file.on_storage for file in catalog.index(source.file).extents.files))
    return {
        "path": paths.absolute(source.file.path),
        "step": source.step,
        "files": [[paths.absolute(file.path), file.size, file.version] for file in files],
        # Of files that cannot be told from others, no part is kept from one split to the next.
        "fingerprint": record.fingerprint(source.file, files) or secrets.token_hex(),
        # For a part to check. The fingerprint changes with a new link, and may differ between nodes.
        "samples": [
            None if paths.is_url(f.path) and f.fingerprint else storage.sample_digest(f) for f in files
        ],
    }


def run_part(folder: PathLike, index: int, progress: Progress | None = None) -> Report:
    planned = split_file.load(folder, _KINDS.values())
    if index not in planned.parts:
        raise UsageError(f"This plan has the parts 0 to {planned.parts[-1]}, and no part {index}.")
    return planned.run_part(index, progress)


def merge(folder: PathLike, progress: Progress | None = None, force: bool = False) -> Report:
    """Make the output, and then remove the parts and the plan."""
    planned = split_file.load(folder, _KINDS.values())
    if problems := list(planned.problems()):
        raise InputError(
            f"The parts in {planned.folder} cannot be merged: {listing(problems)}. Run those parts again."
        )
    report = planned.merge(force or planned.fields["run"]["force"], progress)
    planned.remove()
    return report
