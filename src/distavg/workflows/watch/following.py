"""A watch with `--last` or `--best`. It has no state: its outputs follow the selection."""

from dataclasses import replace

from distavg.discovery.candidates import Candidate, Found
from distavg.discovery.catalog import Catalog
from distavg.discovery.inputs import find_checkpoints
from distavg.errors import NoInputsError
from distavg.options import Inputs, Options
from distavg.planning import record, summary
from distavg.report import PassedOver
from distavg.selection import order
from distavg.selection.choices import Selection
from distavg.selection.select import select
from distavg.selection.sweeps import Variant
from distavg.workflows.watch import refusals
from distavg.workflows.watch.outputs import Publisher, Wanted, options_digest
from distavg.workflows.watch.readiness import Readiness
from distavg.workflows.watch.state import runs_of


def update(
    inputs: Inputs, variants: list[Variant], options: Options, publisher: Publisher
) -> list[PassedOver]:
    readiness = Readiness(Catalog(options), options["timeout"])
    found = find_checkpoints(inputs, readiness.catalog, options)
    found.candidates = order.oldest_first(found.candidates, options, publisher.notices.append)
    due: dict[int, Wanted] = {}
    for number, variant in enumerate(variants):
        try:
            selection = _select_whole(found, variant, readiness, publisher.notices)
        except NoInputsError as shortage:
            publisher.notices.append(f"Waiting: {shortage}")
            continue
        refusals.check_place(str(variant.path), found.candidates[-1], readiness)
        if publisher.is_due(wanted := _wanted(selection, inputs, readiness)):
            due[number] = wanted
    if due:
        selection = select(found, [variants[number] for number in due], options)
        publisher.write(selection, list(due.values()), readiness.catalog, [{} for _ in due])
    return found.passed_over


def _select_whole(found: Found, variant: Variant, readiness: Readiness, notices: list[str]) -> Selection:
    """Those that are not whole are taken out of `found`. Only those that would be chosen are looked at."""
    doubtful = [checkpoint for checkpoint in found.candidates if checkpoint.problem]
    selection = None
    while True:
        reasons = {c: readiness.why_unfinished(c, _expected(c, found, readiness)) for c in doubtful}
        unfinished = [checkpoint for checkpoint, reason in reasons.items() if reason]
        if selection and not unfinished:
            return selection
        for checkpoint in unfinished:
            notices.append(f"Waiting for {checkpoint.file.path}. {reasons[checkpoint]}")
            found.candidates.remove(checkpoint)
        if not found.candidates:
            raise NoInputsError("No checkpoint is whole yet.")
        selection = select(replace(found), [variant], variant.options)
        chosen = {source.file for source in selection.sources}
        doubtful = [checkpoint for checkpoint in found.candidates if checkpoint.file in chosen]


def _expected(checkpoint: Candidate, found: Found, readiness: Readiness) -> set[str]:
    """Of the newest: the kinds of members that the two before it have."""
    earlier = found.candidates[-3:-1] if checkpoint is found.candidates[-1] else []
    return set.intersection(*(readiness.kinds_of_members(c.file) for c in earlier)) if earlier else set()


def _wanted(selection: Selection, inputs: Inputs, readiness: Readiness) -> Wanted:
    (choice,) = selection.choices
    assert choice.path
    runs = [spellings[-1] for spellings in runs_of(inputs, choice.path)]
    options = options_digest(choice.options)
    mark = {
        "id": record.digest([runs, options])[:16],
        "options": options,
        "inputs": record.digest([readiness.versions(source.file) for source in selection.sources])[:16],
    }
    return Wanted(choice.path, summary.contributions(choice, selection.sources), mark)
