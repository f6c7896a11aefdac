"""Kernels whose result for a token does not depend on the other tokens of its batch.

XLA orders a sum by the array's shape, and skips a rounding between operations that it fuses. So here every sum is
a Triton kernel with a fixed order. XLA only moves their results, and adds them one to another.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from bridge.experts import MoeBackend
from bridge.spec import LowRank
from jax_moe.ops import dense, routing
from jax_moe.ops.attention.kernels import TritonAttention
from jax_moe.ops.attention.step import Backend
from jax_moe.ops.dense import LinearWeights, NormWeights
from jax_moe.ops.invariant import norm as norm_kernel
from jax_moe.ops.invariant import product, router, tuning
from jax_moe.ops.invariant.product import Form
from jax_moe.ops.kernels import Kernels
from jax_moe.ops.launch import Launcher
from jax_moe.ops.routing import Routing

# A router's or an adapter's few outputs would leave the card idle. So in every batch, their sums have these parts.
_FEW_OUTPUTS = 128
_PART = 512


@jax.tree_util.register_static
@dataclass(frozen=True)
class InvariantKernels(Kernels):
    """The kernels of `batch_invariant`. Their gradients are those of the plain functions, and are not invariant."""

    launch: Launcher
    batch_invariant: ClassVar[bool] = True

    def attention(self, dtype: jnp.dtype, head_dim: int) -> Backend:
        return TritonAttention(self.launch, batch_invariant=True)

    def norm(self, x: jax.Array, norm: NormWeights) -> jax.Array:
        def kernel(x: jax.Array, scale: jax.Array) -> jax.Array:
            return self.launch(norm_kernel.call(x, scale, norm.eps))[0]

        def plain(x: jax.Array, scale: jax.Array) -> jax.Array:
            return dense.rms_norm(x, NormWeights(scale, norm.eps))

        return _with_gradient_of(plain, kernel, x, norm.scale)

    def linear(self, x: jax.Array, layer: LinearWeights, dtype: DTypeLike | None = None) -> jax.Array:
        part = _PART if len(layer.weight) <= _FEW_OUTPUTS else None
        return self._product(x, layer, None, Form(jnp.dtype(dtype or x.dtype), part=part))

    def norm_linear(self, x: jax.Array, norm: NormWeights, layer: LinearWeights) -> jax.Array:
        return self.linear(self.norm(x, norm), layer)

    def linear_residual(self, residual: jax.Array, x: jax.Array, layer: LinearWeights) -> jax.Array:
        return self._product(x, layer, residual, Form(residual.dtype))

    def logits(self, x: jax.Array, head: LinearWeights) -> jax.Array:
        return self.linear(x, head, jnp.float32)

    def adapt(self, output: jax.Array, x: jax.Array, adapter: LowRank[jax.Array], mask: jax.Array | None) -> jax.Array:
        narrow = self._product(x, LinearWeights(adapter.a, None), None, Form(x.dtype, inputs_first=True, part=_PART))
        narrow = narrow if mask is None else jnp.where(mask, narrow, 0)
        return self._product(narrow, LinearWeights(adapter.b, None), output, Form(output.dtype, inputs_first=True))

    def choose(self, logits: jax.Array, valid: jax.Array, top_k: int) -> Routing:
        return self._route(logits, valid, None, top_k)

    def replay(self, logits: jax.Array, valid: jax.Array, expert_ids: jax.Array) -> Routing:
        return self._route(logits, valid, expert_ids.astype(jnp.int32), expert_ids.shape[1])

    def norm_and_choose(
        self, x: jax.Array, valid: jax.Array, norm: NormWeights, router: LinearWeights, top_k: int, backend: MoeBackend
    ) -> tuple[jax.Array, Routing]:
        x = self.norm(x, norm)
        return x, self.choose(self.logits(x, router), valid, top_k)

    def _product(self, x: jax.Array, layer: LinearWeights, residual: jax.Array | None, form: Form) -> jax.Array:
        """Return `residual + linear(x)`, for x [..., inputs]."""
        if layer.weight.dtype != x.dtype:
            raise ValueError(f"batch_invariant needs every matrix in {x.dtype}, but one is in {layer.weight.dtype}")

        def kernel(x: jax.Array, layer: LinearWeights, residual: jax.Array | None) -> jax.Array:
            rows = x.reshape(-1, x.shape[-1])
            outputs = layer.weight.shape[form.inputs_first]
            tile = tuning.for_product(self.launch.capability, len(rows), form.part or x.shape[-1], outputs)
            if form.part is None:
                (result,) = self.launch(product.call(rows, layer, residual, form, tile))
            else:
                exact = form._replace(dtype=jnp.dtype("float32"))
                (parts,) = self.launch(product.call(rows, layer._replace(bias=None), None, exact, tile))
                terms = [term for term in (*parts, layer.bias, residual) if term is not None]
                result = functools.reduce(jnp.add, terms).astype(form.dtype)
            return result.reshape(*x.shape[:-1], outputs)

        def plain(x: jax.Array, layer: LinearWeights, residual: jax.Array | None) -> jax.Array:
            result = dense.linear(x, layer._replace(weight=layer.weight.T) if form.inputs_first else layer, form.dtype)
            return (result if residual is None else residual + result).astype(form.dtype)

        return _with_gradient_of(plain, kernel, x, layer, residual)

    def _route(self, logits: jax.Array, valid: jax.Array, given_ids: jax.Array | None, top_k: int) -> Routing:
        expert_ids, gates = self.launch(router.call(jax.lax.stop_gradient(logits), valid, given_ids, top_k))

        def plain(logits: jax.Array, valid: jax.Array, chosen: Routing) -> jax.Array:
            return routing.replay(logits, valid, chosen.expert_ids).gates

        chosen = Routing(expert_ids, gates)
        return Routing(
            expert_ids, _with_gradient_of(plain, lambda *operands: operands[-1].gates, logits, valid, chosen)
        )


Function = Callable[..., jax.Array]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _with_gradient_of(plain: Function, kernel: Function, *operands: Any) -> jax.Array:
    return kernel(*operands)


_with_gradient_of.defvjp(
    lambda plain, kernel, *operands: (kernel(*operands), operands),
    lambda plain, kernel, operands, d_result: jax.vjp(plain, *operands)[1](d_result),
)
