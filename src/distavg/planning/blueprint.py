"""An output's tree, and where the bytes of each of its tensors come from."""

from dataclasses import dataclass, field
from typing import Any, Literal

from distavg.errors import InputError, listing
from distavg.formats import inert
from distavg.formats.blocks import Checkpoint, Slot, Stored, Tensor, dense_strides
from distavg.formats.blocks import row_major as row_major_strides
from distavg.formats.dtypes import SUMMABLE
from distavg.formats.script import Contents
from distavg.formats.window import nesting
from distavg.options import Options, values
from distavg.planning import edits, rules
from distavg.planning.matching import Excludes, Matcher, Peer, pair_names, section_for
from distavg.planning.rules import Rule
from distavg.planning.sections import Anatomy, Section, dissect, full_name, main_section, require_main

_NO_RESUMING = "Optimizer state was left out. To resume training from the average, pass --keep-optimizer."
Origin = Literal["inputs", "reference", "base"]


@dataclass(eq=False, slots=True)
class Entry:
    """One tensor of the output, under its first name."""

    name: str
    section: str | None  # None: in the envelope.
    rule: Rule
    origin: Origin
    own: Stored  # In the reference or the base.
    stored: tuple[Stored | None, ...]  # In each peer, if it comes from the inputs.
    castable: bool


