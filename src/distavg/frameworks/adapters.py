"""How the tensors of adapters are named, whichever library wrote them."""

import re
from collections.abc import Collection
from typing import NamedTuple

# The patterns are compiled when a name first asks for it.
_FACTOR = (
    r"(?:(?P<module>.*)[._])?lora(?P<kind>_embedding|_linear_layer)?[._](?P<side>[ABab]|down|up)"
    r"(?:\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?P<leaf>\.weight|\.bias)?"
)
_UP = {"A": "B", "a": "b", "down": "up"}
# Tensors of the kinds whose update is not one product: LoHa, LoKr, DoRA, Tucker cores, AdaLoRA, OFT, VeRA.
_OTHER_KIND = (
    r"(?:^|\.)(?:hada_[wt]\d|lokr_[wt]\d|dora_scale|lora_(?:mid|E|magnitude_vector)\b"
    r"|b?oft_(?:blocks|[Rrs])\b|vera_lambda)"
)
_HINTS = ("lora", "hada_", "lokr_", "oft_", "vera_", ".alpha")


class FactorName(NamedTuple):
    module: str
    adapter: str  # Its name, which only a live model's state dict has.
    convention: str  # All of the name that is neither. Files of one library have one.
    is_down: bool
    is_bias: bool
    is_embedding: bool


def parse(name: str) -> FactorName | None:
    if "lora" not in name or not (match := re.fullmatch(_FACTOR, name)):
        return None
    side, is_embedding = match["side"], match["kind"] == "_embedding"
    has_leaf = bool(match["leaf"]) or is_embedding
    return FactorName(
        module=match["module"] or "",
        adapter=match["adapter"] or "",
        convention=f"{name[match.start('side') - 1]}{_UP.get(side, side)}{'.weight' if has_leaf else ''}",
        is_down=side in _UP,
        is_bias=match["leaf"] == ".bias",
        is_embedding=is_embedding,
    )


def has_unit_scale(convention: str) -> bool:
    """Whether a file of such names that states no scale is loaded with 1, as diffusers' and kohya's are."""
    return convention in ("_B.weight", "_up.weight", ".up.weight")


def of_another_kind(names: Collection[str]) -> str | None:
    """A tensor that shows an adapter which is no LoRA."""
    if name := next(filter(re.compile(_OTHER_KIND).search, names), None):
        return name
    # LyCORIS gives each layer of any kind an alpha, and saves nothing but such layers.
    layers = {name.removesuffix(".alpha") for name in names if name.endswith(".alpha")}
    if layers and all(name.partition(".")[0] in layers for name in names):
        others = (
            name for name in names if not (name.endswith((".alpha", ".weight", ".bias")) or parse(name))
        )
        return next(others, None)
    return None


def are_among(names: Collection[str]) -> bool:
    """Whether any is an adapter's. It is quick for a model that has none."""
    text = "\n".join(names)
    return any(hint in text for hint in _HINTS) and (any(map(parse, names)) or bool(of_another_kind(names)))
