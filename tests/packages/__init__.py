"""What `./dev package` makes, used outside the tree. `./dev test --packages` runs these."""
