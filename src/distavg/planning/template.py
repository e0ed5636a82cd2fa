"""Turn the reference's tree into the output's, and say for each of its tensors where it comes from."""

import contextlib
import enum
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from distavg import frameworks
from distavg.discovery.catalog import Schema
from distavg.discovery.entries import is_module
from distavg.discovery.sections import (
    Optimizer,
    Section,
    Structure,
    find_structure,
    full_name,
    is_masters,
    require_main,
)
from distavg.errors import InputError, listing, spelled
from distavg.formats import inert
from distavg.formats.blocks import Stored, Tensor, byte_size
from distavg.formats.checkpoint import Checkpoint
from distavg.formats.contents import Contents, Slot
from distavg.formats.headers import nesting
from distavg.options import Options, declared_sections, in_bytes, values, weights_by_glob
from distavg.planning import arithmetic, completion, edits, rules
from distavg.planning.matching import Globs, Matcher, section_for
from distavg.planning.output_plan import Given, LeftOut, Origin, Template, TensorPlan
from distavg.planning.pairing import NamedSchema
from distavg.planning.rules import Rule
from distavg.report import NO_OPTIMIZER


class Scope(enum.Enum):
    """What a job wants of the reference, beside what its options say."""

    ALL = enum.auto()
    MEMORY = enum.auto()  # The same, but as objects, and so without side files and metadata.
    SAMPLE = enum.auto()  # To measure distances, for which an adapter's factors are tensors like any other.
    MAIN_SECTION = enum.auto()  # Without `only`, the main section, as if it had been named.
    PART = enum.auto()  # It is a part of a larger job, whose options may name what these sources lack.


class _TieConflict(Exception):
    """The reference has one object under two names, where another input has two tensors."""


