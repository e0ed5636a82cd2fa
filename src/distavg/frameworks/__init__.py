"""All that we know of training frameworks. Each module here that has a `FRAMEWORK` is found by itself.

The rest of distavg asks this page, which pools them, and names no framework. `base.py` explains each field.
"""

import importlib
import pkgutil
import re
from collections.abc import Collection, Container
from typing import Any, cast

from distavg.frameworks.base import Framework, TensorNames


def _load() -> list[Framework]:
    modules = (
        importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)
    )
    found = [module.FRAMEWORK for module in modules if hasattr(module, "FRAMEWORK")]
    return sorted(found, key=lambda framework: framework.precedence)


ALL = _load()


def _pooled(field: str) -> tuple[Any, ...]:
    return tuple(value for framework in ALL for value in getattr(framework, field))


def _hooks(field: str) -> list[Any]:
    return [hook for framework in ALL if (hook := getattr(framework, field))]


class _LazyPattern:
    """Compiled when it is first used, since a short job needs few of them."""

    def __init__(self, pattern: str, flags: int) -> None:
        self._arguments = pattern, flags

    def __getattr__(self, name: str) -> Any:
        method = vars(self)[name] = getattr(re.compile(*self._arguments), name)
        return method


def _pattern(*fields: str, within: str = "{}", flags: int = 0) -> re.Pattern[str]:
    alternatives = "|".join(pattern for field in fields for pattern in _pooled(field))
    return cast(re.Pattern[str], _LazyPattern(within.format(f"(?:{alternatives})"), flags))


class _TensorKind:
    """Most names are told from their ending alone, which matters for models with 100,000 tensors."""

    def __init__(self, field: str) -> None:
        self._rules: tuple[TensorNames, ...] = _pooled(field)
        self._endings = tuple(ending for rule in self._rules for ending in rule.endings)

    def __call__(self, name: str, names: Collection[str]) -> bool:
        return name.endswith(self._endings) and any(
            name.endswith(rule.endings) and rule.applies(name, names) for rule in self._rules
        )


def is_optimizer_state(keys: Container[object]) -> bool:
    return any(key in keys for key in OPTIMIZER_KEYS)


SECTIONS, OPTIMIZERS = _pooled("sections"), _pooled("optimizers")
OPTIMIZER_KEYS = _pooled("optimizer_keys")
ENVELOPE = _pattern("envelope", flags=re.IGNORECASE)
UNREADABLE = {kind: why for framework in ALL for kind, why in framework.unreadable.items()}

STEPS, EPOCHS, SCORES = _pooled("steps"), _pooled("epochs"), _pooled("scores")
SETTINGS_GROUP = _pattern("settings_groups")
DESCRIBERS = _hooks("describe")

_PART_OF_NAME = r"(?<![^.]){}\."
SURE_WRAPPER = _pattern("wrappers", within=_PART_OF_NAME)
ANY_WRAPPER = _pattern("wrappers", "outer_wrappers", within=_PART_OF_NAME)
OUTER_WRAPPERS, WRAPPER_STATE = _pooled("outer_wrappers"), _pooled("wrapper_state")
UNWRAPS, CAVEATS = _hooks("unwrap"), _hooks("caveat")
OLD_NAMES = {new: old for framework in ALL for new, old in framework.old_names.items()}
TIED_HEAD, EMBEDDING, TIE_SETTINGS = _pattern("tied_heads"), _pattern("embeddings"), _pooled("tie_settings")
is_counter, is_derived, is_scaled = _TensorKind("counters"), _TensorKind("derived"), _TensorKind("scaled")
OPTIONAL, PACKED = _pattern("optional"), _pattern("packed")
PACKED_CONTAINERS = _pooled("packed_containers")
OPAQUE, VARIANCES, PADDED = _pooled("opaque"), _pooled("variances"), _pooled("padded")

ADAPTER_CONFIGS = _pooled("adapter_configs")
TOKENIZER_FILE = _pattern("tokenizer_files")
DTYPE_SETTINGS, CONTENT_HASH = _pooled("dtype_settings"), _pattern("content_hashes", flags=re.IGNORECASE)
VOLATILE_SETTING, UNORDERED_SETTING = _pattern("volatile_settings"), _pattern("unordered_settings")

RANK_IN_PATH = _pattern("rank_prefixes", within=r"{}(?P<rank>\d+)(?=\.|_|/|$)")
WORLD_SIZES, SHARD_TENSORS = _pooled("world_sizes"), _pooled("shard_tensors")
REFUSALS = _hooks("refusal")

SIDE_FILE, AVERAGE, RECOVERY_FILE = _pattern("side_files"), _pattern("averages"), _pattern("recovery_files")
COPY_MARK, NAME_NOISE = _pattern("copy_marks"), _pattern("name_noise")
SAVE_COUNTER = _pattern("save_counters")

MODEL_STEMS, WEIGHT_STEMS = _pooled("model_stems"), _pooled("weight_stems")
ADAPTER_STEMS, LOADING_HINTS = _pooled("adapter_stems"), _hooks("loading_hint")
CLAIMS = _hooks("claims")
NEEDS_EVERY_MEMBER = frozenset(_pooled("needs_every_member"))
MARKER_FILES = frozenset(_pooled("marker_files"))
COMPONENT_FOLDER, LOG_FOLDER = _pattern("component_folders"), _pattern("log_folders")
OPTIMIZER_FOLDER, RESUME_COPY = _pattern("optimizer_folders"), _pattern("resume_copies")
FURTHER_MODEL, WEIGHT_FILE = _pattern("further_models"), _pattern("weight_files")
SETTINGS_FILE, OPTIMIZER_FILE = _pattern("settings_files"), _pattern("optimizer_files")
MASTER_FILE, MASTER_WEIGHT = _pattern("master_files"), _pattern("master_weights")
STATE_FILES, ENVELOPE_MEMBERS = frozenset(_pooled("state_files")), _pooled("envelope_members")
FLAT_OPTIMIZER = _pattern("flat_optimizers")
PIECE_FILE, TAG_FOLDER = _pattern("piece_files"), _pattern("tag_folders")
CONVERTERS = {pattern: tool for framework in ALL for pattern, tool in framework.converters.items()}
TAG_FILES, OUTER_HEAD = _pooled("tag_files"), _pattern("outer_heads")
VOCABULARY_SETTINGS = _pooled("vocabulary_settings")
WIDTH_SETTINGS, DEPTH_SETTINGS = _pooled("width_settings"), _pooled("depth_settings")
FOREIGN_NAMES = {pattern: owner for framework in ALL for pattern, owner in framework.foreign_names.items()}
