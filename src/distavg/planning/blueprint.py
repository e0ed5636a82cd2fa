"""An output's tree, and where the bytes of each of its tensors come from."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from distavg.errors import InputError, listing
from distavg.formats import inert
from distavg.formats.blocks import Checkpoint, Slot, Stored, Tensor, byte_size, dense_strides
from distavg.formats.blocks import row_major as row_major_strides
from distavg.formats.dtypes import SUMMABLE
from distavg.formats.script import Contents
from distavg.formats.window import parsing
from distavg.options import Options, values
from distavg.planning import rules
from distavg.planning.matching import Excludes, Matcher, Peer, pair_names, section_for
from distavg.planning.rules import Rule
from distavg.planning.sections import Section, dissect, full_name, main_section, require_main
from distavg.report import Verdict

NO_RESUMING = "Optimizer state was left out. To resume training from the average, pass --keep-optimizer."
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
    _left_out: list[Verdict] = field(default_factory=list)

    def contents(self, main_only: bool, is_part: bool) -> Contents:
        only = self.options["only"] and section_for(self.options["only"], self.own, self.peers)
        if main_only and only is None:
            only = require_main(self.own.layout.sections, self.own.path)
        excluded = Excludes(self.options)
        matcher = Matcher(self.own, only is not None, self.options["missing"], excluded, self.notices.append)
        for unshare in (False, True):
            anatomy = dissect(self.reference, self.declared, unshare)
            sections = {name: section for name, section in anatomy.sections.items() if only in (None, name)}
            if self._match(sections, matcher):
                break
        else:
            raise InputError(
                f"{self.reference.path} ties tensors that other inputs keep apart, inside objects."
            )
        if excluded.unused and not is_part:
            raise InputError(
                f"--exclude {listing(sorted(excluded.unused))} matches no tensor of {self.own.path}."
            )
        for name in values(self.options, "section"):
            if name not in anatomy.sections and not is_part:
                raise InputError(
                    f"{self.reference.path} has no tensors under {name!r}, given with --section."
                )
        for name in anatomy.sections.keys() - sections.keys():
            self._leave_out(name, anatomy.sections[name].tensors)
        if not self.options["keep_optimizer"] or only is not None:
            for path, container, value in anatomy.optimizers:
                self._leave_out(inert.dotted(path), value)
                _remove(container, path[-1])
            if anatomy.optimizers and only is None:
                self.notices.append(NO_RESUMING)
        for section in sections.values():
            if self.base:
                self._complete(section, self.base, sections.get(main_section(sections) or "", section))
            if only is not None and not is_part:
                section.values = _bare(section)
        with parsing(self.reference.path):
            tree = self.reference.unpack(self.reference.tree if only is None else sections[only].values)
            flat = {name: self.reference.unpack(section.values) for name, section in sections.items()}
            self._add_envelope(tree)
        dtype, keep = self.options["dtype"], self.options["keep_optimizer"] and only is None
        return Contents(self.reference, tree, flat, only, self._slot, dtype, keep, self.notices)

    def _match(self, sections: dict[str, Section], matcher: Matcher) -> bool:
        """Give each tensor its entry. False if one object would need two: then it has to be unshared."""
        self._entries.clear()
        self._tied.clear()
        names_there = [matcher.sections(sections, peer) for peer in self.peers]
        for title, section in sections.items():
            ours = self.own.layout.sections[title]
            needs = {name: rules.rule_for(name, ours) for name in ours} | dict.fromkeys(
                section.packed, Rule.REQUIRE
            )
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

    def _complete(self, section: Section, base: Checkpoint, main: Section) -> None:
        """Fill a section of trainable tensors up from the base, in the base's order."""
        theirs = dissect(base, self.declared).sections
        whole = theirs.get(section.name) or theirs[require_main(theirs, base.path)]
        holder = inert.as_dict(section.container)
        if holder is None or not section.values.keys() <= holder.keys():
            raise InputError(f"--base completes flat state dicts, and {self.reference.path} holds none.")
        pairs = pair_names(whole.values, section.values)
        if not pairs and section is not main and not section.tensors.keys() & main.tensors.keys():
            return  # Another model, such as a discriminator.
        for name, trained_name in pairs.items():
            before, after = whole.tensors.get(name), section.tensors.get(trained_name)
            if before and after and before.stored.shape != after.stored.shape:
                self.notices.append(
                    f"{trained_name!r} has another shape in the base. The inputs' is written."
                )
        if not pairs:
            self.notices.append(f"The inputs share no tensor's name with the base, {base.path}.")
        trained = {whole.tensors[name].stored: own for name, own in pairs.items() if name in whole.tensors}
        first = next(iter(section.values))
        prefix = first.removesuffix(rules.canonical(first)) if first.endswith(rules.canonical(first)) else ""
        stored = {name: tensor.stored for name, tensor in whole.tensors.items()}
        completed = {}
        for name, plain in rules.plain_names(whole.values).items():
            own = pairs.get(name) or trained.get(stored.get(name))  # type: ignore[arg-type]
            completed[pairs.get(name, prefix + plain)] = (
                section.values[own] if own else base.unpack(whole.values[name])
            )
            for _, tensor in () if own else inert.tensors_in(completed[prefix + plain]):
                base.locate([tensor])
                castable = name in stored and rules.is_castable(name, stored, rules.rule_for(name, stored))
                entry = Entry(
                    full_name(section.name, plain),
                    section.name,
                    Rule.COPY,
                    "base",
                    tensor.stored,
                    (),
                    castable,
                )
                self._entries[tensor] = self._tied.setdefault((tensor.stored, "base"), entry)
        section.values = completed | section.values
        rest = dict(holder)
        holder.clear()
        holder.update(section.values | rest)
        if isinstance(holder, OrderedDict) and not prefix and hasattr(whole.container, "_metadata"):
            vars(holder).setdefault("_metadata", whole.container._metadata)

    def _add_envelope(self, tree: Any) -> None:
        others = [(path, tensor) for path, tensor in inert.tensors_in(tree) if tensor not in self._entries]
        self.reference.locate(tensor for _, tensor in others)
        aliases = {e.own: e for e in self._entries.values() if e.origin != "base"} if others else {}
        named = []
        for path, tensor in others:
            alias = aliases.get(tensor.stored)
            if alias and not (alias.castable and self.options["dtype"]):
                self._entries[tensor] = alias
            elif self._copy(tensor, inert.dotted(path)).own.dtype in SUMMABLE and tensor.stored.shape:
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

    def _leave_out(self, name: str, value: Any) -> None:
        tensors = [tensor.stored for _, tensor in inert.tensors_in(value)]
        self._left_out.append(Verdict(name, "left out", len(tensors), sum(map(byte_size, tensors))))

    def verdicts(self, contents: Contents, slots: list[Slot], has_envelope: bool) -> list[Verdict]:
        groups: dict[tuple[str, bool], list[Slot]] = defaultdict(list)
        for slot in slots:
            entry = self.entry_of[slot]
            name = entry.name.partition(".")[0] if entry.section is None else entry.section or "weights"
            groups[name + " (base)" * (entry.origin == "base"), entry.rule is Rule.AVERAGE].append(slot)
        verdicts = [
            Verdict(name, "averaged" if averaged else "copied", len(each), sum(slot.size for slot in each))
            for (name, averaged), each in sorted(groups.items(), key=lambda group: not group[0][1])
        ]
        known = {verdict.entry for verdict in verdicts + self._left_out}
        plain = [name for name in self._plain_entries(contents) if name not in known]
        kept = has_envelope and contents.only is None
        return [
            *verdicts,
            *(Verdict(name, "copied" if kept else "left out", 0, 0) for name in plain),
            *self._left_out,
        ]

    def _plain_entries(self, contents: Contents) -> Iterator[str]:
        for key, value in (inert.as_dict(self.reference.tree) or {}).items():
            if key not in contents.sections.get("", ()) and not inert.as_tensor(value):
                yield inert.dotted((key,))


def _remove(container: Any, key: Any) -> None:
    holders = [container.items, container.attributes] if isinstance(container, inert.Node) else [container]
    for holder in holders:
        if isinstance(holder, dict):
            holder.pop(key, None)
        elif isinstance(holder, list):
            holder[key] = None
        else:  # A tuple cannot change, but what it holds can.
            emptied = holder[key]
            for part in (
                (emptied.items, emptied.attributes) if isinstance(emptied, inert.Node) else (emptied,)
            ):
                if isinstance(part, dict | list):
                    part.clear()


def _bare(section: Section) -> dict[str, Any]:
    """A state dict for the plain model."""
    names = rules.plain_names(section.values)
    bare = OrderedDict(
        (new, inert.as_tensor(section.values[old]) or section.values[old]) for old, new in names.items()
    )
    versions = getattr(section.container, "_metadata", None)
    if isinstance(versions, dict) and names:
        old, new = next(iter(names.items()))
        prefix = old.removesuffix(new) if old.endswith(new) else ""
        inside = {
            f"{layer}.": version for layer, version in versions.items() if f"{layer}.".startswith(prefix)
        }
        vars(bare)["_metadata"] = OrderedDict((layer[len(prefix) : -1], v) for layer, v in inside.items())
    return bare
