"""Lay each output out as files, and decide on one that exists: already done, replaced or refused."""

from dataclasses import replace

from distavg import storage
from distavg.errors import OutputError, listing
from distavg.formats import registry
from distavg.formats.layout import Layout, RecordText, has_crc
from distavg.planning.output_plan import OutputPlan, RunPlan
from distavg.selection.choices import Selection
from distavg.sinks import comparison, guard
from distavg.sinks.base import Target
from distavg.sinks.files import FileSink
from distavg.storage import File, manifest, paths

_LARGE_BYTES = 1 << 20


def file_targets(plan: RunPlan, is_dry_run: bool = False) -> list[Target]:
    """For a dry run, an output that is in the way is a notice and no error."""
    large: dict[bytes, bytes] = {}
    return [_file_target(output, plan.selection, is_dry_run, large) for output in plan.outputs]


def _file_target(
    output: OutputPlan, selection: Selection, is_dry_run: bool, large: dict[bytes, bytes]
) -> Target:
    given = output.choice.path or "averaged" + registry.default_suffix(output.contents)
    path = given.rstrip("/") or given
    existing = guard.check_place(path, selection)
    layout = registry.lay_out(path, output.contents, RecordText(output.record))
    if given != path and not layout.is_folder:
        raise OutputError(f"{given} names a folder, but this average is one file. Give -o the file's name.")
    _share_large_bytes(layout, large)
    may_replace = output.choice.options["force"] or (existing is not None and _is_unfinished(existing))
    sink = FileSink(layout, storage.draft(path, may_replace))
    target = Target(
        path, sink, registry.output_format(path, output.contents).has_envelope, notices=layout.notices
    )
    try:
        if existing and not may_replace:
            target = _keeping(existing, target, layout, output)
        elif existing and existing.is_folder:
            manifest.own_files(path, layout.files)  # Refuses a folder that has files of the user's.
    except OutputError as refusal:
        if not is_dry_run:
            raise
        target.notices.append(f"The run would be refused: {refusal}")
    if target.is_compared and is_dry_run:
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


def _is_unfinished(output: File) -> bool:
    if not output.is_folder:
        return False
    if known := manifest.read(output.path):
        return known.is_unfinished
    return paths.is_url(output.path) and not storage.children(output.path)


def _keeping(existing: File, target: Target, layout: Layout, output: OutputPlan) -> Target:
    """Without --force, an output that exists must turn out to be this very average."""
    path, earlier, record = target.path, guard.record_of(existing) or {}, output.record
    gained = manifest.sort_out(path, layout.files)[1] if existing.is_folder and earlier else []
    is_same_job = all(earlier.get(field) == record[field] for field in ("checkpoints", "options"))
    # Other weights in the folder may be what a loader takes.
    if is_same_job and not any(registry.detect_folder([paths.name(name)]) for name in gained):
        if gained:
            target.notices.append(f"{path} has gained {listing(gained)}, which distavg did not write.")
        if record["digest"] is None or earlier.get("digest") != record["digest"] or not has_crc(earlier):
            # Only the sum itself can show whether the inputs are still the same.
            as_it_was = registry.lay_out(path, output.contents, RecordText(earlier, is_final=True))
            known = manifest.read(path) if existing.is_folder else None
            if set(as_it_was.files) == ({*known.files, manifest.NAME} if known else {""}):
                draft = comparison.Comparison(path, _in_the_way(path, "is not this average, byte for byte"))
                return replace(target, sink=FileSink(as_it_was, draft), is_compared=True)
        elif comparison.is_intact(path, layout):
            return replace(target, already_done=True)
    if existing.is_folder:
        manifest.own_files(path, layout.files)  # Where --force would not help, say so.
    raise _in_the_way(path, "is not this average")


def _in_the_way(path: str, why: str) -> OutputError:
    return OutputError(f"{path} exists, and {why}. Pass --force to replace it, or choose another -o.")
