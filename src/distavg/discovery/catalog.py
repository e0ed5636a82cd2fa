"""Read each checkpoint's headers once, and keep what later stages need of them in little memory."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from distavg import frameworks, storage
from distavg.discovery import adapter_settings, names, training_info
from distavg.discovery.adapter_settings import AdapterSettings
from distavg.discovery.candidates import Candidate
from distavg.discovery.listings import Listings
from distavg.discovery.sections import Structure, find_structure, set_aside_others
from distavg.discovery.training_info import Evidence
from distavg.discovery.whole_model import require_whole_model
from distavg.errors import InputError
from distavg.formats import footprint, registry
from distavg.formats.base import no_weights
from distavg.formats.blocks import Stored
from distavg.formats.checkpoint import Checkpoint, Extents, Form, Need
from distavg.formats.headers import nesting
from distavg.options import Declared, Options, declared_sections
from distavg.storage import File, manifest, paths


@dataclass(eq=False)
class Schema:
    """A checkpoint's sections and tensors, without its files. Those of one run tend to share one."""

    sections: dict[str, dict[str, Stored]]
    packed: dict[str, dict[str, str]]  # By section, as in `Section`.
    models: tuple[str, ...] = ()  # As in `Checkpoint`.
    may_lack: str = ""  # Likewise.
    is_joined: bool = False


class Index(NamedTuple):
    """All that is needed to read a checkpoint's weights."""

    schema: Schema
    extents: Extents
    configs: dict[str, Any]
    tokenizer_files: dict[str, File]
    adapters: dict[str, AdapterSettings]  # By section.


