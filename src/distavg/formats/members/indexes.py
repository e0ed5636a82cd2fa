"""The index of a model that is saved in shards."""

import contextlib
import posixpath

from distavg.errors import InputError
from distavg.formats.headers import parsing, read_json
from distavg.formats.members.form import INDEX, SHARD, WEIGHT_FILE, ShardIndex
from distavg.storage import File


def read(name: str, file: File) -> ShardIndex:
    fields, folder = read_json(file), posixpath.dirname(name)
    with parsing(file.path):
        shard_of = {tensor: posixpath.join(folder, shard) for tensor, shard in fields["weight_map"].items()}
    return ShardIndex(name, fields, shard_of)


def shards_among(files: dict[str, File]) -> set[str]:
    """The files of a folder that are shards. An index is read only if some are not named as such."""
    shards = set(filter(SHARD.fullmatch, files))
    if any(WEIGHT_FILE.fullmatch(name) for name in files.keys() - shards):
        for name in filter(INDEX.fullmatch, files):
            with contextlib.suppress(InputError):  # That is an error once the folder is chosen.
                shards.update(read(name, files[name]).shard_of.values())
    return shards
