"""Bytes in and out, for local paths and fsspec URLs alike."""

from distavg.storage import manifest, paths
from distavg.storage.base import Buffer, Distance, Draft, File, Reader
from distavg.storage.depth import each
from distavg.storage.drafts import check_writable, draft
from distavg.storage.files import (
    check_unchanged,
    children,
    chunks,
    decode,
    distance,
    glob,
    has_gaps,
    is_link,
    look,
    member_of,
    read_bytes,
    read_text,
    reader,
    remove,
    sample_digest,
    stat,
)
from distavg.storage.identities import identity, lineage

__all__ = [
    "Buffer",
    "Distance",
    "Draft",
    "File",
    "Reader",
    "check_unchanged",
    "check_writable",
    "children",
    "chunks",
    "decode",
    "distance",
    "draft",
    "each",
    "glob",
    "has_gaps",
    "identity",
    "is_link",
    "lineage",
    "look",
    "manifest",
    "member_of",
    "paths",
    "read_bytes",
    "read_text",
    "reader",
    "remove",
    "sample_digest",
    "stat",
]
