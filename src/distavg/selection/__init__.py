"""Select: which checkpoints are averaged, with which coefficients, for which outputs."""
