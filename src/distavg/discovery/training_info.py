"""A checkpoint's step, epoch and scores: from its envelope, else its side files, else its name."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from distavg import frameworks
from distavg.discovery import names, tables
from distavg.discovery.listings import Listings
from distavg.discovery.names import Name
from distavg.errors import InputError
from distavg.formats import inert
from distavg.formats.blocks import Tensor
from distavg.formats.checkpoint import Checkpoint
from distavg.formats.headers import read_json
from distavg.formats.registry import SUFFIX
from distavg.frameworks import conventions
from distavg.frameworks.base import TrainingInfo
from distavg.storage import File, paths

_SYNTAX: dict[str, Literal["json", "yaml"]] = {".yaml": "yaml", ".yml": "yaml", ".json": "json"}


@dataclass(kw_only=True)
class Evidence:
    """See `frameworks.base.Evidence`."""

    file: File
    checkpoint: Checkpoint | None  # None if it is unreadable, or if its side files say all that is needed.
    files: dict[str, File]  # Its members, or for a file in a step's folder, that folder's.
    wants_scores: bool
    listings: Listings
    read_neighbour: Callable[[str], Any]

    def __post_init__(self) -> None:
        self.name = paths.name(self.file.path)
        trees = [*self.checkpoint.trees.values(), *self.checkpoint.envelopes] if self.checkpoint else []
        self.envelopes = [self.mapping(tree) for tree in trees]
        self.envelope = self.envelopes[0] if trees else {}
        for further in self.envelopes[1:]:
            self.envelope = further | self.envelope

    @property
    def path(self) -> str:
        return paths.absolute(self.file.path)

    @property
    def members(self) -> Collection[str]:
        return self.files

    def at(self, value: Any, path: str) -> Any:
        for key in path.split("."):
            if isinstance(value, list):
                value = value[-1] if key == "-1" and value else None
            else:
                value = _unboxed(self.mapping(value).get(key))
        return value

    def mapping(self, value: Any, path: str = "") -> dict[Any, Any]:
        value = _unboxed(self.at(value, path) if path else value)
        return inert.as_dict(value) or (value.attributes if type(value) is inert.Node else {})

    def number(self, value: Any) -> float | None:
        if isinstance(value, str):
            return tables.to_number(value)
        if value is None or self.checkpoint is None or type(value) in (int, float):
            return inert.as_number(value)
        if isinstance(value, Tensor):
            return self.checkpoint.number(value) if value.stored.shape in ((), (1,)) else None
        return None if isinstance(value, dict | list) else inert.as_number(self.checkpoint.unpack(value))

    def count(self, value: Any, path: str = "") -> int | None:
        number = self.number(self.at(value, path) if path else value)
        return int(number) if number is not None and math.isfinite(number) and number >= 0 else None

    def member(self, name: str, syntax: Literal["json", "yaml"]) -> Any:
        return _load(self.files[name], syntax) if name in self.files else None

    def has_neighbour(self, name: str) -> bool:
        return self.listings.look(paths.parent(self.file.path), name) is not None

    def neighbour(self, name: str) -> Any:
        return self.read_neighbour(paths.join(paths.parent(self.file.path), name))

    def in_name(self, name: str) -> TrainingInfo:
        return names.info_from(names.parse(name))


def _unboxed(value: Any) -> Any:
    """OmegaConf keeps each container and each value in an object."""
    if type(value) is not inert.Node:
        return value
    return value.attributes.get("_content", value.attributes.get("_val", value))


def read(evidence: Evidence, name: Name) -> tuple[TrainingInfo, bool]:
    """Also whether it states its own step or epoch. The scores in its name and in logs come later."""
    info = TrainingInfo(time=name.time)
    _from_envelopes(evidence, info)
    try:
        if evidence.wants_scores or info.step is None:
            for tree in _side_files(evidence):
                _from_tree(tree, _score_paths(tree), evidence, info)
    except InputError as error:
        info.notices.append(f"{error} It was not used.")
    stated = info.step is not None or info.epoch is not None
    step, epoch = name.position
    if evidence.file.is_folder and frameworks.SAVE_COUNTER.fullmatch(evidence.name):
        (epoch,) = name.integers(names.Role.BARE)
    info.step = step if info.step is None else info.step
    info.epoch = epoch if info.epoch is None else info.epoch
    general = info.step, info.epoch
    try:
        for describe in frameworks.DESCRIBERS:
            describe(evidence, info)
    except InputError as error:
        info.notices.append(f"{error} It was not used.")
    return info, stated or (info.step, info.epoch) != general


def _from_envelopes(evidence: Evidence, info: TrainingInfo) -> None:
    if evidence.checkpoint and evidence.checkpoint.form.metadata:
        _from_tree(evidence.checkpoint.form.metadata, ["*"], evidence, info)
    for tree in evidence.envelopes:
        if not all(isinstance(value, Tensor) for value in tree.values()):
            envelope = {key: value for key, value in tree.items() if not _is_named_weight(key, value)}
            _from_tree(envelope, ["*", *frameworks.SCORES], evidence, info)


def _is_named_weight(key: Any, value: Any) -> bool:
    return isinstance(value, Tensor) and "." in str(key)


def _side_files(evidence: Evidence) -> Iterator[Any]:
    """Those of its own stem, and the members that are named for the state of training."""
    if not evidence.file.is_folder:
        folder, stem = paths.parent(evidence.file.path), SUFFIX.sub("", evidence.name)
        for suffix, syntax in _SYNTAX.items():
            if stem + suffix != evidence.name and (file := evidence.listings.look(folder, stem + suffix)):
                yield _load(file, syntax)
    for name, file in evidence.files.items():
        stem, dot, ending = name.rpartition(".")
        if dot + ending in _SYNTAX and "/" not in name and names.is_named_for_state(stem):
            yield _load(file, _SYNTAX[dot + ending])


def _load(file: File, syntax: str) -> Any:
    if syntax == "json":
        return read_json(file)
    from distavg.discovery import yaml_files  # Most runs need no YAML.

    return yaml_files.load(file)


def _score_paths(side_file: Any) -> list[str]:
    """Its top and each group in it, but for those that are settings."""
    groups = [str(key) for key, value in (inert.as_dict(side_file) or {}).items() if isinstance(value, dict)]
    return ["*", *(f"{group}.*" for group in groups if not frameworks.SETTINGS_GROUP.fullmatch(group))]


def _from_tree(tree: Any, score_paths: Sequence[str], evidence: Evidence, info: TrainingInfo) -> None:
    """Add what `info` lacks."""
    top = evidence.mapping(tree)
    if info.step is None:
        info.step = _first_count(top, frameworks.STEPS, evidence)
    if info.epoch is None:
        info.epoch = _first_count(top, frameworks.EPOCHS, evidence)
    for path in score_paths if evidence.wants_scores else ():
        for name, value in _expand(top, path, evidence).items():
            if may_be_score(name) and (score := evidence.number(value)) is not None:
                info.scores.setdefault(name, score)


def _first_count(top: dict[Any, Any], candidates: Sequence[str], evidence: Evidence) -> int | None:
    for path in candidates:
        if path.partition(".")[0] in top and (count := evidence.count(top, path)) is not None:
            return count
    return None


def _expand(tree: dict[Any, Any], path: str, evidence: Evidence) -> dict[str, Any]:
    """The values that a path stands for, by their own paths: one, or with a `*` all that lie there."""
    if path != "*" and path.partition(".")[0] not in tree:
        return {}
    if not path.endswith("*"):
        return {path: evidence.at(tree, path)}
    prefix = path.removesuffix("*")
    return {prefix + str(key).strip(): value for key, value in evidence.mapping(tree, prefix[:-1]).items()}


@lru_cache(4096)
def may_be_score(name: str) -> bool:
    return not (
        conventions.RUN_BEST.fullmatch(name)
        or conventions.NO_SCORE.fullmatch(name)
        or name in frameworks.STEPS
    )
