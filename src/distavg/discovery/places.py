"""Walk a folder, and list what may be a checkpoint by the folder whose series it would belong to."""

import itertools
from typing import NamedTuple

from distavg import frameworks, storage
from distavg.discovery import folders, names
from distavg.discovery.alike import grouped, likeness
from distavg.discovery.folders import Folders
from distavg.errors import InputError
from distavg.formats import registry
from distavg.storage import File, paths

_DEPTH = 8


class Place(NamedTuple):
    """A folder with checkpoints. It is a run, a part of one, or a folder of strays."""

    folder: File
    parts: tuple[str, ...]  # Its path from the folder that was searched.
    files: list[File]

    def is_inside(self, other: "Place") -> bool:
        return self is not other and self.parts[: len(other.parts)] == other.parts


def places_in(folder: File, survey: Folders, parts: tuple[str, ...] = ()) -> list[Place]:
    """Outer ones come first."""
    files, subfolders = _split(folder, survey, is_likely=not parts or names.is_plain_folder(parts[-1]))
    places = [Place(folder, parts, files)] if files else []
    for name, child in subfolders.items() if len(parts) < _DEPTH else ():
        if survey.is_declared(child) and survey.is_checkpoint(child):  # It is numbered as a run.
            places.append(Place(child, (*parts, name), [child]))
        elif not storage.is_link(child.path) or names.is_plain_folder(name) or not places:
            try:
                places += places_in(child, survey, (*parts, name))
            except InputError:
                if not places:  # Otherwise it is one of the things that lie beside a run.
                    raise
    return places


def _split(folder: File, survey: Folders, is_likely: bool) -> tuple[list[File], dict[str, File]]:
    """Its possible checkpoints, and its other folders. Where they are likely, a file needs no suffix."""
    children = {name: file for name, file in survey.children(folder.path).items() if name[0] != "."}
    files = [
        file
        for name, file in children.items()
        if not file.is_folder
        and (is_likely or registry.SUFFIX.search(name))
        and not frameworks.SIDE_FILE.fullmatch(name)
    ]
    if registry.detect_folder(children):  # A run's root may have the final model, in shards.
        shards = registry.shards_among(children)
        files = [file for file in files if paths.name(file.path) not in shards]
    subfolders = {
        name: children[name]
        for name in paths.in_natural_order(name for name, file in children.items() if file.is_folder)
        if not folders.is_skipped(name)
    }
    checkpoints = checkpoints_among(
        list(subfolders.values()), survey, paths.name(paths.absolute(folder.path))
    )
    numbered_runs = [file for file in checkpoints if folders.is_numbered_as_run(file) and not _is_step(file)]
    taken = set(checkpoints) - set(numbered_runs if len(numbered_runs) > 1 else ())
    others = {}
    for name, child in subfolders.items():
        if child in taken:
            files.append(child)
        elif names.is_half_a_name(name) or (_is_step(child) and not survey.holds_steps(child, is_step=True)):
            files += survey.weights_in(child).values()  # Such as a step's one archive.
        else:
            others[name] = child
    return files, others


def _is_step(folder: File) -> bool:
    return names.is_step_folder(paths.name(folder.path))


def checkpoints_among(
    siblings: list[File], survey: Folders, parent: str = "", is_listed: bool = False
) -> list[File]:
    """The folders that are one checkpoint each, by themselves or by their likeness to the others."""
    are_checkpoints = storage.each(survey.is_checkpoint, siblings, siblings[0].path) if siblings else []
    found = list(itertools.compress(siblings, are_checkpoints))
    rest = [folder for folder, is_one in zip(siblings, are_checkpoints, strict=True) if not is_one]
    for group in grouped(rest, lambda folder: likeness(names.parse(paths.name(folder.path)))).values():
        if len(group) > 1 and survey.are_steps(group, parent):
            found += group
    if not rest or len(siblings) == 1:
        return found
    known = set(found)
    rest = [folder for folder in rest if folder not in known and survey.weights_in(folder)]
    if is_listed and len(rest) > 1:  # Folders with the same several models each are no runs to pool.
        several = grouped(filter(survey.has_several_models, rest), survey.kinds_of_members).values()
        found += [folder for group in several if len(group) > 1 for folder in group]
    # `last/` beside `step_200/`.
    kinds = {survey.kinds_of_members(folder) for folder in found[:3]}
    possible = (folder for folder in rest if not folders.is_numbered_as_run(folder))
    alike = [folder for folder in possible if survey.kinds_of_members(folder) in kinds]
    if alike and not is_listed:
        alike = [folder for folder in alike if not names.parse(paths.name(folder.path)).numbers]
    return list(
        dict.fromkeys(found + [folder for folder in alike if not survey.holds_steps(folder, is_step=True)])
    )
