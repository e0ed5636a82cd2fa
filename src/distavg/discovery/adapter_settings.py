"""What a checkpoint says of an adapter beside its tensors."""

import json
import posixpath
from typing import Any, NamedTuple

from distavg import storage
from distavg.discovery.sections import Section, is_masters
from distavg.errors import FormatError
from distavg.formats.checkpoint import Checkpoint
from distavg.formats.headers import read_json
from distavg.frameworks import adapters, diffusers, peft
from distavg.storage import paths


class AdapterSettings(NamedTuple):
    configs: dict[str, dict[str, Any]]  # In PEFT's terms, by what its tensors' names start with.
    config_file: str | None  # The member that has them. "": a file beside the checkpoint.
    is_alone: bool  # Whether the section is all that its file holds.


def read(checkpoint: Checkpoint, section: Section) -> AdapterSettings | None:
    """None, if the section is no adapter and holds none."""
    if is_masters(section.name):
        return None
    member, form = checkpoint.form.file_of(section.name)
    is_alone = any(section.container is tree for tree in checkpoint.trees.values())
    if peft.WEIGHT_FILE.fullmatch(paths.name(member or checkpoint.path)):
        name = posixpath.join(posixpath.dirname(member), peft.CONFIG) if member else ""
        config = checkpoint.configs.get(name) if member else _beside(checkpoint)
        if isinstance(config, dict):
            has_prefix = any(name.startswith(peft.PREFIX) for name in section.tensors)
            return AdapterSettings({peft.PREFIX if has_prefix else "": config}, name, is_alone)
    if not adapters.are_among(section.tensors):
        return None
    try:
        configs = diffusers.unpack_configs(json.loads((form.metadata or {}).get(diffusers.METADATA, "{}")))
    except (ValueError, AttributeError):
        raise FormatError(f"{form.path} is damaged: its {diffusers.METADATA} cannot be parsed.") from None
    return AdapterSettings(configs, None, is_alone)


def _beside(checkpoint: Checkpoint) -> Any:
    file = storage.look(paths.join(paths.parent(checkpoint.path), peft.CONFIG))
    if file is None:
        return None
    checkpoint.extents.add_file(file)
    return read_json(file)