@dataclass
class Blueprint:
    """Built around a freshly opened reference, whose tree becomes the output's."""

    reference: Checkpoint
    own: Peer
    peers: list[Peer]
    base: Checkpoint | None
    options: Options
    declared: list[str]
    notices: list[str]
    entry_of: dict[Slot, Entry] = field(default_factory=dict)
    _entries: dict[Tensor, Entry] = field(default_factory=dict)
    _tied: dict[Any, Entry] = field(default_factory=dict)
    _slots: dict[Any, Slot] = field(default_factory=dict)
    left_out: dict[str, Any] = field(default_factory=dict)

    def contents(self, main_only: bool, is_part: bool) -> Contents:
        only = self.options["only"] and section_for(self.options["only"], self.own, self.peers)
        if main_only and only is None:
            only = require_main(self.own.layout.sections, self.own.path)
        excluded = Excludes(self.options)
        anatomy, sections = self._matched(only, excluded)
        if not is_part:
            self._check_names(anatomy, excluded)
        self.left_out = {
            name: each.tensors for name, each in anatomy.sections.items() if name not in sections
        }
        keep = self.options["keep_optimizer"] and only is None
        for path, container, value in () if keep else anatomy.optimizers:
            self.left_out[inert.dotted(path)] = value
            self.notices += [_NO_RESUMING] * (only is None)
            edits.remove(container, path[-1])
        if self.base:
            self._add_base(sections, self.base)
        with nesting(self.reference.path):
            wrapped = {name: self.reference.unpack(section.values) for name, section in sections.items()}
            flat = wrapped if only is None else {only: edits.bare(sections[only])}
            tree = self.reference.unpack(self.reference.tree) if only is None else flat[only]
            self._add_envelope(tree, [path for path, _, _ in anatomy.optimizers])
        dtype = self.options["dtype"]
        return Contents(self.reference, tree, flat, wrapped, only, self._slot, dtype, keep, self.notices)

    def _matched(self, only: str | None, excluded: Excludes) -> tuple[Anatomy, dict[str, Section]]:
        matcher = Matcher(self.own, only is not None, self.options["missing"], excluded, self.notices.append)
        for unshare in (False, True):
            anatomy = dissect(self.reference, self.declared, unshare)
            sections = {name: section for name, section in anatomy.sections.items() if only in (None, name)}
            if self._match(sections, matcher):
                return anatomy, sections
        raise InputError(f"{self.own.path} ties tensors that other inputs keep apart, inside objects.")

    def _check_names(self, anatomy: Anatomy, excluded: Excludes) -> None:
        """A name that names nothing is a typo, and to ignore it would average what was to be kept."""
        if unused := sorted(excluded.unused):
            raise InputError(f"--exclude {listing(unused)} matches no tensor of {self.own.path}.")
        for name in values(self.options, "section"):
            if name not in anatomy.sections:
                raise InputError(f"{self.own.path} has no tensors under {name!r}, given with --section.")

    def _match(self, sections: dict[str, Section], matcher: Matcher) -> bool:
        """Give each tensor its entry. False if one object would need two: then it has to be unshared."""
        self._entries.clear()
        self._tied.clear()
        names_there = [matcher.sections(sections, peer) for peer in self.peers]
        for title, section in sections.items():
            ours = self.own.layout.sections[title]
            needs = {name: rules.rule_for(name, ours) for name in ours}
            needs |= dict.fromkeys(section.packed, Rule.REQUIRE)
            self._name_copies(title, [n for n, rule in needs.items() if rule is Rule.COPY], ours)
            needs |= {name: Rule.COPY for name in ours if matcher.excluded(title, name)}
            found = [
                {} if (there := names[title]) is None else matcher.tensors(title, needs, peer, there)
                for peer, names in zip(self.peers, names_there, strict=True)
            ]
            for name, tensor in section.tensors.items():
                own, rule = tensor.stored, needs[name]
                stored = () if rule is Rule.COPY else tuple([tensors.get(name) for tensors in found])
                if rule is Rule.WATCH and any(each and each.dtype != own.dtype for each in stored):
                    self.notices.append(f"The dtype of {name!r} differs; the reference's tensor is kept.")
                    rule, stored = Rule.COPY, ()
                castable = name not in section.packed and rules.is_castable(name, ours, rule)
                origin: Origin = "inputs" if stored else "reference"
                entry = Entry(full_name(title, name), title, rule, origin, own, stored, castable)
                entry = self._tied.setdefault((own, stored, rule), entry)
                if self._entries.setdefault(tensor, entry) is not entry:
                    return False
        return True

    def _name_copies(self, section: str, names: list[str], tensors: dict[str, Stored]) -> None:
        if floats := [repr(full_name(section, name)) for name in names if tensors[name].dtype in SUMMABLE]:
            self.notices.append(f"These are no weights, so the reference's are kept: {listing(floats)}.")

    def _add_base(self, sections: dict[str, Section], base: Checkpoint) -> None:
        theirs, main = dissect(base, self.declared).sections, sections.get(main_section(sections) or "")
        trainable = set(main.tensors) if main else set()
        for title, section in sections.items():
            whole = theirs.get(title) or theirs[require_main(theirs, base.path)]
            if not (trainable & section.tensors.keys() or pair_names(whole.tensors, section.tensors)):
                continue  # Another model, such as a discriminator.
            stored = {name: tensor.stored for name, tensor in whole.tensors.items()}
            for name, there in edits.complete(section, whole, base, self.notices.append).items():
                castable = there in stored and rules.is_castable(there, stored, rules.rule_for(there, stored))
                for _, tensor in inert.tensors_in(section.values[name]):
                    base.locate([tensor])
                    entry = Entry(
                        full_name(title, name), title, Rule.COPY, "base", tensor.stored, (), castable
                    )
                    self._entries[tensor] = self._tied.setdefault((tensor.stored, "base"), entry)

    def _add_envelope(self, tree: Any, optimizers: list[inert.Path]) -> None:
        others = [(path, tensor) for path, tensor in inert.tensors_in(tree) if tensor not in self._entries]
        self.reference.locate(tensor for _, tensor in others)
        aliases = {e.own: e for e in self._entries.values() if e.origin != "base"} if others else {}
        named = []
        for path, tensor in others:
            alias = aliases.get(tensor.stored)
            if alias and not (alias.castable and self.options["dtype"]):
                self._entries[tensor] = alias
                continue
            dtype, shape, _ = self._copy(tensor, inert.dotted(path)).own
            if dtype in SUMMABLE and shape and not any(path[: len(each)] == each for each in optimizers):
                named.append(repr(inert.dotted(path)))
        if named:
            self.notices.append(
                f"Copied from the reference, not averaged: {listing(named)}. --section PATH averages one."
            )

    def _copy(self, tensor: Tensor, name: str) -> Entry:
        entry = Entry(name, None, Rule.COPY, "reference", tensor.stored, (), False)
        return self._entries.setdefault(tensor, self._tied.setdefault((tensor.stored, "envelope"), entry))

    def _slot(self, tensor: Tensor, *, row_major: bool = False, dtype: str | None = None) -> Slot:
        entry = self._entries.get(tensor) or self._copy(tensor, "(envelope)")
        own, shape, blocks = entry.own
        keeps_order = not row_major and len(blocks) == 1
        strides = dense_strides(shape, blocks[0].strides) if keeps_order else row_major_strides(shape)
        key = (entry, (dtype or self.options["dtype"] or own) if entry.castable else own, strides)
        if key not in self._slots:
            self._slots[key] = Slot(key[1], shape, strides)
            self.entry_of[self._slots[key]] = entry
        return self._slots[key]
