"""What an output may and may not replace."""

from typing import Any

from distavg import storage
from distavg.errors import OutputError
from distavg.planning import record
from distavg.storage import File, paths


def is_already_done(path: str, new_record: dict[str, Any], protected: list[File], force: bool) -> bool:
    """Refuse a path that must not be written; otherwise say whether this very output lies there."""
    existing = storage.look(path)
    identity = paths.identity(path)
    for file in protected:
        other = paths.identity(file.path)
        if other == identity:
            raise OutputError(
                f"{path} is an input or a checkpoint of the run, so it is never replaced. Choose another -o."
            )
        if other.startswith(identity + "/") or identity.startswith(other + "/"):
            relation = "holds" if len(other) > len(identity) else "lies inside"
            raise OutputError(f"{path} {relation} the input {file.path}. Choose another -o.")
    if existing is None:
        return False
    if existing.is_stream:
        raise OutputError(f"{path} is a device or a pipe. An output is a file or a folder.")
    if existing.is_folder and not record.is_our_folder(existing):
        raise OutputError(
            f"{path} is a folder that distavg did not write, so it is never replaced. "
            "Give -o the name of the output itself."
        )
    if force:
        return False
    if (record.of_whole_output(existing) or {}).get("digest") == new_record["digest"]:
        return True
    raise OutputError(
        f"{path} exists, and is not this average. Pass --force to replace it, or choose another -o."
    )
