"""An inert tree to real objects, through `torch.load(weights_only=True)`, so that nothing else is built."""

import argparse
import importlib
import io
import pathlib
import pickle
import re
import warnings
from typing import Any

import numpy as np
import torch

from distavg.buffers import aligned
from distavg.errors import InputError
from distavg.formats import torch_save
from distavg.formats.blocks import Tensor
from distavg.formats.contents import Contents, Slot
from distavg.formats.layout import Deferred
from distavg.formats.pickles import pickler
from distavg.formats.pickles.pickler import Place


def _also_allowed() -> list[Any]:
    """Namespaces, paths and NumPy values, under every name that some version pickles them by."""
    multiarray = importlib.import_module("numpy._core.multiarray")
    paths = (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath, pathlib.Path)
    return [
        argparse.Namespace,
        np.ndarray,
        np.dtype,
        *(type(np.dtype(code)) for code in "?bhilqBHILQefdFDSU"),
        *((kind, f"{module}.{kind.__name__}") for kind in paths for module in ("pathlib", "pathlib._local")),
        *(
            (getattr(multiarray, name), f"numpy.{core}.multiarray.{name}")
            for name in ("scalar", "_reconstruct")
            for core in ("core", "_core")
        ),
    ]


def _allocate(size: int) -> torch.Tensor:
    if size < 2 << 20:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(aligned(size), dtype=torch.uint8)  # Huge pages fill several times as fast.


def check_buildable(contents: Contents) -> None:
    """Refuse a tree that has an object which may not be built."""
    build_objects(contents.tree, contents)


def build_objects(tree: Any, contents: Contents) -> tuple[Any, dict[Slot, torch.Tensor]]:
    """The objects, and for each slot the bytes that its tensors are views of. Those are yet to be filled."""
    keys: dict[Slot, str] = {}

    def place(tensor: Tensor) -> Place:
        # Every storage is saved empty, with its key for a location. `map_location` swaps in the real one.
        key = keys.setdefault(slot := contents.slot(tensor), str(len(keys)))
        return Place(slot, key, 0, key)

    items = torch_save.assemble(pickler.dumps(tree, place), dict.fromkeys(keys.values(), b""))
    archive = b"".join(item.make() if isinstance(item, Deferred) else item for item in items)  # type: ignore[misc]
    memory = {key: _allocate(slot.size) for slot, key in keys.items()}

    def swap(_: Any, key: str) -> Any:
        return memory[key].untyped_storage()

    allowed = torch.serialization.get_safe_globals()  # Leaving the context forgets all that it was given.
    extra = [each for each in _also_allowed() if each not in allowed]
    try:
        with (
            torch.serialization.safe_globals(extra),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            value = torch.load(io.BytesIO(archive), swap, weights_only=True)
    except pickle.UnpicklingError as error:
        with torch.serialization.safe_globals(extra):
            names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(archive))
        what = ", ".join(sorted(names) or re.findall(r"but got <class '(\S+)'>", str(error))) or "an object"
        raise InputError(
            f"{contents.form.path} holds {what}, which is not rebuilt unless you allow it. "
            f"If you trust the file, call torch.serialization.add_safe_globals([{what}]) first. "
            'Or name a section, as in only="model", to get the weights alone.'
        ) from None
    return value, {slot: memory[key] for slot, key in keys.items()}
