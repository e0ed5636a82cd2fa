"""What is in a checkpoint, and whether a run is fit to average."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from distavg.discovery import metrics
from distavg.discovery.candidates import Candidate
from distavg.discovery.catalog import Catalog, Schema
from distavg.discovery.inputs import find_checkpoints
from distavg.discovery.sections import find_structure, full_name, main_section
from distavg.errors import InputError, listing, redact
from distavg.formats import inert
from distavg.formats.blocks import Stored
from distavg.formats.dtypes import SUMMABLE
from distavg.options import Inputs, Options, resolve
from distavg.planning import differences, record
from distavg.planning.differences import shapes_of
from distavg.planning.tasks import make_tasks
from distavg.planning.template import Scope
from distavg.report import PassedOver
from distavg.run import Run
from distavg.selection import order
from distavg.selection.choices import Choice, Selection, Source
from distavg.selection.select import select
from distavg.selection.sweeps import Variant

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class SectionSummary:
    name: str
    tensors: int
    parameters: int  # The elements of its floating tensors, tied ones once.
    dtypes: dict[str, int]  # Tensors of each.
    ties: list[list[str]]


@dataclass
class Inspected:
    path: str
    step: int | None
    epoch: int | None
    scores: dict[str, float | None]  # None stands for a score that is not finite.
    coefficient: float = 0.0
    distance: float | None = None  # From the reference, relative to its norm, on a sample of the weights.
    differences: list[str] = field(default_factory=list)  # In structure, from the reference.


@dataclass(frozen=True)
class Inspection:
    """The reference in detail, and every checkpoint beside it."""

    reference: str
    format: str
    sections: list[SectionSummary]
    optimizers: list[str]
    record: dict[str, Any] | None
    checkpoints: list[Inspected]
    passed_over: list[PassedOver]
    notices: list[str]
    metric: str | None = None  # The full name of the one that was asked for.


def inspect(inputs: Inputs, **given: "Unpack[Options]") -> Inspection:
    """Describe checkpoints from their headers and a small sample. The options decide the coefficients."""
    options = resolve(given)
    catalog = Catalog(options, scores=True)
    found = find_checkpoints(inputs, catalog, options)
    everything = order.oldest_first(found.candidates, options, lambda _: None)
    schemas, problems = _read_schemas(everything, catalog)
    if not schemas:
        raise next(iter(problems.values()))
    found.candidates = [candidate for candidate in found.candidates if candidate in schemas]
    selection = select(found, [Variant(None, options)], options)
    choice = selection.choices[0]
    coefficients = {selection.sources[number].file: value for number, value in choice.coefficients.items()}
    reference = next(
        candidate for candidate in schemas if candidate.file == selection.sources[choice.reference].file
    )
    rows = {candidate: _row(candidate, coefficients.get(candidate.file, 0.0)) for candidate in everything}
    for candidate, problem in problems.items():
        rows[candidate].differences = [str(problem)]
    comparable = []
    for candidate, schema in schemas.items():
        rows[candidate].differences, has_other_shapes = _differences(schema, schemas[reference])
        if candidate is not reference and not has_other_shapes:
            comparable.append(candidate)
    notices = list(
        map(redact, dict.fromkeys(selection.notices if len(everything) > 1 else reference.info.notices))
    )
    if len(schemas) > 1:
        notices += _measure_distances([*comparable, reference], rows, catalog, options)
    checkpoint = catalog.open(reference.file)
    return Inspection(
        reference=redact(checkpoint.path),
        format=checkpoint.form.format,
        sections=[_summary(name, tensors) for name, tensors in schemas[reference].sections.items()],
        optimizers=[
            inert.dotted(found.path) for found in find_structure(checkpoint, catalog.declared).optimizers
        ],
        record=record.parse(checkpoint.record),
        checkpoints=list(rows.values()),
        passed_over=[other.redacted() for other in found.passed_over],
        notices=notices,
        metric=selection.metric,
    )


def _read_schemas(
    candidates: list[Candidate], catalog: Catalog
) -> tuple[dict[Candidate, Schema], dict[Candidate, InputError]]:
    schemas, problems = {}, {}
    for candidate in candidates:
        try:
            if candidate.problem:
                raise candidate.problem
            schemas[candidate] = catalog.index(candidate.file).schema
        except InputError as error:
            problems[candidate] = error
    return schemas, problems


def _row(candidate: Candidate, coefficient: float) -> Inspected:
    info = candidate.info
    scores = {
        name: value if math.isfinite(value) else None for name, value in metrics.scores_of(candidate).items()
    }
    return Inspected(redact(candidate.file.path), info.step, info.epoch, scores, coefficient)


def _summary(name: str, tensors: dict[str, Stored]) -> SectionSummary:
    names: dict[Stored, list[str]] = {}
    for key, stored in tensors.items():
        names.setdefault(stored, []).append(key)
    parameters = sum(math.prod(stored.shape) for stored in names if stored.dtype in SUMMABLE)
    ties = [keys for stored, keys in names.items() if len(keys) > 1 and 0 not in stored.shape]
    return SectionSummary(
        name, len(tensors), parameters, dict(Counter(s.dtype for s in tensors.values())), ties
    )


def _all_tensors(schema: Schema, other: Schema) -> dict[str, Stored]:
    """By their full names. If the other checkpoint is bare, the main section's are bare too."""
    main = main_section(schema.sections) if list(other.sections) == [""] else None
    return {
        full_name("" if section == main else section, name): stored
        for section, tensors in schema.sections.items()
        for name, stored in tensors.items()
    }


