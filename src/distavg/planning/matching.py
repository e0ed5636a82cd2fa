"""Find the reference's sections and tensors in the other checkpoints, and refuse what does not fit."""

import fnmatch
import glob
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from distavg import frameworks
from distavg.discovery.sections import full_name, is_masters, main_section, require_main
from distavg.errors import Advice, InputError, MismatchError, listing
from distavg.formats.blocks import Stored
from distavg.formats.dtypes import DTYPES, FLOATS
from distavg.frameworks import conventions
from distavg.planning import differences, heads, pairing, rules, wrappers
from distavg.planning.differences import Differences, shapes_of
from distavg.planning.pairing import NamedSchema
from distavg.planning.rules import Rule, quantized_error


def section_for(only: str, reference: NamedSchema, inputs: Collection[NamedSchema]) -> str:
    """The reference's section that `--only` means."""
    names = reference.schema.sections
    if only in names:
        return only
    mains = {main_section(example.schema.sections) for example in inputs} - {""}
    if _is_bare(names) and only in (mains or conventions.NAMES_FOR_BARE):
        return ""
    if _is_bare(names) and None in mains and any(only in example.schema.sections for example in inputs):
        return ""
    if len(names) == 1 and any(list(example.schema.sections) == [only] for example in inputs):
        return next(iter(names))
    if len(reference.schema.models) == 1:  # A lone member's name is no part of its sections' names.
        inside = only.removeprefix(reference.schema.models[0]).removeprefix(".")
        if inside in names:
            return inside
    have = "It is a bare state dict" if _is_bare(names) else f"It has {listing(filter(None, names))}"
    raise InputError(
        f"{reference.path} has no section {only!r}. {have}.",
        advice=[Advice.use(only=name) for name in names if name],
    )


def _is_bare(sections: Collection[str]) -> bool:
    return list(sections) == [""]


