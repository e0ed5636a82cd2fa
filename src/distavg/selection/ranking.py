"""Rank checkpoints by a score: which metric is meant, and whether lower or higher is better."""

import math
from collections.abc import Callable

from distavg.discovery import metrics
from distavg.discovery.candidates import Candidate
from distavg.errors import Advice, InputError, UsageError, listing
from distavg.frameworks import conventions
from distavg.options import Options


def full_metric_name(candidates: list[Candidate], typed: str | None) -> str:
    found = metrics.meant(typed, candidates)
    if len(found) == 1:
        return found[0]
    if found:
        problem = f"more than one metric named {typed!r}" if typed else "several metrics"
        each = [Advice.use(metric=name) for name in found]
        raise InputError(
            f"The checkpoints have {problem}. Choose one: {listing(map(str, each), 40)}", advice=each
        )
    names = sorted({name for candidate in candidates for name in metrics.scores_of(candidate)})
    have = f"They have: {listing(names, 40)}." if names else "They have no scores at all."
    notices = [notice for candidate in candidates for notice in candidate.info.notices]
    way_out = notices[0] if notices else "--scores FILE takes others, by checkpoint, step or epoch."
    raise InputError(f"The checkpoints have no metric named {typed or 'score'!r}. {have} {way_out}")


def best_first(
    candidates: list[Candidate], options: Options, notify: Callable[[str], None]
) -> list[Candidate]:
    """Of equals, the newer comes first. Those without a score are left out."""
    metric = options["metric"] or ""
    scores = {candidate: _score(candidate, metric) for candidate in candidates}
    scored = [candidate for candidate in candidates if not math.isnan(scores[candidate])]
    is_higher_better = (options["mode"] or _direction(metric, {c: scores[c] for c in scored})) == "max"
    if unscored := [candidate.file.path for candidate in candidates if math.isnan(scores[candidate])]:
        notify(f"Left out, with no {metric} or a NaN: {listing(unscored)}.")
    own = [candidate for candidate in scored if metric not in candidate.given_scores]
    if 0 < len(own) < len(scored):
        notify(f"--scores has no {metric} for {listing(c.file.path for c in own)}, so the run's own is used.")
    for caveat in dict.fromkeys(filter(None, (candidate.info.caveat for candidate in own))):
        notify(caveat)
    newest_first = scored[::-1]
    return sorted(newest_first, key=scores.__getitem__, reverse=is_higher_better)


def _score(candidate: Candidate, metric: str) -> float:
    """NaN if it has none. If it may have one that cannot be known, to leave it out would be a guess."""
    score = metrics.scores_of(candidate).get(metric)
    unknown = f"The {metric} of {candidate.file.path} is unknown"
    if doubt := candidate.given_doubts.get(metric):
        raise InputError(f"{unknown}: {doubt}.")
    if score is None and (doubt := candidate.info.doubts.get(metric)):
        raise InputError(f"{unknown}: {doubt}. Give the right scores with --scores FILE.")
    if score is None and candidate.info.notices and not candidate.problem:
        raise InputError(f"{candidate.info.notices[0]} So the {metric} of {candidate.file.path} is unknown.")
    return math.nan if score is None else score


def _direction(metric: str, scores: dict[Candidate, float]) -> str:
    """What the run recorded, or else what the name tells."""
    own = [candidate for candidate in scores if metric not in candidate.given_scores]
    recorded = {candidate.info.modes[metric] for candidate in own if metric in candidate.info.modes}
    if len(recorded) == 1:
        return recorded.pop()
    named, lowest, why = conventions.direction(metric), min(scores.values(), default=0), ""
    if recorded:
        why = "The checkpoints disagree. "
    elif named == "min" and lowest < 0:
        why = f"It has negative values, such as {lowest:g}, so it may have been negated. "
    elif named:
        return named
    modes = [Advice.use(mode="min"), Advice.use(mode="max")]
    raise UsageError(
        f"Is a lower or a higher {metric} better? {why}Say so with {modes[0]} or {modes[1]}.", advice=modes
    )
