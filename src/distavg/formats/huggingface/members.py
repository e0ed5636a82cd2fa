"""The files that belong to a Hugging Face folder. Links to folders are followed for weights alone."""

import posixpath
from collections.abc import Collection

from distavg import frameworks, storage
from distavg.errors import InputError
from distavg.formats.huggingface.form import STANDARD_WEIGHTS
from distavg.frameworks import conventions
from distavg.storage import File, paths

CONFIGS = ("config.json", *frameworks.ADAPTER_CONFIGS)
_DEPTH = 2


class Members:
    """By name in the folder. What lies behind a link to a folder may be anything, and is kept apart."""

    def __init__(self, top: dict[str, File]) -> None:
        self.files: dict[str, File] = {}
        self.linked: dict[str, File] = {}
        self._links: list[str] = []
        self._add(top, "", _DEPTH)

    def _add(self, children: dict[str, File], prefix: str, depth: int) -> None:
        for name in paths.in_natural_order(children):
            file = children[name]
            if name.startswith(".") or file.is_stream:
                continue
            if not file.is_folder:
                self.files[prefix + name] = file
            elif not depth or conventions.is_step_folder(name) or frameworks.SKIPPED_FOLDER.fullmatch(name):
                continue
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
        has_model = any(map(STANDARD_WEIGHTS.fullmatch, inside))
        for name in paths.in_natural_order(inside):
            file = inside[name]
            if has_model and (name in CONFIGS or STANDARD_WEIGHTS.fullmatch(name)):
                self.files[f"{link}/{name}"] = file
            else:
                self.linked[f"{link}/{name}"] = file
        self._links.append(link)

    def not_followed(self, weight_files: Collection[str]) -> list[str]:
        """What was left behind the links, for a notice."""
        followed = {posixpath.dirname(name) for name in weight_files}
        files = [
            name for name in self.linked if name not in weight_files and posixpath.dirname(name) in followed
        ]
        links = [link for link in self._links if link not in followed]
        return [
            *(f"{name} (in a linked folder)" for name in files),
            *(f"{link} (a link to a folder)" for link in links),
        ]
