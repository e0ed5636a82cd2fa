"""Checkpoints of several files: folders, Hugging Face's among them, and archives.

Some members hold a model each, as one file, as shards with an index, or as a DCP folder. The rest are copied
or left out.
"""

from distavg.formats import dcp
from distavg.formats.base import FolderFormat, Format
from distavg.formats.contents import Contents
from distavg.formats.layout import Layout, RecordText
from distavg.formats.members import archives, form, indexes, writing
from distavg.formats.members.form import MembersForm
from distavg.formats.members.reading import read_folder
from distavg.formats.members.writing import account_for

__all__ = [
    "DCP",
    "DCP_FOLDER",
    "FOLDER",
    "HUGGING_FACE",
    "TAR",
    "ZIP",
    "MembersForm",
    "account_for",
    "read_folder",
]


def _dcp_alone(path: str, contents: Contents, record: RecordText) -> Layout:
    return Layout(dcp.file_layouts(contents.tree, contents.form, contents))


ZIP, TAR = archives.ZIP, archives.TAR
DCP_FOLDER = FolderFormat(
    name=form.DCP_FOLDER,
    detect=lambda names: any(map(dcp.is_metadata, names)),
    read=read_folder,
    lay_out=writing.lay_out,
    has_components=False,
)
DCP = Format(name=dcp.NAME, lay_out=_dcp_alone)  # One section of such a folder, without its other files.
HUGGING_FACE = FolderFormat(
    name=form.HUGGING_FACE,
    detect=lambda names: any(map(form.is_entry_file, names)),
    read=read_folder,
    lay_out=writing.lay_out,
    shards=indexes.shards_among,
    has_components=True,
)
FOLDER = FolderFormat(
    name=form.FOLDER,
    detect=lambda names: False,  # Only its place in a run shows that it is a checkpoint.
    read=read_folder,
    lay_out=writing.lay_out,
    has_components=True,
)
