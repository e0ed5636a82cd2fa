"""List each folder once."""

from distavg import storage
from distavg.storage import File, paths


class Listings:
    def __init__(self) -> None:
        self._children: dict[str, dict[str, File]] = {}

    def children(self, folder: str) -> dict[str, File]:
        if folder not in self._children:
            self._children[folder] = storage.children(folder)
        return self._children[folder]

    def look(self, folder: str, name: str) -> File | None:
        """It asks the storage only if the folder has not been listed."""
        listed = self._children.get(folder)
        return storage.look(paths.join(folder, name)) if listed is None or "/" in name else listed.get(name)

    def seen(self, under: str) -> list[str]:
        """The folders in a folder, at any depth, that have been listed."""
        start = paths.flat(under).rstrip("/") + "/"
        return [folder for folder in self._children if (paths.flat(folder) + "/").startswith(start)]
