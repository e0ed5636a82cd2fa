"""The plan as the engine sees it: tensors to produce, each a weighted sum of stored ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from distavg import frameworks
from distavg.errors import UsageError
from distavg.formats.blocks import Shape, Stored
from distavg.formats.contents import Slot
from distavg.formats.dtypes import SIZES, scalar
from distavg.planning.output_plan import OutputPlan, RunPlan, TensorPlan
from distavg.planning.rules import Rule
from distavg.selection import methods


@dataclass(eq=False)
class Row:
    """One output's coefficients, by source. Where all sources agree, the bytes of the last are kept."""

    output: int
    coefficients: dict[int, float]

    def __post_init__(self) -> None:
        self.keeper = next(reversed(self.coefficients))
        self.sums_to_one = methods.sums_to_one(self.coefficients.values())


class Recipe(NamedTuple):
    """How a tensor is made. Small tensors that share a recipe are made together. The dtypes are real."""

    rule: Rule
    rows: tuple[Row, ...]
    read: str  # The sources' dtype, or the sum's if they have several.
    sum: str
    write: str
    variance: str | None  # If these rows could make a variance negative: the ending of its name.


class Task(NamedTuple):
    name: str
    shape: Shape
    strides: Shape
    count: int  # type: ignore[assignment]  # Of real numbers.
    stored: dict[int, Stored]  # By schema.
    recipe: Recipe


class Work(NamedTuple):
    """What every rank gets."""

    tasks: list[Task]
    schema_of: list[int]  # For each source.


@dataclass(slots=True)
class _Wanted:
    """A tensor that some outputs want. Those with an equal `key` can be made together."""

    key: object
    plan: TensorPlan
    slot: Slot
    stored: dict[int, Stored]
    rows: tuple[Row, ...]


def make_work(plan: RunPlan, outputs: Sequence[tuple[OutputPlan, Sequence[Slot]]]) -> Work:
    """One list of tasks that has each output's slots in that output's order, and shares what it can.

    Rows number the outputs as they are given here.
    """
    merged: list[_Wanted] = []
    for number, (output, slots) in enumerate(outputs):
        merged = _merge(merged, _wanted_by(number, output, slots, plan))
    accumulate = plan.selection.choices[0].options["accumulate"]
    recipes: dict[object, Recipe] = {}
    tasks = []
    for wanted in merged:
        name, slot = wanted.plan.name, wanted.slot
        dtypes = frozenset([stored.dtype for stored in wanted.stored.values()])
        key = (wanted.plan.rule, wanted.rows, dtypes, slot.dtype, _variance_ending(name))
        recipe = recipes.get(key) or recipes.setdefault(key, _recipe(*key, accumulate))
        tasks.append(
            Task(name, slot.shape, slot.strides, slot.size // SIZES[recipe.write], wanted.stored, recipe)
        )
    return Work(tasks, plan.schema_of)


def _variance_ending(name: str) -> str | None:
    if not name.endswith(frameworks.VARIANCES):
        return None
    return str(next(filter(name.endswith, frameworks.VARIANCES)))


def _recipe(
    rule: Rule,
    rows: tuple[Row, ...],
    dtypes: frozenset[str],
    write: str,
    variance: str | None,
    accumulate: str,
) -> Recipe:
    reads, write = {scalar(dtype) for dtype in dtypes}, scalar(write)
    wide = "float64" if "float64" in reads else accumulate
    if reads != {write}:
        rule = Rule.AVERAGE  # A cast is the average of one.
    extrapolates = any(min(row.coefficients.values()) < 0 for row in rows)
    return Recipe(
        rule, rows, reads.pop() if len(reads) == 1 else wide, wide, write, variance if extrapolates else None
    )


def _wanted_by(number: int, output: OutputPlan, slots: Sequence[Slot], run: RunPlan) -> list[_Wanted]:
    coefficients, template = output.choice.coefficients, output.template
    source_of = {"reference": output.choice.reference, "base": run.selection.base or 0}
    # By origin for a copy, and otherwise by the schemas that have the tensor.
    rows: dict[object, tuple[Row, ...]] = {
        origin: (Row(number, {one: 1.0}),) for origin, one in source_of.items()
    }
    wanted = []
    for slot in slots:
        plan = template.plan_of(slot)
        source = source_of.get(plan.origin)
        if source is None:
            stored = {
                schema: found for schema, found in zip(template.schemas, plan.stored, strict=True) if found
            }
            kind: object = tuple(stored)
            if kind not in rows:
                present = {s: value for s, value in coefficients.items() if run.schema_of[s] in stored}
                rows[kind] = (Row(number, _renormalized(present, coefficients, plan.name)),)
        else:
            stored, kind = {run.schema_of[source]: plan.own}, plan.origin
        key = (plan.name, plan.rule, source, slot.dtype, slot.shape, slot.strides)
        wanted.append(_Wanted(key, plan, slot, stored, rows[kind]))
    return wanted


def _renormalized(present: dict[int, float], whole: dict[int, float], name: str) -> dict[int, float]:
    """The coefficients of the sources that have a tensor, scaled to the sum of all."""
    if len(present) == len(whole):
        return whole
    try:
        shares = methods.normalized(list(present.values()))
    except UsageError:
        raise UsageError(
            f"The coefficients of the checkpoints that have {name!r} have no positive sum."
        ) from None
    total = math.fsum(whole.values())
    return {source: share * total for source, share in zip(present, shares, strict=True)}


def _merge(earlier: list[_Wanted], more: list[_Wanted]) -> list[_Wanted]:
    """One list that keeps the order of both. A tensor that both want appears once, if the orders allow."""
    position = {wanted.key: index for index, wanted in enumerate(earlier)}
    merged: list[_Wanted] = []
    taken = 0
    for new in more:
        index = position.get(new.key, -1)
        if index >= taken and all(earlier[index].stored.get(k, v) == v for k, v in new.stored.items()):
            earlier[index].stored |= new.stored
            earlier[index].rows += new.rows
            merged += earlier[taken : index + 1]
            taken = index + 1
        else:
            merged.append(new)
    return merged + earlier[taken:]
