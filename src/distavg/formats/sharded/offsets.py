"""The safetensors files of DCP's HuggingFaceStorageWriter. Each notes where its pieces begin."""

import json
import re

from distavg.errors import FormatError
from distavg.formats import boxes
from distavg.formats.blocks import Block, Tensor, checked_shape
from distavg.formats.checkpoint import Checkpoint
from distavg.formats.headers import parsing
from distavg.formats.sharded.joined import Joined

_OFFSETS = "DCP_SHARDING_INFO"


def is_shard(file: Checkpoint) -> bool:
    return _OFFSETS in (file.form.metadata or ())


def absent_ranks(names: list[str]) -> list[str]:
    """Those that have no file, up to the one after the last. They count from 1."""
    ranks = {int(match[1]) for name in names if (match := re.search(r"shard-(\d{1,6})-", name))}
    return [f"shard-{rank:05}" for rank in range(1, max(ranks, default=0) + 2) if rank not in ranks]


def join(path: str, files: list[Checkpoint]) -> Joined:
    """No file has a tensor's whole shape: it ends where its last piece does."""
    pieces: dict[str, tuple[str, list[Block]]] = {}
    for file in files:
        with parsing(file.path):
            offsets = json.loads((file.form.metadata or {})[_OFFSETS])
            for name, tensor in file.tree.items():
                block = tensor.stored.blocks[0]._replace(origin=checked_shape(offsets[name]["saved_offsets"]))
                pieces.setdefault(name, (tensor.stored.dtype, []))[1].append(block)
    tree = {}
    for name, (dtype, blocks) in pieces.items():
        ends = ([at + size for at, size in zip(b.origin or (), b.shape, strict=False)] for b in blocks)
        stored = boxes.joined(dtype, tuple(map(max, zip(*ends, strict=False))), blocks)
        if stored is None:
            raise FormatError(
                f"{path}: the pieces of {name!r} do not make up a tensor. Is a rank's file missing?"
            )
        tree[name] = Tensor(stored)
    return Joined(tree, {})
