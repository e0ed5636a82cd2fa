"""Is a folder one checkpoint, or a run that holds several?"""

import re

from distavg import storage
from distavg.formats import dcp, huggingface, singlefile
from distavg.planning import frameworks
from distavg.storage import File, paths

_SECOND_MODEL = re.compile(r"(pytorch_)?model_\d+\.(safetensors|bin)")  # accelerate's, or a run's steps.


def _has_weights(children: dict[str, File]) -> bool:
    return any(huggingface.STANDARD_WEIGHTS.fullmatch(name) for name in children)


def is_checkpoint(folder: File, children: dict[str, File]) -> bool:
    if children.keys() & {dcp.METADATA, huggingface.RECORD}:
        return True
    folders = {name: child for name, child in children.items() if child.is_folder and name[0] != "."}
    is_step = frameworks.STEP_FOLDER.fullmatch(paths.name(folder.path)) is not None
    if not is_step and any(frameworks.STEP_FOLDER.fullmatch(name) for name in folders):
        return False
    if _has_weights(children):
        resumable = is_step or any(huggingface.RESUME_STATE.fullmatch(name) for name in children)
        numbered = [
            name
            for name in children
            if singlefile.SUFFIX.search(name)
            and re.search(r"\d", name)
            and not huggingface.STANDARD_WEIGHTS.fullmatch(name)
            and not huggingface.SHARD.fullmatch(name)
            and not huggingface.RESUME_STATE.fullmatch(name)
            and not (resumable and _SECOND_MODEL.fullmatch(name))
        ]
        return len(numbered) < 2
    is_named = is_step or "model_index.json" in children
    return any(
        (is_named or frameworks.COMPONENT_FOLDER.fullmatch(name))
        and _has_weights(storage.children(child.path))
        for name, child in folders.items()
    )


def contents(children: dict[str, File], depth: int = 3) -> list[File]:
    """What may be a checkpoint in a run folder. A step's folder that is none itself is searched too."""
    found = [file for name, file in children.items() if not file.is_folder and name[0] != "."]
    folders = [file for name, file in children.items() if file.is_folder and name[0] != "."]
    listed = (
        storage.each(lambda file: storage.children(file.path), folders, folders[0].path) if folders else []
    )
    for folder, inside in zip(folders, listed, strict=True):
        if is_checkpoint(folder, inside):
            found.append(folder)
        elif depth and frameworks.STEP_FOLDER.fullmatch(paths.name(folder.path)):
            deeper = [file for file in contents(inside, depth - 1) if _may_hold_weights(file)]
            found += deeper or [folder]  # Then it is half written, which matters only if it is chosen.
    if depth and not any(map(_may_hold_weights, found)) and "checkpoints" in children:
        return contents(storage.children(children["checkpoints"].path), depth - 1)
    return found


def _may_hold_weights(file: File) -> bool:
    name = paths.name(file.path)
    is_part = huggingface.SHARD.fullmatch(name) or huggingface.RESUME_STATE.fullmatch(name)
    return file.is_folder or bool(
        singlefile.SUFFIX.search(name) and not is_part and name != "training_args.bin"
    )
