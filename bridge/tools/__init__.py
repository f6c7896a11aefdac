"""The torch side of `jax-moe bench` and `jax-moe parity`."""
