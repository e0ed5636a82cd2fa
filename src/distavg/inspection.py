"""What is in a checkpoint, and whether a run is fit to average."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from distavg import storage
from distavg.engine.run import Job, prepare
from distavg.engine.team import Team
from distavg.errors import InputError, listing, redact
from distavg.formats import inert
from distavg.formats.blocks import Stored
from distavg.formats.dtypes import SUMMABLE
from distavg.formats.filesink import FileSink
from distavg.formats.script import Contents, Hole, Script
from distavg.options import Inputs, Options, resolve
from distavg.planning import filters, record
from distavg.planning.catalog import Catalog, Layout
from distavg.planning.inputs import find_checkpoints
from distavg.planning.matching import pair_names
from distavg.planning.sections import dissect, full_name, main_section
from distavg.planning.selection import Choice, Selection, Source, choose
from distavg.planning.series import Candidate
from distavg.planning.targets import Target
from distavg.report import PassedOver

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


def inspect(inputs: Inputs, **given: "Unpack[Options]") -> Inspection:
    """Describe checkpoints from their headers and a small sample. The options decide the coefficients."""
    options = resolve(given)
    catalog = Catalog(options, scores=True)
    found = find_checkpoints(inputs, catalog)
    everything = filters.ordered(found.candidates, options, lambda _: None)
    layouts, problems = _layouts(everything, catalog)
    passed_over = [PassedOver(redact(each.path), each.reason) for each in found.passed_over]
    if not layouts:
        raise next(iter(problems.values()))
    found.candidates = [each for each in found.candidates if each in layouts]
    selection = choose(found, [(None, options)], options)
    choice = selection.choices[0]
    coefficients = {selection.sources[number].file: value for number, value in choice.coefficients.items()}
    reference = next(each for each in layouts if each.file == selection.sources[choice.reference].file)
    rows = {}
    for each in everything:
        facts = each.peek.facts
        scores = {name: value if math.isfinite(value) else None for name, value in facts.scores.items()}
        row = rows[each] = Inspected(
            redact(each.file.path), facts.step, facts.epoch, scores, coefficients.get(each.file, 0.0)
        )
        row.differences = (
            [str(problems[each])] if each in problems else _differences(layouts[each], layouts[reference])
        )
    notices = [redact(notice) for notice in selection.notices]
    if len(layouts) > 1:
        notices += _measure(
            [*(each for each in layouts if each is not reference), reference], rows, catalog, options
        )
    checkpoint = catalog.open(reference.file)
    return Inspection(
        redact(checkpoint.path),
        checkpoint.format,
        [_summary(name, tensors) for name, tensors in layouts[reference].sections.items()],
        [inert.dotted(path) for path, _, _ in dissect(checkpoint, catalog.declared).optimizers],
        record.parse(checkpoint.record),
        list(rows.values()),
        passed_over,
        notices,
    )


def _layouts(
    candidates: list[Candidate], catalog: Catalog
) -> tuple[dict[Candidate, Layout], dict[Candidate, InputError]]:
    layouts, problems = {}, {}
    for each in candidates:
        try:
            if each.peek.problem:
                raise each.peek.problem
            layouts[each] = catalog.index(each.file).layout
        except InputError as error:
            problems[each] = error
    return layouts, problems


def _summary(name: str, tensors: dict[str, Stored]) -> SectionSummary:
    names: dict[Stored, list[str]] = {}
    for key, stored in tensors.items():
        names.setdefault(stored, []).append(key)
    parameters = sum(math.prod(stored.shape) for stored in names if stored.dtype in SUMMABLE)
    ties = [keys for stored, keys in names.items() if len(keys) > 1 and 0 not in stored.shape]
    return SectionSummary(
        name, len(tensors), parameters, dict(Counter(s.dtype for s in tensors.values())), ties
    )


def _flat(layout: Layout, other: Layout) -> dict[str, Stored]:
    main = main_section(layout.sections) if list(other.sections) == [""] else None
    return {
        full_name("" if title == main else title, name): stored
        for title, tensors in layout.sections.items()
        for name, stored in tensors.items()
    }


def _differences(layout: Layout, reference: Layout) -> list[str]:
    if layout is reference:
        return []
    theirs, ours = _flat(layout, reference), _flat(reference, layout)
    pairs = pair_names(ours, theirs)
    both = [(name, theirs[there], ours[name]) for name, there in pairs.items()]
    matched = set(pairs.values())
    kinds = {
        "lacks": [name for name in ours if name not in pairs],
        "adds": [name for name in theirs if name not in matched],
        "shape of": [
            f"{name} is {list(a.shape)}, not {list(b.shape)}" for name, a, b in both if a.shape != b.shape
        ],
        "dtype of": [f"{name} is {a.dtype}, not {b.dtype}" for name, a, b in both if a.dtype != b.dtype],
    }
    return [f"{kind} {listing(names, 3)}" for kind, names in kinds.items() if names]


def _measure(
    candidates: list[Candidate], rows: dict[Candidate, Inspected], catalog: Catalog, options: Options
) -> list[str]:
    """Fill in the distances, of all that could be averaged with the last. Returns notices."""
    from distavg.engine import sample
    from distavg.engine.stream import sample_only

    fit = [
        each for each in candidates if not any(text.startswith("shape") for text in rows[each].differences)
    ]
    lenient = resolve({"missing": "average", "section": options["section"], "only": options["only"]})
    choice = Choice(None, lenient, dict.fromkeys(range(len(fit)), 1 / len(fit)), len(fit) - 1)
    selection = Selection([Source(each.file) for each in fit], [choice])

    def nowhere(contents: Contents, *_: Any) -> Target:
        tensors = (
            inert.as_tensor(value) for values in contents.sections.values() for value in values.values()
        )
        slots = [contents.slot(tensor) for tensor in tensors if tensor]
        holes: Script = [Hole(slot, 0, slot.size) for slot in slots]
        return Target("", FileSink({"": holes}, storage.draft("", replace=False)))

    try:
        _, prepared = prepare(
            Job(lenient, lambda _: selection, nowhere), Team("cpu", options["timeout"]), catalog
        )
        assert prepared
        sampler = sample_only(selection, prepared.work, catalog)
    except InputError as error:
        return [f"These cannot be averaged: {error}"]
    distances = sample.distances(sampler.samples, choice.reference)
    for number, distance in distances.items():
        rows[fit[number]].distance = distance.relative
    names = [rows[each].path for each in fit]
    return sample.notices(distances, names, choice.reference) if sampler.is_telling else []
