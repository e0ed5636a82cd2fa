"""`--like`: one section of the average, in the form of another checkpoint."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from distavg import frameworks
from distavg.discovery.sections import Section, find_structure, full_name, main_section
from distavg.errors import Advice, InputError, MismatchError, listing
from distavg.formats import inert
from distavg.formats.blocks import Shape, Stored, Tensor, byte_size, dense_strides
from distavg.formats.boxes import boxes_of_range, cropped
from distavg.formats.checkpoint import Checkpoint, Extents
from distavg.formats.contents import Slot
from distavg.formats.dtypes import FLOATS, SIZES
from distavg.planning import described, differences, edits, heads, rules
from distavg.planning.output_plan import Template

_MOST_OTHER_BYTES = 64 << 20  # Of the tensors in its envelope, which are held in memory.
_SAMPLES = 16


def dress(
    template: Template, reference: Checkpoint, like: Checkpoint, notify: Callable[[str], None]
) -> Template:
    """`template` has one section alone. No weight of `like` goes into the model, and its tree is edited."""
    contents = template.contents
    ((section, values),) = contents.sections.items()
    ours = {
        name: contents.slot(tensor) for name, value in values.items() if (tensor := inert.as_tensor(value))
    }
    structure = find_structure(like)
    for optimizer in structure.optimizers:
        edits.remove(optimizer.container, optimizer.path[-1])
    slots: dict[Tensor, Slot] = {}
    if structure.sections:
        fitter = _Fitter(ours, template, reference, like)
        targets = _targets(section, fitter, structure.sections, like)
        for target in targets:
            slots |= fitter.slots_for(target)
        values = targets[0].values
        like.set_aside({name: False for name in like.trees if name and not _holds(name, targets)})
    else:  # A config alone gives no names, and no more than a dtype.
        _check_config(section, {name: slot.shape for name, slot in ours.items()}, like, notify)
        like.trees[""] = values
        dtype = contents.dtype or _stated_dtype(like.configs)
        slots = {tensor: slot.cast(dtype) for tensor, slot in contents.slots.items()}
    like.form.envelope = None
    tree = like.unpack(like.tree)
    dressed = replace(
        contents,
        form=like.form,
        tree=tree,
        trees=like.trees,
        sections={section: values},
        only=None,
        slots=slots,
        composites=_other_tensors(tree, slots, like),
    )
    return replace(template, contents=dressed, other_entries=[])


def _check_config(
    section: str, shapes: dict[str, Shape], like: Checkpoint, notify: Callable[[str], None]
) -> None:
    """A loader that finds other names than it wants initialises the model afresh."""
    config, problem = like.configs.get("config.json"), f"The average does not fit --like {like.path}."
    if why := described.contradiction(shapes, config if isinstance(config, dict) else {}):
        raise MismatchError(f"{problem} {why}")
    if prefix := described.wrapper(shapes):
        inner = Advice.use(only=full_name(section, prefix))
        raise MismatchError(f"{problem} Its model lies under {prefix!r}: pass {inner}.", advice=[inner])
    notify(
        f"{like.path} has no weights to compare names with, so the tensors keep theirs, such as "
        f"{next(iter(shapes))!r}. See that the loader reports no missing key."
    )


def _holds(member: str, targets: list[Section]) -> bool:
    return any(target.name == member or target.name.startswith(member + ".") for target in targets)


def _stated_dtype(configs: dict[str, Any]) -> str | None:
    config = configs.get("config.json")
    stated = (config.get(key) for key in frameworks.DTYPE_SETTINGS) if isinstance(config, dict) else ()
    return next((dtype for dtype in stated if isinstance(dtype, str) and dtype in FLOATS), None)


def _targets(
    section: str, fitter: "_Fitter", sections: dict[str, Section], like: Checkpoint
) -> list[Section]:
    """All that are of this model. In a pipeline, `unet_ema` goes to `unet` and its variants."""
    problems = {name: fitter.problem(target) for name, target in sections.items()}
    fitting = [name for name, problem in problems.items() if not problem]
    if not fitting:
        closest = max(sections, key=lambda name: len(fitter.compare(sections[name]).pairs))
        raise MismatchError(problems[closest] or "")
    if len(like.trees) > 1 and len({name.partition(".")[0] for name in fitting}) > 1:
        named = [name for name in fitting if name.partition(".")[0] == section.removesuffix("_ema")]
        fitting = named or [name for name in fitting if name == main_section(sections)]
        if not fitting:
            raise InputError(
                f"Several models in {like.path} are like this one. Give --like the folder of one."
            )
    return [sections[name] for name in fitting]


class _Fitter:
    """Names match across wrappers alone. A head that one side omits is its embedding."""

    def __init__(
        self, ours: dict[str, Slot], template: Template, reference: Checkpoint, like: Checkpoint
    ) -> None:
        self._ours, self._reference, self._like, self._dtype = ours, reference, like, template.contents.dtype
        self._stored = {name: template.plan_of(slot).in_origin for name, slot in ours.items()}
        self._has_base = any(template.plan_of(slot).origin == "base" for slot in ours.values())
        self._reference_ties = heads.is_tied(reference.configs, default=True)
        self._like_ties = heads.is_tied(like.configs, default=True)

    def compare(self, target: Section) -> differences.Differences:
        return differences.compare(
            differences.shapes_of(target.stored()), differences.shapes_of(self._stored)
        )

    def _sources(self, target: Section) -> dict[str, str]:
        """For each of its names that the average can fill, the average's. Tied names get the first's."""
        theirs, pairs = target.stored(), self.compare(target).pairs
        # Tensors that have no blocks yet, or no elements, are not tied by being equal.
        tied = {
            theirs[name]: own
            for name, own in reversed(pairs.items())
            if theirs[name].blocks and byte_size(theirs[name])
        }
        by_stored = {stored: name for name, stored in self._stored.items()}
        sources = {}
        for name, stored in theirs.items():
            embedding = heads.embedding_for(name, stored, self._stored) if self._reference_ties else None
            if own := tied.get(stored) or pairs.get(name) or (embedding and by_stored[embedding]):
                sources[name] = own
        return sources

    def problem(self, target: Section) -> str | None:
        sources, theirs = self._sources(target), target.stored()
        used = {self._ours[name] for name in sources.values()}
        lacking = [name for name in theirs if name not in sources]
        extra = [
            name for name, slot in self._ours.items() if slot not in used and not rules.is_optional(name)
        ]
        in_place_of = {own: sources[name] for name, own in self.compare(target).pairs.items()}
        extra = [name for name in extra if not self._is_copy(name, in_place_of.get(name), theirs)]
        reshaped = [
            f"{name} is {list(self._ours[own].shape)}, not {list(theirs[name].shape)}"
            for name, own in sources.items()
            if self._ours[own].shape != theirs[name].shape
        ]
        kinds = {"Only it has": lacking, "Only the average has": extra, "In the average,": reshaped}
        found = [f"{what} {listing(names, 8)}." for what, names in kinds.items() if names]
        return " ".join([f"The average does not fit --like {self._like.path}.", *found]) if found else None

    def _is_copy(self, name: str, tied_to: str | None, theirs: Mapping[str, Stored]) -> bool:
        """A tied tensor may be saved under each name. One is left out only if it has the other's values."""
        own = self._stored[name]
        if tied_to:
            original: Stored | None = self._stored[tied_to]
        else:
            is_omitted = self._like_ties and heads.embedding_for(name, own, theirs)
            original = heads.embedding_for(name, own, self._stored) if is_omitted else None
        if original is None or (original.dtype, original.shape) != (own.dtype, own.shape) or self._has_base:
            return False
        return _sample(own, self._reference.extents) == _sample(original, self._reference.extents)

    def slots_for(self, target: Section) -> dict[Tensor, Slot]:
        slots = {}
        for name, own in self._sources(target).items():
            tensor = target.tensors[name]
            dtype = self._dtype or tensor.stored.dtype
            slot = self._ours[own].contiguous().cast(dtype if dtype in FLOATS else None)
            if (slot.dtype in FLOATS) != (tensor.stored.dtype in FLOATS):
                raise MismatchError(
                    f"{name!r} is {slot.dtype}, but {tensor.stored.dtype} in --like {self._like.path}."
                )
            slots[tensor] = slot._replace(copy=target.name)
        return slots


