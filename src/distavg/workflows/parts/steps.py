"""The three steps of an average in parts."""

import secrets
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from distavg import storage
from distavg.discovery.catalog import Catalog
from distavg.errors import (
    Advice,
    ChecksumError,
    FormatError,
    InputError,
    OutputError,
    UsageError,
    listing,
    redact,
)
from distavg.formats import registry
from distavg.formats.checkpoint import Form
from distavg.formats.contents import Contents
from distavg.formats.layout import RecordText
from distavg.options import Options, PathLike, resolve
from distavg.planning import record
from distavg.planning.pairing import is_same_but_for_step
from distavg.planning.template import Scope
from distavg.report import Contribution, PassedOver, Plan, Report
from distavg.run import Progress, Run, schedule, start
from distavg.selection.choices import Choice, Selection, Source
from distavg.sinks import comparison, guard
from distavg.sinks.base import Action, Target
from distavg.sinks.files import FileSink
from distavg.sinks.targets import file_targets
from distavg.storage import File, paths
from distavg.workflows.parts.split_file import SplitFile


@dataclass(frozen=True)
class Split:
    folder: str
    pending: list[int] | None  # None: the output itself is already done.
    plan: Plan


def split(inputs: Sequence[str], output: PathLike | None, parts: int, given: Options) -> Split:
    """Check the job and write its plan beside the output. Finished parts that still fit it are kept."""
    options = resolve(given)
    if options["missing"] == "average":
        raise UsageError(
            "Parts cannot do --missing average: a part's share would differ from tensor to tensor."
        )
    run = Run.for_headers(options)
    selection = run.find_and_select(inputs, output)
    _refuse_what_parts_cannot_do(selection)
    plan = run.plan_alone(selection)
    job = schedule(plan, file_targets(plan))
    (target,), summary = job.targets, job.summary
    if target.action is Action.COMPARE:
        raise OutputError(
            f"{target.path} exists, and is not known to be this average. "
            "Pass --force to replace it, or choose another -o.",
            advice=[Advice.use(force=True)],
        )
    if any(
        redact(path) != path for path in (target.path, *(source.file.path for source in selection.sources))
    ):
        raise UsageError(
            "A plan is a file, so its URLs cannot carry credentials. Put them in fsspec's configuration."
        )
    fields = {
        "output": paths.absolute(target.path),
        "inputs": [redact(paths.absolute(paths.clean(given))) for given in inputs],
        "record": plan.outputs[0].record,
        "sections": [name for name in plan.outputs[0].contents.sections if name],
        "runs": [paths.absolute(folder.path) for folder in selection.run_folders],
        "sources": [_describe(source, selection, run.catalog) for source in range(len(selection.sources))],
        "slices": _slices(selection.choices[0], parts),
    }
    report = {
        "notices": summary.notices,
        "passed_over": list(map(asdict, summary.passed_over)),
        "checkpoints": list(map(asdict, summary.outputs[0].checkpoints)),
        "metric": selection.metric,
    }
    if selection.like:
        options["like"] = paths.absolute(selection.like.path)
    split_file = SplitFile.of(fields, options, report)
    if target.action is Action.SKIP:
        return Split(split_file.folder, None, summary)
    guard.check_apart(split_file.folder, selection.protected)
    replaces_another = split_file.save()
    pending = [index for index in split_file.parts if not split_file.has_part(index)]
    if replaces_another:
        kept = len(split_file.parts) - len(pending)
        notice = f"This plan replaces a different one in {split_file.folder}. "
        notice += f"Finished parts that still fit: {kept}."
        summary = replace(summary, notices=[*summary.notices, notice])
    return Split(split_file.folder, pending, summary)


def _refuse_what_parts_cannot_do(selection: Selection) -> None:
    if len(selection.choices) > 1:
        raise UsageError("Parts cannot do a sweep. Submit one average for each value, or use --jobs.")
    if min(selection.choices[0].coefficients.values()) < 0:
        raise UsageError(
            "Parts cannot do negative coefficients: a part's share could be 0. Run it as one job."
        )


def _describe(number: int, selection: Selection, catalog: Catalog) -> dict[str, Any]:
    source = selection.sources[number]
    files = list(dict.fromkeys(file.on_storage for file in catalog.index(source.file).extents.files))
    return {
        "path": paths.absolute(source.file.path),
        "step": source.step,
        "coefficient": selection.choices[0].coefficients.get(number),
        "files": [[paths.absolute(file.path), file.size, file.version] for file in files],
        # Of files that cannot be told from others, no part is kept from one split to the next.
        "fingerprint": record.fingerprint(source.file, files) or secrets.token_hex(),
        # For a part to check. The fingerprint changes with a new link, and may differ between nodes.
        "samples": [
            None if paths.is_url(f.path) and f.fingerprint else storage.sample_digest(f) for f in files
        ],
    }


