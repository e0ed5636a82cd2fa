"""The files that belong to a checkpoint's folder. Links to folders are followed for weights alone."""

import posixpath
from collections.abc import Collection

from distavg import frameworks, storage
from distavg.errors import InputError
from distavg.formats import dcp
from distavg.formats.members.form import is_entry_file
from distavg.storage import File, paths

CONFIGS = ("config.json", *frameworks.ADAPTER_CONFIGS)
_DEPTH = 4


class Members:
    """By name in the folder. What lies behind a link to a folder may be anything, and is kept apart."""

    def __init__(self, top: dict[str, File]) -> None:
        self.files: dict[str, File] = {}
        self.linked: dict[str, File] = {}
        self.skipped: dict[str, str] = {}  # With the reason.
        self._links: list[str] = []
        self._too_deep: list[str] = []
        self._add(top, "", _DEPTH)

    def _add(self, children: dict[str, File], prefix: str, depth: int) -> None:
        for name in paths.in_natural_order(children):
            file = children[name]
            if name.startswith(".") and name != dcp.METADATA:
                self.skipped[prefix + name] = "hidden"
            elif file.is_stream:
                self.skipped[prefix + name] = "a device or a pipe"
            elif not file.is_folder:
                self.files[prefix + name] = file
            elif frameworks.LOG_FOLDER.fullmatch(name):
                self.skipped[prefix + name] = "logs"
            elif not depth:
                self._too_deep.append(prefix + name)
            elif storage.is_link(file.path):
                self._add_linked(prefix + name, file)
            else:
                self._add(storage.children(file.path), f"{prefix}{name}/", depth - 1)

    def _add_linked(self, link: str, folder: File) -> None:
        """A model there is a component, with its config. Shards there count if an index lists them."""
        try:
            inside = {
                name: file for name, file in storage.children(folder.path).items() if not file.is_folder
            }
        except InputError:
            inside = {}
        has_model = any(map(is_entry_file, inside))
        for name in paths.in_natural_order(inside):
            file = inside[name]
            is_dcp = any(map(dcp.is_metadata, inside)) and dcp.is_own_file(name)
            if is_dcp or (has_model and (name in CONFIGS or is_entry_file(name))):
                self.files[f"{link}/{name}"] = file
            else:
                self.linked[f"{link}/{name}"] = file
        self._links.append(link)

    def not_followed(self, weight_files: Collection[str]) -> dict[str, str]:
        """What was left behind the links and far down, with the reason."""
        followed = {*weight_files, *map(posixpath.dirname, weight_files)}
        files = [
            name for name in self.linked if name not in weight_files and posixpath.dirname(name) in followed
        ]
        links = [link for link in self._links if link not in followed]
        return (
            dict.fromkeys(files, "in a linked folder")
            | dict.fromkeys(links, "a link to a folder")
            | dict.fromkeys(self._too_deep, "nested too deep")
        )
