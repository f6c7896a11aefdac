"""The checks of `jax-moe doctor`."""
