"""Several ranks, or a real group of one. The only module that imports torch.distributed."""

import concurrent.futures
import hashlib
import os
import pickle
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist

from distavg.engine.rollcall import RollCall
from distavg.engine.team import TICK_SECONDS, Status, Team
from distavg.errors import DistavgError, RankError, UsageError
from distavg.options import Options
from distavg.threads import in_thread

T = TypeVar("T")
_SHORTEST_JOIN_SECONDS = 120  # Ranks start at different times, however brisk the run is to be.
_COLUMNS = 4  # Of a rank's row in a round: whether it has failed, and three counts.
_EXTRA_VALUES = 1024  # A bucket's CRCs travel with a round, as far as they fit.
_STACK_LINE = re.compile(r"frame #\d+: |Exception raised from |<omitting python frames>")


class Group(Team):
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
            raise self.lost(f"Rank {self.rank} lost its connection to the others: {_cause(error)}")
        return future.result()

    def lost(self, reason: str) -> RankError:
        self.failed = True
        self.owns_data = False  # Shutting it down would wait for the lost rank.
        if self.roll_call:
            reason, self.speaks = self.roll_call.verdict(reason)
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
            told = self._broadcast(error and _portable(error, self.rank), first)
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

    def _agree(self, opinion: bool) -> bool:
        return bool(self.counts(opinion)[0])

    def _padded(self, value: Any, sends: bool) -> torch.Tensor:
        data = bytearray(pickle.dumps(value if sends else None))
        data += bytes(max(self.counts(len(data))) - len(data))
        return torch.frombuffer(data, dtype=torch.uint8).to(self._talks_on)

    def _broadcast(self, value: Any, root: int) -> Any:
        tensor, options = self._padded(value, self.rank == root), dist.BroadcastOptions()
        options.rootRank = root
        self._collective(lambda: self._control.broadcast([tensor], options))
        return value if self.rank == root else pickle.loads(tensor.cpu().numpy().data)

    def share(self, value: T | None) -> T:
        return cast(T, self._broadcast(value, 0) if self.size > 1 else value)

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
                raise RankError(f"The all-reduce failed on rank {self.rank}: {_cause(error)}") from None

        return in_thread(complete)

    def close(self) -> None:
        if self.roll_call:
            self.roll_call.close()
        if self.owns_data:
            (getattr(self._data, "shutdown", None) or self._data._shutdown)()


def _cause(error: BaseException) -> str:
    """All of torch's message but its C++ stack. NCCL's says what went wrong only after the first line."""
    lines = str(error).splitlines()
    return " ".join(line.strip() for line in lines if line.strip() and not _STACK_LINE.match(line))


def _portable(error: BaseException, rank: int) -> DistavgError:
    """What the other ranks are told. An error that is not ours may not survive pickling."""
    if isinstance(error, DistavgError):
        return error
    return RankError(f"Rank {rank} failed: {type(error).__name__}: {_cause(error)}".removesuffix(": "))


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


def wants_gpu(options: Options) -> bool:
    return options["device"] == "cuda" or options["backend"] == "nccl"


def wants_cpu(options: Options) -> bool:
    return options["device"] == "cpu" or options["backend"] == "gloo"


def current_gpu() -> str:
    if not torch.cuda.is_available():
        raise UsageError("A GPU was asked for, but torch sees none. Drop --device cuda and --backend nccl.")
    return f"cuda:{torch.cuda.current_device()}"


def adopt(group: Any, options: Options) -> Group:
    """A caller's process group, which is used as it is."""
    backends = dist.get_backend_config(group)
    has_cpu, has_gpu = "cpu:" in backends, "nccl" in backends and torch.cuda.is_available()
    if (wants_gpu(options) and not has_gpu) or (wants_cpu(options) and not has_cpu):
        raise UsageError(f"The device or backend that was asked for does not fit this group ({backends}).")
    device = "cpu"
    if has_gpu and not wants_cpu(options):
        bound = getattr(group, "bound_device_id", None)  # Binding a group does not make its device current.
        device = str(bound) if bound is not None else current_gpu()
    return Group(group, group, device, options["timeout"], "cpu" if has_cpu else device)


def alone(options: Options) -> Group:
    """A real group of one rank. It is not registered with torch, so the caller's own is not disturbed."""
    return _connect(dist.HashStore(), 0, 1, current_gpu() if wants_gpu(options) else None, options)


def join(options: Options) -> Group:
    """The ranks that torchrun started: on their GPUs if each has its own, and otherwise on CPUs."""
    local_rank, restart = int(os.environ.get("LOCAL_RANK", 0)), os.environ.get("TORCHELASTIC_RESTART_COUNT")
    has_gpu = not wants_cpu(options) and dist.is_nccl_available() and local_rank < torch.cuda.device_count()
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=_patience(options)))
        store = dist.PrefixStore(f"distavg/{restart}", store)
        group = _connect(store, rank, size, f"cuda:{local_rank}" if has_gpu else None, options)
    except UsageError:
        raise
    except (RuntimeError, ValueError) as error:
        raise RankError(f"The ranks could not find each other: {_cause(error)}") from None
    group.roll_call = RollCall(store, rank, size)
    return group


def _patience(options: Options) -> timedelta:
    """Longer than our own timeout, which can say more than torch's."""
    return timedelta(seconds=max(options["timeout"] + 30, _SHORTEST_JOIN_SECONDS))


def _identity(gpu: str) -> int:
    """Equal for the ranks that share a GPU, which NCCL refuses unless it is told that their hosts differ."""
    name = f"{torch.cuda.get_device_properties(gpu).uuid} {os.environ.get('NCCL_HOSTID')}"
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7], "big")


def _connect(store: Any, rank: int, size: int, gpu: str | None, options: Options) -> Group:
    gloo: Any = dist.ProcessGroupGloo
    if size == 1 or (
        os.environ.get("LOCAL_WORLD_SIZE") == str(size) and "GLOO_SOCKET_IFNAME" not in os.environ
    ):
        settings = gloo._Options()  # Ranks on one host have no business listening on the network.
        settings._devices, settings._timeout = [gloo.create_device(hostname="127.0.0.1")], _patience(options)
        control = gloo(dist.PrefixStore("gloo", store), rank, size, settings)
    else:
        control = gloo(dist.PrefixStore("gloo", store), rank, size, _patience(options))
    group = Group(control, control, "cpu", options["timeout"])
    gpus = group.counts(_identity(gpu) if gpu else 0)
    without = [rank for rank, each in enumerate(gpus) if not each or gpus.index(each) < rank]
    if without and wants_gpu(options):
        raise UsageError(
            f"Rank {without[0]} has no GPU of its own. Start one rank a GPU, or drop --device cuda."
        )
    if without or gpu is None:
        return group
    nccl: Any = dist.ProcessGroupNCCL
    settings = nccl.Options()
    settings._timeout = _patience(options)
    group = Group(
        control, nccl(dist.PrefixStore("nccl", store), rank, size, settings), gpu, options["timeout"]
    )
    group.owns_data = True
    return group
