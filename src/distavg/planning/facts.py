"""A checkpoint's step, epoch and scores: from its envelope, else its side files, else its name."""

import math
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from distavg import storage
from distavg.errors import InputError
from distavg.formats import inert, singlefile
from distavg.formats.blocks import Checkpoint, Tensor
from distavg.formats.window import read_json
from distavg.planning import frameworks
from distavg.storage import File, paths

NUMBER = r"\d+(?:\.\d+)?(?:e[-+]?\d+)?"
VERSION = re.compile(r"-v\d+(?=\.ckpt$|\.[a-z]+$|$)")  # What Lightning adds to a name that is taken.
_STEP = re.compile(
    r"(?<![a-z])(?:steps?|iter(?:ation)?s?|updates?|ba)[-_=]?(\d+k?)(?!\.?\d)|(\d+k?)_?steps?(?![-_=]?\d)"
)
_EPOCH = re.compile(r"(?<![a-z])(?:epochs?|ep)[-_=]?(\d+)(?!\.?\d)|(\d+)_?epochs?(?![-_=]?\d)")
_SCORE = re.compile(rf"([A-Za-z][\w/@]*)=(-?(?:{NUMBER}|nan|inf))|([A-Za-z][A-Za-z_]*?)[-_]?(\d+\.\d+)")
_APART = re.compile(r"(?<![A-Za-z\d])\d")
_WHOLE = re.compile(r"(?<![\d=])(?<!\d\.)(\d+k?)(?!\.?\d)")


@dataclass
class Facts:
    step: int | None = None
    epoch: int | None = None
    scores: dict[str, float] = field(default_factory=dict)
    doubts: list[str] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)  # The bare ones in its name, until `settle` picks one.

    def fill_from(self, other: "Facts") -> None:
        self.step = other.step if self.step is None else self.step
        self.epoch = other.epoch if self.epoch is None else self.epoch
        self.scores = other.scores | self.scores
        self.numbers = other.numbers


def gather(
    file: File, checkpoint: Checkpoint | None, scores: bool, open_sibling: Callable[[str], Any]
) -> Facts:
    """Scores can take further reads, so they are gathered only on request."""
    facts = _from_envelope(checkpoint, scores) if checkpoint else Facts()
    if scores or facts.step is None:
        try:
            for found in _from_side_files(file, scores, open_sibling):
                facts.fill_from(found)
        except InputError as error:
            facts.doubts.append(f"{error} It was not used.")
    facts.fill_from(from_name(file))
    return facts


def _count(value: float | None) -> int | None:
    return int(value) if value is not None and math.isfinite(value) and value >= 0 else None


def _at(tree: Any, path: str) -> Any:
    for key in path.split("."):
        if isinstance(tree, list):
            tree = tree[-1] if key == "-1" and tree else None
        else:
            tree = (inert.as_dict(tree) or {}).get(key)
    return tree


def _from_tree(tree: Any, number: Callable[[Any], float | None], scores: list[str]) -> Facts:
    step, epoch = (
        next((found for path in column if (found := _count(number(_at(tree, path)))) is not None), None)
        for column in (frameworks.STEPS, frameworks.EPOCHS)
    )
    facts = Facts(step, epoch)
    for path in scores:
        group = path.removesuffix("*")
        values = inert.as_dict(_at(tree, group[:-1]) if group else tree) if group != path else None
        for name, value in (
            {group + str(k).strip(): v for k, v in values.items()} if values else {path: _at(tree, path)}
        ).items():
            is_score = not (frameworks.RUN_BEST.fullmatch(name) or frameworks.NO_SCORE.fullmatch(name))
            if is_score and name not in frameworks.STEPS and (score := number(value)) is not None:
                facts.scores[name] = score
    return facts


def _text_number(value: Any) -> float | None:
    if not isinstance(value, str):
        return inert.as_number(value)
    try:
        return float(re.sub(r"\.(?=nan|inf)", "", value.lower()))  # YAML spells them .nan and .inf.
    except ValueError:
        return None


def _from_envelope(checkpoint: Checkpoint, scores: bool) -> Facts:
    if checkpoint.format == "safetensors":
        return _from_tree(checkpoint.metadata, _text_number, ["*"] * scores)

    def number(value: Any) -> float | None:
        if isinstance(value, Tensor):
            return checkpoint.number(value) if value.stored.shape in ((), (1,)) else None
        return None if isinstance(value, dict | list) else inert.as_number(checkpoint.unpack(value))

    tree = inert.as_dict(checkpoint.tree) or {}
    if all(isinstance(value, Tensor) for value in tree.values()):
        return Facts()
    own = {key: value for key, value in tree.items() if not (isinstance(value, Tensor) and "." in str(key))}
    facts = _from_tree(own, number, ["*", *frameworks.SCORES] * scores)
    if scores:
        facts.scores |= _lightning_scores(checkpoint.path, tree.get("callbacks"), number)
    return facts


