"""Is a folder one checkpoint, with members, or does it hold several?"""

from collections.abc import Iterable, Iterator

from distavg import frameworks, storage
from distavg.discovery import names
from distavg.discovery.alike import grouped, likeness
from distavg.discovery.catalog import Catalog
from distavg.discovery.names import Name, Role
from distavg.formats import registry
from distavg.frameworks import conventions
from distavg.storage import File, manifest, paths

_MEMBER_DEPTH = 3


class Folders:
    """Names settle most cases. Where they leave a doubt, the files are asked for their steps."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.children = catalog.listings.children
        self._weights: dict[str, dict[str, File]] = {}

    def weights_in(self, folder: File) -> dict[str, File]:
        """What may hold a model, by its path in the folder. A folder with a format of its own is one."""
        if folder.path not in self._weights:
            self._weights[folder.path] = dict(self._walk(folder, "", _MEMBER_DEPTH))
        return self._weights[folder.path]

    def _walk(self, folder: File, prefix: str, depth: int) -> Iterator[tuple[str, File]]:
        children = self.children(folder.path)
        files = {name: file for name, file in children.items() if may_hold_weights(name, file)}
        shards = registry.shards_among(children) if len(files) > 1 else ()
        yield from ((prefix + name, file) for name, file in files.items() if name not in shards)
        for name, child in children.items():
            if (
                depth
                and child.is_folder
                and not is_skipped(name)
                and not frameworks.OPTIMIZER_FOLDER.fullmatch(name)
            ):
                if self.is_declared(child):
                    yield prefix + name, child
                elif not storage.is_link(child.path):
                    yield from self._walk(child, f"{prefix}{name}/", depth - 1)

    def is_declared(self, folder: File) -> bool:
        """Whether a file in it shows that a loader takes the folder as a whole."""
        children = self.children(folder.path)
        has_marker = manifest.NAME in children or not frameworks.MARKER_FILES.isdisjoint(children)
        return has_marker or registry.detect_folder(children) is not None

    def is_checkpoint(self, folder: File) -> bool:
        if self._catalog.recalls(folder):
            return True
        name = paths.name(paths.absolute(folder.path))
        is_step, is_declared = names.is_step_folder(name), self.is_declared(folder)
        is_by_name = is_step or name.isdigit() or names.is_named_as_file(name)
        if not (is_by_name or is_declared or self._has_parts_of_one(folder)):
            return False
        weights = self.weights_in(folder)
        if not weights:
            return is_step or is_declared  # It may be half written, which matters only if it is chosen.
        if self.holds_steps(folder, is_step):
            return False
        if is_declared:
            return True
        is_checkpoint_by_itself = (
            path.endswith(registry.ARCHIVE_SUFFIXES) or _is_alias(path) for path in weights
        )
        return not (names.is_half_a_name(name) or all(is_checkpoint_by_itself))

    def _has_parts_of_one(self, folder: File) -> bool:
        """Components, the files of each rank, or several models beside an optimizer."""
        children = self.children(folder.path)
        for name, child in children.items():
            if child.is_folder and frameworks.COMPONENT_FOLDER.fullmatch(name) and self.is_declared(child):
                return True
        if are_pieces(map(names.parse, children)):
            return True
        if not any(map(frameworks.OPTIMIZER_FILE.fullmatch, children)):
            return False
        models = [names.parse(name) for name, file in children.items() if may_hold_weights(name, file)]
        return len(models) > 1 and not any(name.numbers or name.pattern.is_alias for name in models)

    def holds_steps(self, folder: File, is_step: bool = False) -> bool:
        """That makes it a run, whatever its name. A step's folder may repeat its step, and number members."""
        weights = self.weights_in(folder)
        if len(weights) == 1 and not any(map(str.isdigit, next(iter(weights)))):
            return False
        children = self.children(folder.path)
        stated = {(part, weights[path]) for path in weights for part in path.split("/") if _states_step(part)}
        if len({_numbers_of_step(part) for part, _ in stated}) > 1:
            return True
        if not is_step and any(file.is_folder or not self.is_declared(folder) for _, file in stated):
            return True
        is_resumable = is_step or any(map(frameworks.OPTIMIZER_FILE.fullmatch, children))
        tops = {path.partition("/")[0] for path in weights}
        numbered = [top for top in tops if not _is_further_model(top, tops, is_resumable)]
        groups = grouped(numbered, lambda top: likeness(names.parse(top))).values()
        alike = [
            top
            for group in groups
            if len(group) > 1 and not are_pieces(map(names.parse, group))
            for top in group
        ]
        if alike and not is_step:
            return True
        doubtful = [children[top] for top in (*alike, *filter(_is_alias, tops))]
        return len(doubtful) > 1 and len({self._stated_moment(file) for file in doubtful} - {None}) > 1

    def _stated_moment(self, file: File) -> object:
        candidate = self._catalog.candidate(file)
        return candidate.moment if candidate.states_position else None

    def are_steps(self, folders: list[File], parent: str) -> bool:
        """For folders that are alike but for a number, where no word says what it counts."""
        if any(map(is_numbered_as_run, folders)) or any(map(self.holds_steps, folders)):
            return False
        if any(_is_alias(path) for folder in folders for path in self.weights_in(folder)):
            return False
        candidates = [self._catalog.candidate(folder) for folder in folders]
        readable = [candidate for candidate in candidates if not candidate.problem]
        stated = {candidate.moment for candidate in readable if candidate.states_position}
        if len(stated) < max(2, len(readable)):
            return False
        is_for_checkpoints = not conventions.SNAPSHOT_WORDS.isdisjoint(
            word.removesuffix("s") for word in conventions.words(parent)
        )
        return is_for_checkpoints or all(
            any(
                count is not None and abs(count - number) <= 1
                for number in candidate.name.integers(Role.BARE)
                for count in (candidate.info.step, candidate.info.epoch)
            )
            for candidate in readable
        )

    def has_several_models(self, folder: File) -> bool:
        models = [path for path in self.weights_in(folder) if not _is_alias(path)]
        return len(models) > 1 and not self.holds_steps(folder)

    def kinds_of_members(self, folder: File) -> tuple[tuple[str, str], ...]:
        """It is the same for the checkpoints of one run."""
        return tuple(sorted(likeness(names.parse(path)) for path in self.weights_in(folder)))