def _sample(stored: Stored, extents: Extents) -> list[bytes]:
    """Some elements, spread over the tensor."""
    count = math.prod(stored.shape)
    boxes = (
        box
        for n in range(_SAMPLES)
        for box in boxes_of_range(stored.shape, count * n // _SAMPLES, count * n // _SAMPLES + 1)
    )
    blocks = (cropped(stored, box).blocks[0] for box in boxes)
    return [extents.read(block.extent, block.offset, SIZES[stored.dtype]) for block in blocks]


def _other_tensors(
    tree: Any, slots: dict[Tensor, Slot], like: Checkpoint
) -> dict[Tensor, list[Slot | bytes]]:
    """Those of its envelope stay as they are."""
    others = {tensor: path for path, tensor in inert.tensors_in(tree) if tensor not in slots}
    like.locate(others)
    is_small = sum(byte_size(tensor.stored) for tensor in others) <= _MOST_OTHER_BYTES
    literals: dict[Tensor, list[Slot | bytes]] = {}
    for tensor, path in others.items():
        block, *more = tensor.stored.blocks or [None]
        if not is_small or more or not block or dense_strides(block.shape, block.strides) != block.strides:
            raise InputError(
                f"--like {like.path} holds more than this model, such as {inert.dotted(path)!r}."
            )
        literals[tensor] = [like.extents.read(block.extent, block.offset, byte_size(tensor.stored))]
    return literals