def _slices(choice: Choice, parts: int) -> list[list[int]]:
    """The reference comes last."""
    sources = sorted(choice.coefficients, key=lambda source: source == choice.reference)
    total, count = len(sources), min(parts, len(sources))
    return [sources[total * part // count : total * (part + 1) // count] for part in range(count)]


def run_part(folder: PathLike, index: int, progress: Progress | None = None) -> Report:
    split_file = SplitFile.load(folder)
    if index not in split_file.parts:
        raise UsageError(f"This plan has the parts 0 to {split_file.parts[-1]}, and no part {index}.")
    # The merge does the rest. It may be only the real reference that has what --exclude and --section name.
    options = split_file.options(base=None, dtype=None, like=None)
    path, share = split_file.part_path(index), split_file.share(index)
    coefficients = {k: source["coefficient"] / share for k, source in enumerate(split_file.sources_of(index))}
    sources = [split_file.unchanged_source(number) for number in split_file.fields["slices"][index]]
    selection = Selection(sources, [Choice(path, options, coefficients, reference=len(sources) - 1)])
    with start(options) as run:
        plan = run.plan_alone(selection, Scope.PART)
        contents = _as_part(plan.outputs[0].contents, sources[-1].file.path, split_file)
        noted = RecordText(split_file.part_record(index), is_final=True)
        is_done = split_file.has_part(index) and comparison.is_intact(
            path, registry.lay_out(path, contents, noted)
        )
        sink = FileSink(registry.lay_out(path, contents, noted), storage.draft(path, replace=True))
        job = schedule(plan, [Target(path, sink, action=Action.SKIP if is_done else Action.WRITE)])
        report = run.fill(selection, job, progress)
    # The split has told what the headers show. These are what only the weights do.
    split_file.save_notices(index, report.notices[len(job.summary.notices) :])
    return report


def _as_part(contents: Contents, path: str, split_file: SplitFile) -> Contents:
    """The sections alone, as they were saved, in the dtype of the sum, and named for the reference's step."""
    fields = split_file.fields
    accumulate, reference = (
        fields["options"]["accumulate"],
        fields["sources"][fields["slices"][-1][-1]]["path"],
    )
    tree = dict(contents.wrapped.get("", {}))
    for name in filter(None, contents.wrapped):
        alike = [own for own in fields["sections"] if is_same_but_for_step(name, path, own, reference)]
        tree[name if name in alike or len(alike) != 1 else alike[0]] = contents.wrapped[name]
    slots = {
        tensor: slot.cast("float64" if slot.dtype == "float64" else accumulate)
        for tensor, slot in contents.slots.items()
    }
    return replace(
        contents, form=Form(path, contents.form.format), tree=tree, slots=slots, keep_optimizer=False
    )


def merge(folder: PathLike, progress: Progress | None = None, force: bool = False) -> Report:
    """Write the output, and then remove the parts and the plan."""
    split_file = SplitFile.load(folder)
    if problems := list(split_file.problems()):
        raise InputError(
            f"The parts in {split_file.folder} cannot be merged: {listing(problems)}. Run those parts again."
        )
    try:
        report = _sum_parts(split_file, force, progress)
    except InputError as error:
        if isinstance(error, ChecksumError) and error.path in map(split_file.part_path, split_file.parts):
            storage.remove(error.path)  # Or `split` would go on counting it as done.
            raise FormatError(f"{error.path} was damaged, and is removed. Run that part again.") from None
        raise error.reworded(lambda text: _naming_sources(text, split_file)) from None
    report = _as_of_whole_job(report, split_file)
    split_file.remove()
    return report


def _as_of_whole_job(report: Report, split_file: SplitFile) -> Report:
    """With the user's checkpoints in place of the parts, and all that the split and the parts had to say."""
    planned = split_file.fields.get("report", {})
    checkpoints = [Contribution(**fields) for fields in planned.get("checkpoints", ())] or [
        Contribution(source["path"], source["step"], None, None, source["coefficient"])
        for index in split_file.parts
        for source in split_file.sources_of(index)
    ]
    notices = [
        *planned.get("notices", ()),
        *(notice for index in split_file.parts for notice in split_file.notices_of(index)),
        *(_naming_sources(notice, split_file) for notice in report.notices),
    ]
    return replace(
        report,
        outputs=[replace(report.outputs[0], checkpoints=checkpoints, metric=planned.get("metric"))],
        passed_over=[PassedOver(**fields) for fields in planned.get("passed_over", ())],
        notices=list(dict.fromkeys(notices)),
    )


def _sum_parts(split_file: SplitFile, force: bool, progress: Progress | None) -> Report:
    fields = split_file.fields
    options = split_file.options(section=fields["sections"], force=force or fields["run"]["force"])
    parts = [Source(storage.stat(split_file.part_path(index))) for index in split_file.parts]
    shares = {index: split_file.share(index) for index in split_file.parts}
    reference = fields["slices"][-1][-1]
    selection = Selection(
        [*parts, split_file.unchanged_source(reference)],
        [Choice(fields["output"], options, shares, reference=len(parts))],
        protected=[file for source in fields["sources"] if (file := storage.look(source["path"]))],
        run_folders=[File(path, 0, "", 0) for path in fields["runs"]],
    )
    if options["base"]:
        selection.add_base(split_file.unchanged_source(len(fields["sources"]) - 1).file)
    if options["like"]:
        selection.add_like(storage.stat(str(options["like"])))
    with start(options) as run:
        plan = run.plan_alone(selection)
        plan = replace(plan, outputs=[replace(plan.outputs[0], record=fields["record"])])
        return run.fill(selection, run.lay_out(plan), progress)


def _naming_sources(text: str, split_file: SplitFile) -> str:
    """What is said of a part is about the user's checkpoints."""
    for index in split_file.parts:
        sources = listing([source["path"] for source in split_file.sources_of(index)], 3)
        text = text.replace(split_file.part_path(index), f"part {index} (of {sources})")
    return text
