"""Make the communicator of a group: torchrun's ranks, a caller's process group, or a real group of one."""

import hashlib
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from distavg.errors import RankError, UsageError
from distavg.options import Options
from distavg.ranks.process_group import GroupCommunicator, cause_of
from distavg.ranks.roll_call import RollCall

_SHORTEST_JOIN_SECONDS = 120  # Ranks start at different times, however brisk the run is to be.


def _wants_gpu(options: Options) -> bool:
    return options["device"] == "cuda" or options["backend"] == "nccl"


def _wants_cpu(options: Options) -> bool:
    return options["device"] == "cpu" or options["backend"] == "gloo"


def current_gpu() -> str:
    if not torch.cuda.is_available():
        raise UsageError("A GPU was asked for, but torch sees none. Drop --device cuda and --backend nccl.")
    return f"cuda:{torch.cuda.current_device()}"


def adopt(group: Any, options: Options) -> GroupCommunicator:
    """A caller's process group, which is used as it is."""
    backends = dist.get_backend_config(group)
    has_cpu, has_gpu = "cpu:" in backends, "nccl" in backends and torch.cuda.is_available()
    if (_wants_gpu(options) and not has_gpu) or (_wants_cpu(options) and not has_cpu):
        raise UsageError(f"The device or backend that was asked for does not fit this group ({backends}).")
    device = "cpu"
    if has_gpu and not _wants_cpu(options):
        bound = getattr(group, "bound_device_id", None)  # Binding a group does not make its device current.
        device = str(bound) if bound is not None else current_gpu()
    return GroupCommunicator(group, group, device, options["timeout"], "cpu" if has_cpu else device)


def group_of_one(options: Options) -> GroupCommunicator:
    """A real group of one rank. It is not registered with torch, so the caller's own is not disturbed."""
    return _connect(dist.HashStore(), 0, 1, current_gpu() if _wants_gpu(options) else None, options)


def join_torchrun(options: Options) -> GroupCommunicator:
    """The ranks that torchrun started: on their GPUs if each has its own, and otherwise on CPUs."""
    local_rank, restart = int(os.environ.get("LOCAL_RANK", 0)), os.environ.get("TORCHELASTIC_RESTART_COUNT")
    has_gpu = not _wants_cpu(options) and dist.is_nccl_available() and local_rank < torch.cuda.device_count()
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=_patience(options)))
        store = dist.PrefixStore(f"distavg/{restart}", store)
        group = _connect(store, rank, size, f"cuda:{local_rank}" if has_gpu else None, options)
    except UsageError:
        raise
    except (RuntimeError, ValueError) as error:
        raise RankError(f"The ranks could not find each other: {cause_of(error)}") from None
    group.roll_call = RollCall(store, rank, size)
    return group


def _patience(options: Options) -> timedelta:
    """Longer than our own timeout, which can say more than torch's."""
    return timedelta(seconds=max(options["timeout"] + 30, _SHORTEST_JOIN_SECONDS))


def _identity(gpu: str) -> int:
    """Equal for the ranks that share a GPU, which NCCL refuses unless it is told that their hosts differ."""
    name = f"{torch.cuda.get_device_properties(gpu).uuid} {os.environ.get('NCCL_HOSTID')}"
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7], "big")


def _connect(store: Any, rank: int, size: int, gpu: str | None, options: Options) -> GroupCommunicator:
    gloo: Any = dist.ProcessGroupGloo
    if size == 1 or (
        os.environ.get("LOCAL_WORLD_SIZE") == str(size) and "GLOO_SOCKET_IFNAME" not in os.environ
    ):
        settings = gloo._Options()  # Ranks on one host have no business listening on the network.
        settings._devices, settings._timeout = [gloo.create_device(hostname="127.0.0.1")], _patience(options)
        control = gloo(dist.PrefixStore("gloo", store), rank, size, settings)
    else:
        control = gloo(dist.PrefixStore("gloo", store), rank, size, _patience(options))
    group = GroupCommunicator(control, control, "cpu", options["timeout"])
    gpus = group.counts(_identity(gpu) if gpu else 0)
    without = [rank for rank, each in enumerate(gpus) if not each or gpus.index(each) < rank]
    if without and _wants_gpu(options):
        raise UsageError(
            f"Rank {without[0]} has no GPU of its own. Start one rank a GPU, or drop --device cuda."
        )
    if without or gpu is None:
        return group
    nccl: Any = dist.ProcessGroupNCCL
    settings = nccl.Options()
    settings._timeout = _patience(options)
    group = GroupCommunicator(
        control, nccl(dist.PrefixStore("nccl", store), rank, size, settings), gpu, options["timeout"]
    )
    group.owns_data = True
    return group
