"""What happens to each entry, for the summary and the dry run."""

from collections import defaultdict

from distavg.formats import inert
from distavg.formats.blocks import Slot, byte_size
from distavg.formats.script import Contents
from distavg.planning.blueprint import Blueprint
from distavg.planning.rules import Rule
from distavg.report import Verdict


def verdicts(
    blueprint: Blueprint, contents: Contents, slots: list[Slot], has_envelope: bool
) -> list[Verdict]:
    groups: dict[tuple[str, bool], list[Slot]] = defaultdict(list)
    for slot in slots:
        entry = blueprint.entry_of[slot]
        name = entry.name.partition(".")[0] if entry.section is None else entry.section or "weights"
        groups[name + " (base)" * (entry.origin == "base"), entry.rule is Rule.AVERAGE].append(slot)
    found = [
        Verdict(name, "averaged" if averaged else "copied", len(each), sum(slot.size for slot in each))
        for (name, averaged), each in sorted(groups.items(), key=lambda group: not group[0][1])
    ]
    for name, value in blueprint.left_out.items():
        sizes = [byte_size(tensor.stored) for _, tensor in inert.tensors_in(value)]
        found.append(Verdict(name, "left out", len(sizes), sum(sizes)))
    known = {verdict.entry.partition(".")[0] for verdict in found} | set(contents.sections.get("", ()))
    is_kept = has_envelope and contents.only is None
    for key, value in (inert.as_dict(blueprint.reference.tree) or {}).items():
        if (name := inert.dotted((key,))) not in known and not (is_kept and inert.as_tensor(value)):
            found.append(Verdict(name, "copied" if is_kept else "left out", 0, 0))
    return found
