"""From options with several values to one output for each combination."""

import itertools
import math
import os
import re
from typing import NamedTuple, cast

from distavg import limits, storage
from distavg.errors import UsageError, spelled
from distavg.options import SWEEPS, Options, PathLike, values
from distavg.storage import paths

_FIELD = re.compile(r"\{(" + "|".join(name.replace("_", "[-_]") for name in SWEEPS) + r")\}")


class Variant(NamedTuple):
    """One output of a sweep, or the only one. Its options have one value each."""

    path: str | None
    options: Options


def expand(output: PathLike | None, options: Options) -> list[Variant]:
    template, swept = output_path(output), _swept(options)
    count = math.prod(map(len, swept.values()))
    if count > limits.OUTPUTS:
        raise UsageError(f"This sweep has {count} outputs, over the limit of {limits.OUTPUTS}.")
    for name in _FIELD.findall(template or ""):
        if name.replace("-", "_") not in swept:
            raise UsageError(f"The output's name has {{{name}}}, but {spelled(name)} is not given.")
    variants = [variant(template, options, chosen) for chosen in combinations(options)]
    if count > 1 and len({path and storage.lineage(path)[0] for path, _ in variants}) < count:
        example = "".join(f"-{{{name}}}" for name in swept if len(swept[name]) > 1)
        raise UsageError(
            f"The {count} outputs of this sweep need {count} names. "
            f"Give each value once, and a template such as -o 'avg{example}.pt'."
        )
    return variants


def output_path(output: PathLike | None) -> str | None:
    """A slash at its end stays: the user means a folder, which is checked later."""
    if not output:
        return None
    return paths.clean(output) + ("/" if os.fspath(output).endswith("/") else "")


def is_template(output: str) -> bool:
    return _FIELD.search(output) is not None


def _swept(options: Options) -> dict[str, list[str]]:
    return {name: values(options, name) for name in SWEEPS if values(options, name)}


def combinations(options: Options) -> list[dict[str, str]]:
    """Each has one value for each option that can sweep and is given."""
    swept = _swept(options)
    return [dict(zip(swept, chosen, strict=True)) for chosen in itertools.product(*swept.values())]


def variant(template: str | None, options: Options, chosen: dict[str, str]) -> Variant:
    path = template and _FIELD.sub(lambda match: chosen[match[1].replace("-", "_")], template)
    return Variant(path, cast(Options, {**options, **{name: [value] for name, value in chosen.items()}}))
