"""Keyword-spotting models to Kaldi's text form and back. The model itself knows that form."""

import io
from typing import Any, Protocol

import torch

from distavg import storage
from distavg.options import PathLike
from distavg.sinks.files import write_file
from distavg.storage import File, paths
from distavg.workflows.in_memory import load_into


class KaldiModel(Protocol):
    """A `torch.nn.Module` with these two methods."""

    def to_kaldi_net(self) -> str: ...

    def to_pytorch_net(self, path: str, /) -> Any: ...


def convert_to_kaldi(model: KaldiModel, network_file: PathLike, model_dir: PathLike) -> str:
    """Load the checkpoint into `model`, keep a copy as origin.torch.pt, and write convert.kaldi.txt."""
    assert isinstance(model, torch.nn.Module)
    origin = storage.stat(paths.clean(network_file))
    load_into(model, [origin.path], {})
    text = model.to_kaldi_net()
    _write(model_dir, "origin.torch.pt", origin, origin)
    return _write(model_dir, "convert.kaldi.txt", text.encode(), origin)


def convert_to_pytorch(model: KaldiModel, network_file: PathLike, model_dir: PathLike) -> str:
    """Read Kaldi text into `model`, keep a copy as origin.kaldi.txt, and write convert.torch.pt.

    convert.kaldi.txt is written again from the loaded model, to compare with the original.
    """
    assert isinstance(model, torch.nn.Module)
    origin = storage.stat(paths.clean(network_file))
    model.to_pytorch_net(origin.path)
    text, saved = model.to_kaldi_net(), io.BytesIO()
    torch.save(model.state_dict(), saved)
    _write(model_dir, "origin.kaldi.txt", origin, origin)
    path = _write(model_dir, "convert.torch.pt", saved.getvalue(), origin)
    _write(model_dir, "convert.kaldi.txt", text.encode(), origin)
    return path


def _write(folder: PathLike, name: str, content: bytes | File, origin: File) -> str:
    path = paths.join(paths.clean(folder), name)
    if content is not origin or storage.identity(path) != storage.identity(origin.path):
        write_file(path, content)
    return path
