"""The LoRA layers of a section, each with its factors and its scale."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from distavg.discovery.adapter_settings import AdapterSettings
from distavg.errors import Advice, InputError, MismatchError, listing
from distavg.formats.blocks import Stored
from distavg.formats.dtypes import FLOATS, SIZES
from distavg.frameworks import adapters, diffusers, kohya, peft
from distavg.frameworks.adapters import FactorName
from distavg.planning import wrappers
from distavg.planning.configs import differing
from distavg.planning.updates import Factors, Scale


class NotOneProduct(InputError):
    problem: str  # Without the way out.


class Layer(NamedTuple):
    """The factors of one module's weight, or the bias that goes with them."""

    name: FactorName  # Of its up factor.
    up: str
    down: str | None
    alpha: str | None
    factors: Factors

    @property
    def tensors(self) -> list[str]:
        return [name for name in (self.down, self.up, self.alpha) if name]


class Adapter(NamedTuple):
    path: str
    settings: AdapterSettings
    layers: dict[str, Layer]  # By a key that is the same under every library's names.
    whole: dict[str, Stored]  # The section's other tensors.
    has_scales: bool  # Whether it says what they are. If not, each is 1 here.
    is_inside: bool  # Whether it lies in a training checkpoint or among its model's weights.


def read(path: str, tensors: Mapping[str, Stored], settings: AdapterSettings) -> Adapter:
    """Any kind but a LoRA is refused."""
    kinds = (peft.other_kind(config) for config in settings.configs.values())
    if why := next(filter(None, kinds), None):
        raise _not_one_product(path, f"its {why}")
    if name := adapters.of_another_kind(tensors):
        raise _not_one_product(path, f"it has {name!r}")
    names = {parsed: name for name in tensors if (parsed := adapters.parse(name))}
    layers = {}
    for parsed, name in names.items():
        down = names.get(parsed._replace(is_down=True, is_bias=False))
        up = names.get(parsed._replace(is_down=False, is_bias=False))
        if not (up and down and _fit(tensors[up], tensors[down])) or (parsed.is_bias and parsed.is_down):
            raise _not_one_product(path, f"{name!r} has no other factor that fits it")
        if not parsed.is_down:
            alpha = f"{parsed.module}.alpha"
            has_alpha = alpha in tensors and math.prod(tensors[alpha].shape) == 1
            scale = scale_of(
                path, parsed, tensors[down].shape[0], settings.configs, tensors[alpha] if has_alpha else None
            )
            factors = Factors(tensors[name], None if parsed.is_bias else tensors[down], scale)
            layers[_key(parsed)] = Layer(
                parsed, name, None if parsed.is_bias else down, alpha if has_alpha else None, factors
            )
    if not layers:
        raise _not_one_product(path, "it has no factors that distavg knows")
    own = {name for layer in layers.values() for name in layer.tensors}
    whole = {name: stored for name, stored in tensors.items() if name not in own}
    plain = {peft.WRAPPED_LAYER.sub("", name) for name in whole}
    is_inside = not settings.is_alone or (
        not settings.configs
        and any(f"{layer.name.module}.weight".lstrip(".") in plain for layer in layers.values())
    )
    has_scales = bool(settings.configs) or all(
        layer.alpha or (not is_inside and _has_unit_scale(layer.name)) for layer in layers.values()
    )
    return Adapter(path, settings, layers, whole, has_scales, is_inside)


def _fit(up: Stored, down: Stored) -> bool:
    """A convolution's kernel lies in its down factor."""
    are_floats = all(factor.dtype in FLOATS and SIZES[factor.dtype] > 1 for factor in (up, down))
    are_matrices = min(len(up.shape), len(down.shape)) >= 2 and 0 not in (*up.shape, *down.shape)
    return are_floats and are_matrices and up.shape[1] == down.shape[0] == math.prod(up.shape[1:])


