"""A folder beside an output, with what a search or a watch needs in order to go on after a kill."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from distavg import storage
from distavg.errors import InputError, OutputError
from distavg.planning import record
from distavg.sinks import guard
from distavg.sinks.files import write_file
from distavg.storage import File, locks, paths, staging


@dataclass(frozen=True)
class WorkFolder:
    """One JSON file, `index`, shows that the folder is ours, and has the version of its format."""

    path: str
    index: str
    version: int

    @contextlib.contextmanager
    def held(self, output: str, inputs: list[File], wait_seconds: float = 0) -> Iterator[None]:
        guard.check_apart(self.path, inputs)
        self._check_is_ours()
        with locks.locked_folder(self.path, wait_seconds):
            if not paths.is_url(output):
                _keep_private(self.path, output)
            yield

    def _check_is_ours(self) -> None:
        found = storage.look(self.path)
        names = self.names() if found and found.is_folder else []
        has_others = self.index not in names and any(name[0] != "." for name in names)
        if found and (has_others or not found.is_folder):
            raise OutputError(
                f"{self.path} is in the way: it has no {self.index} of distavg's. "
                "Move it away, or choose another -o."
            )

    def names(self) -> list[str]:
        return list(storage.children(self.path)) if storage.look(self.path) else []

    def read(self) -> dict[str, Any] | None:
        file = storage.look(paths.join(self.path, self.index))
        if file is None:
            return None
        fields = record.parse(storage.read_text(file)) or {}
        if fields.get("version", self.version) != self.version:
            raise InputError(f"{file.path} is from a newer distavg. Upgrade.")
        if fields.pop("digest", None) != record.digest(fields):
            raise InputError(f"{file.path} is damaged or was edited. To start anew, remove {self.path}.")
        return fields

    def write(self, fields: dict[str, Any]) -> None:
        """In one step, and onto the storage."""
        fields = {"version": self.version, **fields}
        text = json.dumps(fields | {"digest": record.digest(fields)})
        write_file(paths.join(self.path, self.index), text.encode())

    def remove(self, name: str) -> None:
        with contextlib.suppress(OutputError):  # It is of no further use, and does no harm.
            storage.remove(paths.join(self.path, name))

    def remove_drafts(self) -> None:
        """Those that a killed run has left. They may have names that are never written again."""
        for name in self.names():
            if paths.is_draft(name) and not paths.is_url(self.path):
                staging.discard(paths.join(self.path, name))
            elif paths.is_draft(name):
                self.remove(name)


def _keep_private(folder: str, output: str) -> None:
    """The folder holds the output's weights, so whoever may not read that may not enter it."""
    with contextlib.suppress(OSError):
        readers = os.stat(output).st_mode
        shut_out = (0 if readers & 0o040 else 0o070) | (0 if readers & 0o004 else 0o007)
        os.chmod(folder, os.stat(folder).st_mode & ~shut_out)
