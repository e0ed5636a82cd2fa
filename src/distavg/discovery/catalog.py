"""Read each checkpoint's headers once, and keep what later stages need of them in little memory."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from distavg import storage
from distavg.discovery import folders, names, training_info
from distavg.discovery.candidates import Candidate, TrainingInfo
from distavg.discovery.sections import Structure, find_structure
from distavg.discovery.whole_model import require_whole_model
from distavg.errors import InputError
from distavg.formats import footprint, registry
from distavg.formats.base import no_weights
from distavg.formats.blocks import Stored
from distavg.formats.checkpoint import Checkpoint, Extents
from distavg.formats.headers import nesting
from distavg.options import Options, declared_sections
from distavg.storage import File, manifest, paths


@dataclass(eq=False)
class Schema:
    """A checkpoint's sections and tensors, without its files. Those of one run tend to share one."""

    sections: dict[str, dict[str, Stored]]
    packed: dict[str, dict[str, str]]  # By section, as in `Section`.


class Index(NamedTuple):
    """All that is needed to read a checkpoint's weights."""

    schema: Schema
    extents: Extents
    configs: dict[str, Any]


class Catalog:
    """`tick` is called for each checkpoint that is read. Scores take further reads, so ask for them."""

    def __init__(
        self, options: Options, tick: Callable[[], None] = lambda: None, scores: bool = False
    ) -> None:
        self.declared = declared_sections(options)
        self._wants_scores = scores or bool(options["metric"])
        self._tick = tick
        self._indexes: dict[str, Index] = {}
        self._schemas: dict[int, list[Schema]] = {}
        self._neighbours: dict[str, Any] = {}
        self._newest: Checkpoint | None = None  # Usually the reference, which then is not parsed twice.
        self._lock = threading.Lock()

    @footprint.one_checkpoint()
    def candidate(self, file: File) -> Candidate:
        """What selection needs to know. What is wrong with the checkpoint is noted, and not raised."""
        candidate, checkpoint = Candidate(file, TrainingInfo()), None
        try:
            if file.is_folder and not _is_one_tree(members := storage.children(file.path)):
                candidate.is_average = manifest.NAME in members  # Its side files say all that is needed.
                if not folders.is_checkpoint(file, members):
                    raise no_weights(file.path)
            else:
                checkpoint = self._read_newest(file)
                structure = find_structure(checkpoint, self.declared)
                candidate.has_sections = bool(structure.sections or structure.problem)
                candidate.is_average = bool(checkpoint.record)
                if not file.is_folder:  # For a folder, that takes further reads.
                    self._add_index(checkpoint, structure)
        except InputError as error:
            candidate.problem = _without_frames(error)
        self._tick()
        try:
            with nesting(file.path):
                candidate.info = training_info.read(file, checkpoint, self._wants_scores, self._neighbour)
        except InputError as error:
            candidate.info = names.info_from_name(file)
            candidate.problem = candidate.problem or _without_frames(error)
        return candidate

    def _read_newest(self, file: File) -> Checkpoint:
        self._newest = None  # Or two trees would be in memory.
        checkpoint = registry.read(file)
        if not paths.is_url(file.path):  # Those are read several at a time.
            self._newest = checkpoint
        return checkpoint

    def index(self, file: File) -> Index:
        if file.path not in self._indexes:
            self.open(file)
        return self._indexes[file.path]

    def indexes(self, files: list[File]) -> list[Index]:
        return storage.each(self.index, files, files[0].path) if files else []

    @footprint.one_checkpoint()
    def open(self, file: File) -> Checkpoint:
        """The whole tree, for the caller to change as it likes. `index` then describes this reading."""
        with self._lock:
            checkpoint, self._newest = self._newest, None
        if checkpoint is None or checkpoint.path != file.path:
            del checkpoint  # Or two trees would be in memory.
            checkpoint = registry.read(file)
        elif file.path in self._indexes and self._indexes[file.path].extents is checkpoint.extents:
            return checkpoint
        self._add_index(checkpoint, find_structure(checkpoint, self.declared))
        self._tick()
        return checkpoint

    def _neighbour(self, path: str) -> Any:
        if path not in self._neighbours:
            file = storage.look(path)
            self._neighbours[path] = file and registry.read(file).tree
        return self._neighbours[path]

    def _add_index(self, checkpoint: Checkpoint, structure: Structure) -> None:
        require_whole_model(checkpoint, structure)
        sections = structure.sections
        checkpoint.locate(tensor for section in sections.values() for tensor in section.tensors.values())
        schema = Schema(
            {name: section.stored() for name, section in sections.items()},
            {name: section.packed for name, section in sections.items()},
        )
        self._indexes[checkpoint.path] = Index(self.intern(schema), checkpoint.extents, checkpoint.configs)

    def intern(self, schema: Schema) -> Schema:
        """The one object that stands for all schemas like this one."""
        # A few entries make a good enough hash, and the comparison is done in C.
        samples = (
            (name, len(tensors), *list(tensors.items())[:: len(tensors) // 4 + 1])
            for name, tensors in schema.sections.items()
        )
        key = hash(tuple(samples))
        with self._lock:
            alike = self._schemas.setdefault(key, [])
            for known in alike:
                if known is schema or (known.sections == schema.sections and known.packed == schema.packed):
                    return known
            alike.append(schema)
        return schema


def _is_one_tree(members: dict[str, File]) -> bool:
    found = registry.detect_folder(members)
    return found is not None and not found.has_components


def _without_frames(error: InputError) -> InputError:
    """It is kept for later, and its traceback would keep the header."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)
