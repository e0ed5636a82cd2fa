"""Keep many requests in flight where the storage keeps us waiting, and spend no thread where it does not."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from distavg.storage import paths

T = TypeVar("T")
R = TypeVar("R")

IN_FLIGHT = 32  # Of 2 MiB each, they fill a link of 10 GB/s that takes 5 ms a request.
_NOTICEABLE_SECONDS = 0.002
_REMEMBERED_SECONDS = 0.2  # The steps of a job follow each other, on the same storage.
_expects_waiting_until = 0.0


@cache
def requests() -> ThreadPoolExecutor:
    """The threads in which reads wait."""
    return ThreadPoolExecutor(IN_FLIGHT, thread_name_prefix="distavg-request")


os.register_at_fork(after_in_child=requests.cache_clear)  # A child has none of them.


def each(function: Callable[[T], R], items: Sequence[T], where: str = "") -> list[R]:
    """Map `function` over `items`: concurrently if `where` is a URL, or once most of the time is waiting."""
    global _expects_waiting_until
    results: list[R] = []
    started, worked = time.perf_counter(), time.thread_time()
    is_waiting = paths.is_url(where) or started < _expects_waiting_until
    for item in items:
        if is_waiting and len(items) - len(results) > 1:
            with ThreadPoolExecutor(IN_FLIGHT // 2, thread_name_prefix="distavg-header") as pool:
                return [*results, *pool.map(function, items[len(results) :])]
        results.append(function(item))
        elapsed = time.perf_counter() - started
        is_waiting = elapsed > _NOTICEABLE_SECONDS and elapsed > 3 * (time.thread_time() - worked)
        if is_waiting:
            _expects_waiting_until = time.perf_counter() + _REMEMBERED_SECONDS
    return results
