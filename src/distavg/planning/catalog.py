"""Read each checkpoint's headers once, and keep what planning needs of them in little memory."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from distavg import formats, storage
from distavg.errors import InputError
from distavg.formats import dcp, footprint, huggingface, inert
from distavg.formats.blocks import Checkpoint, Records, Stored
from distavg.formats.window import nesting
from distavg.options import Options, values
from distavg.planning import facts, folders, frameworks
from distavg.planning.facts import Facts
from distavg.planning.sections import Anatomy, dissect
from distavg.storage import File, manifest, paths


@dataclass(eq=False)
class Layout:
    """A checkpoint's sections, without its file. The checkpoints of one run tend to share one."""

    sections: dict[str, dict[str, Stored]]
    packed: dict[str, dict[str, str]]


class Index(NamedTuple):
    layout: Layout
    records: Records
    configs: dict[str, Any]


class Peek(NamedTuple):
    """What selection needs to know. A `problem` matters only if the checkpoint is chosen."""

    facts: Facts
    has_sections: bool = True
    is_average: bool = False
    problem: InputError | None = None


class Catalog:
    def __init__(
        self, options: Options, tick: Callable[[], None] = lambda: None, scores: bool = False
    ) -> None:
        self.declared = [*values(options, "section"), *([options["only"]] if options["only"] else [])]
        self._scores = scores or bool(options["metric"])
        self._tick = tick
        self._indexes: dict[str, Index] = {}
        self._layouts: dict[int, list[Layout]] = {}
        self._siblings: dict[str, Any] = {}
        self._newest: Checkpoint | None = None  # Usually the reference, which then is not parsed twice.
        self._lock = threading.Lock()

    @footprint.one_checkpoint()
    def peek(self, file: File) -> Peek:
        checkpoint, problem = None, None
        has_sections, is_average = True, False
        try:
            children = storage.children(file.path) if file.is_folder else {}
            if file.is_folder and dcp.METADATA not in children:  # Its side files say all that is needed.
                is_average = manifest.NAME in children
                if not folders.is_checkpoint(file, children):
                    raise huggingface.no_weights(file.path)
            else:
                self._newest = None
                checkpoint = formats.read(file)
                if not paths.is_url(file.path):  # Those are read several at a time.
                    self._newest = checkpoint
                anatomy = dissect(checkpoint, self.declared)
                has_sections, is_average = bool(anatomy.sections or anatomy.problem), bool(checkpoint.record)
                if not file.is_folder:
                    self._add(checkpoint, anatomy)
        except InputError as error:
            problem = _without_frames(error)
        self._tick()
        try:
            with nesting(file.path):
                found = facts.gather(file, checkpoint, self._scores, self._sibling)
        except InputError as error:
            found, problem = facts.from_name(file), problem or _without_frames(error)
        return Peek(found, has_sections, is_average, problem)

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
            checkpoint = formats.read(file)
        elif file.path in self._indexes and self._indexes[file.path].records is checkpoint.records:
            return checkpoint
        self._add(checkpoint, dissect(checkpoint, self.declared))
        self._tick()
        return checkpoint

    def _sibling(self, path: str) -> Any:
        if path not in self._siblings:
            file = storage.look(path)
            self._siblings[path] = file and formats.read(file).tree
        return self._siblings[path]

    def _add(self, checkpoint: Checkpoint, anatomy: Anatomy) -> None:
        _refuse_unfit(checkpoint, anatomy)
        sections = anatomy.sections
        checkpoint.locate(tensor for section in sections.values() for tensor in section.tensors.values())
        stored = {name: {key: t.stored for key, t in s.tensors.items()} for name, s in sections.items()}
        packed = {name: section.packed for name, section in sections.items()}
        self._indexes[checkpoint.path] = Index(
            self.intern(Layout(stored, packed)), checkpoint.records, checkpoint.configs
        )

    def intern(self, layout: Layout) -> Layout:
        """The one object that stands for all layouts like this one."""
        stored, packed = layout.sections, layout.packed
        # A few entries make a good enough hash, and the comparison is done in C.
        sample = hash(
            tuple((name, len(s), *list(s.items())[:: len(s) // 4 + 1]) for name, s in stored.items())
        )
        with self._lock:
            known = self._layouts.setdefault(sample, [])
            for each in known:
                if each is layout or (each.sections == stored and each.packed == packed):
                    return each
            known.append(layout)
        return layout


def _without_frames(error: InputError) -> InputError:
    """It is kept for later, and its traceback would keep the header."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)


def _refuse_unfit(checkpoint: Checkpoint, anatomy: Anatomy) -> None:
    path = checkpoint.path
    if anatomy.problem:
        raise InputError(anatomy.problem)
    if not anatomy.sections:
        raise InputError(
            f"{path} holds no model tensors. If some have an unusual name, give it with --section PATH."
        )
    for section in anatomy.sections.values():
        shapes = (tensor.stored.shape for name, tensor in section.tensors.items() if name.endswith("weight"))
        is_hollow = next(shapes, None) == (0,) and all(shape == (0,) for shape in shapes)
        if is_hollow or frameworks.ZERO_3.fullmatch(paths.name(path)):
            raise InputError(
                f"{path} holds DeepSpeed ZeRO-3's empty placeholders, not weights. "
                "Convert each checkpoint with its zero_to_fp32.py, and average the results."
            )
    ranks = inert.as_number((inert.as_dict(checkpoint.tree) or {}).get("mp_world_size")) or 1
    first_name = next(iter(next(iter(anatomy.sections.values())).tensors))
    if ranks > 1 or first_name.endswith("flat_param") or _is_named_as_shard(path):
        raise InputError(
            f"{path} is one rank's shard of a model. Merge each checkpoint's shards with its framework's "
            "own tool, and average the results."
        )


def _is_named_as_shard(path: str) -> bool:
    """Rank 0's file is a whole model, unless rank 1 has one too."""
    folder = paths.parent(paths.parent(path))
    for match in frameworks.MODEL_SHARD.finditer(path, 0 if "?" in path else len(folder)):
        if int(match[1]) or storage.look(f"{path[: match.end() - 1]}1{path[match.end() :]}"):
            return True
    return False
