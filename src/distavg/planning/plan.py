"""From a selection and its checkpoints' headers to tasks and sinks."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from distavg.errors import listing, redact
from distavg.formats.blocks import Checkpoint, byte_size
from distavg.formats.script import Contents, Sink
from distavg.planning import configs, record
from distavg.planning.blueprint import Blueprint
from distavg.planning.catalog import Catalog, Layout
from distavg.planning.matching import Peer
from distavg.planning.selection import Choice, Selection
from distavg.planning.targets import Destination, Target
from distavg.planning.tasks import Demand, Task, make_tasks
from distavg.planning.verdicts import verdicts
from distavg.report import Member, Output, PassedOver, Plan, Verdict
from distavg.storage import File


class Header(NamedTuple):
    """What a rank tells rank 0 about one source."""

    layout: Layout
    files: list[File]
    configs: dict[str, Any]


class Work(NamedTuple):
    """What every rank gets."""

    tasks: list[Task]
    layout_of: list[int]


@dataclass
class Prepared:
    work: Work
    targets: list[Target]
    plan: Plan

    @property
    def sinks(self) -> list[Sink]:
        """One for each output that is still to be written, as the tasks' rows number them."""
        return [target.sink for target in self.targets if not target.already_done]

    def as_carried_out(self) -> Plan:
        """The plan after a run that succeeded: the outputs that it only compared were already done."""
        outputs = [
            replace(output, already_done=True) if target.is_compared else output
            for output, target in zip(self.plan.outputs, self.targets, strict=True)
        ]
        return replace(self.plan, outputs=outputs, bytes_to_write=_bytes_to_write(outputs))


def read_headers(selection: Selection, numbers: Sequence[int], catalog: Catalog) -> dict[int, Header]:
    indexes = catalog.indexes([selection.sources[number].file for number in numbers])
    return {n: Header(i.layout, i.records.files, i.configs) for n, i in zip(numbers, indexes, strict=True)}


def open_templates(selection: Selection, catalog: Catalog) -> dict[int, Checkpoint]:
    """The references and the base: the checkpoints of which more than their sections is needed."""
    numbers = {choice.reference for choice in selection.choices} | {selection.base}
    wanted = sorted((number for number in numbers if number is not None), reverse=True)
    return {number: catalog.open(selection.sources[number].file) for number in wanted}


def prepare(
    selection: Selection,
    gathered: list[dict[int, Header]],
    templates: dict[int, Checkpoint],
    catalog: Catalog,
    destination: Destination,
    main_only: bool,
) -> Prepared:
    headers = {n: h._replace(layout=catalog.intern(h.layout)) for each in gathered for n, h in each.items()}
    paths = [source.file.path for source in selection.sources]
    numbers: dict[Layout, int] = {}
    layout_of = [numbers.setdefault(headers[source].layout, len(numbers)) for source in range(len(paths))]
    files = [list(headers[source].files) for source in range(len(paths))]
    notices = list(selection.notices)
    peers = [Peer(headers[source].layout, path) for source, path in enumerate(paths)]
    base = None if selection.base is None else templates[selection.base]

    @functools.cache
    def design(reference: int) -> tuple[Blueprint, Contents, list[int]]:
        """Outputs with one reference share a blueprint, which is checked against the inputs of them all."""
        choices = [choice for choice in selection.choices if choice.reference == reference]
        sources = sorted({source for choice in choices for source in choice.coefficients})
        each_config = {paths[source]: headers[source].configs for source in (*sources, reference)}
        configs.compare(each_config, paths[reference], notices.append)
        examples = {layout_of[source]: peers[source] for source in reversed(sources)}
        inputs = (templates[reference], peers[reference], list(examples.values()), base)
        blueprint = Blueprint(*inputs, choices[0].options, catalog.declared, notices)
        return blueprint, blueprint.contents(main_only, selection.is_part), list(examples)

    outputs, demands, targets = [], [], []
    for number, choice in enumerate(selection.choices):
        blueprint, contents, layouts = design(choice.reference)
        for names in contents.sections.values():
            configs.check_adapter(names, choice.coefficients, notices.append)
        targets.append(
            target := destination(contents, choice, record.make(choice, selection, files), selection)
        )
        entries = verdicts(blueprint, contents, target.sink.slots, target.has_envelope)
        outputs.append(_output(target, choice, selection, entries))
        if not target.already_done:
            demands.append(Demand(number, blueprint, layouts, target.sink.slots))
    tasks = make_tasks(demands, selection, layout_of)
    if tasks and not any(entry.action == "averaged" for output in outputs for entry in output.entries):
        notices.append("No tensor is averaged: all of the output is copied.")
    dtypes = {frozenset([stored.dtype for stored in task.stored.values()]) for task in tasks}
    if mixed := {dtype for each in dtypes if len(each) > 1 for dtype in each}:
        notices.append(f"The inputs' dtypes differ: {listing(sorted(mixed))}.")
    plan = Plan(
        outputs,
        [PassedOver(redact(each.path), each.reason) for each in selection.passed_over],
        list(dict.fromkeys(map(redact, notices))),
        _bytes_to_read(tasks, layout_of),
        _bytes_to_write(outputs),
    )
    return Prepared(Work(tasks, layout_of), targets, plan)


def _output(target: Target, choice: Choice, selection: Selection, entries: list[Verdict]) -> Output:
    members = []
    for number, coefficient in choice.coefficients.items():
        file, step, epoch, score = selection.sources[number]
        members.append(Member(redact(file.path), step, epoch, score, coefficient))
    reference = redact(selection.sources[choice.reference].file.path)
    return Output(redact(target.path), members, reference, entries, target.sink.size, target.already_done)


def _bytes_to_write(outputs: list[Output]) -> int:
    return sum(output.bytes for output in outputs if not output.already_done)


def _bytes_to_read(tasks: list[Task], layout_of: list[int]) -> int:
    readers: dict[object, dict[int, int]] = {}
    total = 0
    for task in tasks:
        rows = task.recipe.rows
        if rows not in readers:
            readers[rows] = Counter(layout_of[s] for s in {s for row in rows for s in row.coefficients})
        total += sum(count * byte_size(task.stored[layout]) for layout, count in readers[rows].items())
    return total
