"""How the quantization libraries name their weights and scales."""

from collections.abc import Collection

from distavg.frameworks.base import Framework, TensorNames


def _has_scale(name: str, names: Collection[str]) -> bool:
    layer = name[: name.rfind(".") + 1]
    scales = [name + suffix for suffix in ("_scale", "_scale_inv", "_scales", ".scale")]
    return any(scale in names for scale in (*scales, layer + "scale", layer + "scale_weight"))


FRAMEWORK = Framework(
    "quantization",
    packed=(".*(weight|weight_packed|qzeros|_blocks)",),
    scaled=(TensorNames(("",), _has_scale),),
)
