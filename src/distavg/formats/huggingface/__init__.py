"""Hugging Face folders: components that are each one weight file or several shards, and side files."""

from distavg.formats.base import FolderFormat
from distavg.formats.huggingface import form, reading, writing

FORMAT = FolderFormat(
    name=form.NAME,
    detect=lambda names: any(map(form.STANDARD_WEIGHTS.fullmatch, names)),
    read=reading.read,
    lay_out=writing.lay_out,
    is_shard=lambda name: form.SHARD.fullmatch(name) is not None,
    has_components=True,
)