@dataclass(kw_only=True)
class TemplateBuilder:
    """It edits the tree of `reference`, which must be freshly opened, and is used once."""

    reference: Checkpoint
    schema: Schema  # The reference's.
    inputs: dict[int, NamedSchema]  # By the number of their schema.
    base: Checkpoint | None
    given: dict[str, dict[str, Given]]  # By section and name. `schema` and `inputs` need not have these.
    options: Options
    notify: Callable[[str], None]
    is_base: bool = False  # Whether `reference` is the base, which is copied but for what is given.
    _slots: dict[Tensor, Slot] = field(default_factory=dict)
    _plans: dict[Tensor, TensorPlan] = field(default_factory=dict)
    _tied: dict[Hashable, Slot] = field(default_factory=dict)

    def build(self, scope: Scope) -> Template:
        only, excludes = self._only(scope), Globs(values(self.options, "exclude"))
        structure, sections = self._match_inputs(only, excludes)
        if scope is not Scope.PART:
            self._refuse_unknown_names(structure, excludes)
        left_out = {name: other.tensors for name, other in structure.sections.items() if name not in sections}
        keep_optimizer = self.options["keep_optimizer"] and only is None
        if not keep_optimizer:
            left_out |= self._remove_optimizers(structure.optimizers, only)
        elif not (structure.optimizers or self.reference.files):
            self.notify(f"--keep-optimizer keeps nothing: {self.reference.path} has no optimizer's state.")
        if only is not None:
            for caveat in filter(None, (hook(only, sections[only].values) for hook in frameworks.CAVEATS)):
                self.notify(caveat)
        if self.base and not self._is_task_arithmetic:
            self._add_base(sections, self.base)
        with nesting(self.reference.path):
            unpack = self.reference.unpack
            wrapped = {name: unpack(section.values) for name, section in sections.items()}
            flat = wrapped if only is None else {only: edits.unwrapped(sections[only])}
            tree = unpack(self.reference.tree) if only is None else flat[only]
            self._add_envelope(tree, structure)
            sizes = [_left_out(name, value) for name, value in left_out.items()]
        contents = Contents(
            form=self.reference.form if only is None else self.reference.form.of_section(only),
            tree=tree,
            trees=self.reference.trees if only is None else {"": tree},
            sections=flat,
            wrapped=wrapped,
            only=only,
            slots=self._slots,
            dtype=self.options["dtype"],
            keep_optimizer=keep_optimizer,
            has_base=self.base is not None and not self._is_task_arithmetic,
            max_shard_size=in_bytes(self.options["max_shard_size"]),
        )
        top = {
            inert.dotted((key,)): value for key, value in (inert.as_dict(self.reference.tree) or {}).items()
        }
        at_the_top = next((s.values for s in sections.values() if s.container is self.reference.tree), {})
        others = [name for name in top if name not in flat.get("", ()) and name not in at_the_top]
        return Template(
            contents=contents,
            tensors=self._plans,
            schemas=list(self.inputs),
            left_out=sizes,
            other_entries=others,
            top_tensors=frozenset(name for name in others if inert.as_tensor(top[name])),
            form_of=self._copied_from,
        )

    @property
    def _copied_from(self) -> Origin:
        return "base" if self.is_base else "reference"

    @property
    def _is_task_arithmetic(self) -> bool:
        return self.options["method"] == "task-arithmetic"

    @cached_property
    def _weights_for(self) -> Globs:
        return Globs([glob for glob, _ in weights_by_glob(self.options)])

    @property
    def _own(self) -> NamedSchema:
        return NamedSchema(self.schema, self.reference.path, self.reference.configs)

    def _only(self, scope: Scope) -> str | None:
        """The one section that is written, if it is only one."""
        if self.options["only"]:
            return section_for(self.options["only"], self._own, self.inputs.values())
        if self.options["like"] and (why := self.reference.form.why_not_joined()):
            raise InputError(why)
        is_alone = scope is Scope.MAIN_SECTION or self.options["like"]
        return require_main(self.schema.sections, self.reference.path) if is_alone else None

    def _add(self, tensor: Tensor, plan: TensorPlan, is_castable: bool) -> None:
        """Tensors that are stored at one place, in every checkpoint that they come from, share a slot."""
        tie = (plan.section is None, plan[2:])
        slot = self._tied.get(tie)
        if slot is None:
            slot = Slot.like(tensor, is_castable).cast(self.options["dtype"])
            slot = self._tied[tie] = slot.contiguous() if plan.computed else slot  # It is made row by row.
            self._plans.setdefault(tensor, plan)
        if self._slots.setdefault(tensor, slot) is not slot:
            raise _TieConflict

    def _match_inputs(self, only: str | None, excludes: Globs) -> tuple[Structure, dict[str, Section]]:
        matcher = Matcher(
            reference=self._own,
            is_one_section=only is not None,
            only=self.options["only"],
            missing=self.options["missing"],
            excludes=excludes,
            notify=self.notify,
        )
        with contextlib.suppress(_TieConflict):
            return self._add_sections(only, matcher, unshare=False)
        self._slots, self._plans, self._tied = {}, {}, {}
        with contextlib.suppress(_TieConflict):
            return self._add_sections(only, matcher, unshare=True)
        raise InputError(f"{self.reference.path} ties tensors that other inputs keep apart, inside objects.")

    def _add_sections(
        self, only: str | None, matcher: Matcher, unshare: bool
    ) -> tuple[Structure, dict[str, Section]]:
        """Returns all that the reference has, and the sections that are written."""
        structure = find_structure(self.reference, declared_sections(self.options), unshare)
        sections = {name: section for name, section in structure.sections.items() if only in (None, name)}
        names_in_inputs = [matcher.sections(sections, other) for other in self.inputs.values()]
        for section in sections.values():
            self._add_section(section, names_in_inputs, matcher)
        return structure, sections

    def _add_section(
        self, section: Section, names_in_inputs: list[dict[str, str | None]], matcher: Matcher
    ) -> None:
        ours = self.schema.sections[section.name]
        chooses = next((flag for flag in ("exclude", "weights_for") if values(self.options, flag)), None)
        if is_masters(section.name) and (chooses or self._is_task_arithmetic):
            flag = spelled(chooses or "base")
            raise InputError(
                f"{flag} cannot tell which of the master weights in {self.reference.path} are meant, and "
                "training would resume from those. Drop it, or --keep-optimizer."
            )
        rule_of = self._rules(section, ours, matcher.excludes)
        found: list[dict[str, Stored]] = []
        for other, names in zip(self.inputs.values(), names_in_inputs, strict=True):
            name_there = names[section.name]
            found.append(
                {} if name_there is None else matcher.tensors(section.name, rule_of, other, name_there)
            )
        given, overrides = self.given.get(section.name, {}), self._overrides(section)
        in_base: dict[str, Stored] = {}
        if self.base and self._is_task_arithmetic:
            in_base = arithmetic.in_base(
                section.name, rule_of, self.base, declared_sections(self.options), matcher
            )
        for name, tensor in section.tensors.items():
            if name in given and not (self.is_base and matcher.excludes.match(section.name, name)):
                self._add_given(section, name, given[name], matcher.excludes)
                continue
            own, rule = tensor.stored, rule_of[name]
            stored = () if rule is Rule.COPY else tuple([tensors.get(name) for tensors in found])
            if rule is Rule.WATCH and any(theirs and theirs.dtype != own.dtype for theirs in stored):
                self.notify(f"The dtype of {name!r} differs; the reference's tensor is kept.")
                rule, stored = Rule.COPY, ()
            is_castable = (
                name not in section.packed
                and not is_masters(section.name)
                and rules.is_castable(name, ours, rule)
            )
            plan = TensorPlan(
                full_name(section.name, name),
                section.name,
                rule if stored else Rule.COPY,
                "inputs" if stored else self._copied_from,
                own,
                stored,
                in_base=in_base.get(name) if stored else None,
                override=overrides.get(own) if rule is Rule.AVERAGE else None,
            )
            self._add(tensor, plan, is_castable)

    def _add_given(self, section: Section, name: str, given: Given, excludes: Globs) -> None:
        tensor, is_copied = section.tensors[name], given == Given()
        excludes.match(section.name, name)  # So that its glob counts as used.
        plan = TensorPlan(
            full_name(section.name, name),
            section.name,
            Rule.COPY if is_copied else Rule.AVERAGE,
            "reference" if is_copied else "inputs",
            tensor.stored,
            given.in_inputs,
            given.in_base,
            given.computed,
        )
        # The factors are scaled for an alpha as it is stored.
        self._add(tensor, plan, is_castable=not name.endswith(".alpha"))

    def _overrides(self, section: Section) -> dict[Stored, int]:
        """For the tensors that `--weights-for` matches under any of their names, its last such glob."""
        found: dict[Stored, int] = {}
        for name, tensor in section.tensors.items() if self.options["weights_for"] else ():
            if (number := self._weights_for.last(section.name, name)) is not None:
                found[tensor.stored] = max(number, found.get(tensor.stored, 0))
        return found

    def _rules(self, section: Section, ours: dict[str, Stored], excludes: Globs) -> dict[str, Rule]:
        rule_of = {name: rules.rule_for(name, ours) for name in ours}
        rule_of |= dict.fromkeys(section.packed, Rule.REQUIRE)
        if self.inputs and (derived := [name for name in ours if frameworks.is_derived(name, ours)]):
            names = listing(repr(full_name(section.name, name)) for name in derived)
            self.notify(
                f"The mean of masks or unit vectors would be none, so the reference's are kept: {names}."
            )
        return rule_of | {name: Rule.COPY for name in ours if excludes.match(section.name, name)}

    def _refuse_unknown_names(self, structure: Structure, excludes: Globs) -> None:
        """A name that names nothing is a typo, and to ignore it would average what was to be kept."""
        path = self.reference.path
        if unused := sorted(excludes.unused):
            raise InputError(f"--exclude {listing(unused)} matches no tensor of {path}.")
        if unused := sorted(self._weights_for.unused):
            raise InputError(f"--weights-for {listing(unused)} matches no tensor of {path}.")
        for name in values(self.options, "section"):
            if name not in structure.sections:
                raise InputError(f"{path} has no tensors under {name!r}, given with --section.")

    def _remove_optimizers(self, optimizers: list[Optimizer], only: str | None) -> dict[str, Any]:
        """Returns them by name."""
        if optimizers and only is None:
            self.notify(NO_OPTIMIZER)
        for optimizer in optimizers:
            edits.remove(optimizer.container, optimizer.path[-1])
        return {inert.dotted(optimizer.path): optimizer.state for optimizer in optimizers}

    def _add_base(self, sections: dict[str, Section], base: Checkpoint) -> None:
        for added in completion.complete(sections, base, declared_sections(self.options), self.notify):
            self._add(*added)

    def _add_envelope(self, tree: Any, structure: Structure) -> None:
        """A tensor there that is tied to one of a section follows it, unless that one is cast."""
        others = [(path, tensor) for path, tensor in inert.tensors_in(tree) if tensor not in self._slots]
        if not others:
            return
        self.reference.locate(tensor for _, tensor in others)
        in_sections = {
            plan.in_origin: self._slots[first]
            for first, plan in self._plans.items()
            if self.is_base or plan.origin != "base"
        }
        # A module's tensor that is neither a parameter nor a buffer is no part of its state.
        modules = [name for name, section in structure.sections.items() if is_module(section.container)]
        unaveraged = []
        for path, tensor in others:
            slot = in_sections.get(tensor.stored)
            if slot and not (slot.is_castable and self.options["dtype"]):
                self._slots[tensor] = slot
                continue
            name = inert.dotted(path)
            self._add(tensor, TensorPlan.copied(name, tensor, self._copied_from), is_castable=False)
            is_optimizers = any(
                path[: len(optimizer.path)] == optimizer.path for optimizer in structure.optimizers
            )
            is_attribute = any(name.startswith(f"{module}.") or not module for module in modules)
            if rules.may_be_weight(path, tensor.stored) and not (is_optimizers or is_attribute):
                unaveraged.append(repr(name))
        if unaveraged and not self.is_base:
            self.notify(
                f"Copied from the reference, not averaged: {listing(unaveraged)}. "
                "--section PATH averages one."
            )


def _left_out(name: str, value: Any) -> LeftOut:
    sizes = [byte_size(tensor.stored) for _, tensor in inert.tensors_in(value)]
    return LeftOut(name, len(sizes), sum(sizes))
