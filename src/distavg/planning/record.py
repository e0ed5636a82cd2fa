"""The record that an output carries: its inputs, their coefficients and the options."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from distavg.options import FLAGS, Options, RunOptions, weights_by_glob
from distavg.planning import summary
from distavg.report import Contribution
from distavg.selection.choices import Choice, Selection
from distavg.storage import File, paths

VERSION = 1


def make(
    choice: Choice, selection: Selection, files: Sequence[Sequence[File]], adapter: dict[str, Any] | None
) -> dict[str, Any]:
    """`files` has each source's files. The digest tells them from all others, or is None if nothing can."""
    numbers = [*choice.coefficients, *([] if selection.base is None else [selection.base])]
    checkpoints = stated_checkpoints(summary.contributions(choice, selection.sources))
    record = {"version": VERSION, "checkpoints": checkpoints, "options": stated_options(choice.options)}
    if choice.overrides:
        record["weights_for"] = [
            {"glob": glob, "coefficients": list(row.values())}
            for (glob, _), row in zip(weights_by_glob(choice.options), choice.overrides, strict=True)
        ]
    if adapter:
        record["adapter"] = adapter
    inputs = [fingerprint(selection.sources[number].file, files[number]) for number in numbers]
    return record | {"digest": None if None in inputs else digest([record, inputs])}


def stated_checkpoints(checkpoints: Sequence[Contribution]) -> list[dict[str, Any]]:
    names = paths.relative_names([checkpoint.path for checkpoint in checkpoints])
    return [
        {"path": name, "step": checkpoint.step, "coefficient": checkpoint.coefficient}
        for name, checkpoint in zip(names, checkpoints, strict=True)
    ]


def stated_options(given: Options) -> dict[str, Any]:
    """Those that bear on the result, and are not the defaults. Paths are no one else's business."""
    options = {
        name: value
        for name, value in given.items()
        if name not in RunOptions.__annotations__ and value not in (FLAGS[name].default, [])
    }
    for name in options.keys() & {"base", "scores", "reference", "like"}:
        options[name] = paths.name(path) if isinstance(path := options[name], str) else "(a mapping)"
    return options


def fingerprint(checkpoint: File, files: Sequence[File]) -> str | None:
    """What tells its files, as they are now, from any others. None, if their storage offers nothing."""
    if not all(file.fingerprint for file in files):
        return None
    top = paths.flat(checkpoint.path)  # Two of its folders may have swapped their names.
    return digest(
        sorted((paths.flat(f.path).removeprefix(top), f.size, f.version, f.fingerprint) for f in files)
    )


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def parse(text: str | None) -> dict[str, Any] | None:
    try:
        record = json.loads(text or "null")
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None
