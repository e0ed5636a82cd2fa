"""Order the candidates, narrow them down for each output, and weight them. Selection starts here."""

import math
from collections.abc import Collection

from distavg import storage
from distavg.discovery import metrics
from distavg.discovery.candidates import Candidate, Found
from distavg.errors import Advice, InputError, UsageError, listing
from distavg.options import Options, values, weights_by_glob
from distavg.report import DANGLING, NOT_CHOSEN, PassedOver
from distavg.selection import filters, methods, order, ranking
from distavg.selection.choices import Choice, Selection, Source
from distavg.selection.sweeps import Variant
from distavg.storage import paths

Share = dict[Candidate, float]


def select(found: Found, variants: list[Variant], options: Options) -> Selection:
    notices = found.notices + [notice for candidate in found.candidates for notice in candidate.info.notices]
    _bind_weights(found.candidates, options)
    by_glob = [
        _bound(found.candidates, weights, "--weights-for", options) for _, weights in weights_by_glob(options)
    ]
    candidates = order.oldest_first(found.candidates, options, notices.append)
    is_ranked = options["metric"] or options["best"]
    metric = ranking.full_metric_name(candidates, options["metric"]) if is_ranked else None
    shares = [
        _shares(candidates, variant.options | {"metric": metric}, by_glob, notices) for variant in variants
    ]
    used = [candidate for candidate in candidates if any(candidate in share for share, *_ in shares)]
    for candidate in used:
        if candidate.problem:
            raise candidate.problem
    averages = [candidate.file.path for candidate in used if candidate.is_average]
    if 0 < len(averages) < len(used):
        notices.append(f"These inputs are averages themselves: {listing(averages)}.")
    notices += order.repeated_steps(used)
    if by_glob:
        globs = listing(repr(glob) for glob, _ in weights_by_glob(options))
        notices.append(f"Tensors that match {globs} have the coefficients of --weights-for instead.")
    if len(candidates) == 1 and not (options["base"] or options["rank"] or options["no_normalize"]):
        notices.append(
            f"{candidates[0].file.path} is the only checkpoint, so there is nothing to average it with."
        )

    numbers = {candidate: number for number, candidate in enumerate(used)}
    choices = []
    for variant, rows in zip(variants, shares, strict=True):
        coefficients, *overrides = ({numbers[each]: value for each, value in row.items()} for row in rows)
        reference = numbers[_reference(rows[0], options)]
        choices.append(Choice(variant.path, variant.options, coefficients, reference, overrides))
    unused = [candidate.file for candidate in candidates if candidate not in numbers]
    not_chosen = [PassedOver(file.path, DANGLING if file.is_dangling else NOT_CHOSEN) for file in unused]
    selection = Selection(
        [_source(candidate, metric) for candidate in used],
        choices,
        passed_over=found.passed_over + not_chosen,
        notices=notices,
        protected=list(found.protected),
        run_folders=found.run_folders,
        metric=metric,
    )
    selection.add_base_and_like(options)
    return selection


def _shares(
    candidates: list[Candidate], options: Options, by_glob: list[Share], notices: list[str]
) -> list[Share]:
    """One output's checkpoints with their coefficients, and then with those for each glob."""
    chosen = filters.narrow(candidates, options, notices.append)
    rows = [methods.coefficients_for(chosen, options, notices.append)]
    rows += (methods.as_given([weights[candidate] for candidate in chosen], options) for weights in by_glob)
    if not any(rows[0]) or not (all(map(any, rows)) or options["method"] == "task-arithmetic"):
        raise UsageError("All coefficients are 0.")
    used = [place for place in range(len(chosen)) if any(row[place] for row in rows)]
    return [{chosen[place]: row[place] for place in used} for row in rows]


def _reference(share: Share, options: Options) -> Candidate:
    if options["reference"] is None:
        positive = [candidate for candidate, value in share.items() if value > 0]
        return (positive or [candidate for candidate, value in share.items() if value])[-1]
    path = paths.clean(options["reference"])
    if candidate := named(path, share):
        return candidate
    selected = [candidate.file.path for candidate in share]
    raise InputError(
        f"--reference {path} is not among the selected checkpoints: {listing(selected)}.",
        advice=[Advice.use(reference=path) for path in selected[:5]],
    )


def named(path: str, candidates: Collection[Candidate]) -> Candidate | None:
    """The one at this path, or else with a twin there, or else the same file."""
    for key in (paths.absolute, storage.identity):
        for candidate in candidates:
            if any(key(file.path) == key(path) for file in (candidate.file, *candidate.twins)):
                return candidate
    return None


def _source(candidate: Candidate, metric: str | None) -> Source:
    info = candidate.info
    score = metrics.scores_of(candidate).get(metric or "", math.nan)
    return Source(candidate.file, info.step, info.epoch, score if math.isfinite(score) else None)


def _bind_weights(candidates: list[Candidate], options: Options) -> None:
    """`--weights` belong to the inputs as listed, so they are bound before any ordering."""
    weights = values(options, "weights")
    listed = sum(candidate.weight is not None for candidate in candidates)
    if listed and (weights or options["method"] not in ("mean", "task-arithmetic")):
        raise UsageError("The list has coefficients, so it goes with neither --weights nor --method.")
    if listed not in (0, len(candidates)):
        raise UsageError("Some of the inputs have coefficients, and some have none. Give all or none.")
    if options["no_normalize"] and not (weights or listed or options["weights_for"]):
        raise UsageError("--no-normalize goes with --weights, or with coefficients in the list.")
    if weights:
        for candidate, weight in _bound(candidates, list(map(float, weights)), "--weights", options).items():
            candidate.weight = weight


def _bound(candidates: list[Candidate], weights: list[float], flag: str, options: Options) -> Share:
    if len(weights) == 1 and options["method"] == "task-arithmetic":
        return dict.fromkeys(candidates, weights[0])
    if len(weights) != len(candidates):
        raise UsageError(f"{flag} has {len(weights)} values, for {len(candidates)} checkpoints.")
    return dict(zip(candidates, weights, strict=True))
