"""The adapters against the real frameworks. `./dev test --frameworks` runs these."""
