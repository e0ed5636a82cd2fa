"""The plan as the engine sees it: tensors to produce, each a weighted sum of stored ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from distavg.errors import UsageError
from distavg.formats.blocks import Shape, Slot, Stored
from distavg.formats.dtypes import SIZES, scalar
from distavg.planning import coefficients
from distavg.planning.blueprint import Blueprint, Entry
from distavg.planning.rules import Rule
from distavg.planning.selection import Selection


@dataclass(eq=False)
class Row:
    """One output's coefficients, by source. Where all sources agree, the bytes of the last are kept."""

    output: int
    coefficients: dict[int, float]

    def __post_init__(self) -> None:
        self.keeper = next(reversed(self.coefficients))
        self.sums_to_one = abs(math.fsum(self.coefficients.values()) - 1) < 1e-9


class Recipe(NamedTuple):
    """How a tensor is made. Small tensors that share a recipe are made together. The dtypes are real."""

    rule: Rule
    rows: tuple[Row, ...]
    read: str  # The sources' dtype, or the sum's if they have several.
    sum: str
    write: str
    nonnegative: bool


class Task(NamedTuple):
    name: str
    shape: Shape
    strides: Shape
    count: int  # type: ignore[assignment]  # Of real numbers.
    stored: dict[int, Stored]  # By layout.
    recipe: Recipe


class Demand(NamedTuple):
    """The slots that one output's sink wants, in its order."""

    choice: int
    blueprint: Blueprint
    layouts: list[int]  # Of the blueprint's peers.
    slots: list[Slot]


@dataclass(slots=True)
class _Draft:
    key: object
    entry: Entry
    slot: Slot
    stored: dict[int, Stored]
    rows: tuple[Row, ...]


def make_tasks(demands: Sequence[Demand], selection: Selection, layout_of: Sequence[int]) -> list[Task]:
    """One list that has each output's slots in that output's order, and shares the tasks that it can."""
    drafts: list[_Draft] = []
    for output, demand in enumerate(demands):
        drafts = _merge(drafts, _drafts(output, demand, selection, layout_of))
    recipes: dict[object, Recipe] = {}
    accumulate = selection.choices[0].options["accumulate"]
    tasks = []
    for draft in drafts:
        entry, slot = draft.entry, draft.slot
        dtypes = frozenset([stored.dtype for stored in draft.stored.values()])
        key = (entry.rule, draft.rows, dtypes, slot.dtype, entry.name.endswith("running_var"))
        recipe = recipes.get(key) or recipes.setdefault(key, _recipe(*key, accumulate))
        tasks.append(
            Task(entry.name, slot.shape, slot.strides, slot.size // SIZES[recipe.write], draft.stored, recipe)
        )
    return tasks


def _recipe(
    rule: Rule, rows: tuple[Row, ...], dtypes: frozenset[str], write: str, is_variance: bool, accumulate: str
) -> Recipe:
    reads, write = {scalar(dtype) for dtype in dtypes}, scalar(write)
    wide = "float64" if "float64" in reads else accumulate
    if reads != {write}:
        rule = Rule.AVERAGE  # A cast is the average of one.
    extrapolates = any(min(row.coefficients.values()) < 0 for row in rows)
    return Recipe(
        rule, rows, reads.pop() if len(reads) == 1 else wide, wide, write, is_variance and extrapolates
    )


def _drafts(output: int, demand: Demand, selection: Selection, layout_of: Sequence[int]) -> list[_Draft]:
    choice = selection.choices[demand.choice]
    single = {"reference": choice.reference, "base": selection.base or 0}
    rows: dict[object, tuple[Row, ...]] = {name: (Row(output, {one: 1.0}),) for name, one in single.items()}
    drafts = []
    for slot in demand.slots:
        entry = demand.blueprint.entry_of[slot]
        source = single.get(entry.origin)
        if source is None:
            stored = {layout: each for layout, each in zip(demand.layouts, entry.stored, strict=True) if each}
            kind: object = tuple(stored)
            if kind not in rows:
                present = {s: c for s, c in choice.coefficients.items() if layout_of[s] in stored}
                rows[kind] = (Row(output, _renormalized(present, choice.coefficients, entry.name)),)
        else:
            stored, kind = {layout_of[source]: entry.own}, entry.origin
        key = (entry.name, entry.rule, source, slot.dtype, slot.shape, slot.strides)
        drafts.append(_Draft(key, entry, slot, stored, rows[kind]))
    return drafts


def _renormalized(present: dict[int, float], whole: dict[int, float], name: str) -> dict[int, float]:
    if len(present) == len(whole):
        return whole
    try:
        shares = coefficients.normalized(list(present.values()))
    except UsageError:
        raise UsageError(
            f"The coefficients of the checkpoints that have {name!r} have no positive sum."
        ) from None
    return {source: share * math.fsum(whole.values()) for source, share in zip(present, shares, strict=True)}


def _merge(drafts: list[_Draft], more: list[_Draft]) -> list[_Draft]:
    position = {draft.key: index for index, draft in enumerate(drafts)}
    merged: list[_Draft] = []
    taken = 0
    for new in more:
        index = position.get(new.key, -1)
        if index >= taken and all(drafts[index].stored.get(k, v) == v for k, v in new.stored.items()):
            drafts[index].stored |= new.stored
            drafts[index].rows += new.rows
            merged += drafts[taken : index + 1]
            taken = index + 1
        else:
            merged.append(new)
    return merged + drafts[taken:]
