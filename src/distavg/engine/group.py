"""Several ranks, or a real group of one. The only module that imports torch.distributed."""

import concurrent.futures
import hashlib
import os
import pickle
import time
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist

from distavg.engine.rollcall import RollCall
from distavg.engine.team import TICK_SECONDS, Status, Team, in_thread
from distavg.errors import DistavgError, RankError, UsageError
from distavg.options import Options

T = TypeVar("T")
_SHORTEST_JOIN_SECONDS = 120  # Ranks start at different times, however brisk the run is to be.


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
            raise self.lost(
                f"Rank {self.rank} lost its connection to the others: {str(error).partition(chr(10))[0]}"
            )
        return future.result()

    def lost(self, reason: str) -> RankError:
        self.failed = True
        self.owns_data = False  # Shutting it down would wait for the lost rank.
        if self.roll_call:
            reason, self.speaks = self.roll_call.verdict(reason)
        return RankError(reason)

    def _table(self, row: list[int], maxima: Any = None) -> list[list[int]]:
        """Every rank's row of counts, on every rank. If all start with 0, `maxima` is all-reduced too."""
        table = np.zeros((self.size, len(row)), np.int64)
        table[self.rank] = row
        both = torch.from_numpy(np.append(table, np.zeros(0, np.int64) if maxima is None else maxima))
        both, options = both.to(self._talks_on), dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MAX  # type: ignore[assignment]
        self._collective(lambda: self._control.allreduce([both], options))
        reduced = both.cpu().numpy()
        table[:] = reduced[: table.size].reshape(table.shape)
        if maxima is not None and not table[:, 0].any():
            maxima[:] = reduced[table.size :].reshape(maxima.shape)
        rows: list[list[int]] = table.tolist()
        return rows

    def _exchange(self, is_busy: bool, error: BaseException | None, maxima: Any) -> Status:
        table = self._table([is_busy, error is not None, self.meter.steps, self.meter.bytes], maxima)
        busy, failed, steps, sizes = zip(*table, strict=True)
        if any(failed):
            self.failed, first = True, failed.index(1)
            told = error if isinstance(error, DistavgError) else RankError(f"Rank {first} failed: {error!r}")
            told = self._broadcast(told, first)
            raise error if error and first == self.rank else told
        return Status([rank for rank, flag in enumerate(busy) if flag], sum(steps), sum(sizes))

    def _agree(self, opinion: bool) -> bool:
        return bool(self._table([opinion])[0][0])

    def _padded(self, value: Any, sends: bool) -> torch.Tensor:
        data = bytearray(pickle.dumps(value if sends else None))
        data += bytes(max(size for (size,) in self._table([len(data)])) - len(data))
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
        return in_thread(lambda: _complete(work, self.device))

    def close(self) -> None:
        if self.roll_call:
            self.roll_call.close()
        if self.owns_data:
            (getattr(self._data, "shutdown", None) or self._data._shutdown)()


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
    device = current_gpu() if has_gpu and not wants_cpu(options) else "cpu"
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
        raise RankError(f"The ranks could not find each other: {str(error).partition(chr(10))[0]}") from None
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
    gpus = [each for (each,) in group._table([_identity(gpu) if gpu else 0])]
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
