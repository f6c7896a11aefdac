"""A torch function inside `jit`, `vmap` and `grad`: python examples/torch_in_jit.py"""

import jax
import jax.numpy as jnp
import torch

import bridge


def log_gamma(x: torch.Tensor, *, out: torch.Tensor) -> None:
    torch.lgamma(x, out=out)  # Straight into XLA's buffer.


f = bridge.torch_call(log_gamma, jax.ShapeDtypeStruct((), jnp.float32))
values, slopes = jax.jit(jax.vmap(jax.value_and_grad(f)))(jnp.array([1.0, 2.0, 5.0]))
print([round(float(value), 4) for value in (*jnp.exp(values), *slopes)])
