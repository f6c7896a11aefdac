"""What `jax-moe bench`, `doctor` and `parity` do."""
