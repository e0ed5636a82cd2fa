"""One average as independent jobs: `split` fixes the plan, `run_part` does a slice, `merge` ends it.

A part is the ordinary average of its slice, kept in the sum's dtype. The merge is one more weighted sum,
with the parts' shares for coefficients and the real reference for the structure.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from distavg import storage
from distavg.api import execute, make_job
from distavg.engine.run import Job, Progress, prepare
from distavg.engine.team import Team
from distavg.errors import ChecksumError, FormatError, InputError, OutputError, UsageError, listing, redact
from distavg.formats import comparison, torchfile
from distavg.formats.blocks import Slot, Tensor
from distavg.formats.filesink import FileSink
from distavg.formats.script import Contents, Record, Script
from distavg.options import Options, PathLike, resolve
from distavg.planning import guard, record
from distavg.planning.catalog import Catalog
from distavg.planning.frozen import Frozen
from distavg.planning.selection import Choice, Selection, Source, add_base
from distavg.planning.targets import Target, to_files
from distavg.report import Member, Plan, Report
from distavg.storage import File, paths


@dataclass(frozen=True)
class Split:
    folder: str
    pending: list[int] | None  # None: the output itself is already done.
    plan: Plan


def split(inputs: Sequence[str], output: PathLike | None, parts: int, given: Options) -> Split:
    """Check the job and write its plan beside the output. Finished parts that still fit it are kept."""
    job = make_job(inputs, output, options := resolve(given))
    if options["missing"] == "average":
        raise UsageError(
            "Parts cannot do --missing average: a part's share would differ from tensor to tensor."
        )
    fields: dict[str, Any] = {"inputs": [redact(paths.absolute(paths.clean(each))) for each in inputs]}

    def destination(
        contents: Contents, choice: Choice, noted: dict[str, Any], selection: Selection
    ) -> Target:
        if len(selection.choices) > 1:
            raise UsageError("Parts cannot do a sweep. Submit one average for each value, or use --jobs.")
        if min(choice.coefficients.values()) < 0:
            raise UsageError(
                "Parts cannot do negative coefficients: a part's share could be 0. Run it as one job."
            )
        fields.update(record=noted, sections=[name for name in contents.sections if name])
        target = to_files(contents, choice, noted, selection)
        if target.is_compared:
            raise OutputError(
                f"{target.path} exists, and is not known to be this average. "
                "Pass --force to replace it, or choose another -o."
            )
        return target

    catalog = Catalog(options)
    selection, prepared = prepare(
        job._replace(destination=destination), Team("cpu", options["timeout"]), catalog
    )
    assert prepared
    target, plan = paths.absolute(prepared.targets[0].path), prepared.plan
    if any(redact(path) != path for path in (target, *(source.file.path for source in selection.sources))):
        raise UsageError(
            "A plan is a file, so its URLs cannot carry credentials. Put them in fsspec's configuration."
        )
    frozen = Frozen.of({"output": target, **fields, **_slices(selection, parts, catalog)}, options)
    if prepared.targets[0].already_done:
        return Split(frozen.folder, None, plan)
    guard.check_apart(frozen.folder, selection.protected)
    is_new = frozen.save()
    pending = [index for index in frozen.parts if not frozen.has_part(index)]
    if is_new:
        kept = len(frozen.parts) - len(pending)
        notice = (
            f"This plan replaces a different one in {frozen.folder}. Finished parts that still fit: {kept}."
        )
        plan = replace(plan, notices=[*plan.notices, notice])
    return Split(frozen.folder, pending, plan)


def _slices(selection: Selection, parts: int, catalog: Catalog) -> dict[str, Any]:
    coefficients = selection.choices[0].coefficients
    sources = [
        {
            "path": paths.absolute(file.path),
            "step": step,
            "coefficient": coefficients.get(number),
            "files": [[paths.absolute(f.path), f.size, f.version] for f in catalog.index(file).records.files],
            # Of files that cannot be told from others, no part is kept from one split to the next.
            "fingerprint": record.fingerprint(catalog.index(file).records.files) or secrets.token_hex(),
        }
        for number, (file, step, *_) in enumerate(selection.sources)
    ]
    total, count = len(coefficients), min(parts, len(coefficients))
    return {
        "runs": [paths.absolute(run.path) for run in selection.runs],
        "sources": sources,
        "slices": [list(range(total * k // count, total * (k + 1) // count)) for k in range(count)],
    }


def run_part(folder: PathLike, index: int, progress: Progress | None = None) -> Report:
    frozen = Frozen.load(folder)
    if index not in frozen.parts:
        raise UsageError(f"This plan has the parts 0 to {frozen.parts[-1]}, and no part {index}.")
    # The merge does the rest. It may be only the real reference that has what --exclude and --section name.
    options = frozen.options(base=None, dtype=None, keep_optimizer=False)
    path, numbers, share = frozen.part_path(index), frozen.fixed["slices"][index], frozen.share(index)
    coefficients = {k: member["coefficient"] / share for k, member in enumerate(frozen.members(index))}

    def select(_: Catalog) -> Selection:
        choice = Choice(path, options, coefficients, len(numbers) - 1)
        return Selection([frozen.source(number) for number in numbers], [choice], is_part=True)

    def destination(contents: Contents, *_: Any) -> Target:
        def wide(tensor: Tensor) -> Slot:
            return contents.slot(
                tensor, dtype="float64" if tensor.stored.dtype == "float64" else options["accumulate"]
            )

        tree = contents.wrapped.get("", {}) | {
            name: values for name, values in contents.wrapped.items() if name
        }

        def scripts() -> dict[str, Script]:
            return {"": torchfile.script(tree, wide, Record(frozen.stamp(index), is_final=True))}

        is_done = frozen.has_part(index) and comparison.is_intact(path, scripts())
        return Target(path, FileSink(scripts(), storage.draft(path, replace=True)), is_done)

    return execute(Job(options, select, destination), None, progress)


def merge(folder: PathLike, progress: Progress | None = None, force: bool = False) -> Report:
    """Write the output, and then remove the parts and the plan."""
    frozen = Frozen.load(folder)
    if problems := list(frozen.problems()):
        raise InputError(
            f"The parts in {frozen.folder} cannot be merged: {listing(problems)}. Run those parts again."
        )
    try:
        report = execute(_merging(frozen, force), None, progress)
    except InputError as error:
        if isinstance(error, ChecksumError) and error.path in map(frozen.part_path, frozen.parts):
            storage.remove(error.path)  # Or `split` would go on counting it as done.
            raise FormatError(f"{error.path} was damaged, and is removed. Run that part again.") from None
        raise type(error)(_with_members(str(error), frozen)) from None
    frozen.remove()
    averaged = [member for index in frozen.parts for member in frozen.members(index)]
    members = [Member(each["path"], each["step"], None, None, each["coefficient"]) for each in averaged]
    return replace(
        report,
        outputs=[replace(report.outputs[0], checkpoints=members)],
        notices=[_with_members(notice, frozen) for notice in report.notices],
    )


def _merging(frozen: Frozen, force: bool) -> Job:
    fixed = frozen.fixed
    options = frozen.options(section=fixed["sections"], force=force or fixed["run"]["force"])
    reference = fixed["slices"][-1][-1]

    def select(_: Catalog) -> Selection:
        sources = [Source(storage.stat(frozen.part_path(index))) for index in frozen.parts]
        shares = {index: frozen.share(index) for index in frozen.parts}
        selection = Selection(
            [*sources, frozen.source(reference)],
            [Choice(fixed["output"], options, shares, len(sources))],
            protected=[file for source in fixed["sources"] if (file := storage.look(source["path"]))],
            runs=[File(path, 0, "", 0) for path in fixed["runs"]],
        )
        if options["base"]:
            add_base(selection, frozen.source(reference + 1).file)
        return selection

    def destination(contents: Contents, choice: Choice, _: Any, selection: Selection) -> Target:
        return to_files(contents, choice, fixed["record"], selection)

    return Job(options, select, destination)


def _with_members(text: str, frozen: Frozen) -> str:
    """What is said of a part is about the user's checkpoints."""
    for index in frozen.parts:
        members = listing([member["path"] for member in frozen.members(index)], 3)
        text = text.replace(frozen.part_path(index), f"part {index} (of {members})")
    return text