def _lightning_scores(path: str, callbacks: Any, number: Callable[[Any], float | None]) -> dict[str, float]:
    """A file's own entry in `best_k_models`. With two callbacks, `current_score` may be another file's."""
    states = [
        s for s in (inert.as_dict(callbacks) or {}).values() if isinstance(s, dict) and "best_model_path" in s
    ]
    scores = {}
    for state in states:
        own = [state.get("current_score")] * (len(states) == 1)
        folder = posixpath.normpath(str(state.get("dirpath")))
        names = {
            str(saved).removeprefix(folder): v
            for saved, v in (inert.as_dict(state.get("best_k_models")) or {}).items()
        }
        own += [
            value for name, value in names.items() if paths.absolute(path).endswith("/" + name.lstrip("/"))
        ]
        if isinstance(state.get("monitor"), str) and own and (score := number(own[-1])) is not None:
            scores[state["monitor"]] = score
    return scores


def _load(file: File) -> Any:
    if paths.name(file.path).endswith(".json"):
        return read_json(file)
    from distavg.planning import yamlfile  # Most runs need no YAML.

    return yamlfile.load(file)


def _from_side_files(file: File, scores: bool, open_sibling: Callable[[str], Any]) -> Iterator[Facts]:
    folder, name = paths.parent(file.path), paths.name(file.path)
    stem = singlefile.SUFFIX.sub("", name)
    for suffix in () if file.is_folder else (".yaml", ".yml", ".json"):
        if (side := storage.look(paths.join(folder, stem + suffix))) and side.path != file.path:
            tree = _load(side)
            groups = [
                f"{key}.*" for key, value in (inert.as_dict(tree) or {}).items() if isinstance(value, dict)
            ]
            wanted = ["*", *(group for group in groups if not group.endswith("conf.*"))]
            yield _from_tree(tree, _text_number, wanted * scores)
    if file.is_folder or frameworks.STEP_FOLDER.fullmatch(paths.name(folder)):
        state = storage.look(paths.join(file.path if file.is_folder else folder, "trainer_state.json"))
        if state:
            yield _from_trainer_state(_load(state))
    if scores and (espnet := re.fullmatch(r"(\d+)epoch\.pth", name)):
        stats = _at(open_sibling(paths.join(folder, "checkpoint.pth")), "reporter.stats")
        own = (inert.as_dict(stats) or {}).get(int(espnet[1]))
        yield Facts(scores=_from_tree(own, inert.as_number, ["train.*", "valid.*"]).scores)


def _from_trainer_state(state: Any) -> Facts:
    facts = _from_tree(state, _text_number, [])
    history = _at(state, "log_history")
    for row in history if isinstance(history, list) else ():
        if _at(row, "step") == facts.step:
            facts.scores |= _from_tree(row, _text_number, ["*"]).scores
    return facts


def _whole(match: re.Match[str] | None) -> int | None:
    return int(next(filter(None, match.groups())).replace("k", "000")) if match else None


def from_name(file: File) -> Facts:
    name = singlefile.SUFFIX.sub("", VERSION.sub("", paths.name(file.path)))
    folder = paths.parent(paths.absolute(file.path))
    name = re.sub(r"fsdp_\d+", "", frameworks.MODEL_SHARD.sub("", name))
    if not _APART.search(name) and frameworks.STEP_FOLDER.fullmatch(paths.name(folder)) and "=" not in name:
        name = f"{paths.name(folder)}/{name}"
    elif "=" in name:
        while re.search(r"=.*[A-Za-z]$", paths.name(folder)):  # A metric such as val/acc made a folder.
            name, folder = f"{paths.name(folder)}/{name}", paths.parent(folder)
    lower = name.lower()
    facts = Facts(_whole(_STEP.search(lower)), _whole(_EPOCH.search(lower)))
    for key, value, other_key, other_value in _SCORE.findall(name):
        if not frameworks.NO_SCORE.fullmatch(key or other_key):
            facts.scores[key or other_key] = float(value or other_value)
    if file.is_folder and (saves := re.fullmatch(r"checkpoint_(\d+)", name)):  # accelerate only counts saves.
        facts.epoch = int(saves[1])
    if facts.step is None and facts.epoch is None:
        facts.numbers = [_whole(match) or 0 for match in _WHOLE.finditer(lower)]
    return facts


def settle(run: list[Facts], unread: Sequence[Facts] = ()) -> None:
    """Let a bare number serve as the step and the epoch, unless the checkpoints show which it is.

    Of several in a name, it is the first that varies, and none if that one does not tell all apart.
    """
    numbered = [facts for facts in run if facts.numbers]
    columns = list(zip(*(facts.numbers for facts in numbered), strict=False))
    varying = [column for column in columns if len(set(column)) > 1]
    if not columns or (varying and len(set(varying[0])) < len(numbered)):
        return
    pairs = list(zip(numbered, varying[0] if varying else columns[-1], strict=True))
    skipped = set(map(id, unread))
    is_epoch = all(
        each.epoch is not None and abs(each.epoch - n) <= 1 for each, n in pairs if id(each) not in skipped
    )
    is_epoch &= any(each.epoch is not None for each in numbered)
    may_be_step = not is_epoch and all(each.step in (None, number) for each, number in pairs)
    may_be_epoch = is_epoch or all(each.epoch is None and each.step != number for each, number in pairs)
    for facts, number in pairs:
        facts.fill_from(Facts(number if may_be_step else None, number if may_be_epoch else None))
