"""Where the bytes of a `zip://` or `tar://` member lie in its archive.

Read there, they need no lock, and no read has to begin at the member's start.
"""

import posixpath
import struct
import zipfile

from fsspec.utils import infer_compression

from distavg.storage import paths
from distavg.storage.base import Reader
from distavg.storage.connections import Connection, scheme_of

_ZIP_HEADER = struct.Struct("<26x2H")  # It ends in the sizes of the name and of the extra field.


def start_of(url: str, connection: Connection, archive: Reader) -> int | None:
    """None, unless the member is stored as it is and in one piece."""
    filesystem, name, _ = connection
    if scheme_of(filesystem) == "zip":
        info = filesystem.zip.NameToInfo.get(name)
        if info is None or info.compress_type != zipfile.ZIP_STORED or info.flag_bits & 1:
            return None
        sizes = _ZIP_HEADER.unpack(archive.read(info.header_offset, _ZIP_HEADER.size))
        return int(info.header_offset + _ZIP_HEADER.size + sum(sizes))
    if scheme_of(filesystem) == "tar" and not infer_compression(paths.name(paths.container(url))):
        members = {posixpath.normpath(member.name): member for member in filesystem.tar.getmembers()}
        member = members.get(posixpath.normpath(name))
        return member.offset_data if member and member.isreg() and not member.issparse() else None
    return None
