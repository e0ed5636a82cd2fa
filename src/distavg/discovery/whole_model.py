"""Refuse a checkpoint that holds no whole model: no tensors, placeholders, or one rank's shard."""

from distavg import frameworks, storage
from distavg.discovery.sections import Structure
from distavg.errors import InputError
from distavg.formats import inert
from distavg.formats.checkpoint import Checkpoint
from distavg.storage import paths


def require_whole_model(checkpoint: Checkpoint, structure: Structure) -> None:
    path = checkpoint.path
    if structure.problem:
        raise InputError(structure.problem)
    if not structure.sections:
        raise InputError(
            f"{path} holds no model tensors. If some have an unusual name, give it with --section PATH."
        )
    for section in structure.sections.values():
        for refusal in frameworks.REFUSALS:
            shapes = ((name, tensor.stored.shape) for name, tensor in section.tensors.items())
            if reason := refusal(paths.name(path), shapes):
                raise InputError(f"{path} {reason}")
    if _says_it_is_a_shard(checkpoint, structure) or _is_named_as_shard(path):
        raise InputError(
            f"{path} is one rank's shard of a model. Merge each checkpoint's shards with its framework's "
            "own tool, and average the results."
        )


def _says_it_is_a_shard(checkpoint: Checkpoint, structure: Structure) -> bool:
    envelope = inert.as_dict(checkpoint.tree) or {}
    if any((inert.as_number(envelope.get(key)) or 1) > 1 for key in frameworks.WORLD_SIZES):
        return True
    first_section = next(iter(structure.sections.values()))
    return next(iter(first_section.tensors)).endswith(frameworks.SHARD_TENSORS)


def _is_named_as_shard(path: str) -> bool:
    """By its own name or its folder's. Rank 0's file is a whole model, unless rank 1 has one too."""
    above = paths.parent(paths.parent(path))
    for match in frameworks.RANK_IN_PATH.finditer(path, len(above) if path.startswith(above) else 0):
        if int(match["rank"]) or storage.look(f"{path[: match.end() - 1]}1{path[match.end() :]}"):
            return True
    return False
