"""Tasks to bytes: read, sum, all-reduce, check, write. It knows no format, section or method."""
