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
    template = paths.clean(output) if output else None
    if output and os.fspath(output).endswith("/"):  # The user means a folder, which is checked later.
        template = f"{template}/"
    swept = {name: values(options, name) for name in SWEEPS if values(options, name)}
    count = math.prod(map(len, swept.values()))
    if count > limits.OUTPUTS:
        raise UsageError(f"This sweep has {count} outputs, over the limit of {limits.OUTPUTS}.")
    for name in _FIELD.findall(template or ""):
        if name.replace("-", "_") not in swept:
            raise UsageError(f"The output's name has {{{name}}}, but {spelled(name)} is not given.")
    combinations = itertools.product(*swept.values())
    variants = [_variant(template, options, dict(zip(swept, chosen, strict=True))) for chosen in combinations]
    if count > 1 and len({variant.path and storage.lineage(variant.path)[0] for variant in variants}) < count:
        example = "".join(f"-{{{name}}}" for name in swept if len(swept[name]) > 1)
        raise UsageError(
            f"The {count} outputs of this sweep need {count} names. "
            f"Give each value once, and a template such as -o 'avg{example}.pt'."
        )
    return variants


def _variant(template: str | None, options: Options, chosen: dict[str, str]) -> Variant:
    path = template and _FIELD.sub(lambda match: chosen[match[1].replace("-", "_")], template)
    return Variant(path, cast(Options, {**options, **{name: [value] for name, value in chosen.items()}}))
