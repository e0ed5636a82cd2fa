"""The names of members, and what is kept of a folder or an archive in order to write another."""

import posixpath
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from distavg import frameworks
from distavg.errors import listing
from distavg.formats import dcp, safetensors, torch_save
from distavg.formats.checkpoint import Form
from distavg.report import EntrySummary
from distavg.storage import File

if TYPE_CHECKING:
    from distavg.formats.sharded.joined import Joined

HUGGING_FACE, DCP_FOLDER, FOLDER = "Hugging Face folder", "DCP folder", "folder"
WEIGHT_FORMATS = (torch_save.ZIP, torch_save.LEGACY, safetensors.FORMAT)
_SUFFIXES = {re.escape(suffix) for known in WEIGHT_FORMATS for suffix in known.suffixes}
WEIGHT_FILE = re.compile(rf"(.+?)({'|'.join(_SUFFIXES)})")
INDEX = re.compile(r"(.+)\.(safetensors|bin)\.index(\.[\w-]+)?\.json")
SHARD = re.compile(r".*-\d{3,}-of-\d{3,}(\.[\w-]+)+")  # By their usual names. An index may give any.
_STANDARD_WEIGHTS = re.compile(
    rf"({'|'.join(frameworks.MODEL_STEMS + frameworks.WEIGHT_STEMS)})(\.[a-z][\w-]*)?\.(safetensors|bin)"
)


def is_entry_file(name: str) -> bool:
    """Whether a Hugging Face loader, given the folder, would look for a file of this name."""
    return bool(_STANDARD_WEIGHTS.fullmatch(name) or INDEX.fullmatch(name))


def has_shards_for_an_index(names: Collection[str]) -> bool:
    return any(is_entry_file(re.sub(r"-\d+-of-\d+", "", name)) for name in filter(SHARD.fullmatch, names))


class ShardIndex(NamedTuple):
    """The file that lists a component's shards."""

    name: str
    fields: dict[str, Any]
    shard_of: dict[str, str]  # For each tensor, its shard's name in the folder.


@dataclass(frozen=True)
class Component:
    """One model of a checkpoint."""

    files: dict[str, Form]  # Its weight files, or its DCP folder, by their names in the checkpoint.
    index: ShardIndex | None = None
    joined: "Joined | None" = None  # If it was joined from shards. `files` has any whole copy beside them.
    copy: dict[str, Any] | None = None  # The tensors of that copy, by name.
    new_folder: str = ""  # Without `files`: where a whole model goes.

    @property
    def folder(self) -> str:
        if not self.files:
            return self.new_folder
        return posixpath.dirname(self.index.name if self.index else next(iter(self.files)))

    def members(self, names: Collection[str]) -> list[str]:
        """Those of the checkpoint's members that it is made of."""
        own = {
            *self.files,
            *(self.joined.files if self.joined else ()),
            *([self.index.name] if self.index else ()),
        }
        return [
            name
            for name in names
            if name in own or (posixpath.dirname(name) in own and dcp.is_own_file(name))
        ]

    @property
    def is_hugging_face(self) -> bool:
        return bool(self.index) or any(is_entry_file(posixpath.basename(name)) for name in self.files)


@dataclass
class MembersForm(Form):
    """Each member is in one of these, under its name in the checkpoint."""

    components: dict[str, Component] = field(default_factory=dict)
    side_files: dict[str, File] = field(default_factory=dict)
    optimizer_files: dict[str, File] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # With the reason.
    skipped: dict[str, str] = field(default_factory=dict)  # The same, for what nobody would miss.
    configs: dict[str, Any] = field(default_factory=dict)  # Those side files, parsed.
    rewritten: dict[str, Any] = field(default_factory=dict)  # Those of them that planning has changed.
    needs_every_member: bool = False  # Whether its loader refuses it without, optimizers included.

    def component_of(self, section: str) -> Component:
        names = [name for name in self.components if name in ("", section) or section.startswith(name + ".")]
        return self.components[max(names, key=len)]

    def file_of(self, section: str) -> tuple[str, Form]:
        return next(iter(self.component_of(section).files.items()), ("", self))

    def config(self, name: str) -> Any:
        return self.configs.get(name)

    def rewrite_config(self, name: str, config: Any) -> None:
        self.rewritten[name] = config

    def of_section(self, section: str) -> Form:
        """A Hugging Face model takes its config along. Any other is one file."""
        component = self.component_of(section)
        is_folder = component.is_hugging_face and self.format in (HUGGING_FACE, DCP_FOLDER, FOLDER)
        return (
            self
            if is_folder or component.index or not component.files
            else next(iter(component.files.values()))
        )

    def account_for(self, copied: dict[str, File], left_out: dict[str, str]) -> list[EntrySummary]:
        """What happens to each member that holds no model."""
        reasons = dict.fromkeys(self.side_files, "") | dict.fromkeys(self.optimizer_files, "for resuming")
        return [EntrySummary(name, "copied", 0, file.size) for name, file in copied.items()] + [
            EntrySummary(name, "left out", 0, 0, reason)
            for name, reason in (reasons | self.skipped | left_out).items()
            if name not in copied
        ]

    def why_not_joined(self) -> str | None:
        files = [
            name for component in self.components.values() if not component.joined for name in component.files
        ]
        shards = [name for name in files if frameworks.PIECE_FILE.search(name)]
        if len(shards) < 2:
            return None
        converters = (
            text for pattern, text in frameworks.CONVERTERS.items() if re.search(pattern, shards[0])
        )
        tool = next(converters, "the tool of the framework that wrote them")
        return (
            f"{self.path} has shards ({listing(shards, 2)}) that do not say how they fit together. "
            f"Average them into a folder, and join that with {tool}."
        )

    @property
    def has_optimizer_files(self) -> bool:
        has_shards = any(component.joined for component in self.components.values())
        return bool(self.optimizer_files) or has_shards or self.format == HUGGING_FACE
