"""The plan as the engine sees it: tensors to produce, each a weighted sum of stored ones."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from distavg import frameworks
from distavg.discovery.sections import is_masters
from distavg.errors import UsageError
from distavg.formats.blocks import Shape, Stored
from distavg.formats.boxes import Box, cropped
from distavg.formats.contents import Slot
from distavg.formats.dtypes import SIZES, scalar
from distavg.planning.output_plan import OutputPlan, RunPlan, TensorPlan
from distavg.planning.rules import Rule
from distavg.planning.updates import Computed
from distavg.selection import methods
from distavg.selection.choices import Choice


@dataclass(eq=False)
class Row:
    """One output's coefficients, by source."""

    output: int
    coefficients: dict[int, float]  # Of the tensors as they are stored.
    keeps_equal: bool = True  # Whether, where all sources agree, the bytes of the last go out.
    of_updates: dict[int, float] = field(default_factory=dict)  # Of the sources' LoRAs.

    def __post_init__(self) -> None:
        self.verbatim_source = next(reversed(self.coefficients or self.of_updates))
        self.sums_to_one = methods.sums_to_one(self.coefficients.values())


class Recipe(NamedTuple):
    """How a tensor is made. Small tensors that share a recipe are made together. The dtypes are real."""

    rule: Rule
    rows: tuple[Row, ...]
    read: str  # The sources' dtype, or if they have several, one that holds them all.
    sum: str
    write: str
    variance: str | None  # If these rows could make a variance negative: the ending of its name.
    has_padding: bool = False  # Which may hold anything. A NaN in the weights shows in the model's too.


class Task(NamedTuple):
    name: str
    shape: Shape
    strides: Shape
    count: int  # type: ignore[assignment]  # Of real numbers.
    stored: dict[int, Stored]  # By schema.
    recipe: Recipe
    computed: Computed | None = None
    origin: Shape | None = None  # If it is a box of the computed tensor: where that begins.


class TaskList(NamedTuple):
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


def make_tasks(plan: RunPlan, outputs: Sequence[tuple[OutputPlan, Sequence[Slot]]]) -> TaskList:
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
        variance = _variance_ending(name)
        has_padding = name.endswith(frameworks.PADDED) and is_masters(wanted.plan.section or "")
        key = (wanted.plan.rule, wanted.rows, dtypes, slot.dtype, variance, has_padding)
        if key not in recipes:
            recipes[key] = _recipe(wanted, dtypes, variance, accumulate)._replace(has_padding=has_padding)
        recipe = recipes[key]
        count = slot.size // SIZES[recipe.write]
        tasks.append(
            Task(
                name,
                slot.shape,
                slot.strides,
                count,
                wanted.stored,
                recipe,
                wanted.plan.computed,
                slot.origin,
            )
        )
    return TaskList(tasks, plan.schema_of)


def _variance_ending(name: str) -> str | None:
    if not name.endswith(frameworks.VARIANCES):
        return None
    return str(next(filter(name.endswith, frameworks.VARIANCES)))


def _recipe(wanted: _Wanted, dtypes: frozenset[str], variance: str | None, accumulate: str) -> Recipe:
    rule, rows = wanted.plan.rule, wanted.rows
    reads, write = {scalar(dtype) for dtype in dtypes}, scalar(wanted.slot.dtype)
    wide = "float64" if "float64" in (reads or {write}) else accumulate
    if reads != {write}:
        rule = Rule.AVERAGE  # A cast is the average of one.
    extrapolates = any(min(row.coefficients.values(), default=0) < 0 for row in rows)
    read = reads.pop() if len(reads) == 1 else "float32" if reads and "float64" not in reads else wide
    return Recipe(rule, rows, read, wide, write, variance if extrapolates else None)


def _wanted_by(number: int, output: OutputPlan, slots: Sequence[Slot], run: RunPlan) -> list[_Wanted]:
    template, base = output.template, run.selection.base
    copied_from = {"reference": output.choice.reference, "base": base}
    known: dict[object, tuple[Row, ...]] = {}
    wanted = []
    for slot in slots:
        plan = template.plan_of(slot)
        source = copied_from.get(plan.origin)
        if source is None:
            stored = {
                schema: found
                for schema, found in zip(template.schemas, plan.in_inputs, strict=False)
                if found
            }
            kind: object = (*stored, plan.rule, plan.override, bool(plan.in_base), bool(plan.computed))
            if kind not in known:
                known[kind] = (_row(number, output.choice, plan, stored.keys(), run),)
            if plan.in_base and base is not None:
                stored[run.schema_of[base]] = plan.in_base
        else:
            stored, kind = {run.schema_of[source]: plan.in_origin}, source
            if kind not in known:
                known[kind] = (Row(number, {source: 1.0}),)
        if slot.origin is not None:
            stored = {
                schema: cropped(whole, Box(slot.origin, slot.shape)) for schema, whole in stored.items()
            }
        key = (plan.name, plan.rule, source, plan.computed, slot[1:])
        wanted.append(_Wanted(key, plan, slot, stored, known[kind]))
    return wanted


def _row(number: int, choice: Choice, plan: TensorPlan, schemas: Container[int], run: RunPlan) -> Row:
    """For a tensor that the inputs of these schemas have."""
    given = choice.coefficients if plan.override is None else choice.overrides[plan.override]
    # The reference comes last, so that its bytes are kept where a tensor is not averaged.
    whole = {
        source: value
        for source, value in sorted(given.items(), key=lambda item: item[0] == choice.reference)
        if value or plan.rule is not Rule.AVERAGE
    }
    present = {source: value for source, value in whole.items() if run.schema_of[source] in schemas}
    base = run.selection.base
    if plan.in_base and base is not None:
        # B + Σ w (x - B), where an input that lacks the tensor counts as B.
        present = {base: 1 - math.fsum(present.values())} | present
        if plan.computed or choice.reference not in present:  # Rank 0 must have the last source.
            present[base] = present.pop(base)
        return Row(number, present, not plan.computed, whole if plan.computed else {})
    if plan.computed:
        return Row(number, {}, False, whole)
    if choice.options["method"] == "task-arithmetic" and plan.rule is Rule.AVERAGE:
        whole = dict(zip(whole, methods.normalized(list(whole.values())), strict=True))
        present = {source: whole[source] for source in present}
    row = Row(number, _renormalized(present, whole, plan.name))
    is_fit = choice.keeps_equal and plan.override is None
    row.keeps_equal = (row.sums_to_one or is_fit) and row.verbatim_source in run.selection.verbatim_sources()
    return row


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
