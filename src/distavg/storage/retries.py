"""Requests to remote storage: tried again when they fail, and sent again when they stall."""

import concurrent.futures
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import tenacity

from distavg.errors import DistavgError, InputError, MissingFileError
from distavg.threads import in_thread

if TYPE_CHECKING:
    from distavg.storage.connections import Connection

T = TypeVar("T")

ATTEMPTS = 6
_STALL_SECONDS = (1.5, 6, 24, 96)  # The silence after which a request is sent once more, each time.
_last_activity = 0.0  # When any request was last answered, or sent again.


def retried(
    connection: "Connection", request: Callable[[], T], is_transient: Callable[[BaseException], bool]
) -> T:
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        wait=tenacity.wait_exponential(0.2) + tenacity.wait_random(0, 0.1),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        before_sleep=lambda _: connection.reconnect(),
        reraise=True,
    )
    return retrying(request)


def read(url: str, connection: "Connection", request: Callable[[], T]) -> T:
    """The answer to a request that changes nothing, or one of our errors."""

    def attempt() -> T:
        if connection.lock is None:
            return _hedged(request)
        with connection.lock:
            return request()

    try:
        return retried(connection, attempt, _is_transient)
    except (DistavgError, MemoryError):
        raise
    except Exception as error:  # Each back end has errors of its own.
        if _is_missing(error):
            raise MissingFileError(f"{url}: No such file or directory.") from None
        reason = error.__cause__ if isinstance(error, FileNotFoundError) else error
        raise InputError(f"{url} could not be read: {str(reason) or type(reason).__name__}") from None


def _hedged(request: Callable[[], T]) -> T:
    """Send a request again if it stalls, and take the first answer.

    On a slow link, every request is slow. So one has stalled only if no other is being answered either,
    and it is never given up.
    """
    global _last_activity
    sent, since = [in_thread(request)], time.monotonic()
    patiences = list(_STALL_SECONDS)
    while True:
        left = max(since, _last_activity) + patiences[0] - time.monotonic() if patiences else None
        if left is not None and left <= 0:
            patiences.pop(0)
            _last_activity = time.monotonic()
            sent.append(in_thread(request))
        elif done := concurrent.futures.wait(sent, left, concurrent.futures.FIRST_COMPLETED).done:
            _last_activity = time.monotonic()
            return done.pop().result()


def _is_missing(error: BaseException) -> bool:
    # fsspec reports every failed HTTP look-up as a missing file, with the truth as its cause.
    cause = error.__cause__
    from_http = type(cause).__module__.startswith("aiohttp") or isinstance(cause, TimeoutError)
    return isinstance(error, FileNotFoundError) and (not from_http or getattr(cause, "status", 0) == 404)


def _is_transient(error: BaseException) -> bool:
    status = getattr(error, "status", None) or getattr(error.__cause__, "status", None)
    if isinstance(status, int) and status >= 400:
        return status >= 500 or status in (408, 429)
    final = DistavgError | MemoryError | PermissionError | ValueError | TypeError | NotImplementedError
    return isinstance(error, Exception) and not isinstance(error, final) and not _is_missing(error)
