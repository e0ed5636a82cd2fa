"""Is a checkpoint of a live run whole, or is it still being written?"""

import posixpath
import re
import time
from collections.abc import Collection
from dataclasses import dataclass

from distavg import storage
from distavg.discovery.alike import grouped
from distavg.discovery.candidates import Candidate
from distavg.discovery.catalog import Catalog
from distavg.discovery.listings import Listings
from distavg.errors import InputError, listing
from distavg.formats import registry
from distavg.storage import File

_DEPTH = 3


@dataclass(frozen=True)
class Readiness:
    """`patience`: the seconds without a write after which a writer counts as finished, or as dead."""

    catalog: Catalog
    patience: float

    def why_unfinished(self, checkpoint: Candidate, expected: Collection[str] = ()) -> str | None:
        """`expected` are the kinds of members that it is to have."""
        try:
            files = self.catalog.index(checkpoint.file).extents.files
            if not self.is_recent(checkpoint.file):
                return None
            lacking = set(expected) - self.kinds_of_members(checkpoint.file)
        except InputError as error:
            return str(error)
        if lacking:
            return f"It lacks {listing(sorted(lacking))}, which the earlier ones have."
        if not expected and self._has_shards_alone(checkpoint.file):
            return "It has shards, but not yet their index."
        if gaps := [file.path for file in files if storage.has_gaps(file.on_storage)]:
            return f"{gaps[0]} has its full size, but not yet all its bytes."
        return next(iter(checkpoint.info.notices), None)

    def _has_shards_alone(self, checkpoint: File) -> bool:
        """For the first of a run, whose members nothing else tells."""
        members = _members(checkpoint, self.catalog.listings)
        folders = grouped(members, posixpath.dirname).values()
        listed = ({posixpath.basename(name): members[name] for name in names} for names in folders)
        return any(registry.lacks_index(files) for files in listed)

    def is_recent(self, checkpoint: File) -> bool:
        written = max(
            file.mtime for file in (checkpoint, *_members(checkpoint, self.catalog.listings).values())
        )
        return time.time() - written < self.patience

    def kinds_of_members(self, checkpoint: File) -> set[str]:
        """Their names without numbers, since those may be steps."""
        return {re.sub(r"\d+", "#", name) for name in _members(checkpoint, self.catalog.listings)}

    def versions(self, checkpoint: File) -> list[tuple[str, int, str]]:
        """It changes whenever any of it is written."""
        return versions_of(checkpoint, self.catalog.listings)

    def is_there(self, checkpoint: File) -> bool:
        return storage.look(checkpoint.path) is not None

    def has_changed(self, checkpoint: File) -> bool:
        """Since it was found. One that has been deleted has."""
        now = storage.look(checkpoint.path)
        return now is None or versions_of(now, Listings()) != self.versions(checkpoint)


def versions_of(checkpoint: File, listings: Listings) -> list[tuple[str, int, str]]:
    members = _members(checkpoint, listings) if checkpoint.is_folder else {"": checkpoint}
    return sorted((name, file.size, file.version) for name, file in members.items())


def _members(checkpoint: File, listings: Listings, depth: int = _DEPTH) -> dict[str, File]:
    """The files in a folder, by their paths in it. One that has been deleted has none."""
    try:
        children = listings.children(checkpoint.path) if checkpoint.is_folder else {}
    except InputError:
        return {}
    found = {}
    for name, child in children.items():
        if name[0] == ".":
            continue
        if not child.is_folder:
            found[name] = child
        elif depth and not storage.is_link(child.path):
            found |= {f"{name}/{inner}": file for inner, file in _members(child, listings, depth - 1).items()}
    return found
