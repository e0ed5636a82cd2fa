"""Where the tensors go: files or memory. And what an output may replace."""
