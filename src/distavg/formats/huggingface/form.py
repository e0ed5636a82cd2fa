"""The names in a Hugging Face folder, and what is kept of one in order to write another."""

import posixpath
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distavg import frameworks
from distavg.formats import safetensors, torch_save
from distavg.formats.checkpoint import Form
from distavg.storage import File

NAME = "Hugging Face folder"
WEIGHT_FORMATS = (torch_save.ZIP, torch_save.LEGACY, safetensors.FORMAT)
STANDARD_WEIGHTS = re.compile(
    f"({'|'.join(frameworks.MODEL_STEMS + frameworks.WEIGHT_STEMS)})"
    r"(\.([a-z_]+|[a-z]{2}\d\d?))?\.(safetensors|bin)(\.index(\.\w+)?\.json)?"
)
SHARD = re.compile(r".*-\d{5}-of-\d{5}(\.\w+)+")


class ShardIndex(NamedTuple):
    """The file that lists a component's shards."""

    name: str
    fields: dict[str, Any]
    shard_of: dict[str, str]  # For each tensor, its shard's name in the folder.


@dataclass(frozen=True)
class Component:
    """One model of a folder."""

    files: dict[str, Form]  # Its weight files, by their names in the folder.
    index: ShardIndex | None

    @property
    def folder(self) -> str:
        return posixpath.dirname(next(iter(self.files)))


@dataclass
class FolderForm(Form):
    """Each member is in one of these, under its name in the folder."""

    components: dict[str, Component] = field(default_factory=dict)
    side_files: dict[str, File] = field(default_factory=dict)
    optimizer_files: dict[str, File] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)  # With the reason, where the name does not show it.
    configs: dict[str, Any] = field(default_factory=dict)  # Those side files, parsed.
