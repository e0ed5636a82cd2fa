"""The communicator of several ranks, or of a real group of one, on torch.distributed."""

import concurrent.futures
import os
import pickle
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist

from distavg.errors import DistavgError, RankError
from distavg.ranks.communicator import TICK_SECONDS, Communicator, Status
from distavg.ranks.roll_call import RollCall
from distavg.threads import in_thread

T = TypeVar("T")
_COLUMNS = 4  # Of a rank's row in a round: whether it has failed, and three counts.
_EXTRA_VALUES = 1024  # A bucket's CRCs travel with a round, as far as they fit.
_STACK_LINE = re.compile(r"frame #\d+: |Exception raised from |<omitting python frames>")


class GroupCommunicator(Communicator):
    """`control` carries the ranks' messages and `data` their sums. They may be one and the same."""

    def __init__(self, control: Any, data: Any, device: str, timeout: float, talks_on: str = "cpu") -> None:
        self.rank, self.size = control.rank(), control.size()
        self.ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self.backend = "gloo" if device == "cpu" else "nccl"
        super().__init__(device, timeout)
        self._control, self._data, self._talks_on = control, data, talks_on
        self.roll_call: RollCall | None = None
        self.owns_data = False

    def _collective(self, start: Callable[[], Any]) -> None:
        self._guarded(lambda: _complete(start(), self._talks_on))

    def _guarded(self, function: Callable[[], T]) -> T:
        """Run in a thread: a signal handler cannot run inside a collective, nor a timeout end it cleanly."""
        future, deadline = in_thread(function), time.monotonic() + self.timeout
        while not concurrent.futures.wait([future], TICK_SECONDS).done:
            if time.monotonic() > deadline or (self.roll_call and self.roll_call.is_under_way):
                raise self.lost(
                    f"Rank {self.rank} heard nothing from the others for {self.timeout:g} seconds."
                )
        if error := future.exception():
            raise self.lost(f"Rank {self.rank} lost its connection to the others: {cause_of(error)}")
        return future.result()

    def lost(self, reason: str) -> RankError:
        self.failed = True
        self.owns_data = False  # Shutting it down would wait for the lost rank.
        if self.roll_call:
            reason, self.speaks = self.roll_call.raise_alarm(reason)
        return RankError(reason)

    def _maximum(self, values: Any) -> Any:
        """The greatest of each of these int64 values over the ranks."""
        tensor, options = torch.from_numpy(values).to(self._talks_on), dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MAX  # type: ignore[assignment]
        self._collective(lambda: self._control.allreduce([tensor], options))
        return tensor.cpu().numpy()

    def _round(
        self, counts: Sequence[int], error: BaseException | None = None, extra: Any = ()
    ) -> tuple[list[list[int]], Any]:
        """Every rank's `counts`, and the maxima of `extra`. If any rank has an error, all raise it.

        Every other collective follows a round, and all rounds have one size. So a rank that has failed can
        say so in the next round, whatever the others are doing.
        """
        message = np.zeros(self.size * _COLUMNS + _EXTRA_VALUES, np.int64)
        message[self.rank * _COLUMNS :][: 1 + len(counts)] = [error is not None, *counts]
        message[self.size * _COLUMNS :][: len(extra)] = extra
        message = self._maximum(message)
        table = message[: self.size * _COLUMNS].reshape(self.size, _COLUMNS)
        if table[:, 0].any():
            self.failed, first = True, int(table[:, 0].argmax())
            told = self._broadcast_from(error and _portable(error, self.rank), first)
            raise error if error and first == self.rank else told
        return table[:, 1 : 1 + len(counts)].tolist(), message[self.size * _COLUMNS :][: len(extra)]

    def _exchange(self, is_busy: bool, error: BaseException | None, maxima: Any) -> Status:
        flat = np.zeros(0, np.int64) if maxima is None else maxima.reshape(-1)
        counts = [is_busy, self.meter.steps(), self.meter.bytes]
        table, extra = self._round(counts, error, flat[:_EXTRA_VALUES])
        busy, steps, sizes = zip(*table, strict=True)
        if not any(busy):
            flat[:_EXTRA_VALUES] = extra
            if len(flat) > _EXTRA_VALUES:
                flat[_EXTRA_VALUES:] = self._maximum(flat[_EXTRA_VALUES:].copy())
        return Status([rank for rank, flag in enumerate(busy) if flag], sum(steps), sum(sizes))

    def counts(self, own: int) -> list[int]:
        """Every rank's number."""
        return [count for (count,) in self._round([own])[0]]

    def any(self, flag: bool) -> bool:
        return any(self.counts(flag))

    def _agree(self, opinion: bool) -> bool:
        return bool(self.counts(opinion)[0])

    def _padded(self, value: Any, sends: bool) -> torch.Tensor:
        data = bytearray(pickle.dumps(value if sends else None))
        data += bytes(max(self.counts(len(data))) - len(data))
        return torch.frombuffer(data, dtype=torch.uint8).to(self._talks_on)

    def _broadcast_from(self, value: Any, root: int) -> Any:
        tensor, options = self._padded(value, self.rank == root), dist.BroadcastOptions()
        options.rootRank = root
        self._collective(lambda: self._control.broadcast([tensor], options))
        return value if self.rank == root else pickle.loads(tensor.cpu().numpy().data)

    def broadcast(self, value: T | None) -> T:
        return cast(T, self._broadcast_from(value, 0) if self.size > 1 else value)

    @torch.inference_mode(False)  # The caller's mode would make buffers that no other thread may fill.
    def gather(self, value: T) -> list[T]:
        tensor = self._padded(value, self.rank != 0)
        received = [] if self.rank else [[torch.empty_like(tensor) for _ in range(self.size)]]
        self._collective(lambda: self._control.gather(received, [tensor], dist.GatherOptions()))
        return (
            [value, *(pickle.loads(each.cpu().numpy().data) for each in received[0][1:])] if received else []
        )

    def all_reduce(self, sums: Any) -> "Future[None]":
        tensor = sums if torch.is_tensor(sums) else torch.from_numpy(sums)

        def start() -> Any:
            if self.device != "cpu":
                torch.cuda.set_device(self.device)  # For this thread alone.
            return self._data.allreduce([tensor], dist.AllreduceOptions())

        work = self._guarded(start)

        def complete() -> None:
            try:
                _complete(work, self.device)
            except RuntimeError as error:
                raise RankError(f"The all-reduce failed on rank {self.rank}: {cause_of(error)}") from None

        return in_thread(complete)

    def close(self) -> None:
        if self.roll_call:
            self.roll_call.close()
        if self.owns_data:
            (getattr(self._data, "shutdown", None) or self._data._shutdown)()


def cause_of(error: BaseException) -> str:
    """All of torch's message but its C++ stack. NCCL's says what went wrong only after the first line."""
    lines = str(error).splitlines()
    return " ".join(line.strip() for line in lines if line.strip() and not _STACK_LINE.match(line))


def _portable(error: BaseException, rank: int) -> DistavgError:
    """What the other ranks are told. An error that is not ours may not survive pickling."""
    if isinstance(error, DistavgError):
        return error
    return RankError(f"Rank {rank} failed: {type(error).__name__}: {cause_of(error)}".removesuffix(": "))


def _complete(work: Any, device: str) -> None:
    if device == "cpu":
        work.wait()
        return
    # NCCL's wait only makes a stream wait. On the default one, it would hold up the next all-reduce.
    # Streams come from a pool for each priority, so this one is never a reader's either.
    stream = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
    with torch.cuda.device(device), torch.cuda.stream(stream):
        work.wait()
        stream.synchronize()
