"""The base, with the weighted sum of the adapters' updates added to its weights."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from distavg import frameworks
from distavg.discovery.sections import full_name, main_section
from distavg.errors import InputError, MismatchError, listing
from distavg.formats.blocks import Stored
from distavg.formats.dtypes import FLOATS, SIZES
from distavg.frameworks import adapters, kohya, peft
from distavg.options import Options
from distavg.planning import heads, rules, wrappers
from distavg.planning.adapters import layers
from distavg.planning.adapters.layers import Adapter, Layer
from distavg.planning.output_plan import Given
from distavg.planning.pairing import NamedSchema
from distavg.planning.rules import Rule
from distavg.planning.updates import Computed, Update


class Target(NamedTuple):
    """A tensor of the base."""

    section: str
    name: str


@dataclass
class Merge:
    found: dict[int, Adapter]  # By source.
    reference: int
    base: NamedSchema
    schema_of: list[int]  # For each source.
    options: Options
    notify: Callable[[str], None]

    @cached_property
    def schemas(self) -> list[int]:
        return sorted({self.schema_of[source] for source in self.found})

    def plan(self) -> dict[str, dict[str, Given]]:
        """By section and name, the base's tensors that change."""
        self._check_mergeable()
        names, given = _BaseNames(self.base.schema.sections), dict[Target, Given]()
        for by_source in layers.check_alike(self.found, self.reference).values():
            layer = next(iter(by_source.values()))
            factors = {source: each.factors for source, each in by_source.items()}
            rank = self.options["rank"] if layer.down else None
            update = Update(layer.name.module, factors, rank, self.options["factors"])
            for target in names.find(layer.name.module, "bias" if layer.name.is_bias else "weight", layer.up):
                if target in given:
                    raise self._ambiguous(target)
                stored = self._stored(target)
                given[target] = Given(
                    Computed(update, self._part(layer, target), stored.shape), in_base=stored
                )
        for target, by_schema in self._whole_tensors(names).items():
            given[target] = given.get(target, Given())._replace(
                in_inputs=tuple(map(by_schema.get, self.schemas)), in_base=self._stored(target)
            )
        if names.unmapped:
            raise self._unmapped(names)
        by_section: dict[str, dict[str, Given]] = {}
        for (section, name), change in (self._tied_to(given) | given).items():
            by_section.setdefault(section, {})[name] = change
        return by_section

    def _unmapped(self, names: "_BaseNames") -> MismatchError:
        if heads.is_tied(self.base.configs, default=True) and all(map(_is_of_a_head, names.unmapped)):
            why = "If it ties its head to its embedding, save it untied and give that, or merge with PEFT."
        else:
            why = (
                f"Its own have names such as {names.example!r}. Give the model that they were trained on, "
                "with any new head. If its library renames tensors as it saves them, write the adapter "
                "alone, and merge that with the library."
            )
        unmapped = listing(map(repr, names.unmapped), 8)
        return MismatchError(
            f"{self.base.path} has nothing that these tensors of the adapters belong to: {unmapped}. {why}"
        )

    def _stored(self, target: Target) -> Stored:
        stored = self.base.schema.sections[target.section][target.name]
        if stored.dtype not in FLOATS or SIZES[stored.dtype] == 1:
            raise self._quantized(f"{full_name(*target)!r} is {stored.dtype}")
        return stored

    def _check_mergeable(self) -> None:
        for adapter in self.found.values():
            if not adapter.has_scales:
                raise layers.unknown_scale(adapter, "so it cannot be merged")
            for config in adapter.settings.configs.values():
                if keys := list(filter(config.get, peft.UNMERGEABLE)):
                    raise InputError(f"{adapter.path} has {keys[0]}, so no merged model does what it does.")
        configs = (self.base.configs or {}).values()
        if any(isinstance(config, dict) and config.get("quantization_config") for config in configs):
            raise self._quantized("its config says so")
        for section, tensors in self.base.schema.sections.items():
            packed = (name for name in tensors if rules.rule_for(name, tensors) is Rule.REQUIRE)
            if name := next(iter(self.base.schema.packed[section]), None) or next(packed, None):
                raise self._quantized(f"see {full_name(section, name)!r}")

    def _quantized(self, why: str) -> InputError:
        return InputError(
            f"{self.base.path} is quantized ({why}), so no update can be added to it. "
            "Merge into the model from before quantization, and quantize the result."
        )

    def _ambiguous(self, target: Target) -> MismatchError:
        return MismatchError(
            f"Several layers of the adapters would go into {full_name(*target)!r} of {self.base.path}. "
            "Give one adapter to each checkpoint, and as the base the whole model or pipeline."
        )

    def _part(self, layer: Layer, target: Target) -> Literal["product", "transposed product"]:
        """An embedding and GPT-2's Conv1D have their inputs along the rows."""
        shape = self._stored(target).shape
        fits = bool(shape) and (shape[0], math.prod(shape[1:])) == layer.factors.shape
        fits_transposed = shape[::-1] == layer.factors.shape
        if layer.name.is_embedding:
            fits = False
        elif fits and fits_transposed:
            fits = not self._is_square_transposed(target)
        if not (fits or fits_transposed):
            raise MismatchError(
                f"The adapters update {layer.name.module!r} as a matrix of shape "
                f"{list(layer.factors.shape)}, but it has shape {list(shape)} in {self.base.path}. "
                "Were they trained on that model?"
            )
        return "product" if fits else "transposed product"

    def _is_square_transposed(self, target: Target) -> bool:
        """PEFT's config has one flag for all layers. The nearest layers' biases are better evidence."""
        for parent in _parents(target.name):
            if len(votes := self._orientations.get(Target(target.section, parent), ())) == 1:
                return True in votes
        return any(
            config.get("fan_in_fan_out") for config in self.found[self.reference].settings.configs.values()
        )

    @cached_property
    def _orientations(self) -> dict[Target, set[bool]]:
        """For each module, whether the oblong weights below it are transposed."""
        votes: dict[Target, set[bool]] = {}
        for section, tensors in self.base.schema.sections.items():
            for name, (_, shape, _) in tensors.items():
                bias = tensors.get(name.removesuffix("weight") + "bias")
                if bias and len(shape) == len(set(shape)) == 2 and bias.shape in (shape[:1], shape[1:]):
                    for parent in _parents(name):
                        votes.setdefault(Target(section, parent), set()).add(bias.shape == shape[1:])
        return votes

    def _whole_tensors(self, names: "_BaseNames") -> dict[Target, dict[int, Stored]]:
        """By schema. They replace the base's, so an input that lacks one counts with the base's."""
        found: dict[Target, dict[int, Stored]] = {}
        for schema, adapter in {self.schema_of[source]: each for source, each in self.found.items()}.items():
            for name, stored in adapter.whole.items():
                if rules.rule_for(name, adapter.whole) is not Rule.AVERAGE or peft.SPARE_COPY.search(name):
                    continue
                module, _, leaf = peft.WRAPPED_LAYER.sub("", name).rpartition(".")
                for target in names.find(module, leaf, name):
                    if found.setdefault(target, {}).setdefault(schema, stored) is not stored:
                        raise self._ambiguous(target)
                    if stored.shape != self._stored(target).shape:
                        raise MismatchError(
                            f"{adapter.path}: {name!r} has shape {list(stored.shape)}, but "
                            f"{list(self._stored(target).shape)} in {self.base.path}. If the model was "
                            "resized for training, save it so, and give that as the base."
                        )
        return found

    def _tied_to(self, given: Mapping[Target, Given]) -> dict[Target, Given]:
        """What is tied to a tensor changes with it, as when PEFT merges."""
        changed = {(target.section, change.in_base): change for target, change in given.items()}
        sections = self.base.schema.sections
        tied = {
            Target(section, name): changed[section, stored]
            for section, tensors in sections.items()
            for name, stored in tensors.items()
            if (section, stored) in changed and Target(section, name) not in given
        }
        omits_head = heads.is_tied(self.base.configs, default=True) and any(
            frameworks.EMBEDDING.fullmatch(name)
            and not any(map(frameworks.TIED_HEAD.fullmatch, sections[section]))
            for section, name in given
        )
        if tied or omits_head:
            self.notify(
                f"{self.base.path} ties another tensor, such as its head, to one that the adapters change. "
                "That changes too, unlike in the model with the adapter beside it."
            )
        return tied


