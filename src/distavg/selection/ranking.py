"""Rank checkpoints by a score: which metric is meant, and whether lower or higher is better."""

import math
import re
from collections.abc import Callable

from distavg.discovery.candidates import Candidate
from distavg.errors import InputError, UsageError, listing
from distavg.frameworks import conventions
from distavg.options import Options


def full_metric_name(candidates: list[Candidate], metric: str) -> str:
    """`loss` finds `loss_dict.loss`, if it finds nothing else."""
    names = sorted({name for candidate in candidates for name in candidate.info.scores})
    matches = [metric] if metric in names else [name for name in names if name.endswith("." + metric)]
    if len(matches) != 1:
        have = f"They have: {listing(matches or names, 40)}." if names else "They have no scores at all."
        notices = [notice for candidate in candidates for notice in candidate.info.notices]
        raise InputError(
            f"The checkpoints have {'more than one' if matches else 'no'} metric named {metric!r}. "
            + " ".join([have, *notices[:1]])
        )
    return matches[0]


def best_first(
    candidates: list[Candidate], options: Options, notify: Callable[[str], None]
) -> list[Candidate]:
    """Of equals, the newer comes first. Those without a score are left out."""
    metric = options["metric"] or ""
    is_higher_better = (options["mode"] or _default_mode(metric)) == "max"
    scores = {candidate: candidate.info.scores.get(metric, math.nan) for candidate in candidates}
    unscored = [candidate for candidate in candidates if math.isnan(scores[candidate])]
    for candidate in unscored:
        if candidate.info.notices and not candidate.problem:
            raise InputError(
                f"{candidate.info.notices[0]} So the {metric} of {candidate.file.path} is unknown."
            )
    if unscored:
        notify(
            f"Left out, with no {metric} or a NaN: {listing(candidate.file.path for candidate in unscored)}."
        )
    newest_first = [candidate for candidate in reversed(candidates) if not math.isnan(scores[candidate])]
    return sorted(newest_first, key=scores.__getitem__, reverse=is_higher_better)


def _default_mode(metric: str) -> str:
    words = set(re.findall(r"f1|top\d|[a-z]+", metric.lower())) - {"dict"}
    lower, higher = words & conventions.LOWER_IS_BETTER, words & conventions.HIGHER_IS_BETTER
    if bool(lower) == bool(higher) or words & {"neg", "negative"}:
        raise UsageError(f"Is a lower or a higher {metric} better? Say so with --mode min or --mode max.")
    return "min" if lower else "max"
