"""Task arithmetic: find each of the reference's tensors in the base, whose share is what the inputs leave."""

from dataclasses import replace

from distavg.discovery.catalog import Schema
from distavg.discovery.sections import find_structure, require_main
from distavg.errors import Advice, MismatchError, listing
from distavg.formats.blocks import Stored
from distavg.formats.checkpoint import Checkpoint
from distavg.options import Declared
from distavg.planning import rules
from distavg.planning.matching import Matcher
from distavg.planning.pairing import NamedSchema
from distavg.planning.rules import Rule


def in_base(
    section: str, rule_of: dict[str, Rule], base: Checkpoint, declared: Declared, matcher: Matcher
) -> dict[str, Stored]:
    """What only the base has is no part of the result."""
    sections = find_structure(base, declared).sections
    name = section if section in sections else require_main(sections, base.path)
    schema = Schema({name: sections[name].stored()}, {name: sections[name].packed})
    lenient = replace(matcher, missing="average", notify=lambda _: None)
    found = lenient.tensors(section, rule_of, NamedSchema(schema, base.path, base.configs), name)
    needed = [own for own, rule in rule_of.items() if rule in (Rule.AVERAGE, Rule.REQUIRE)]
    if lacking := listing(repr(own) for own in needed if own not in found and not rules.is_optional(own)):
        if matcher.missing == "error":
            anyway = Advice.use(missing="average")
            raise MismatchError(
                f"The base, {base.path}, lacks {lacking}. Give the model that the inputs were trained from, "
                f"or pass {anyway} to take the inputs' weighted mean of those.",
                advice=[anyway],
            )
        matcher.notify(f"The base lacks {lacking}: those are the inputs' weighted mean.")
    return {own: found[own] for own in needed if own in found}