def _is_of_a_head(name: str) -> bool:
    factor = adapters.parse(name)
    return bool(frameworks.TIED_HEAD.fullmatch(f"{factor.module}.weight" if factor else name))


def _parents(name: str) -> Iterator[str]:
    """The modules around a tensor's own, innermost first, without the model itself."""
    parts = name.split(".")
    return (".".join(parts[:count]) for count in range(len(parts) - 2, 0, -1))


class _BaseNames:
    """Finds an adapter's modules in the base. Dots and underscores are alike, as kohya has only those."""

    def __init__(self, sections: Mapping[str, Collection[str]]) -> None:
        self._sections = {section: _index(names) for section, names in sections.items()}
        self._main = main_section(sections)
        self.example = next(iter(sections[self._main or next(iter(sections))]))
        self.unmapped: list[str] = []

    def find(self, module: str, leaf: str, saved_as: str) -> list[Target]:
        """In a pipeline, in each variant of its component."""
        component, module = layers.plain_module(module)
        first, _, rest = module.partition(".")
        if component is None and self._of_component(first):
            component, module = first, rest
        sections = self._of_component(component) if component else []
        if not sections and self._main is not None and (component is None or len(self._sections) == 1):
            sections = [self._main]
        found = [
            Target(section, name)
            for section in sections
            if (name := _look_up(f"{module}.{leaf}".lstrip("."), *self._sections[section]))
        ]
        if not found and saved_as not in self.unmapped:
            self.unmapped.append(saved_as)
        return found

    def _of_component(self, component: str) -> list[str]:
        return [section for section in self._sections if section and section.partition(".")[0] == component]


def _flat(name: str) -> str:
    return name.replace(".", "_")


def _index(names: Collection[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """By their whole names, and by those without the first module. What is ambiguous is None."""
    whole: dict[str, Any] = {}
    inner: dict[str, Any] = {}
    for name, plain in wrappers.plain_names(names).items():
        for index, key in ((whole, _flat(plain)), (inner, _flat(plain.partition(".")[2]))):
            index[key] = None if key in index else name
    return whole, inner


def _look_up(name: str, whole: Mapping[str, str | None], inner: Mapping[str, str | None]) -> str | None:
    """One of the two may have an outer module that the other lacks, as a model with a head has."""
    shorter = [name.partition(".")[2], *(name.removeprefix(prefix) for prefix in kohya.INNER_PREFIXES)]
    tries = [(whole, name), (inner, name), *((whole, other) for other in shorter)]
    return next((found for index, key in tries if (found := index.get(_flat(key)))), None)
