"""Which section of one checkpoint is which of another."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from distavg.discovery import names
from distavg.discovery.catalog import Schema
from distavg.discovery.sections import full_name
from distavg.storage import paths


class NamedSchema(NamedTuple):
    """A schema, and one checkpoint that has it: to name in messages, and for its configs."""

    schema: Schema
    path: str
    configs: dict[str, Any] | None = None


def pair_sections(ours: NamedSchema, theirs: NamedSchema) -> dict[str, str]:
    """For each of our sections that they have, its name there."""
    own, their = _names(ours, theirs), _names(theirs, ours)
    if len(own) == len(their) == 1 and _have_same_members(ours, theirs):
        return dict(zip(own.values(), their.values(), strict=True))
    pairs = {name: name for name in own if name in their}
    for name in own.keys() - pairs.keys():
        free = [other for other in their if other not in own]
        alike = [other for other in free if is_same_but_for_step(name, ours.path, other, theirs.path)]
        alike = alike or [other for other in free if _is_nested_twin(name, other)]
        if len(alike) == 1:
            pairs[name] = alike[0]
    return {own[name]: their[other] for name, other in pairs.items()}


def compares_members(ours: NamedSchema, theirs: NamedSchema) -> bool:
    """Whether both have members, and not just the same one. Then a lone member matches only its namesake."""
    counts = len(ours.schema.models), len(theirs.schema.models)
    return all(counts) and not (counts == (1, 1) and _have_same_members(ours, theirs))


def _have_same_members(ours: NamedSchema, theirs: NamedSchema) -> bool:
    """A plain file fits any one member, and so does a model whose name is only its trainer's choice."""
    own, their = ours.schema.models, theirs.schema.models
    if not (own and their):
        return True
    if len(own) == len(their) == 1 and (ours.schema.is_joined or theirs.schema.is_joined):
        return True
    return len(own) == len(their) and all(
        is_same_but_for_step(one, ours.path, other, theirs.path)
        for one, other in zip(own, their, strict=True)
    )


def _names(named: NamedSchema, other: NamedSchema) -> dict[str, str]:
    """Its sections by the names to compare, which have a lone member's own name where that matters."""
    sections, models = named.schema.sections, named.schema.models
    if len(models) != 1 or not compares_members(named, other) or models[0] in sections:
        return {name: name for name in sections}
    return {full_name(models[0], name): name for name in sections}


def is_same_but_for_step(name: str, path: str, other: str, other_path: str) -> bool:
    """Whether two names differ only in steps, or in numbers that their checkpoints have in their names."""
    ours, theirs = re.split(r"(\d+)", name), re.split(r"(\d+)", other)
    if ours[::2] != theirs[::2]:
        return False
    own_steps, their_steps = _steps(name, path), _steps(other, other_path)
    numbers = zip(map(int, ours[1::2]), map(int, theirs[1::2]), strict=True)
    return all(own == their or (own in own_steps and their in their_steps) for own, their in numbers)


def _steps(name: str, path: str) -> Collection[int | None]:
    return {*names.parse(name).position, *map(int, re.findall(r"\d+", paths.name(path)))}


def _is_nested_twin(name: str, other: str) -> bool:
    """Their `app.model` for our `model`, or the other way round."""
    return other.rpartition(".")[2] == name.rpartition(".")[2] and ("." in name) != ("." in other)
