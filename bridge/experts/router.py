"""The router of a decode step in two kernels, where XLA takes eight."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax.custom_batching import custom_vmap

from bridge.interop import dlpack
from bridge.interop.custom_call import custom_call, shapes_of
from bridge.interop.device import torch_device
from bridge.kernels import select as backends

_MAX_TOKENS = 64  # Past this, a matrix kernel computes the logits faster.
_MAX_HIDDEN = 8192  # A row is held in registers.

Router = Callable[..., tuple[jax.Array, ...]]


def applies(backend: str, x: jax.Array) -> bool:
    fits = len(x) <= _MAX_TOKENS and x.shape[1] <= _MAX_HIDDEN
    return backend == "ogs" and fits and x.dtype == jnp.bfloat16 and backends.ogs().on_hopper()


@functools.cache
def _kernel(eps: float, results: tuple[Any, ...], operands: tuple[Any, ...]) -> Callable[..., None]:
    """Compiled now, since XLA may capture the very first call."""
    kernel = functools.partial(importlib.import_module("bridge.kernels.top_k").route, eps=eps)
    device = torch_device()
    with torch.cuda.device(device):
        kernel(dlpack.zeros(results, device), *dlpack.zeros(operands, device))
    return kernel


def fused(plain: Router, eps: float, top_k: int) -> Router:
    """`plain(x, valid, scale, weight, bias)`, which gives the normed x, ids and gates, and serves `grad` and `vmap`."""

    @custom_vmap
    def call(x: jax.Array, *others: jax.Array) -> tuple[jax.Array, ...]:
        slots, logits = (len(x), top_k), (len(x), len(others[-1]))
        results = shapes_of(x), *map(jax.ShapeDtypeStruct, (slots, slots, logits), ("int32", "float32", "float32"))
        return custom_call(_kernel(eps, results, shapes_of((x, *others))), results, x, *others, capture=True)[:3]

    @call.def_vmap
    def rule(size: int, batched: list[bool], *operands: jax.Array) -> Any:
        return jax.vmap(plain, tuple(0 if flag else None for flag in batched))(*operands), (True,) * 3

    differentiable = jax.custom_jvp(lambda *operands: call(*operands))
    differentiable.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
    return differentiable
