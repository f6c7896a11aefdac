"""The torch side of `jax-moe bench`, `parity` and `doctor`."""
