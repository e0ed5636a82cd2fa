"""Which of the checkpoints' scores is meant by the name that the user typed."""

import re
from collections.abc import Callable, Collection, Iterable

from distavg.discovery import names
from distavg.discovery.candidates import Candidate


def matches(typed: str, known: Collection[str], prefixes: Iterable[str] = ()) -> list[str]:
    """The names that fit best. If no other does, `loss` finds `val/loss`, and `valid_wer` `valid WER`."""
    plain = _plain(typed)
    prefixed = {_plain(prefix + typed) for prefix in prefixes}
    tests: list[Callable[[str], bool]] = [
        lambda name: name == typed,
        lambda name: _plain(name) == plain,
        lambda name: _plain(name) in prefixed,
        lambda name: name.endswith("." + typed),
        lambda name: _plain(name).endswith(" " + plain),
        lambda name: _plain(re.sub(r"\(\w\)$", "", name)).endswith(" " + plain),  # As in mAP50(B).
    ]
    return next((found for test in tests if (found := sorted(filter(test, known)))), [])


def _plain(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", name.lower()))


def meant(typed: str | None, candidates: Collection[Candidate]) -> list[str]:
    """The user's own scores come first. If they have one metric, it needs no name."""
    given = {name for candidate in candidates for name in (*candidate.given_scores, *candidate.given_doubts)}
    if typed is None:
        return sorted({name for candidate in candidates for name in candidate.given_scores})
    # The user may have typed all that stands before the score in a name.
    if any(typed in candidate.name.pattern.text for candidate in candidates):
        typed = names.without_plain_words(typed) or typed
    own = {name for candidate in candidates for name in (*candidate.info.scores, *candidate.info.doubts)}
    return matches(typed, given) or matches(typed, own, {candidate.info.prefix for candidate in candidates})


def scores_of(candidate: Candidate) -> dict[str, float]:
    return candidate.info.scores | candidate.given_scores
