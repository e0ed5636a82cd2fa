"""Name the checkpoints that came and went unseen. Only the run's usual interval tells of them."""

from collections import Counter
from itertools import pairwise

from distavg import limits
from distavg.discovery.candidates import Candidate
from distavg.discovery.names import Role
from distavg.errors import listing


def notices_of_gaps(counted: list[Candidate], new: list[Candidate], seen: list[Candidate]) -> list[str]:
    """For the steps between the last `counted` one and the `new` ones, but for those that were `seen`."""
    moments = [checkpoint.moment for checkpoint in (*counted, *new)]
    units = {moment and moment[0] for moment in moments}
    if not counted or len(units) > 1 or None in units:
        return []
    steps = [moment[1] for moment in moments if moment]
    known = {*steps, *(step for checkpoint in seen for step in _numbers(checkpoint))}
    if len(steps) < 3:  # One interval shows nothing, so the start of the run gives another.
        known.add(0)
    neighbours = list(pairwise(sorted(known)))
    intervals = Counter(later - earlier for earlier, later in neighbours)
    usual = min(intervals, key=lambda interval: (-intervals[interval], interval), default=1)
    missing = [
        str(step)
        for earlier, later in neighbours
        if earlier >= steps[len(counted) - 1] and (later - earlier) % usual == 0
        for step in range(earlier + usual, later, usual)[: limits.CHECKPOINTS]
    ]
    if not missing:
        return []
    return [
        f"The run has no checkpoint of {units.pop()} {listing(missing, 10)}. If it saved one, "
        "that was deleted before it could be read, and is not in the average."
    ]


def _numbers(checkpoint: Candidate) -> tuple[int, ...]:
    return checkpoint.moment[1:] if checkpoint.moment else checkpoint.name.integers(Role.BARE)[-1:]
