"""What the inputs, taken together, show of a shell's expansion or of a slip."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from distavg import frameworks, storage
from distavg.discovery import folders, names
from distavg.discovery.alike import grouped, likeness
from distavg.discovery.candidates import Candidate
from distavg.discovery.list_files import Line
from distavg.errors import Advice, InputError, MissingFileError, NoInputsError, UsageError, listing
from distavg.formats.registry import SUFFIX
from distavg.options import Inputs
from distavg.storage import File, paths


def as_texts(inputs: Inputs) -> list[str]:
    is_several = isinstance(inputs, Iterable) and not isinstance(inputs, str | bytes | Mapping)
    given = list(inputs) if is_several else [inputs]  # type: ignore[arg-type]
    if not given:
        raise NoInputsError("There are no checkpoints to average: the list of inputs is empty.")
    texts = []
    for path in given:
        if not isinstance(path, str | os.PathLike):
            raise UsageError(
                f"The inputs must be paths, and one is of the type {type(path).__name__}. distavg streams "
                "from files: save each state dict with torch.save, and pass those paths."
            )
        texts.append(os.fspath(path))
    return texts


def whole_folder(given: Sequence[str]) -> File | None:
    """The folder, if these are `folder/*` and some of them are plainly no checkpoints and no lists."""
    if len(given) < 2 or all(map(_is_named_as_checkpoint, given)):
        return None
    cleaned = list(map(paths.clean, given))
    parents = set(map(paths.parent, cleaned))
    folder = storage.look(parents.pop() or ".") if len(parents) == 1 else None
    if folder is None or not folder.is_folder or paths.is_http(folder.path):
        return None
    children = {name: file for name, file in storage.children(folder.path).items() if name[0] != "."}
    if sorted(children) != sorted(map(paths.name, cleaned)):
        return None
    others = [
        name for name, file in children.items() if not file.is_folder and not _is_named_as_checkpoint(name)
    ]
    are_lists = len(others) == len(children) and all(
        name.endswith((".txt", ".lst", ".list")) for name in others
    )
    has_side_files = any(frameworks.SIDE_FILE.fullmatch(name) or not name[-1].isdigit() for name in others)
    subfolders = [name for name, file in children.items() if file.is_folder]
    rest = [
        name for name in subfolders if not (names.is_step_folder(name) or names.parse(name).pattern.is_alias)
    ]
    has_side_folders = bool(rest) and sum(map(names.is_step_folder, subfolders)) > 1
    return folder if has_side_folders or (has_side_files and not are_lists) else None


def _is_named_as_checkpoint(path: str) -> bool:
    return SUFFIX.search(path[-16:]) is not None and not frameworks.SIDE_FILE.fullmatch(path)


def refuse_missing(lines: list[Line]) -> None:
    missing = [line.text for line in lines if not line.matches]
    if len(missing) == 1:
        raise MissingFileError(f"{missing[0]}: No such file or directory.")
    if missing:
        raise MissingFileError(f"{len(missing):,} inputs cannot be found:", missing)


def refuse_repeats(candidates: list[Candidate]) -> None:
    """Another name for a file makes a twin. The same path is a slip."""
    here = os.getcwd()
    seen = set()
    for candidate in candidates:
        path = candidate.file.path
        whole = path if paths.is_url(path) else os.path.normpath(os.path.join(here, path))
        if whole in seen:
            raise InputError(
                f"{path} is listed twice. To give it a larger share, list it once and "
                "use coefficients: --weights, or a number after each path in a list file."
            )
        seen.add(whole)


def saved_together(given: list[Candidate]) -> dict[str, list[Candidate]]:
    """By the folder that would be their checkpoint, if they are members of one."""
    return grouped(given, lambda candidate: _checkpoint_folder(paths.parent(candidate.file.path)))


def refuse_members(by_folder: dict[str, list[Candidate]]) -> None:
    """As `run/*/*.pt` gives them: what was saved at one step is never averaged with itself."""
    several = [group for folder, group in by_folder.items() if len(group) > 1 and _are_members(group, folder)]
    kinds = {frozenset(likeness(names.parse(name)) for name in _below_step(group)) for group in several}
    if len(kinds) < len(several):
        steps = Advice.give(*by_folder)
        raise InputError(
            f"{listing(candidate.file.path for candidate in several[0])} were saved at one step, "
            f"and are never averaged with each other. Give the steps' folders: {steps}",
            advice=[steps],
        )


def refuse_pieces(by_folder: dict[str, list[Candidate]]) -> None:
    for group in by_folder.values():
        if len(group) > 1 and folders.are_pieces(c.name for c in group):
            raise InputError(
                f"{listing(candidate.file.path for candidate in group)} are each one rank's shard, and are "
                "never averaged with each other. List those of one rank, or the steps' folders."
            )


def _are_members(group: list[Candidate], folder: str) -> bool:
    """For the files of one folder. They are not if they are of several steps, or could be."""
    stated = {candidate.moment for candidate in group if candidate.states_position}
    if len(stated) > 1:
        return False
    own = [names.parse(name) for name in _below_step(group)]
    if len({name.position for name in own}) > 1 or all(name.pattern.is_alias for name in own):
        return False
    could_be_series = len(set(map(likeness, own))) < len(own) and not folders.are_pieces(own)
    return not could_be_series or len(stated) == 1 or names.is_step_folder(paths.name(folder))


@lru_cache(64)
def _checkpoint_folder(folder: str) -> str:
    """The one above it, if that is numbered as a step may be, and it is named as a member may be."""
    own, above = (names.parse(paths.name(path)) for path in (folder, paths.parent(folder)))
    is_member = own.pattern.label and set(own.pattern.roles) <= {names.Role.PIECE}
    is_step = names.is_step_folder(paths.name(paths.parent(folder)))
    return (
        paths.parent(folder)
        if is_step or (is_member and (above.has_position or above.texts(names.Role.BARE)))
        else folder
    )


def _below_step(group: list[Candidate]) -> list[str]:
    return paths.below_common_folder([candidate.file.path for candidate in group])[1]
