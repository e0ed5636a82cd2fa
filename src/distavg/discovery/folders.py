"""Is a folder one checkpoint, or a run that holds several? And where in a run may they lie?"""

import re
from collections import Counter
from collections.abc import Iterable

from distavg import frameworks, storage
from distavg.formats import registry
from distavg.frameworks import conventions
from distavg.storage import File, manifest, paths

_DEPTH = 3


def is_checkpoint(folder: File, children: dict[str, File]) -> bool:
    """A series inside makes it a run, whatever else it holds: a run's root may have the final weights."""
    subfolders = {name: child for name, child in children.items() if child.is_folder and name[0] != "."}
    is_step = conventions.is_step_folder(paths.name(folder.path))
    steps = [child for name, child in subfolders.items() if conventions.may_be_step_folder(name)]
    if any(map(_has_weights, steps)):
        return False
    own_format = registry.detect_folder(children)
    if (own_format and not own_format.has_components) or children.keys() & {
        manifest.NAME,
        *frameworks.MARKER_FILES,
    }:
        return True
    if steps and not is_step:  # One step's folder may hold another, for the trainer's own state.
        return False
    # `text_encoder_2` beside `text_encoder` is a component, and makes no series with `text_encoder_3`.
    numbered = _alike(name for name in subfolders if not (name[-2:-1] == "_" and name[:-2] in subfolders))
    if any(_has_weights(subfolders[name]) for name in numbered):
        return False
    if own_format:
        return not _has_series_of_files(children, is_step)
    components = [
        child for name, child in subfolders.items() if is_step or frameworks.COMPONENT_FOLDER.fullmatch(name)
    ]
    return any(map(_is_component, components))


def _has_weights(folder: File) -> bool:
    return registry.detect_folder(storage.children(folder.path)) is not None


def _is_component(folder: File) -> bool:
    found = registry.detect_folder(storage.children(folder.path))
    return found is not None and found.has_components


def _has_series_of_files(children: dict[str, File], is_step: bool) -> bool:
    names = [name for name, child in children.items() if not child.is_folder and _may_hold_weights(child)]
    if is_step or any(map(frameworks.OPTIMIZER_FILE.fullmatch, children)):
        names = [name for name in names if not frameworks.FURTHER_MODEL.fullmatch(name)]
    return bool(_alike(names))


def _alike(names: Iterable[str]) -> list[str]:
    """The names that differ from another in their numbers alone."""
    patterns = {name: re.sub(r"\d+", "#", name) for name in names}
    counts = Counter(patterns.values())
    return [name for name, pattern in patterns.items() if counts[pattern] > 1]


def search_run(children: dict[str, File], depth: int = _DEPTH) -> list[File]:
    """What may be a checkpoint in a run folder."""
    found = _search([file for name, file in children.items() if name[0] != "."], depth)
    for name in conventions.CHECKPOINT_FOLDERS:
        if depth and not any(map(_may_hold_weights, found)) and name in children and children[name].is_folder:
            return search_run(storage.children(children[name].path), depth - 1)
    return found


def search_matches(matches: list[File]) -> list[File]:
    """What may be a checkpoint among a glob's matches. If nothing is, the folders among them are searched."""
    found = _search(matches, _DEPTH)
    if not any(map(_may_hold_weights, found)):
        for folder in matches:
            if folder.is_folder:
                found += search_run(storage.children(folder.path))
    return found


def _search(files: list[File], depth: int) -> list[File]:
    """A step's folder that is no checkpoint itself is searched too."""
    found = [file for file in files if not file.is_folder]
    folders = [file for file in files if file.is_folder]
    listings = (
        storage.each(lambda file: storage.children(file.path), folders, folders[0].path) if folders else []
    )
    for folder, children in zip(folders, listings, strict=True):
        if is_checkpoint(folder, children):
            found.append(folder)
        elif depth and conventions.may_be_step_folder(paths.name(folder.path)):
            deeper = [file for file in search_run(children, depth - 1) if _may_hold_weights(file)]
            found += deeper or [folder]  # Then it is half written, which matters only if it is chosen.
    return found


def _may_hold_weights(file: File) -> bool:
    if file.is_folder:
        return True
    name = paths.name(file.path)
    if (
        registry.is_shard(name)
        or frameworks.OPTIMIZER_FILE.fullmatch(name)
        or frameworks.SETTINGS_FILE.fullmatch(name)
    ):
        return False
    return registry.SUFFIX.search(name) is not None
