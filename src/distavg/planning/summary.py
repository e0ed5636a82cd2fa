"""A plan as the user sees it, in a dry run and in the report."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal

from distavg.errors import listing, redact
from distavg.formats.blocks import byte_size
from distavg.formats.contents import Slot
from distavg.formats.dtypes import SUMMABLE
from distavg.planning.output_plan import RunPlan, Template, TensorPlan
from distavg.planning.rules import Rule
from distavg.planning.tasks import Task
from distavg.report import Contribution, EntrySummary, Output, Plan
from distavg.selection.choices import Choice, Source

_MOST_NAMES = 20


def of_run(plan: RunPlan, outputs: list[Output], tasks: list[Task], more_notices: list[str]) -> Plan:
    notices = plan.notices + more_notices
    if tasks and not any(entry.action == "averaged" for output in outputs for entry in output.entries):
        notices.append("No tensor is averaged: all of the output is copied.")
    dtype_sets = {frozenset([stored.dtype for stored in task.stored.values()]) for task in tasks}
    if mixed := {dtype for dtypes in dtype_sets if len(dtypes) > 1 for dtype in dtypes}:
        notices.append(f"The inputs' dtypes differ: {listing(sorted(mixed))}.")
    return Plan(
        outputs=outputs,
        passed_over=[other.redacted() for other in plan.selection.passed_over],
        notices=list(dict.fromkeys(map(redact, notices))),
        bytes_to_read=_bytes_to_read(tasks, plan.schema_of),
        bytes_to_write=bytes_to_write(outputs),
    )


def contributions(choice: Choice, sources: Sequence[Source]) -> list[Contribution]:
    found = []
    for number, coefficient in choice.coefficients.items():
        source = sources[number]
        found.append(
            Contribution(redact(source.file.path), source.step, source.epoch, source.score, coefficient)
        )
    return found


def entries(template: Template, slots: Sequence[Slot], has_envelope: bool) -> list[EntrySummary]:
    """What happens to each entry of the reference, given the slots that are written."""
    found = _written_entries(template, slots)
    found += [EntrySummary(name, "left out", tensors, size) for name, tensors, size in template.left_out]
    known = {name for summary in found for name in (summary.entry, summary.entry.partition(".")[0])}
    keeps_envelope = has_envelope and template.contents.only is None
    for name in template.other_entries:
        if name not in known and not (keeps_envelope and name in template.top_tensors):
            found.append(EntrySummary(name, "copied" if keeps_envelope else "left out", 0, 0))
    return found


def _written_entries(template: Template, slots: Sequence[Slot]) -> list[EntrySummary]:
    groups: dict[tuple[str, Literal["averaged", "copied"]], list[Slot]] = defaultdict(list)
    for slot in slots:
        plan = template.plan_of(slot)
        name = plan.name.partition(".")[0] if plan.section is None else plan.section or "weights"
        if plan.origin == "base":
            name += " (base)"
        groups[name, "averaged" if plan.rule is Rule.AVERAGE else "copied"].append(slot)
    found = []
    for (name, action), group in groups.items():
        distinct = {slot.tensor: slot for slot in group}.values()  # Each may be written in shards.
        plans = [template.plan_of(slot) for slot in distinct] if action == "copied" else []
        in_section = [
            plan
            for plan in plans
            if plan.origin != "base" and (plan.section is not None or (name, "averaged") in groups)
        ]
        names = [plan.name.removeprefix(f"{name}.") for plan in in_section[:_MOST_NAMES]]
        reason = " and as ".join(dict.fromkeys(map(_why_copied, in_section)))
        found.append(
            EntrySummary(name, action, len(distinct), sum(slot.size for slot in group), reason, names)
        )
    return sorted(found, key=lambda summary: summary.action != "averaged")


def _why_copied(plan: TensorPlan) -> str:
    if plan.section is None:
        return "attributes"
    if plan.rule is Rule.REQUIRE:
        return "quantized"
    return "excluded or no weights" if plan.in_origin.dtype in SUMMABLE else "integers"


def bytes_to_write(outputs: list[Output]) -> int:
    return sum(output.bytes for output in outputs if not output.already_done)


def _bytes_to_read(tasks: list[Task], schema_of: list[int]) -> int:
    # For each set of rows, how many sources of each schema it reads.
    readers: dict[object, Counter[int]] = {}
    total = 0
    for task in tasks:
        rows = task.recipe.rows
        if rows not in readers:
            sources = {source for row in rows for source in row.coefficients}
            readers[rows] = Counter(schema_of[source] for source in sources)
        total += sum(count * byte_size(task.stored[schema]) for schema, count in readers[rows].items())
        if task.computed and task.computed.part != "down":  # The two factors are read together.
            factors = task.computed.update.factors
            total += sum(
                factors[source].size for row in rows for source in row.of_updates.keys() & factors.keys()
            )
    return total
