"""Shards whose files say how they fit together. Each module here joins one kind into whole tensors."""