def may_hold_weights(name: str, file: File) -> bool:
    if file.is_folder or name[0] == "." or not registry.SUFFIX.search(name):
        return False
    patterns = (frameworks.OPTIMIZER_FILE, frameworks.SETTINGS_FILE, frameworks.SIDE_FILE)
    return not any(pattern.fullmatch(name) for pattern in patterns)


def is_skipped(name: str) -> bool:
    return name[0] == "." or conventions.DATA_FOLDER.fullmatch(name) is not None


def is_numbered_as_run(folder: File) -> bool:
    return not conventions.RUN_FOLDER_WORDS.isdisjoint(names.parse(paths.name(folder.path)).pattern.keys)


def are_pieces(siblings: Iterable[Name]) -> bool:
    """Whether some of these names are those of rank 0 and rank 1, and alike in all else."""
    pieces = (name for name in siblings if Role.PIECE in name.pattern.roles and any(name.pattern.keys))
    groups = grouped(pieces, lambda name: (likeness(name), name.position, name.texts(Role.BARE))).values()
    return any(
        len(group) > 1 and not all(any(name.integers(Role.PIECE)) for name in group) for group in groups
    )


def _is_alias(path: str) -> bool:
    return names.parse(paths.name(path)).pattern.is_alias


def _states_step(part: str) -> bool:
    """For the name of a file, or of a folder on the way to it."""
    return names.parse(part).has_position or names.is_step_folder(part)


def _numbers_of_step(part: str) -> int | tuple[float, ...]:
    name = names.parse(part)
    step, epoch = name.position
    return next(
        (n for n in (step, epoch, *name.integers(Role.BARE)[:1]) if n is not None and not name.time),
        name.time,
    )


def _is_further_model(name: str, siblings: set[str], is_resumable: bool) -> bool:
    """As `text_encoder_2` beside `text_encoder` is. It makes no series with `text_encoder_3`."""
    if is_resumable and frameworks.FURTHER_MODEL.fullmatch(name):
        return True
    return name[-2:-1] == "_" and name[:-2] in siblings
