"""Each limit of docs/limits.md, passed under a cap on memory and time."""