class Globs:
    """They match a tensor's name with or without its section and its wrappers."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._globs = [(text, re.compile(fnmatch.translate(text))) for text in texts]
        self.unused = set(texts)

    def match(self, section: str, name: str) -> bool:
        return bool(self._globs) and self.last(section, name) is not None

    def last(self, section: str, name: str) -> int | None:
        """The number of the last that matches."""
        forms = {name, wrappers.without_wrappers(name)}
        forms |= {full_name(section, form) for form in forms}
        hits = [
            k for k, (text, regex) in enumerate(self._globs) if text in forms or any(map(regex.match, forms))
        ]
        self.unused -= {self._globs[k][0] for k in hits}
        return max(hits, default=None)


@dataclass
class Matcher:
    reference: NamedSchema
    is_one_section: bool  # Whether only one was asked for, so that the others do not matter.
    only: str | None  # As the user typed it.
    missing: str
    excludes: Globs
    notify: Callable[[str], None]

    def sections(self, wanted: Collection[str], other: NamedSchema) -> dict[str, str | None]:
        """The other checkpoint's name for each wanted section, or None if it lacks it."""
        ours, theirs = self.reference.schema.sections, other.schema.sections
        pairs = pairing.pair_sections(self.reference, other)
        _check_topology(self.reference, other, pairs)
        if not pairs and not pairing.compares_members(self.reference, other):
            pairs = self._bare_with_main(wanted, other)
            if _is_bare(ours):
                return dict(pairs)
        for own, their in pairs.items() if len(ours) == len(theirs) == 1 else ():
            if own and their and own.rpartition(".")[2] != their.rpartition(".")[2]:
                self.notify(
                    f"{other.path} has one section, {their}, which is averaged with the reference's {own}."
                )
        names = {name: pairs.get(name) for name in wanted}
        if all(match is None for match in names.values()) and (self.missing != "error" or not pairs):
            raise MismatchError(
                f"{other.path} has none of the sections {listing(self._spelled(wanted, self.reference))} of "
                f"{self.reference.path}. It has {listing(self._spelled(theirs, other))}."
            )
        lone = next(iter(self.reference.schema.models), "model")
        one = [Advice.use(only=name or lone) for name in pairs][:1] if not self.is_one_section else []
        for name, match in names.items():
            if match is None and not all(self.excludes.match(name, tensor) for tensor in ours[name]):
                self._lacks(other, f"the section {name!r}", self.reference, one)
        if not self.is_one_section:
            for name in theirs.keys() - names.values():
                self._lacks(self.reference, f"the section {name!r}", other, one)
        return names

    def _spelled(self, sections: Collection[str], owner: NamedSchema) -> list[str]:
        return [name or next(iter(owner.schema.models), "a bare state dict") for name in sections]

    def _bare_with_main(self, wanted: Collection[str], other: NamedSchema) -> dict[str, str]:
        ours, theirs = self.reference.schema.sections, other.schema.sections
        if _is_bare(ours):
            main = self.only if self.only and self.only in theirs else require_main(theirs, other.path)
            if not self.is_one_section:
                self.notify(f"The reference is a bare state dict, so of {other.path} only {main} is used.")
            return {"": main}
        if not _is_bare(theirs):
            return {}
        own_main = require_main(ours, self.reference.path) if len(wanted) > 1 else main_section(ours)
        return {} if own_main is None else {own_main: ""}

    def tensors(
        self, section: str, rule_of: Mapping[str, Rule], other: NamedSchema, name_there: str
    ) -> dict[str, Stored]:
        """The other checkpoint's tensors under the reference's names."""
        ours, theirs = self.reference.schema.sections[section], other.schema.sections[name_there]
        if theirs is ours:
            return ours
        compared = differences.compare(shapes_of(ours), shapes_of(theirs))
        found = {name: theirs[their_name] for name, their_name in compared.pairs.items()}
        if compared.lacking or compared.extra:
            found |= _through_ties(compared.lacking, ours, found)
            found |= self._omitted_heads(
                section, [n for n in compared.lacking if n not in found], theirs, other
            )
            self._check_names(section, compared, found, theirs, other)
        reshaped = set(compared.reshaped)
        for name, stored in found.items():
            if name in reshaped or stored.dtype != ours[name].dtype:
                self._check_fit(section, name, rule_of[name], stored, other)
        packed = other.schema.packed[name_there]
        for name, arguments in self.reference.schema.packed[section].items():
            if packed.get(name, arguments) != arguments and rule_of[name] is Rule.REQUIRE:
                raise quantized_error(full_name(section, name))
        return found

    def _omitted_heads(
        self, section: str, lacking: list[str], theirs: dict[str, Stored], other: NamedSchema
    ) -> dict[str, Stored]:
        """Where its config ties a head that it omits, that head is its embedding."""
        ours = self.reference.schema.sections[section]
        possible = {name: heads.embedding_for(name, ours[name], theirs) for name in lacking}
        return {
            name: stored
            for name, stored in possible.items()
            if stored and heads.is_tied(other.configs, default=True)
        }

    def _check_names(
        self,
        section: str,
        compared: Differences,
        found: dict[str, Stored],
        theirs: dict[str, Stored],
        other: NamedSchema,
    ) -> None:
        ours, used = self.reference.schema.sections[section], set(found.values())
        lacking = [
            name for name in compared.lacking if name not in found and not self._may_differ(section, name)
        ]
        extra = [
            name
            for name in compared.extra
            if theirs[name] not in used and not self._may_differ(section, name)
        ]
        own_heads = [name for name in extra if heads.embedding_for(name, theirs[name], ours)]
        if own_heads and heads.is_tied(self.reference.configs, default=True):
            if not heads.is_tied(other.configs, default=False):
                untied = Advice.use(reference=other.path)
                raise MismatchError(
                    f"{self.reference.path} ties {own_heads[0]!r} to its embedding, and {other.path} "
                    f"has its own. So the average is untied, and needs that one's form: pass {untied}.",
                    advice=[untied],
                )
            extra, own_heads = [name for name in extra if name not in own_heads], []  # They are copies.
        may_be_tied = own_heads or any(heads.embedding_for(name, ours[name], theirs) for name in lacking)
        for names, without, owner in ((lacking, other, self.reference), (extra, self.reference, other)):
            if not names:
                continue
            what = listing(repr(full_name(section, name)) for name in names)
            if is_masters(section):
                raise _other_topology(self.reference, other, f"{without.path} lacks {what}")
            if (
                may_be_tied
                and self.missing == "error"
                and heads.is_tied(without.configs, default=True) is None
            ):
                raise MismatchError(
                    f"{without.path} lacks {what}, which {owner.path} has. If it is tied to the embedding "
                    "there, give the models' folders with their configs, or save it under both names."
                )
            self._lacks(without, what, owner, [])

    def _may_differ(self, section: str, name: str) -> bool:
        return self.excludes.match(section, name) or rules.is_optional(name)

    def _lacks(self, without: NamedSchema, what: str, owner: NamedSchema, choices: list[Advice]) -> None:
        if self.missing == "error":
            first = f"Choose one, as with {choices[0]}" if choices else "Remove one of the two"
            anyway = Advice.use(missing="average")
            raise MismatchError(
                f"{without.path} lacks {what}, which {owner.path} has. {first}, or pass {anyway} "
                "to average what the reference has over the checkpoints that have it.",
                advice=[*choices, anyway],
            )
        outcome = (
            "left out"
            if without.path == self.reference.path
            else "averaged over the checkpoints that have it"
        )
        self.notify(f"{without.path} lacks {what}: {outcome}.")

    def _check_fit(self, section: str, name: str, rule: Rule, theirs: Stored, other: NamedSchema) -> None:
        """For a tensor whose shape or dtype differs."""
        if self._may_differ(section, name):
            return
        ours = self.reference.schema.sections[section][name]
        if ours.shape != theirs.shape:
            what = f"shape {list(theirs.shape)}, but {list(ours.shape)}"
        elif _kind(ours.dtype) != _kind(theirs.dtype) and rule is not Rule.COPY:
            what = f"dtype {theirs.dtype}, but {ours.dtype}"
        elif rule is Rule.REQUIRE or (rule is Rule.AVERAGE and DTYPES[theirs.dtype].size == 1):
            raise quantized_error(full_name(section, name))
        else:
            return
        if is_masters(section) or frameworks.PIECE_FILE.search(section):
            raise _other_topology(self.reference, other, f"{full_name(section, name)!r} has {what}")
        if may_lack := min(filter(None, (self.reference.schema.may_lack, other.schema.may_lack)), default=""):
            raise MismatchError(
                f"{other.path}: {full_name(section, name)!r} has {what} in {self.reference.path}. "
                f"Does one of them lack the files of a further rank, {may_lack}?"
            )
        keep = Advice.use(exclude=glob.escape(name))
        raise MismatchError(
            f"{other.path}: {full_name(section, name)!r} has {what} in {self.reference.path}. "
            f"Remove one of the two, or pass {keep} to keep the reference's.",
            advice=[keep],
        )


