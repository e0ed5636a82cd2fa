"""What happens to each tensor of a section, by its dtype, its name and its neighbours."""

import enum
from collections.abc import Mapping

from distavg import frameworks
from distavg.errors import InputError
from distavg.formats.blocks import Stored
from distavg.formats.dtypes import FLOATS, SIZES, SUMMABLE
from distavg.formats.inert import Path
from distavg.frameworks import conventions


class Rule(enum.Enum):
    AVERAGE = enum.auto()
    COPY = enum.auto()  # The reference's, and the others are not read.
    WATCH = enum.auto()  # The reference's, with a notice if the others differ.
    REQUIRE = enum.auto()  # Cannot be averaged, so it must be the same in all.


def rule_for(name: str, tensors: Mapping[str, Stored]) -> Rule:
    dtype, shape, _ = tensors[name]
    if frameworks.is_counter(name, tensors) or frameworks.is_derived(name, tensors):
        return Rule.COPY
    if dtype in SUMMABLE:
        return Rule.REQUIRE if SIZES[dtype] == 1 and frameworks.is_scaled(name, tensors) else Rule.AVERAGE
    if frameworks.PACKED.fullmatch(name) or dtype.startswith("float"):
        return Rule.REQUIRE
    return Rule.WATCH if shape else Rule.COPY


def is_optional(name: str) -> bool:
    """Whether inputs may differ in having it at all."""
    return frameworks.OPTIONAL.fullmatch(name) is not None


def may_be_weight(path: Path, stored: Stored) -> bool:
    """For a tensor of the envelope. A vector in a log or in a scheduler's state is none."""
    keys = list(map(str, path))
    if (
        stored.dtype not in SUMMABLE
        or not stored.shape
        or any(key.endswith(frameworks.OPAQUE) for key in keys)
    ):
        return False
    if sum(size > 1 for size in stored.shape) > 1 or keys[-1].endswith(("weight", "bias")):
        return True
    is_about_scores = not conventions.LOG_WORDS.isdisjoint(conventions.words(" ".join(keys)))
    return not (is_about_scores or any(map(frameworks.ENVELOPE.fullmatch, keys)))


def is_castable(name: str, tensors: Mapping[str, Stored], rule: Rule) -> bool:
    if tensors[name].dtype not in FLOATS:
        return False
    return rule is Rule.AVERAGE or (rule is Rule.COPY and not frameworks.is_counter(name, tensors))


def quantized_error(name: str) -> InputError:
    """For a tensor under `Rule.REQUIRE` that differs."""
    return InputError(
        f"{name!r} is quantized or packed, and differs between the checkpoints, so it has no mean. "
        "Average the checkpoints from before quantization, and quantize the result."
    )
