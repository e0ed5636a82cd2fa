"""`--base` for inputs that hold only the trainable tensors: the rest comes from the base."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from distavg.discovery.sections import Section, find_structure, full_name, main_section, require_main
from distavg.errors import Advice, UsageError
from distavg.formats import inert
from distavg.formats.blocks import Tensor
from distavg.formats.checkpoint import Checkpoint
from distavg.formats.dtypes import SUMMABLE
from distavg.options import Declared
from distavg.planning import edits, rules, wrappers
from distavg.planning.output_plan import TensorPlan
from distavg.planning.rules import Rule


class NeedlessBase(UsageError):
    """`--base` would add no weight."""


class FromBase(NamedTuple):
    tensor: Tensor
    plan: TensorPlan
    is_castable: bool


def complete(
    sections: dict[str, Section], base: Checkpoint, declared: Declared, notify: Callable[[str], None]
) -> list[FromBase]:
    """Fill the sections up, and return the tensors that they have gained."""
    base_sections = find_structure(base, declared).sections
    main = sections.get(main_section(sections) or "")
    trainable = set(main.tensors) if main else set()
    added: list[FromBase] = []
    for section in sections.values():
        whole = base_sections.get(section.name) or base_sections[require_main(base_sections, base.path)]
        # Otherwise it is another model, such as a discriminator.
        if trainable & section.tensors.keys() or wrappers.pair_names(whole.tensors, section.tensors):
            added += _fill(section, whole, base, notify)
    if not any(plan.in_origin.dtype in SUMMABLE and not rules.is_optional(plan.name) for _, plan, _ in added):
        method, like = Advice.use(method="task-arithmetic"), Advice.use(base=None, like=base.path)
        raise NeedlessBase(
            f"--base would add nothing: the inputs have every weight of {base.path}. To add their "
            f"differences from it, pass {method} with --weights. To write the mean in its form, pass "
            f"{Advice.use(like=base.path)} instead.",
            advice=[like],
        )
    return added


def _fill(
    section: Section, whole: Section, base: Checkpoint, notify: Callable[[str], None]
) -> Iterator[FromBase]:
    in_base = whole.stored()
    for name, base_name in edits.complete(section, whole, base, notify).items():
        rule = rules.rule_for(base_name, in_base) if base_name in in_base else None
        is_castable = rule is not None and rules.is_castable(base_name, in_base, rule)
        for _, tensor in inert.tensors_in(section.values[name]):
            base.locate([tensor])
            plan = TensorPlan(full_name(section.name, name), section.name, Rule.COPY, "base", tensor.stored)
            yield FromBase(tensor, plan, is_castable)
