"""Checkpoints of several files: folders, Hugging Face's among them, and archives.

Some members hold a model each, as one file, as shards with an index, or as a DCP folder. The rest are copied
or left out.
"""

from distavg.formats.base import FolderFormat
from distavg.formats.members import archives, form, indexes, reading, writing
from distavg.formats.members.form import MembersForm
from distavg.formats.members.writing import account_for

__all__ = ["FOLDER", "HUGGING_FACE", "TAR", "ZIP", "MembersForm", "account_for"]

ZIP, TAR = archives.ZIP, archives.TAR
HUGGING_FACE = FolderFormat(
    name=form.HUGGING_FACE,
    detect=lambda names: any(map(form.is_entry_file, names)),
    read=reading.read_folder,
    lay_out=writing.lay_out,
    shards=indexes.shards_among,
    has_components=True,
)
FOLDER = FolderFormat(
    name=form.FOLDER,
    detect=lambda names: False,  # Only its place in a run shows that it is a checkpoint.
    read=reading.read_folder,
    lay_out=writing.lay_out,
    has_components=True,
)