def _differences(schema: Schema, reference: Schema) -> tuple[list[str], bool]:
    """In words, and whether any is one of shape."""
    if schema is reference:
        return [], False
    ours, theirs = _all_tensors(reference, schema), _all_tensors(schema, reference)
    compared = differences.compare(shapes_of(ours), shapes_of(theirs))
    found = {name: theirs[their_name] for name, their_name in compared.pairs.items()}
    kinds = {
        "lacks": compared.lacking,
        "adds": compared.extra,
        "shape of": [
            f"{name} is {list(found[name].shape)}, not {list(ours[name].shape)}" for name in compared.reshaped
        ],
        "dtype of": [
            f"{name} is {stored.dtype}, not {ours[name].dtype}"
            for name, stored in found.items()
            if stored.dtype != ours[name].dtype
        ],
    }
    return [f"{kind} {listing(names, 3)}" for kind, names in kinds.items() if names], bool(compared.reshaped)


def _measure_distances(
    candidates: list[Candidate], rows: dict[Candidate, Inspected], catalog: Catalog, options: Options
) -> list[str]:
    """Fill in each one's distance from the last, on the sample that a mean would take. Returns notices."""
    from distavg.engine import sample  # With it comes NumPy.

    lenient = resolve({"missing": "average", "section": options["section"], "only": options["only"]})
    count = len(candidates)
    choice = Choice(None, lenient, dict.fromkeys(range(count), 1 / count), reference=count - 1)
    selection = Selection([Source(candidate.file) for candidate in candidates], [choice])
    run = Run.for_headers(options, catalog)
    try:
        plan = run.plan_alone(selection, Scope.SAMPLE)
        contents = plan.outputs[0].contents
        tensors = (
            inert.as_tensor(value) for values in contents.sections.values() for value in values.values()
        )
        slots = dict.fromkeys(contents.slot(tensor) for tensor in tensors if tensor)
        task_list = make_tasks(plan, [(plan.outputs[0], list(slots))])
        sampler = sample.Sampler(task_list.tasks)
        sampler.read_alone(run.readers(selection, task_list, plan.extents))
    except InputError as error:
        try:  # Adapters need not have the same tensors.
            run.plan_alone(selection, reads_weights=False)
        except InputError:
            return [f"These cannot be averaged: {error}"]
        return []
    distances = sample.distances(sampler.samples, choice.reference)
    for number, distance in distances.items():
        rows[candidates[number]].distance = distance
    names = [rows[candidate].path for candidate in candidates]
    return sample.notices([sampler.likeness(sampler.samples)], names)
