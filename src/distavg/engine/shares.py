"""Divide the tasks into consecutive shares of equal work, for `--parallel tensors`."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from distavg.engine.buckets import TensorRange, ranges
from distavg.formats.dtypes import SIZES
from distavg.planning.tasks import Recipe, Task


class Share(NamedTuple):
    """It is made of the ranges that one process would sum, so the result is the same to the last bit."""

    ranges: list[TensorRange]
    spans: list[range]  # For each output: which of its slots' bytes, all in a row, these make.
    bytes_to_read: int


def share_of(tasks: Sequence[Task], outputs: int, number: int, count: int) -> Share:
    """The `number`-th of `count`. Work is measured in the bytes that are read and written."""

    @cache
    def read_cost(recipe: Recipe) -> int:
        return len({source for row in recipe.rows for source in row.coefficients}) * SIZES[recipe.read]

    def cost(recipe: Recipe) -> int:
        return read_cost(recipe) + len(recipe.rows) * SIZES[recipe.write]

    total, done = sum(task.count * cost(task.recipe) for task in tasks), 0
    own: list[TensorRange] = []
    starts, ends = [0] * outputs, [0] * outputs
    for wanted in ranges(tasks):
        recipe = wanted.task.recipe
        work = wanted.count * cost(recipe)
        owner = (done + work // 2) * count // total
        done += work
        if owner > number:
            break
        for row in recipe.rows:
            ends[row.output] += wanted.count * SIZES[recipe.write]
        if owner == number:
            own.append(wanted)
        else:
            starts = list(ends)
    spans = [range(start, end) for start, end in zip(starts, ends, strict=True)]
    return Share(own, spans, sum(wanted.count * read_cost(wanted.task.recipe) for wanted in own))