class Catalog:
    """`tick` is called for each checkpoint that is read. Scores take further reads, so ask for them.

    `recall` gives what is known of a checkpoint from an earlier look, which then need not be read.
    `correct` may amend the step and the epoch of one that is read.
    """

    def __init__(
        self,
        options: Options,
        tick: Callable[[], None] = lambda: None,
        scores: bool = False,
        recall: Callable[[File], Candidate | None] = lambda _: None,
        correct: Callable[[Candidate], None] = lambda _: None,
    ) -> None:
        self.declared = declared_sections(options)
        self.wants_scores = scores or bool(options["metric"])
        self.listings = Listings()
        self._tick, self._recall, self._correct = tick, recall, correct
        self._candidates: dict[str, Candidate] = {}
        self._recalled: set[str] = set()
        self._indexes: dict[str, Index] = {}
        self._schemas: dict[int, list[Schema]] = {}
        self._neighbours: dict[str, Any] = {}
        self._newest: Checkpoint | None = None  # Usually the reference, which then is not parsed twice.
        self._lock = threading.Lock()

    def candidate(self, file: File) -> Candidate:
        """What selection needs to know. What is wrong with the checkpoint is noted, and not raised."""
        if not self.recalls(file) and file.path not in self._candidates:
            self._candidates[file.path] = self._read_candidate(file)
        return self._candidates[file.path]

    def seen(self, file: File) -> Candidate | None:
        """If it has been read or recalled, and is a checkpoint."""
        candidate = self._candidates.get(file.path)
        is_usable = candidate and candidate.has_sections and not (candidate.problem or candidate.is_average)
        return candidate if is_usable else None

    def recalls(self, file: File) -> bool:
        if file.path not in self._recalled and (candidate := self._recall(file)):
            self._candidates[file.path] = candidate
            self._recalled.add(file.path)
        return file.path in self._recalled

    @footprint.one_checkpoint()
    def _read_candidate(self, file: File) -> Candidate:
        candidate, folder = Candidate.named(file), paths.parent(file.path)
        checkpoint, files = None, {}
        try:
            if file.is_folder:
                files = self.listings.children(file.path)
            elif names.is_step_folder(paths.name(folder)):
                files = self.listings.children(folder)
            if file.is_folder and _has_side_files_for_all(files):
                candidate.is_average = manifest.NAME in files
            else:
                checkpoint = self._read_newest(file)
                structure = find_structure(checkpoint, self.declared)
                candidate.has_sections = bool(
                    structure.sections or structure.problem or checkpoint.is_partial
                )
                if file.is_folder and not candidate.has_sections:  # It may be a step that is half written.
                    candidate.has_sections, candidate.problem = True, no_weights(file.path)
                candidate.is_average = bool(checkpoint.record)
                if not file.is_folder:  # For a folder, that takes further reads.
                    files = checkpoint.files or files
                    self._add_index(checkpoint, structure)
        except InputError as error:
            candidate.problem = _without_frames(error)
        self._tick()
        try:
            with nesting(file.path):
                evidence = Evidence(
                    file=file,
                    checkpoint=checkpoint,
                    files=files,
                    wants_scores=self.wants_scores and not candidate.is_average,  # Those are its reference's.
                    listings=self.listings,
                    read_neighbour=self._neighbour,
                )
                candidate.info, candidate.states_position = training_info.read(evidence, candidate.name)
        except InputError as error:
            candidate.problem = candidate.problem or _without_frames(error)
        candidate.own_position = candidate.info.step, candidate.info.epoch, candidate.info.time
        self._correct(candidate)
        return candidate

    def _read(self, file: File, need: Need, children: dict[str, File] | None = None) -> Checkpoint:
        checkpoint = registry.read(file, need, children)
        set_aside_others(checkpoint, self.declared)
        return checkpoint

    def _read_newest(self, file: File) -> Checkpoint:
        self._newest = None  # Or two trees would be in memory.
        checkpoint = self._read(
            file, Need.EVIDENCE, self.listings.children(file.path) if file.is_folder else None
        )
        is_all = not file.is_folder or not (checkpoint.is_partial or self.declared.has_masters)
        if is_all and not paths.is_url(file.path):  # Those are always read several at a time.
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
            checkpoint = self._read(file, Need.RESUMING if self.declared.has_masters else Need.WEIGHTS)
        elif file.path in self._indexes and self._indexes[file.path].extents is checkpoint.extents:
            return checkpoint
        self._add_index(checkpoint, find_structure(checkpoint, self.declared))
        self._tick()
        return checkpoint

    def read_form(self, file: File) -> Checkpoint:
        """The checkpoint of `--like`, afresh."""
        checkpoint = registry.read_form(file)
        set_aside_others(checkpoint, Declared())
        return checkpoint

    def is_written_as(self, path: str | None, form: Form) -> bool:
        """For planning, which knows no format."""
        return registry.is_written_as(path, form)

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
            checkpoint.models,
            checkpoint.may_lack,
            checkpoint.is_joined,
        )
        tokenizer_files = {
            match[match.lastindex or 0]: file
            for name, file in checkpoint.files.items()
            if (match := frameworks.TOKENIZER_FILE.fullmatch(name)) and not file.is_dangling
        }
        adapters = {
            name: settings
            for name, section in sections.items()
            if (settings := adapter_settings.read(checkpoint, section))
        }
        self._indexes[checkpoint.path] = Index(
            self.intern(schema), checkpoint.extents, checkpoint.configs, tokenizer_files, adapters
        )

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
                if known is schema or vars(known) == vars(schema):
                    return known
            alike.append(schema)
        return schema


def _has_side_files_for_all(members: dict[str, File]) -> bool:
    """Whether its step and its scores can be known without reading its weights' headers."""
    if not frameworks.STATE_FILES.isdisjoint(members):
        return True
    if any(map(_is_state_file, members)):
        return False
    found = registry.detect_folder(members)
    return found is not None and found.has_components


def _is_state_file(name: str) -> bool:
    return name.endswith((".pt", ".pth")) and names.is_named_for_state(name.rpartition(".")[0])


def _without_frames(error: InputError) -> InputError:
    """It is kept for later, and its traceback would keep the header."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)
