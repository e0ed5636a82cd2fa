"""Bounds on what an input may ask of us. They lie well above real use; docs/formats.md lists them."""

HEADER_BYTES = 256 << 20  # One pickle, zip directory or safetensors header.
TEXT_BYTES = 64 << 20  # A list file or a side file.
NESTING = 128
TENSORS = 1_000_000  # In one checkpoint.
VALUES = 20_000_000  # Visited while walking one checkpoint.
VALUE_MEMORY = 300_000_000  # What the values of one header may take in memory, its tensors aside.
VALUE_MEMORY_A_BYTE = 6  # That grows with the header's size,
MOST_VALUE_MEMORY = 1_000_000_000  # up to this.
DIMENSIONS = 32
EXPANDED_BYTES = 16 << 30  # What a tensor may unfold to beyond the bytes that store it.
CHECKPOINTS = 100_000
OUTPUTS = 32
