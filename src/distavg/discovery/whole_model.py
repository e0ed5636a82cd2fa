"""Refuse a checkpoint that holds no whole model: no tensors, placeholders, or one rank's shard."""

from distavg import frameworks, storage
from distavg.discovery import names
from distavg.discovery.sections import Structure
from distavg.errors import Advice, InputError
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
    _refuse_packed_run(checkpoint)
    files = [paths.name(name) for name in checkpoint.models] or [paths.name(path)]
    for section in structure.sections.values():
        for refusal in frameworks.REFUSALS:
            shapes = ((name, tensor.stored.shape) for name, tensor in section.tensors.items())
            if reason := refusal(files[0], shapes):
                raise InputError(f"{path} {reason}")
    if len(checkpoint.models) > 1:  # Each rank's member is averaged with its own kind.
        return
    if checkpoint.models and _says_it_is_a_shard(checkpoint, structure):
        raise InputError(
            f"{path} has one rank's shard of a model, {checkpoint.models[0]}, and lacks the others."
        )
    if _says_it_is_a_shard(checkpoint, structure) or _is_named_as_shard(path):
        raise InputError(
            f"{path} is one rank's shard of a model. Give each step's folder, with all its ranks' files."
        )


def _refuse_packed_run(checkpoint: Checkpoint) -> None:
    """An archive whose members state different steps is a run, and no checkpoint."""
    if not any(file.inside for file in checkpoint.files.values()):
        return
    steps = {part for model in checkpoint.models for part in model.split("/") if names.is_step_folder(part)}
    if len({names.parse(step).numbers for step in steps}) > 1:
        scheme = checkpoint.form.format.split()[0]
        inside = Advice.give(f"{scheme}://::{checkpoint.path}")
        raise InputError(
            f"{checkpoint.path} holds a run. To average its checkpoints, give {inside}", advice=[inside]
        )


def _says_it_is_a_shard(checkpoint: Checkpoint, structure: Structure) -> bool:
    envelope = inert.as_dict(checkpoint.tree) or {}
    if any((inert.as_number(envelope.get(key)) or 1) > 1 for key in frameworks.WORLD_SIZES):
        return True
    settings = envelope.get("args")
    sizes = settings.attributes if type(settings) is inert.Node else {}
    is_of_a_rank = any(map(frameworks.RANK_IN_PATH.search, checkpoint.models))
    if is_of_a_rank and any((inert.as_number(sizes.get(key)) or 1) > 1 for key in frameworks.WORLD_SIZES):
        return True
    first_section = next(iter(structure.sections.values()))
    return next(iter(first_section.tensors)).endswith(frameworks.SHARD_TENSORS)


def _is_named_as_shard(path: str) -> bool:
    """By its own name or its folder's. Rank 0's file is a whole model, unless rank 1 has one too."""
    if not frameworks.RANK_IN_PATH.search(path):
        return False
    above = paths.parent(paths.parent(path))
    for match in frameworks.RANK_IN_PATH.finditer(path, len(above) if path.startswith(above) else 0):
        if int(match["rank"]) or storage.look(f"{path[: match.end() - 1]}1{path[match.end() :]}"):
            return True
    return False