def _has_unit_scale(name: FactorName) -> bool:
    return adapters.has_unit_scale(name.convention) and not (name.adapter or peft.PREFIX in name.module + ".")


def config_of(module: str, configs: Mapping[str, Any]) -> str | None:
    """The prefix of the config that a module is under."""
    return max((prefix for prefix in configs if module.startswith(prefix)), key=len, default=None)


def scale_of(
    path: str, name: FactorName, rank: int, configs: Mapping[str, Any], alpha: Stored | None
) -> Scale:
    if (prefix := config_of(name.module, configs)) is None:
        return Scale(alpha=alpha, rank=rank)
    try:
        value = peft.scale(configs[prefix], name.module.removeprefix(prefix), rank)
    except (TypeError, ValueError, AttributeError, re.error) as error:
        raise InputError(f"{path}: the alphas in its config cannot be read: {error}.") from None
    if not math.isfinite(value):
        raise InputError(f"{path}: its config gives {name.module!r} an alpha that is not finite.")
    return Scale(value)


def plain_module(module: str) -> tuple[str | None, str]:
    """The component of a pipeline, if kohya's prefix gives one, and the name without what libraries add."""
    for prefix, component in kohya.COMPONENTS.items():
        if module.startswith(prefix):
            return component, module.removeprefix(prefix)
    module = wrappers.without_wrappers(module + ".").replace(peft.PREFIX, "", 1)[:-1]
    return None, diffusers.without_processor(module)


def _key(name: FactorName) -> str:
    parts = (*plain_module(name.module), name.adapter, "bias" if name.is_bias else None)
    return "_".join(filter(None, parts)).replace(".", "_")


def check_alike(found: Mapping[int, Adapter], reference: int) -> dict[str, dict[int, Layer]]:
    """Refuse adapters whose updates cannot be added. Returns each layer, by source, the reference's first."""
    ours = found[reference]
    layers: dict[str, dict[int, Layer]] = {key: {} for key in ours.layers}
    for source, adapter in found.items():
        if adapter.has_scales != ours.has_scales:
            raise unknown_scale(ours if adapter.has_scales else adapter, "and the other inputs' is known")
        _check_settings(adapter, ours)
        for key, layer in adapter.layers.items():
            others = layers.setdefault(key, {})
            first_source, first = next(iter(others.items()), (source, layer))
            if layer.factors.shape != first.factors.shape:
                raise MismatchError(
                    f"{adapter.path}: {layer.name.module!r} updates a matrix of shape "
                    f"{list(layer.factors.shape)}, but one of {list(first.factors.shape)} in "
                    f"{found[first_source].path}. Are they adapters of one model?"
                )
            if not adapter.has_scales and layer.factors.rank != first.factors.rank:
                raise unknown_scale(adapter, f"and its rank differs from that of {found[first_source].path}")
            others[source] = layer
    return layers


def _check_settings(theirs: Adapter, ours: Adapter) -> None:
    for prefix, config in theirs.settings.configs.items():
        own = ours.settings.configs.get(prefix, config)
        if keys := differing(peft.MUST_AGREE, own, config):
            raise MismatchError(
                f"The adapters {theirs.path} and {ours.path} differ in {listing(keys)}, so no one adapter "
                "does what both do. Remove one of the two."
            )


def unknown_scale(adapter: Adapter, why: str) -> InputError:
    return InputError(
        f"{adapter.path} does not say by how much its LoRA is scaled, {why}. Save the adapter with its "
        "config, as PEFT's save_pretrained does, and give that folder."
    )


def _not_one_product(path: str, why: str) -> InputError:
    factors = Advice.use(factors=True)
    problem = f"{path} is an adapter whose update is not one product: {why}."
    error = NotOneProduct(
        f"{problem} For checkpoints of one run, pass {factors} to average each tensor by itself. "
        "Otherwise merge each into its model first.",
        advice=[factors],
    )
    error.problem = problem
    return error
