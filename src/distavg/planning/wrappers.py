"""Tensor names without the wrappers, such as `module.`, that only some checkpoints of a model have."""

import re
from collections.abc import Collection

from distavg import frameworks


def without_wrappers(name: str) -> str:
    """Without all that may be one. That can take the name of a real submodule away too."""
    return frameworks.ANY_WRAPPER.sub("", name)


def _comparable(name: str) -> str:
    """Without wrappers, and under its old name if torch loads that into the new one."""
    name = without_wrappers(name)
    for new, old in frameworks.OLD_NAMES.items():
        name = re.sub(new, old, name)
    return name


def plain_names(names: Collection[str]) -> dict[str, str]:
    """For each entry that belongs to the wrapped model, its name in the plain one."""
    plain = {name: frameworks.SURE_WRAPPER.sub("", name) for name in names}
    for unwrap in frameworks.UNWRAPS:
        plain = unwrap(plain)
    while inner := _inside_outer_wrapper(plain):
        plain = inner
    is_unambiguous = len(set(plain.values())) == len(plain)
    return plain if is_unambiguous else {name: name for name in names}


def _inside_outer_wrapper(names: dict[str, str]) -> dict[str, str] | None:
    """It is a wrapper only if it holds everything, its own state aside."""
    model = {saved: name for saved, name in names.items() if name not in frameworks.WRAPPER_STATE}
    for wrapper in frameworks.OUTER_WRAPPERS:
        if all(name.startswith(f"{wrapper}.") for name in model.values()):
            return {saved: name.removeprefix(f"{wrapper}.") for saved, name in model.items()}
    return None


def pair_names(ours: Collection[str], theirs: Collection[str]) -> dict[str, str]:
    """For each of our names, theirs. They match across wrappers, as far as that leaves no doubt."""
    our_names = {_comparable(name): name for name in ours}
    their_names = {_comparable(name): name for name in theirs}
    if (len(our_names), len(their_names)) != (len(ours), len(theirs)):  # A submodule is named like a wrapper.
        our_names = {plain: name for name, plain in plain_names(ours).items()}
        their_names = {plain: name for name, plain in plain_names(theirs).items()}
    return {name: their_names[plain] for plain, name in our_names.items() if plain in their_names}
