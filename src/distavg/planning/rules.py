"""What happens to each tensor of a section, by its name and its neighbours."""

import enum
import re
from collections.abc import Collection, Mapping

from distavg.formats.blocks import Stored
from distavg.formats.dtypes import FLOATS, SIZES, SUMMABLE
from distavg.planning import frameworks

_QUANTIZED = re.compile(r".*(weight|weight_packed|qzeros|_blocks)")
_SCALES = ("_scale", "_scale_inv", "_scales", ".scale")
_SPECTRAL = re.compile(r"(.*\.)?parametrizations\..*\._[uv]")
_COUNTER = re.compile(r"(.*\.)?(_float_tensor|.*_extra_state)|(en|de)coder\.version")
_WRAPPER_STATE = ("n_averaged", "updates", "num_updates", "step", "decay")
_SPECIAL_ENDINGS = ("_u", "_v", "_mask", "step", "initted", "_float_tensor", "_extra_state", "version")


class Rule(enum.Enum):
    AVERAGE = enum.auto()
    COPY = enum.auto()  # The reference's, and the others are not read.
    WATCH = enum.auto()  # The reference's, with a notice if the others differ.
    REQUIRE = enum.auto()  # Cannot be averaged, so it must be the same in all.


def rule_for(name: str, tensors: Mapping[str, Stored]) -> Rule:
    dtype, shape, _ = tensors[name]
    if name.endswith(_SPECIAL_ENDINGS) and (is_bookkeeping(name, tensors) or _is_derived(name, tensors)):
        return Rule.COPY
    if dtype in SUMMABLE:
        return Rule.REQUIRE if SIZES[dtype] == 1 and _has_scale(name, tensors) else Rule.AVERAGE
    if _QUANTIZED.fullmatch(name) or dtype.startswith("float"):
        return Rule.REQUIRE
    return Rule.WATCH if shape else Rule.COPY


def _has_scale(name: str, names: Collection[str]) -> bool:
    layer = name[: name.rfind(".") + 1]
    scales = (*(name + suffix for suffix in _SCALES), layer + "scale", layer + "scale_weight")
    return any(scale in names for scale in scales)


def is_bookkeeping(name: str, names: Collection[str]) -> bool:
    """A counter or a marker, which keeps its dtype even if it is a float."""
    layer, dot, last = name.rpartition(".")
    return bool(_COUNTER.fullmatch(name)) or (last in ("step", "initted") and f"{layer}{dot}initted" in names)


def _is_derived(name: str, names: Collection[str]) -> bool:
    """Spectral norm's unit vectors and pruning masks, whose means are neither unit nor masks."""
    stem, _, last = name.rpartition("_")
    return bool(_SPECTRAL.fullmatch(name)) or (last in ("u", "v", "mask") and f"{stem}_orig" in names)


def is_optional(name: str) -> bool:
    """Whether inputs may differ in having it at all."""
    return name == "n_averaged" or name.endswith("_extra_state")


def is_castable(name: str, tensors: Mapping[str, Stored], rule: Rule) -> bool:
    if tensors[name].dtype not in FLOATS:
        return False
    return rule is Rule.AVERAGE or (rule is Rule.COPY and not is_bookkeeping(name, tensors))


def canonical(name: str) -> str:
    """A name without the wrappers that come and go between the checkpoints of one model."""
    return frameworks.WRAPPER.sub("", name)


def plain_names(names: Collection[str]) -> dict[str, str]:
    """For each entry that belongs to the wrapped model, its name in the plain one."""
    plain = {name: re.sub(r"(?<![^.])(_orig_mod|_\w+_wrapped_module)\.", "", name) for name in names}
    if "initted" in plain and any(name.startswith("ema_model.") for name in plain):  # ema-pytorch.
        plain = {
            old: new.removeprefix("ema_model.") for old, new in plain.items() if new.startswith("ema_model.")
        }
    while (inner := {old: new for old, new in plain.items() if new not in _WRAPPER_STATE}) and all(
        new.startswith("module.") for new in inner.values()
    ):
        plain = {old: new.removeprefix("module.") for old, new in inner.items()}
    return plain if len(set(plain.values())) == len(plain) else {name: name for name in names}
