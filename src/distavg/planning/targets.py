"""Where an output goes, and what becomes of one that is there already."""

from collections.abc import Callable
from typing import Any, NamedTuple

from distavg import formats, storage
from distavg.errors import OutputError
from distavg.formats import comparison
from distavg.formats.filesink import FileSink
from distavg.formats.script import Contents, Record, Script, Sink
from distavg.planning import guard, record
from distavg.planning.selection import Choice, Selection
from distavg.storage import File, manifest, paths


class Target(NamedTuple):
    path: str
    sink: Sink
    already_done: bool = False
    has_envelope: bool = True
    is_compared: bool = False  # The sink only compares. If the run succeeds, the output was already done.


# Given what an output holds, the choice behind it and its record, where it goes.
Destination = Callable[[Contents, Choice, dict[str, Any], Selection], Target]


def to_files(
    contents: Contents, choice: Choice, noted: dict[str, Any], selection: Selection, is_dry_run: bool = False
) -> Target:
    """For a dry run, an output that is in the way is a notice and no error."""
    given = choice.path or "averaged" + formats.default_suffix(contents.reference)
    path = given.rstrip("/") or given
    existing = guard.check_place(path, selection)
    scripts = formats.lay_out(path, contents, Record(noted))
    if given != path and "" in scripts:
        raise OutputError(f"{given} names a folder, but this average is one file. Give -o the file's name.")
    replace = choice.options["force"] or (existing is not None and _is_unfinished(existing))
    sink = FileSink(scripts, storage.draft(path, replace))
    target = Target(path, sink, has_envelope=formats.has_envelope(path, contents))
    if existing is None:
        return target
    try:
        if not replace:
            target = _keeping(existing, target, scripts, contents, noted)
        elif existing.is_folder:
            manifest.own_files(path)
    except OutputError as refusal:
        if not is_dry_run:
            raise
        contents.notices.append(f"The run would be refused: {refusal}")
    if target.is_compared and is_dry_run:
        contents.notices.append(
            f"{path} exists, and may be this average. The run would only compute it to compare."
        )
    return target


def _is_unfinished(output: File) -> bool:
    if not output.is_folder:
        return False
    if known := manifest.read(output.path):
        return known.is_unfinished
    return paths.is_url(output.path) and not storage.children(output.path)


def _keeping(
    existing: File, target: Target, scripts: dict[str, Script], contents: Contents, noted: dict[str, Any]
) -> Target:
    """Without --force, an output that exists must turn out to be this very average."""
    path, earlier = target.path, record.of_output(existing) or {}
    if all(earlier.get(field) == noted[field] for field in ("checkpoints", "options")):
        if noted["digest"] is None or earlier.get("digest") != noted["digest"] or not Record.has_crc(earlier):
            # Only the sum itself can show whether the inputs are still the same.
            scripts = formats.lay_out(path, contents, Record(earlier, is_final=True))
            known = manifest.read(path) if existing.is_folder else None
            if set(scripts) == ({*known.files, manifest.NAME} if known else {""}):
                sink = FileSink(scripts, comparison.Comparison(path, not_this_average(path)))
                return target._replace(sink=sink, is_compared=True)
        elif comparison.is_intact(path, scripts):
            return target._replace(already_done=True)
    if existing.is_folder:
        manifest.own_files(path)  # Where --force would not help, say so.
    raise not_this_average(path)


def not_this_average(path: str) -> OutputError:
    return OutputError(
        f"{path} exists, and is not this average. Pass --force to replace it, or choose another -o."
    )
