"""Find the reference's sections and tensors in the other checkpoints, and refuse what does not fit."""

import fnmatch
import re
import shlex
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from distavg.discovery.catalog import Schema
from distavg.discovery.sections import full_name, main_section, require_main
from distavg.errors import InputError, MismatchError, listing
from distavg.formats.blocks import Stored
from distavg.formats.dtypes import DTYPES, FLOATS
from distavg.frameworks import conventions
from distavg.options import Options, values
from distavg.planning import differences, rules, wrappers
from distavg.planning.differences import Differences, shapes_of
from distavg.planning.rules import Rule, quantized_error


class NamedSchema(NamedTuple):
    """A schema, and one checkpoint that has it, to name in messages."""

    schema: Schema
    path: str


def section_for(only: str, reference: NamedSchema, inputs: Collection[NamedSchema]) -> str:
    """The reference's section that `--only` means."""
    names = reference.schema.sections
    if only in names:
        return only
    mains = {main_section(example.schema.sections) for example in inputs} - {""}
    if _is_bare(names) and only in (mains or conventions.NAMES_FOR_BARE):
        return ""
    have = "It is a bare state dict" if _is_bare(names) else f"It has {listing(filter(None, names))}"
    raise InputError(f"{reference.path} has no section {only!r}. {have}.")


def _is_bare(sections: Collection[str]) -> bool:
    return list(sections) == [""]


class Excludes:
    """`--exclude`'s globs. They match a tensor's name with or without its section and its wrappers."""

    def __init__(self, options: Options) -> None:
        self._globs = {glob: re.compile(fnmatch.translate(glob)) for glob in values(options, "exclude")}
        self.unused = set(self._globs)

    def match(self, section: str, name: str) -> bool:
        if not self._globs:
            return False
        forms = {name, wrappers.without_wrappers(name)}
        forms |= {full_name(section, form) for form in forms}
        hits = {glob for glob, regex in self._globs.items() if glob in forms or any(map(regex.match, forms))}
        self.unused -= hits
        return bool(hits)


@dataclass
class Matcher:
    reference: NamedSchema
    is_one_section: bool  # Whether only one was asked for, so that the others do not matter.
    missing: str
    excludes: Excludes
    notify: Callable[[str], None]

    def sections(self, wanted: Collection[str], other: NamedSchema) -> dict[str, str | None]:
        """The other checkpoint's name for each wanted section, or None if it lacks it."""
        ours, theirs = self.reference.schema.sections, other.schema.sections
        if _is_bare(ours) and "" not in theirs:
            main = require_main(theirs, other.path)
            if len(theirs) > 1 and not self.is_one_section:
                self.notify(f"The reference is a bare state dict, so of {other.path} only {main} is used.")
            return {"": main}
        names = {name: name if name in theirs else _nested_twin(name, ours, theirs) for name in wanted}
        if _is_bare(theirs) and "" not in ours:
            own_main = require_main(ours, self.reference.path) if len(wanted) > 1 else main_section(ours)
            if own_main is not None and own_main in names:
                names[own_main] = ""
        if all(match is None for match in names.values()) and self.missing != "error":
            raise MismatchError(
                f"{other.path} has none of the sections {listing(wanted)} of {self.reference.path}."
            )
        for name, match in names.items():
            if match is None and not all(self.excludes.match(name, tensor) for tensor in ours[name]):
                self._lacks(other, f"the section {name!r}", self.reference, "Choose one with --only")
        if not self.is_one_section:
            for name in theirs.keys() - names.values():
                self._lacks(self.reference, f"the section {name!r}", other, "Choose one with --only")
        return names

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

    def _check_names(
        self,
        section: str,
        compared: Differences,
        found: dict[str, Stored],
        theirs: dict[str, Stored],
        other: NamedSchema,
    ) -> None:
        used = set(found.values())
        lacking = [name for name in compared.lacking if name not in found]
        extra = [name for name in compared.extra if theirs[name] not in used]
        for names, without, owner in ((lacking, other, self.reference), (extra, self.reference, other)):
            if needed := [name for name in names if not self._may_differ(section, name)]:
                what = listing(repr(full_name(section, name)) for name in needed)
                self._lacks(without, what, owner, "Remove one of the two")

    def _may_differ(self, section: str, name: str) -> bool:
        return self.excludes.match(section, name) or rules.is_optional(name)

    def _lacks(self, without: NamedSchema, what: str, owner: NamedSchema, advice: str) -> None:
        if self.missing == "error":
            raise MismatchError(
                f"{without.path} lacks {what}, which {owner.path} has. {advice}, or pass --missing average "
                "to average what the reference has over the checkpoints that have it."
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
        raise MismatchError(
            f"{other.path}: {full_name(section, name)!r} has {what} in {self.reference.path}. "
            f"Remove one of the two, or pass --exclude {shlex.quote(name)} to keep the reference's."
        )


def _nested_twin(name: str, ours: Collection[str], theirs: Collection[str]) -> str | None:
    """Their `app.model` for our `model`, or the other way round."""
    alike = [
        other for other in theirs if other not in ours and other.rpartition(".")[2] == name.rpartition(".")[2]
    ]
    return alike[0] if len(alike) == 1 and ("." in name) != ("." in alike[0]) else None


def _through_ties(lacking: list[str], ours: dict[str, Stored], found: dict[str, Stored]) -> dict[str, Stored]:
    """A safetensors file keeps a tied tensor under one of its names, and a torch file under all."""
    by_tie = {ours[name]: stored for name, stored in found.items()}
    return {name: by_tie[ours[name]] for name in lacking if ours[name] in by_tie}


def _kind(dtype: str) -> tuple[bool, bool]:
    """Whether it is a real float, and whether it is complex."""
    return dtype in FLOATS, DTYPES[dtype].real is not None
