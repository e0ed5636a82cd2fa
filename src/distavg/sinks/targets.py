"""Lay each output out as files, and decide on one that exists: already done, replaced or refused."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from distavg import storage
from distavg.errors import Advice, OutputError, listing
from distavg.formats import registry
from distavg.formats.layout import Layout, RecordText, has_crc
from distavg.planning.output_plan import OutputPlan, RunPlan
from distavg.selection.choices import Selection
from distavg.sinks import comparison, guard
from distavg.sinks.base import Action, Target
from distavg.sinks.files import FileSink
from distavg.storage import File, manifest, paths
from distavg.storage.drafts import ExclusiveDraft

_LARGE_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class FileTarget(Target):
    layout: Layout
    draft: ExclusiveDraft  # Nothing is on the storage before its first step.


def file_targets(plan: RunPlan, is_dry_run: bool = False) -> list[FileTarget]:
    """For a dry run, an output that is in the way is a notice and no error."""
    large: dict[bytes, bytes] = {}
    return [_file_target(output, plan.selection, is_dry_run, large) for output in plan.outputs]


def lay_out(output: OutputPlan, may_replace: bool = False, at_once: int = 1) -> FileTarget:
    """Without a look at what is in its place."""
    path = path_of(output)
    layout = registry.lay_out(path, output.contents, RecordText(output.record))
    if output.choice.path not in (path, None) and not layout.is_folder:
        raise OutputError(
            f"{output.choice.path} names a folder, but this average is one file. Give -o the file's name."
        )
    draft = storage.draft(path, may_replace, at_once)
    return FileTarget(
        path,
        FileSink(layout, draft),
        registry.output_format(path, output.contents.form).has_envelope,
        notices=layout.notices,
        members=layout.members,
        layout=layout,
        draft=draft,
    )


def refuse_to_compare(targets: Sequence[Target]) -> None:
    """For a job in parts, none of which has all of the sum to compare an output with."""
    for target in targets:
        if target.action is Action.COMPARE:
            raise in_the_way(target.path, "is not known to be this average")


def path_of(output: OutputPlan) -> str:
    given = output.choice.path or "averaged" + registry.default_suffix(output.contents.form)
    return given.rstrip("/") or given


def _file_target(
    output: OutputPlan, selection: Selection, is_dry_run: bool, large: dict[bytes, bytes]
) -> FileTarget:
    path, options = path_of(output), output.choice.options
    if options["parallel"] == "tensors" and paths.is_url(path):
        alone = Advice.use(parallel="checkpoints")
        raise OutputError(
            f"{path} is a URL, where ranks cannot each write their range. Pass {alone}, "
            "or write to a shared filesystem and upload the result.",
            advice=[alone],
        )
    existing = guard.check_place(path, selection)
    may_replace = options["force"] or (existing is not None and is_unfinished(existing))
    target = lay_out(output, may_replace, len(selection.choices))
    layout = target.layout
    _share_large_bytes(layout, large)
    try:
        if existing and not may_replace:
            target = _verify_existing(existing, target, layout, output)
        elif existing and existing.is_folder:
            manifest.own_files(path, layout.files)  # Refuses a folder that has files of the user's.
    except OutputError as refusal:
        if not is_dry_run:
            raise
        target.notices.append(f"The run would be refused: {refusal}")
    if target.action is Action.COMPARE and is_dry_run:
        target.notices.append(
            f"{path} exists, and may be this average. The run would only compute it to compare."
        )
    return target


def _share_large_bytes(layout: Layout, known: dict[bytes, bytes]) -> None:
    """The outputs of a sweep tend to have one envelope, which then is in memory once."""
    for items in layout.files.values():
        for index, item in enumerate(items):
            if isinstance(item, bytes) and len(item) > _LARGE_BYTES:
                items[index] = known.setdefault(item, item)


def is_unfinished(output: File) -> bool:
    if not output.is_folder:
        return False
    if known := manifest.read(output.path):
        return known.is_unfinished
    return paths.is_url(output.path) and not storage.children(output.path)


def _verify_existing(existing: File, target: FileTarget, layout: Layout, output: OutputPlan) -> FileTarget:
    """Without --force, an output that exists must turn out to be this very average."""
    path, earlier = target.path, guard.record_of(existing) or {}
    is_same_job = all(earlier.get(field) == output.record[field] for field in ("checkpoints", "options"))
    if is_same_job and not (existing.is_folder and _has_other_files(target, layout)):
        has_same_inputs = (
            output.record["digest"] is not None and earlier.get("digest") == output.record["digest"]
        )
        if not (has_same_inputs and has_crc(earlier)):  # Then only the sum itself can tell.
            return _comparing(target, output, earlier)
        if comparison.is_intact(path, layout):
            return replace(target, action=Action.SKIP)
    if existing.is_folder:
        manifest.own_files(path, layout.files)  # Where --force would not help, say so.
    raise in_the_way(path, "is not this average")


def _has_other_files(target: Target, layout: Layout) -> bool:
    """Whether other files were written than would be now, or it has gained weights that a loader takes."""
    known = manifest.read(target.path)
    _, gained = manifest.sort_out(target.path, layout.files)
    if known is None or {*known.files, manifest.NAME} != set(layout.files):
        return True
    if gained:
        target.notices.append(f"{target.path} has gained {listing(gained)}, which distavg did not write.")
    return any(registry.detect_folder([paths.name(name)]) for name in gained)


def _comparing(target: FileTarget, output: OutputPlan, earlier_record: dict[str, Any]) -> FileTarget:
    layout = registry.lay_out(target.path, output.contents, RecordText(earlier_record, is_final=True))
    draft = comparison.Comparison(target.path, in_the_way(target.path, "is not this average, byte for byte"))
    return replace(target, sink=FileSink(layout, draft), action=Action.COMPARE)


def in_the_way(path: str, why: str) -> OutputError:
    return OutputError(
        f"{path} exists, and {why}. Pass --force to replace it, or choose another -o.",
        advice=[Advice.use(force=True)],
    )
