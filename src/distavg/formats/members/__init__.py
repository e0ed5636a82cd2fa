"""Checkpoints of several files: folders, Hugging Face's among them, and archives.

Some members hold a model each, as one file, as shards with an index, or as a DCP folder. The rest are copied
or left out. What reads and writes them is imported on first use, so that a job on plain files starts sooner.
"""

from distavg.formats import dcp
from distavg.formats.base import FolderFormat, Format
from distavg.formats.checkpoint import Checkpoint, Need
from distavg.formats.contents import Contents
from distavg.formats.layout import Layout, RecordText
from distavg.formats.members import archives, form, indexes
from distavg.formats.members.form import MembersForm, has_shards_for_an_index
from distavg.storage import File

__all__ = [
    "DCP",
    "DCP_FOLDER",
    "FOLDER",
    "HUGGING_FACE",
    "TAR",
    "ZIP",
    "MembersForm",
    "has_shards_for_an_index",
    "read_folder",
]


def read_folder(path: str, top: dict[str, File], need: Need, may_be_empty: bool = False) -> Checkpoint:
    from distavg.formats.members import reading

    return reading.read_folder(path, top, need, may_be_empty)


def _lay_out(path: str, contents: Contents, record: RecordText) -> Layout:
    from distavg.formats.members import writing

    return writing.lay_out(path, contents, record)


def _dcp_alone(path: str, contents: Contents, record: RecordText) -> Layout:
    from distavg.formats.dcp.writing import file_layouts

    return Layout(file_layouts(contents.tree, contents.form, contents))


ZIP, TAR = archives.ZIP, archives.TAR
DCP_FOLDER = FolderFormat(
    name=form.DCP_FOLDER,
    detect=lambda names: any(map(dcp.is_metadata, names)),
    read=read_folder,
    lay_out=_lay_out,
    has_components=False,
)
DCP = Format(name=dcp.NAME, lay_out=_dcp_alone)  # One section of such a folder, without its other files.
HUGGING_FACE = FolderFormat(
    name=form.HUGGING_FACE,
    detect=lambda names: any(map(form.is_entry_file, names)),
    read=read_folder,
    lay_out=_lay_out,
    shards=indexes.shards_among,
    has_components=True,
)
FOLDER = FolderFormat(
    name=form.FOLDER,
    detect=lambda names: False,  # Only its place in a run shows that it is a checkpoint.
    read=read_folder,
    lay_out=_lay_out,
    has_components=True,
)
