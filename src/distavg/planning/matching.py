"""Find each of the reference's tensors in the other checkpoints, and refuse what does not fit."""

import fnmatch
import re
import shlex
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from distavg.errors import InputError, MismatchError, listing
from distavg.formats.blocks import Stored
from distavg.formats.dtypes import DTYPES, FLOATS
from distavg.options import Options, values
from distavg.planning import rules
from distavg.planning.catalog import Layout
from distavg.planning.rules import Rule
from distavg.planning.sections import full_name, main_section, require_main


class Peer(NamedTuple):
    """A layout, and one checkpoint that has it, to name in messages."""

    layout: Layout
    path: str


def section_for(only: str, reference: Peer, peers: Collection[Peer]) -> str:
    """The reference's section that `--only` means."""
    names = reference.layout.sections
    if only in names:
        return only
    mains = {main_section(peer.layout.sections) for peer in peers} - {""}
    if list(names) == [""] and only in (mains or ("model", "state_dict")):
        return ""
    have = "It is a bare state dict" if list(names) == [""] else f"It has {listing(filter(None, names))}"
    raise InputError(f"{reference.path} has no section {only!r}. {have}.")


class Excludes:
    """`--exclude`'s globs. They match a tensor's name with or without its section and its wrappers."""

    def __init__(self, options: Options) -> None:
        self._globs = {glob: re.compile(fnmatch.translate(glob)) for glob in values(options, "exclude")}
        self.unused = set(self._globs)

    def __call__(self, section: str, name: str) -> bool:
        if not self._globs:
            return False
        forms = {name, rules.canonical(name)}
        forms |= {full_name(section, form) for form in forms}
        hits = {glob for glob, regex in self._globs.items() if glob in forms or any(map(regex.match, forms))}
        self.unused -= hits
        return bool(hits)


@dataclass
class Matcher:
    reference: Peer
    one_section: bool
    missing: str
    excluded: Excludes
    notify: Callable[[str], None]

    def sections(self, wanted: Collection[str], peer: Peer) -> dict[str, str | None]:
        """The peer's name for each wanted section."""
        ours, theirs = self.reference.layout.sections, peer.layout.sections
        names = {name: name if name in theirs else None for name in wanted}
        if list(theirs) == [""] and "" not in ours:
            main = require_main(ours, self.reference.path) if len(wanted) > 1 else main_section(ours)
            names |= {main: ""} if main in names and main is not None else {}
        elif list(ours) == [""] and "" not in theirs:
            names[""] = require_main(theirs, peer.path)
            if len(theirs) > 1 and not self.one_section:
                self.notify(
                    f"The reference is a bare state dict, so of {peer.path} only {names['']} is used."
                )
            return names
        for name in [name for name, match in names.items() if match is None]:  # As `model` is `app.model`.
            alike = [n for n in theirs if n not in ours and n.rpartition(".")[2] == name.rpartition(".")[2]]
            names[name] = alike[0] if len(alike) == 1 and ("." in name) != ("." in alike[0]) else None
        if all(match is None for match in names.values()) and self.missing != "error":
            raise MismatchError(
                f"{peer.path} has none of the sections {listing(wanted)} of {self.reference.path}."
            )
        for name, match in names.items():
            if match is None and not all(self.excluded(name, key) for key in ours[name]):
                self._lacks(peer.path, f"the section {name!r}", self.reference.path, "Choose one with --only")
        if not self.one_section:
            for name in theirs.keys() - names.values():
                self._lacks(self.reference.path, f"the section {name!r}", peer.path, "Choose one with --only")
        return names

    def tensors(
        self, section: str, needs: Mapping[str, Rule], peer: Peer, name_there: str
    ) -> dict[str, Stored]:
        """The peer's tensors under the reference's names."""
        ours, theirs = self.reference.layout.sections[section], peer.layout.sections[name_there]
        if theirs is ours:
            return ours
        found = theirs if theirs.keys() == ours.keys() else self._renamed(section, ours, theirs, peer)
        for name, stored in found.items():
            if stored[:2] != ours[name][:2]:
                self._compare(section, name, needs[name], ours[name], stored, peer)
        packed = peer.layout.packed[name_there]
        for name, arguments in self.reference.layout.packed[section].items():
            if packed.get(name, arguments) != arguments and needs[name] is Rule.REQUIRE:
                raise quantized_error(full_name(section, name))
        return found

    def _renamed(
        self, section: str, ours: dict[str, Stored], theirs: dict[str, Stored], peer: Peer
    ) -> dict[str, Stored]:
        pairs = pair_names(ours, theirs)
        found = {name: theirs[there] for name, there in pairs.items()}
        # A safetensors file keeps a tied tensor under one of its names, and a torch file under all.
        ties = {ours[name]: stored for name, stored in found.items()}
        found |= {name: ties[stored] for name, stored in ours.items() if name not in found and stored in ties}
        used = set(found.values())
        lacking = [name for name in ours if name not in found]
        extra = [name for name, stored in theirs.items() if stored not in used]
        for names, without, owner in ((lacking, peer, self.reference), (extra, self.reference, peer)):
            names = [
                name for name in names if not rules.is_optional(name) and not self.excluded(section, name)
            ]
            if names:
                what = listing(repr(full_name(section, name)) for name in names)
                self._lacks(without.path, what, owner.path, "Remove one of the two")
        return found

    def _lacks(self, path: str, what: str, owner: str, advice: str) -> None:
        if self.missing == "error":
            raise MismatchError(
                f"{path} lacks {what}, which {owner} has. {advice}, or pass --missing average to average "
                "what the reference has over the checkpoints that have it."
            )
        outcome = "left out" if path == self.reference.path else "averaged over the checkpoints that have it"
        self.notify(f"{path} lacks {what}: {outcome}.")

    def _compare(self, section: str, name: str, rule: Rule, ours: Stored, theirs: Stored, peer: Peer) -> None:
        if self.excluded(section, name) or rules.is_optional(name):
            return
        if ours.shape != theirs.shape:
            what = f"shape {list(theirs.shape)}, but {list(ours.shape)}"
        elif _kind(ours.dtype) != _kind(theirs.dtype) and rule is not Rule.COPY:
            what = f"dtype {theirs.dtype}, but {ours.dtype}"
        elif rule is Rule.REQUIRE or (rule is Rule.AVERAGE and DTYPES[theirs.dtype].size == 1):
            raise quantized_error(full_name(section, name))
        else:
            return
        raise MismatchError(
            f"{peer.path}: {full_name(section, name)!r} has {what} in {self.reference.path}. "
            f"Remove one of the two, or pass --exclude {shlex.quote(name)} to keep the reference's."
        )


def _kind(dtype: str) -> tuple[bool, bool]:
    return dtype in FLOATS, DTYPES[dtype].real is not None


def pair_names(ours: Collection[str], theirs: Collection[str]) -> dict[str, str]:
    """Match names across wrappers, as far as that leaves no doubt."""
    mine, other = ({rules.canonical(name): name for name in names} for names in (ours, theirs))
    if (len(mine), len(other)) != (len(ours), len(theirs)):  # Some submodule is really called `module`.
        mine, other = ({new: old for old, new in rules.plain_names(each).items()} for each in (ours, theirs))
    return {name: other[key] for key, name in mine.items() if key in other}


def quantized_error(name: str) -> InputError:
    return InputError(
        f"{name!r} is quantized or packed, and differs between the checkpoints, so it has no mean. "
        "Average the checkpoints from before quantization, and quantize the result."
    )
