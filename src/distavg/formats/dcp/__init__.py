"""torch.distributed.checkpoint folders: a pickled `.metadata`, and a small torch file for each chunk."""

from distavg.formats.dcp.metadata import METADATA, NAME, is_metadata, is_own_file
from distavg.formats.dcp.reading import read
from distavg.formats.dcp.writing import file_layouts

__all__ = ["METADATA", "NAME", "file_layouts", "is_metadata", "is_own_file", "read"]
