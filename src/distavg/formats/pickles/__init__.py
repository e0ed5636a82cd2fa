"""Pickles as plain data: read and written again, with nothing imported or run."""
