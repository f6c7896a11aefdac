"""The MoE layer as one JAX operation, with its rules for `grad` and `vmap`."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from bridge.experts import layer
from bridge.experts.layer import BackwardInputs, MoeBackend
from bridge.experts.weights import Experts, with_adapters
from bridge.interop.trees import PyTree, broadcast_unbatched, varying_like
from bridge.spec import Routed

LayerCall = Callable[[Experts, PyTree], PyTree]  # Every array of its second argument is [tokens, width].
Saved = tuple[Experts, Routed[jax.Array]]

_MOST_RECEIVED = 32_768  # Tokens in one call. For 120b with adapters, their backward pass takes 7 GB of scratch.


@functools.partial(jax.jit, static_argnums=0)
def on_this_rank(
    backend: MoeBackend,
    x: jax.Array,
    ids: jax.Array,
    gates: jax.Array,
    experts: Experts,
    adapter_mask: jax.Array | None = None,
) -> jax.Array:
    """The layer for this rank's own tokens and its own experts.

    x is [tokens, hidden], like the result. `ids` and `gates` are [tokens, top_k], and ids count all ranks' experts.
    """
    mask = None if adapter_mask is None else adapter_mask.astype(jnp.int16)
    operands = (experts, Routed(x, ids, gates, mask))
    experts, tokens = varying_like(operands, operands)
    if (pieces := _pieces(backend, len(x))) == 1:
        return _differentiable(backend, experts, tokens)

    def piece(index: int) -> Routed[jax.Array]:
        return jax.tree.map(lambda array: jnp.array_split(array, pieces)[index], tokens)

    return jnp.concatenate([_differentiable(backend, experts, piece(index)) for index in range(pieces)])


def _pieces(backend: MoeBackend, tokens: int) -> int:
    """Return how many calls share the tokens. A rank needs scratch for those of all ranks, so a large call is split.

    An engine's program is left whole: it has budgeted for its steps, and its calls must form one chain.
    """
    ranks = backend.exchange.ranks
    if ranks == 1 or not jax.sharding.get_abstract_mesh().manual_axes:
        return 1
    return max(1, math.ceil(ranks * tokens / _MOST_RECEIVED))


def _forward(backend: MoeBackend, experts: Experts, tokens: Routed[jax.Array]) -> jax.Array:
    forward = _batchable(functools.partial(layer.forward, backend), joins_examples=True)
    return forward(experts, tokens)


def _fwd(backend: MoeBackend, experts: Experts, tokens: Routed[jax.Array]) -> tuple[jax.Array, Saved]:
    if backend.activation_dtype == "fp8":
        raise ValueError('moe_activation_dtype="fp8" has no gradient: train a model that is loaded without it')
    return _forward(backend, experts, tokens), (experts, tokens)


def _bwd(backend: MoeBackend, saved: Saved, d_out: jax.Array) -> tuple[Experts, Routed[jax.Array | None]]:
    experts, tokens = saved
    inputs = BackwardInputs(tokens, d_out)

    # The rows that a rank receives from others are not in the order of the examples, and an adapter sums over them.
    has_adapters = bool(experts.gate_up.adapter or experts.down.adapter)
    joins_examples = backend.exchange.ranks == 1 and not has_adapters
    backward = _batchable(functools.partial(layer.backward, backend), joins_examples)
    d_x, d_gates, d_adapters, received = backward(experts, inputs)

    # A call of its own, which XLA drops unless the experts are being trained.
    weight_gradients = _batchable(functools.partial(layer.weight_gradients, backend), joins_examples=False)
    d_weights = weight_gradients(experts, inputs if received is None else received)

    d_experts = dataclasses.replace(experts, gate_up=d_weights.gate_up, down=d_weights.down)
    return with_adapters(d_experts, d_adapters), Routed(x=d_x, ids=None, gates=d_gates)


_differentiable = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_differentiable.defvjp(_fwd, _bwd)


def _batchable(call: LayerCall, joins_examples: bool) -> LayerCall:
    """`call` with a rule for `vmap`.

    With `joins_examples`, its results have a row for each token, so examples that share their experts make one call.
    """
    batchable = custom_vmap(call)

    @batchable.def_vmap
    def rule(size: int, batched: PyTree, experts: Experts, tokens: PyTree) -> tuple[PyTree, PyTree]:
        batched_experts, batched_tokens = batched
        tokens = broadcast_unbatched(tokens, batched_tokens, size)

        if any(jax.tree.leaves(batched_experts)):
            experts = broadcast_unbatched(experts, batched_experts, size)
            results = jax.lax.map(lambda example: batchable(*example), (experts, tokens))
        elif joins_examples:
            all_tokens = jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), tokens)
            all_results = batchable(experts, all_tokens)
            results = jax.tree.map(lambda array: array.reshape(size, -1, array.shape[-1]), all_results)
        else:
            results = jax.lax.map(lambda example: batchable(experts, example), tokens)

        return results, jax.tree.map(lambda _: True, results)

    return batchable
