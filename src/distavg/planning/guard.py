"""What an output may and may not replace."""

from typing import Any

from distavg import storage
from distavg.errors import OutputError
from distavg.formats import singlefile
from distavg.planning import record
from distavg.planning.selection import Selection
from distavg.planning.series import is_named_as_average
from distavg.storage import File, paths


def is_already_done(path: str, new_record: dict[str, Any], selection: Selection, force: bool) -> bool:
    """Refuse a path that must not be written; otherwise say whether this very output lies there."""
    existing = storage.look(path)
    check_apart(path, selection.protected)
    if existing is None:
        return False
    if existing.is_stream:
        raise OutputError(f"{path} is a device or a pipe. An output is a file or a folder.")
    if existing.is_folder and not record.is_our_folder(existing):
        raise OutputError(
            f"{path} is a folder that distavg did not write, so it is never replaced. "
            "Give -o the name of the output itself."
        )
    if _is_training_checkpoint(existing, selection.runs):
        raise _never_replaced(path)
    if force:
        return False
    if (record.of_whole_output(existing) or {}).get("digest") == new_record["digest"]:
        return True
    raise OutputError(
        f"{path} exists, and is not this average. Pass --force to replace it, or choose another -o."
    )


def check_apart(path: str, inputs: list[File]) -> None:
    identity = paths.identity(path)
    for file in inputs:
        other = paths.identity(file.path)
        if other == identity:
            raise _never_replaced(path)
        if other.startswith(identity + "/") or identity.startswith(other + "/"):
            relation = "holds" if len(other) > len(identity) else "lies inside"
            raise OutputError(f"{path} {relation} the input {file.path}. Choose another -o.")


def _is_training_checkpoint(file: File, runs: list[File]) -> bool:
    """Anywhere under a run folder, also where no series was looked for."""
    is_inside = any(paths.identity(file.path).startswith(paths.identity(run.path) + "/") for run in runs)
    if not is_inside or file.is_folder or is_named_as_average(paths.name(file.path)):
        return False
    return singlefile.is_checkpoint(file) and record.of_whole_output(file) is None


def _never_replaced(path: str) -> OutputError:
    return OutputError(
        f"{path} is an input or a checkpoint of the run, so it is never replaced. Choose another -o."
    )
