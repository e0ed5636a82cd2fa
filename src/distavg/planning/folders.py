"""Is a folder one checkpoint, or a run that holds several?"""

import re
from collections import Counter
from collections.abc import Iterable

from distavg import storage
from distavg.formats import dcp, huggingface, singlefile
from distavg.planning import frameworks
from distavg.storage import File, manifest, paths

_SECOND_MODEL = re.compile(r"(pytorch_)?model_[1-9]\.(safetensors|bin)")  # accelerate's, or a run's steps.
_MANIFESTS = {dcp.METADATA, manifest.NAME, "model_index.json", "modules.json"}


def _has_weights(children: dict[str, File]) -> bool:
    return dcp.METADATA in children or any(map(huggingface.STANDARD_WEIGHTS.fullmatch, children))


def _alike(names: Iterable[str]) -> list[str]:
    """The names that differ from another in their numbers alone."""
    patterns = {name: re.sub(r"\d+", "#", name) for name in names}
    counts = Counter(patterns.values())
    return [name for name, pattern in patterns.items() if counts[pattern] > 1]


def is_checkpoint(folder: File, children: dict[str, File]) -> bool:
    """A series inside makes it a run, whatever else it holds: a Trainer's root has weights too."""
    folders = {name: child for name, child in children.items() if child.is_folder and name[0] != "."}
    is_step = frameworks.NAMED_STEP.fullmatch(paths.name(folder.path)) is not None
    steps = {name for name in folders if frameworks.STEP_FOLDER.fullmatch(name)}
    if any(_has_weights(storage.children(folders[name].path)) for name in steps):
        return False
    if children.keys() & _MANIFESTS:
        return True
    # `text_encoder_2` beside `text_encoder` is a component. DeepSpeed puts a step's folder in a checkpoint.
    series = _alike(name for name in folders if not (name[-2:-1] == "_" and name[:-2] in folders))
    if (steps and not is_step) or any(_has_weights(storage.children(folders[name].path)) for name in series):
        return False
    if _has_weights(children):
        resumable = is_step or any(map(huggingface.RESUME_STATE.fullmatch, children))
        return not _alike(
            name
            for name, child in children.items()
            if not child.is_folder
            and _may_hold_weights(child)
            and not (resumable and _SECOND_MODEL.fullmatch(name))
        )
    return any(
        (is_step or frameworks.COMPONENT_FOLDER.fullmatch(name))
        and any(map(huggingface.STANDARD_WEIGHTS.fullmatch, storage.children(child.path)))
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
    for name in ("checkpoints", "checkpoint"):
        if depth and not any(map(_may_hold_weights, found)) and name in children and children[name].is_folder:
            return contents(storage.children(children[name].path), depth - 1)
    return found


def matches(files: list[File]) -> list[File]:
    """What may be a checkpoint among a glob's matches. If nothing is, the folders among them are searched."""
    found = contents({f"*{number}": file for number, file in enumerate(files)})
    if any(map(_may_hold_weights, found)):
        return found
    return found + [
        each for file in files if file.is_folder for each in contents(storage.children(file.path))
    ]


def _may_hold_weights(file: File) -> bool:
    name = paths.name(file.path)
    is_part = huggingface.SHARD.fullmatch(name) or huggingface.RESUME_STATE.fullmatch(name)
    return file.is_folder or bool(
        singlefile.SUFFIX.search(name) and not is_part and name != "training_args.bin"
    )
