"""Order the candidates, narrow them down for each output, and weight them. Selection starts here."""

import math

from distavg import storage
from distavg.discovery import metrics
from distavg.discovery.candidates import Candidate, Found
from distavg.errors import Advice, InputError, UsageError, listing
from distavg.options import Options, values
from distavg.report import DANGLING, NOT_CHOSEN, PassedOver
from distavg.selection import filters, methods, order, ranking
from distavg.selection.choices import Choice, Selection, Source
from distavg.selection.sweeps import Variant
from distavg.storage import paths


def select(found: Found, variants: list[Variant], options: Options) -> Selection:
    notices = found.notices + [notice for candidate in found.candidates for notice in candidate.info.notices]
    _bind_weights(found.candidates, options)
    candidates = order.oldest_first(found.candidates, options, notices.append)
    is_ranked = options["metric"] or options["best"]
    metric = ranking.full_metric_name(candidates, options["metric"]) if is_ranked else None
    shares = [_shares(candidates, variant.options | {"metric": metric}, notices) for variant in variants]
    if not all(shares):
        raise UsageError("All coefficients are 0.")
    used = [candidate for candidate in candidates if any(candidate in share for share in shares)]
    for candidate in used:
        if candidate.problem:
            raise candidate.problem
    averages = [candidate.file.path for candidate in used if candidate.is_average]
    if 0 < len(averages) < len(used):
        notices.append(f"These inputs are averages themselves: {listing(averages)}.")
    notices += order.repeated_steps(used)
    if len(candidates) == 1:
        notices.append(
            f"{candidates[0].file.path} is the only checkpoint, so there is nothing to average it with."
        )

    numbers = {candidate: number for number, candidate in enumerate(used)}
    choices = []
    for variant, share in zip(variants, shares, strict=True):
        coefficients = {numbers[candidate]: coefficient for candidate, coefficient in share.items()}
        reference = numbers[_reference(share, options)]
        choices.append(Choice(variant.path, variant.options, coefficients, reference))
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
    if options["base"]:
        selection.add_base(storage.stat(paths.clean(options["base"])))
    if options["like"]:
        selection.add_like(storage.stat(paths.clean(options["like"])))
    return selection


def _shares(candidates: list[Candidate], options: Options, notices: list[str]) -> dict[Candidate, float]:
    """One output's checkpoints, with their coefficients."""
    chosen = filters.narrow(candidates, options, notices.append)
    coefficients = methods.coefficients_for(chosen, options, notices.append)
    return {candidate: value for candidate, value in zip(chosen, coefficients, strict=True) if value}


def _reference(share: dict[Candidate, float], options: Options) -> Candidate:
    if options["reference"] is None:
        return ([candidate for candidate, value in share.items() if value > 0] or list(share))[-1]
    path = paths.clean(options["reference"])
    for key in (paths.absolute, storage.identity):
        for candidate in share:
            if any(key(file.path) == key(path) for file in (candidate.file, *candidate.twins)):
                return candidate
    selected = [candidate.file.path for candidate in share]
    raise InputError(
        f"--reference {path} is not among the selected checkpoints: {listing(selected)}.",
        advice=[Advice.use(reference=path) for path in selected[:5]],
    )


def _source(candidate: Candidate, metric: str | None) -> Source:
    info = candidate.info
    score = metrics.scores_of(candidate).get(metric or "", math.nan)
    return Source(candidate.file, info.step, info.epoch, score if math.isfinite(score) else None)


def _bind_weights(candidates: list[Candidate], options: Options) -> None:
    """`--weights` belong to the inputs as listed, so they are bound before any ordering."""
    weights = values(options, "weights")
    listed = sum(candidate.weight is not None for candidate in candidates)
    if listed and (weights or options["method"] != "mean"):
        raise UsageError("The list has coefficients, so it goes with neither --weights nor --method.")
    if listed not in (0, len(candidates)):
        raise UsageError("Some of the inputs have coefficients, and some have none. Give all or none.")
    if weights and len(weights) != len(candidates):
        raise UsageError(f"--weights has {len(weights)} values, for {len(candidates)} checkpoints.")
    if options["no_normalize"] and not (weights or listed):
        raise UsageError("--no-normalize goes with --weights, or with coefficients in the list.")
    for candidate, weight in zip(candidates, weights, strict=False):
        candidate.weight = float(weight)
