"""What an output is to hold: the part of an output plan that a format or a sink needs."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distavg.errors import OutputError
from distavg.formats.blocks import Shape, Tensor, dense_strides, row_major
from distavg.formats.boxes import Box
from distavg.formats.checkpoint import Form
from distavg.formats.dtypes import SIZES


class Slot(NamedTuple):
    """A tensor as it is to be written. It is a value: tied names have equal slots, and others never do."""

    tensor: Tensor  # In the tree; of tied ones, the first.
    dtype: str
    shape: Shape
    strides: Shape
    is_castable: bool = False  # Whether it may be asked for in another dtype.
    origin: Shape | None = None  # If it is only a box of the tensor: where that begins.
    copy: str = ""  # Where an output holds a model several times, the file. Each copy is summed anew.

    @classmethod
    def like(cls, tensor: Tensor, is_castable: bool = False) -> "Slot":
        """With the tensor's own dtype, and in its own order if it has one."""
        dtype, shape, blocks = tensor.stored
        strides = dense_strides(shape, blocks[0].strides) if len(blocks) == 1 else row_major(shape)
        return cls(tensor, dtype, shape, strides, is_castable)

    @property
    def size(self) -> int:
        return math.prod(self.shape) * SIZES[self.dtype]

    def contiguous(self) -> "Slot":
        strides = row_major(self.shape)
        return self if strides == self.strides else self._replace(strides=strides)

    def part(self, box: Box | None, copy: str) -> "Slot":
        """One rank's shard, or with None all of it."""
        shape = box.shape if box else self.shape
        return self._replace(
            shape=shape, strides=row_major(shape), origin=box.origin if box else None, copy=copy
        )

    def cast(self, dtype: str | None) -> "Slot":
        """Counters, integers and the envelope's tensors stay as they are."""
        return self._replace(dtype=dtype) if dtype and self.is_castable else self


@dataclass(frozen=True, kw_only=True)
class Contents:
    form: Form  # The reference's.
    tree: Any  # All of the output, as one value.
    trees: dict[str, Any]  # The same, by the name under which the reference saved each.
    sections: dict[str, dict[str, Any]]  # Each as a flat state dict.
    wrapped: dict[str, dict[str, Any]]  # The same, with the wrappers that `only` takes off.
    only: str | None  # The section that `tree` is, if the rest was left out.
    slots: dict[Tensor, Slot]
    dtype: str | None
    keep_optimizer: bool
    has_base: bool
    max_shard_size: int  # For weight files that the reference gives no form to.
    # Tensors that are written as several slots and literal bytes in a row. Only a torch file can have them.
    composites: dict[Tensor, list[Slot | bytes]] = field(default_factory=dict)

    def slot(self, tensor: Tensor) -> Slot:
        """A tensor that planning did not see, such as a dict's key, is written as it is."""
        if self.composites and tensor in self.composites:
            raise OutputError(
                f"{self.form.path} has tensors beside its model that only a torch file can keep."
            )
        return self.slots.get(tensor) or Slot.like(tensor)
