"""Checkpoint formats: headers in, layouts out. Nothing here imports torch or runs a pickle."""
