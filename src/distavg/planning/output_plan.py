"""What planning returns. It is plain data: no callback, no open file, and it can be pickled."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from distavg.formats.blocks import Stored, Tensor
from distavg.formats.checkpoint import Extents
from distavg.formats.contents import Contents, Slot
from distavg.planning.rules import Rule
from distavg.selection.choices import Choice, Selection

Origin = Literal["inputs", "reference", "base"]


class TensorPlan(NamedTuple):
    """Where one tensor of an output comes from. Tied names share one, under the first of them."""

    name: str
    section: str | None  # None: in the envelope.
    rule: Rule
    origin: Origin
    in_origin: Stored  # In the reference, or in the base if it comes from there.
    in_inputs: tuple[Stored | None, ...] = ()  # If it comes from them: in each of the template's schemas.

    @classmethod
    def copied(cls, name: str, tensor: Tensor) -> "TensorPlan":
        """For a tensor of the reference's envelope."""
        return cls(name, None, Rule.COPY, "reference", tensor.stored)


class LeftOut(NamedTuple):
    entry: str
    tensors: int
    bytes: int


@dataclass(frozen=True, kw_only=True)
class Template:
    """What the outputs that have one reference share: all but their coefficients."""

    contents: Contents
    tensors: dict[Tensor, TensorPlan]  # By the tensor of a slot.
    schemas: list[int]  # The numbers of the inputs' schemas.
    left_out: list[LeftOut]  # Optimizers, and the sections that were not asked for.
    other_entries: list[str]  # The further keys at the top of the reference.
    top_tensors: frozenset[str]  # Those of them that are tensors.

    def plan_of(self, slot: Slot) -> TensorPlan:
        return self.tensors.get(slot.tensor) or TensorPlan.copied("(envelope)", slot.tensor)


@dataclass(frozen=True)
class OutputPlan:
    choice: Choice
    template: Template
    record: dict[str, Any]

    @property
    def contents(self) -> Contents:
        return self.template.contents


@dataclass(frozen=True)
class RunPlan:
    selection: Selection
    outputs: list[OutputPlan]
    schema_of: list[int]  # For each source, the number of its schema.
    # Of the references and the base. Planning may have located more in them than their sections.
    extents: dict[int, Extents]
    notices: list[str]
