"""A checkpoint's step, epoch and scores: from its envelope, else its side files, else its name."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from distavg import frameworks, storage
from distavg.discovery import names
from distavg.discovery.candidates import TrainingInfo
from distavg.errors import InputError
from distavg.formats import inert
from distavg.formats.blocks import Tensor
from distavg.formats.checkpoint import Checkpoint
from distavg.formats.headers import read_json
from distavg.formats.registry import SUFFIX
from distavg.frameworks import conventions
from distavg.storage import File, paths

ToNumber = Callable[[Any], float | None]


def read(
    file: File, checkpoint: Checkpoint | None, wants_scores: bool, read_neighbour: Callable[[str], Any]
) -> TrainingInfo:
    evidence = _Evidence(file, checkpoint, wants_scores, read_neighbour)
    info = _from_envelope(checkpoint, evidence) if checkpoint else TrainingInfo()
    if wants_scores or info.step is None:
        try:
            for found in _from_side_files(evidence):
                info.fill_from(found)
        except InputError as error:
            info.notices.append(f"{error} It was not used.")
    info.fill_from(names.info_from_name(file))
    return info


@dataclass
class _Evidence:
    """See `frameworks.base.Evidence`."""

    file: File
    checkpoint: Checkpoint | None
    wants_scores: bool
    read_neighbour: Callable[[str], Any]

    @property
    def path(self) -> str:
        return paths.absolute(self.file.path)

    @property
    def name(self) -> str:
        return paths.name(self.file.path)

    @property
    def folder(self) -> str:
        return paths.parent(self.file.path)

    def mapping(self, value: Any, path: str = "") -> dict[Any, Any]:
        return inert.as_dict(_at(value, path) if path else value) or {}

    def number(self, value: Any) -> float | None:
        assert self.checkpoint
        if isinstance(value, Tensor):
            return self.checkpoint.number(value) if value.stored.shape in ((), (1,)) else None
        return None if isinstance(value, dict | list) else inert.as_number(self.checkpoint.unpack(value))

    def step_file(self, name: str) -> Any:
        if not (self.file.is_folder or conventions.may_be_step_folder(paths.name(self.folder))):
            return None
        file = storage.look(paths.join(self.file.path if self.file.is_folder else self.folder, name))
        return file and _load(file)

    def neighbour(self, name: str) -> Any:
        return self.read_neighbour(paths.join(self.folder, name))


def _from_envelope(checkpoint: Checkpoint, evidence: _Evidence) -> TrainingInfo:
    if (metadata := checkpoint.form.metadata) is not None:
        return _from_tree(metadata, _text_to_number, ["*"] if evidence.wants_scores else [])
    tree = evidence.mapping(checkpoint.tree)
    if all(isinstance(value, Tensor) for value in tree.values()):
        return TrainingInfo()
    envelope = {
        key: value for key, value in tree.items() if not (isinstance(value, Tensor) and "." in str(key))
    }
    if not evidence.wants_scores:
        return _from_tree(envelope, evidence.number, [])
    info = _from_tree(envelope, evidence.number, ["*", *frameworks.SCORES])
    for own_scores in frameworks.OWN_SCORES:
        info.scores |= own_scores(tree, evidence)
    return info


def _from_side_files(evidence: _Evidence) -> Iterator[TrainingInfo]:
    stem = SUFFIX.sub("", evidence.name)
    for suffix in () if evidence.file.is_folder else (".yaml", ".yml", ".json"):
        file = storage.look(paths.join(evidence.folder, stem + suffix))
        if file and file.path != evidence.file.path:
            tree = _load(file)
            yield _from_tree(tree, _text_to_number, _score_paths(tree) if evidence.wants_scores else [])
    for find_log in frameworks.LOGS:
        if log := find_log(evidence):
            info = _from_tree(log.state, _text_to_number, [])
            for row in log.rows:
                info.scores |= _scores(row, _text_to_number, log.scores)
            yield info


def _load(file: File) -> Any:
    if paths.name(file.path).endswith(".json"):
        return read_json(file)
    from distavg.discovery import yaml_files  # Most runs need no YAML.

    return yaml_files.load(file)


def _score_paths(side_file: Any) -> list[str]:
    """Its top and each group in it, but for those that are settings."""
    groups = [str(key) for key, value in (inert.as_dict(side_file) or {}).items() if isinstance(value, dict)]
    return ["*", *(f"{group}.*" for group in groups if not frameworks.SETTINGS_GROUP.fullmatch(group))]


def _from_tree(tree: Any, to_number: ToNumber, score_paths: Sequence[str]) -> TrainingInfo:
    return TrainingInfo(
        _first_count(tree, to_number, frameworks.STEPS),
        _first_count(tree, to_number, frameworks.EPOCHS),
        _scores(tree, to_number, score_paths),
    )


def _first_count(tree: Any, to_number: ToNumber, candidates: Sequence[str]) -> int | None:
    top = inert.as_dict(tree) or {}
    for path in candidates:
        value = to_number(_at(top, path)) if path.partition(".")[0] in top else None
        if value is not None and math.isfinite(value) and value >= 0:
            return int(value)
    return None


def _scores(tree: Any, to_number: ToNumber, score_paths: Sequence[str]) -> dict[str, float]:
    return {
        name: score
        for path in score_paths
        for name, value in _expand(tree, path).items()
        if _may_be_score(name) and (score := to_number(value)) is not None
    }


def _expand(tree: Any, path: str) -> dict[str, Any]:
    """The values that a path stands for, by their own paths: one, or with a `*` all that lie there."""
    if not path.endswith("*"):
        return {path: _at(tree, path)}
    prefix = path.removesuffix("*")
    group = inert.as_dict(_at(tree, prefix.removesuffix(".")) if prefix else tree) or {}
    return {prefix + str(key).strip(): value for key, value in group.items()}


def _may_be_score(name: str) -> bool:
    return not (
        conventions.RUN_BEST.fullmatch(name)
        or conventions.NO_SCORE.fullmatch(name)
        or name in frameworks.STEPS
    )


def _at(tree: Any, path: str) -> Any:
    for key in path.split("."):
        if isinstance(tree, list):
            tree = tree[-1] if key == "-1" and tree else None
        else:
            tree = (inert.as_dict(tree) or {}).get(key)
    return tree


def _text_to_number(value: Any) -> float | None:
    if not isinstance(value, str):
        return inert.as_number(value)
    try:
        return float(re.sub(r"\.(?=nan|inf)", "", value.lower()))  # YAML spells them .nan and .inf.
    except ValueError:
        return None