def _check_topology(ours: NamedSchema, theirs: NamedSchema, pairs: dict[str, str]) -> None:
    """No option makes up for a rank's shard or for master weights that one of them lacks."""
    for owner, without, paired in ((ours, theirs, pairs.keys()), (theirs, ours, set(pairs.values()))):
        lacking = [name for name in owner.schema.sections if name not in paired]
        if needed := [name for name in lacking if is_masters(name) or frameworks.PIECE_FILE.search(name)]:
            raise _other_topology(
                ours, theirs, f"{without.path} lacks the section {listing(map(repr, needed))}"
            )


def _other_topology(ours: NamedSchema, theirs: NamedSchema, difference: str) -> MismatchError:
    return MismatchError(
        f"{theirs.path} is not cut into the same shards as {ours.path}: {difference}. These shards cannot be "
        "joined, so average checkpoints of one world size, each with all its files."
    )


def _through_ties(lacking: list[str], ours: dict[str, Stored], found: dict[str, Stored]) -> dict[str, Stored]:
    """A safetensors file keeps a tied tensor under one of its names, and a torch file under all."""
    by_tie = {ours[name]: stored for name, stored in found.items()}
    return {name: by_tie[ours[name]] for name in lacking if ours[name] in by_tie}


def _kind(dtype: str) -> tuple[bool, bool]:
    """Whether it is a real float, and whether it is complex."""
    return dtype in FLOATS, DTYPES[dtype].real is not None
