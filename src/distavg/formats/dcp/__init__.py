"""torch.distributed.checkpoint folders: a pickled `.metadata`, and a small torch file for each chunk."""

from distavg.formats.dcp.metadata import METADATA, NAME, is_metadata, is_own_file

__all__ = ["METADATA", "NAME", "is_metadata", "is_own_file"]
