"""The router of a decode step in two kernels, where XLA takes eight."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from bridge.interop.custom_call import Body, custom_call, run_on_zeros
from bridge.interop.trees import PyTree, shapes_of
from bridge.kernels import select
from bridge.kernels.family import GpuFamily
from bridge.spec import Routed

_MAX_TOKENS = 64  # Past this, a matrix kernel computes the logits faster.
_MAX_HIDDEN = 8192  # A row is held in registers.

# From x, valid, the norm's scale, and the router's weight and bias, to the normed x, ids and gates.
Router = Callable[..., tuple[jax.Array, ...]]


def applies(backend: str, x: jax.Array) -> bool:
    """Whether `fused` can route x [tokens, hidden]."""
    return backend == "ogs" and runs_on(select.ogs().family, shapes_of(x))


def runs_on(family: GpuFamily, x: jax.ShapeDtypeStruct) -> bool:
    tokens, hidden = x.shape
    fits = tokens <= _MAX_TOKENS and hidden <= _MAX_HIDDEN
    return family is GpuFamily.HOPPER and fits and x.dtype == jnp.bfloat16


def fused(plain: Router, eps: float, top_k: int) -> Router:
    """The same function as `plain`, in our kernels. Under `grad` and `vmap`, `plain` itself runs."""

    @custom_vmap
    def call(
        x: jax.Array, valid: jax.Array, scale: jax.Array, weight: jax.Array, bias: jax.Array
    ) -> tuple[jax.Array, ...]:
        operands = (x, valid, scale, weight, bias)
        results = result_shapes(shapes_of(x), experts=len(bias), top_k=top_k)
        body = _warm_kernel(eps, results, shapes_of(operands))
        routed, _ = custom_call(body, results, *operands, capture=True)
        return routed.x, routed.ids, routed.gates

    @call.def_vmap
    def rule(size: int, batched: Sequence[bool], *operands: jax.Array) -> tuple[PyTree, PyTree]:
        axes = tuple(0 if is_batched else None for is_batched in batched)
        return jax.vmap(plain, axes)(*operands), (True, True, True)

    @jax.custom_jvp
    def differentiable(*operands: jax.Array) -> tuple[jax.Array, ...]:
        return call(*operands)

    @differentiable.defjvp
    def jvp(primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
        return jax.jvp(plain, primals, tangents)

    return differentiable


def result_shapes(
    x: jax.ShapeDtypeStruct, experts: int, top_k: int
) -> tuple[Routed[jax.ShapeDtypeStruct], jax.ShapeDtypeStruct]:
    """What the kernels write: the normed tokens with their routing, and the logits."""
    tokens = x.shape[0]
    ids = jax.ShapeDtypeStruct((tokens, top_k), jnp.int32)
    gates = jax.ShapeDtypeStruct((tokens, top_k), jnp.float32)
    logits = jax.ShapeDtypeStruct((tokens, experts), jnp.float32)
    return Routed(x, ids, gates), logits


@functools.cache
def _warm_kernel(eps: float, results: PyTree, operands: tuple[jax.ShapeDtypeStruct, ...]) -> Body:
    # Imported late, because most machines without a GPU have no Triton.
    from bridge.kernels.router import route

    body = functools.partial(route, eps=eps)
    run_on_zeros(body, results, *operands)
    return body
