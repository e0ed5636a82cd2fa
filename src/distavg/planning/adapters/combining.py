"""One adapter whose update is the weighted sum of several adapters' updates."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from distavg.discovery.sections import Section, full_name
from distavg.errors import Advice, InputError, MismatchError, UsageError, listing
from distavg.formats import inert
from distavg.formats.blocks import Block, Shape, Stored, Tensor, row_major
from distavg.formats.checkpoint import Form
from distavg.frameworks import diffusers, kohya, peft
from distavg.options import values
from distavg.planning import wrappers
from distavg.planning.adapters import layers
from distavg.planning.adapters.layers import Adapter, Layer
from distavg.planning.matching import Globs
from distavg.planning.output_plan import Given
from distavg.planning.updates import Computed, Scale, Update
from distavg.selection.choices import Choice


@dataclass
class Combination:
    """It edits the reference's `section` and `form`, so that they state the new ranks."""

    found: dict[int, Adapter]  # By source.
    choice: Choice
    section: Section
    form: Form
    keeps_form: bool  # Whether the output has the reference's side files and metadata.
    is_for_a_model: bool  # Whether it must fit something that has the reference's shapes.
    given: dict[str, Given] = field(default_factory=dict)  # For each tensor of its layers.
    updates: list[Update] = field(default_factory=list)
    ranks: dict[str, int] = field(default_factory=dict)  # As written, by module.
    _least_rank: int = 0

    @property
    def _ours(self) -> Adapter:
        return self.found[self.choice.reference]

    @property
    def why_rank_is_kept(self) -> str | None:
        ours = self._ours
        if self.is_for_a_model:
            return "it must fit a model of that rank"
        if ours.is_inside:
            return "it lies inside a checkpoint of its model"
        has_lost_config = ours.settings.config_file is not None and not (
            ours.settings.config_file and self.keeps_form
        )
        return "it is written without a config" if has_lost_config or not ours.has_scales else None

    def plan(self) -> None:
        by_key, asked = layers.check_alike(self.found, self.choice.reference), self.choice.options["rank"]
        self._check_whole_tensors()
        own_rank = max((layer.factors.rank for layer in self._ours.layers.values()), default=0)
        if self.why_rank_is_kept and asked and asked > own_rank:
            lower = Advice.use(rank=own_rank)
            raise UsageError(
                f"The adapter keeps the reference's rank, since {self.why_rank_is_kept}. Pass {lower}.",
                advice=[lower],
            )
        configs, excludes = self._configs(), Globs(values(self.choice.options, "exclude"))
        self._least_rank = self._common_rank(by_key, configs)
        for key in sorted(by_key, key=lambda key: any(layer.name.is_bias for layer in by_key[key].values())):
            own = self._ours.layers.get(key)
            if own and any(excludes.match(self.section.name, name) for name in (own.down, own.up) if name):
                self.given |= dict.fromkeys(own.tensors, Given())
                self.ranks.setdefault(own.name.module, own.factors.rank)
            else:
                self._plan_layer(by_key[key], own, configs)
        if self.keeps_form and not self.why_rank_is_kept:
            self._restate(configs)

    def _common_rank(self, by_key: dict[str, dict[int, Layer]], configs: Mapping[str, Any]) -> int:
        """Where nothing states a scale, diffusers 0.36 is right only if all layers have one rank.

        So if that holds for each input, the output's layers are padded with zeros. Otherwise this is 0.
        """
        layers_of = [
            [each for each in adapter.layers.values() if each.down] for adapter in self.found.values()
        ]
        if configs or self.why_rank_is_kept or any(layer.alpha for layer in self._ours.layers.values()):
            return 0
        if any(len({layer.factors.rank for layer in own}) > 1 for own in layers_of):
            return 0
        widest = max(_exact_rank(by_source) for by_source in by_key.values())
        return min(widest, self.choice.options["rank"] or widest)

    def _check_whole_tensors(self) -> None:
        """Such a tensor replaces the base's, so its update is known only with the base."""
        ours, with_base = self._ours, "Pass --base MODEL, to write the model with the adapters merged in."
        floats = [name for name, stored in ours.whole.items() if stored.dtype.startswith(("float", "bfloat"))]
        if floats and not self.choice.keeps_equal:
            raise UsageError(
                f"{ours.path} has whole tensors ({listing(floats, 3)}), which coefficients that do not sum "
                f"to 1 would scale. {with_base}"
            )
        if ours.is_inside or self.choice.options["missing"] == "average" or self.choice.options["exclude"]:
            return  # Matching says what is wrong, if anything is.
        for theirs in self.found.values():
            for owner, other in ((ours, theirs), (theirs, ours)):
                if lacking := owner.whole.keys() - wrappers.pair_names(owner.whole, other.whole).keys():
                    raise MismatchError(
                        f"{other.path} lacks {listing(map(repr, sorted(lacking)), 3)}, which {owner.path} "
                        f"has as a whole. {with_base}"
                    )

    def _configs(self) -> dict[str, dict[str, Any]]:
        """Those by which the output's loader will scale."""
        own = self._ours.settings.configs
        if self.why_rank_is_kept or self._ours.settings.config_file:
            return own
        if not (own and self.keeps_form):
            return {}
        return {p: c for adapter in self.found.values() for p, c in adapter.settings.configs.items()} | own

    def _plan_layer(self, by_source: dict[int, Layer], own: Layer | None, configs: Mapping[str, Any]) -> None:
        layer = own or next(iter(by_source.values()))
        module, factors = layer.name.module, {source: each.factors for source, each in by_source.items()}
        name = full_name(self.section.name, module)
        own_rank = own.factors.rank if own else 0
        width = own_rank if self.why_rank_is_kept else _exact_rank(by_source)
        rank = min(width, self.choice.options["rank"] or width)
        update = Update(name, factors, rank if layer.down or not width else None)
        self.updates.append(update)
        if not width:
            return
        if layer.down:
            self.ranks[module] = width if self.why_rank_is_kept else max(rank, self._least_rank)
        if not own:
            layer = self._as_ours(layer, self.found[next(iter(by_source))].path)
        # The reference's alpha stays, so the factors of a plain mean go out as they came in.
        if alpha := layer.factors.scale.alpha:
            self.given[f"{module}.alpha"] = Given()
        scale = layers.scale_of(self._ours.path, layer.name, self.ranks[module], configs, alpha)
        if not scale.value:
            raise InputError(f"{self._ours.path} has an alpha of 0, so it has no update. Leave it out.")
        up = layer.factors.up
        if layer.down and (down := layer.factors.down):
            self._add(layer.down, down, update, "down", (self.ranks[module], *down.shape[1:]), scale)
            self._add(layer.up, up, update, "up", (up.shape[0], self.ranks[module], *up.shape[2:]), scale)
        else:
            self._add(layer.up, up, update, "product", up.shape, scale)

    def _as_ours(self, layer: Layer, path: str) -> Layer:
        """A layer that the reference lacks, named and scaled as its own of that component are."""
        own = [each for each in self._ours.layers.values() if each.down]
        component = layer.name.module.partition(".")[0]
        example = next((each for each in own if each.name.module.partition(".")[0] == component), own[0])
        if _library(layer) != _library(example):
            raise MismatchError(
                f"{path} has a layer that {self._ours.path} lacks, and names it in another library's way: "
                f"{layer.up!r}. Convert one of them, or merge with --base."
            )
        if alpha := example.factors.scale.alpha:
            self._holder[f"{layer.name.module}.alpha"] = Tensor(alpha)
        layer = layer._replace(factors=layer.factors._replace(scale=example.factors.scale))
        if layer.name.convention == example.name.convention or not (layer.down and example.down):
            return layer
        up, down = (
            name.replace(example.name.module, layer.name.module, 1) for name in (example.up, example.down)
        )
        return layer._replace(up=up, down=down)

    def _add(self, name: str, like: Stored, update: Update, part: Any, shape: Shape, scale: Scale) -> None:
        self.given[name] = Given(Computed(update, part, shape, scale, self.choice.reference))
        if not self.why_rank_is_kept:  # The block only gives the order of its elements.
            self._holder[name] = Tensor(
                Stored(like.dtype, shape, (Block(0, 0, None, shape, row_major(shape)),))
            )

    @property
    def _holder(self) -> dict[Any, Any]:
        holder = inert.as_dict(self.section.container)
        if holder is None or not self.section.values.keys() <= holder.keys():
            raise InputError(f"{self._ours.path} holds its adapter in no flat state dict. Save it as one.")
        return holder

    def _restate(self, configs: dict[str, dict[str, Any]]) -> None:
        known = {layer.name.module for layer in self._ours.layers.values()}
        restated = {}
        for prefix, config in configs.items():
            modules = [module for module in self.ranks if layers.config_of(module, configs) == prefix]
            ranks = {module.removeprefix(prefix): self.ranks[module] for module in modules}
            restated[prefix] = (
                peft.restated(config, ranks, not known.issuperset(modules)) if ranks else config
            )
        metadata = self.form.file_of(self.section.name)[1].metadata or {}
        if name := self._ours.settings.config_file:
            self.form.rewrite_config(name, *restated.values())
        elif restated:
            metadata[diffusers.METADATA] = json.dumps(
                diffusers.pack_configs(restated), indent=2, sort_keys=True
            )
        if kohya.RANK in metadata and self.ranks:
            metadata[kohya.RANK] = str(Counter(self.ranks.values()).most_common(1)[0][0])


def _exact_rank(by_source: dict[int, Layer]) -> int:
    shape = next(iter(by_source.values())).factors.shape
    return min(sum(layer.factors.rank for layer in by_source.values()), *shape)


def _library(layer: Layer) -> tuple[bool, ...]:
    """Whether its module is named as by kohya, by PEFT, or by old versions of diffusers."""
    module = layer.name.module
    return layer.name.convention == "_up.weight", module.startswith(peft.PREFIX), ".processor." in module
