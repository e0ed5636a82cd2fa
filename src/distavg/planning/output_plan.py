"""What planning returns. It is plain data: no callback, no open file, and it can be pickled."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from distavg.formats.blocks import Stored, Tensor
from distavg.formats.checkpoint import Extents
from distavg.formats.contents import Contents, Slot
from distavg.planning.rules import Rule
from distavg.planning.updates import Approximation, Computed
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
    in_base: Stored | None = None  # If the base has the share that the inputs leave.
    computed: Computed | None = None  # What the inputs' LoRAs add.
    override: int | None = None  # The glob of `--weights-for` that gives its coefficients.

    @classmethod
    def copied(cls, name: str, tensor: Tensor, origin: Origin) -> "TensorPlan":
        """For a tensor of the envelope."""
        return cls(name, None, Rule.COPY, origin, tensor.stored)


class Given(NamedTuple):
    """A tensor that needs no matching, since adapters decide it. With none of these, it is copied."""

    computed: Computed | None = None
    in_inputs: tuple[Stored | None, ...] = ()
    in_base: Stored | None = None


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
    form_of: Origin = "reference"  # The base, if adapters are merged into it.
    adapter: dict[str, Any] | None = None  # What became of the inputs' adapters, for the record.
    approximation: Approximation | None = None

    def plan_of(self, slot: Slot) -> TensorPlan:
        return self.tensors.get(slot.tensor) or TensorPlan.copied("(envelope)", slot.tensor, self.form_of)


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

    def with_records(self, records: Iterable[dict[str, Any]]) -> "RunPlan":
        """One for each output, for a job that knows more than this plan's own sources tell."""
        pairs = zip(self.outputs, records, strict=True)
        return replace(self, outputs=[replace(output, record=record) for output, record in pairs])
