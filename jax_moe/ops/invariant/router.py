"""Chooses each token's experts from the router's logits, and weighs them. A tie goes to the lower id."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_moe.ops.launch import KernelCall


def call(logits: jax.Array, valid: jax.Array, given_ids: jax.Array | None, top_k: int) -> KernelCall:
    """Describe a launch that gives the ids and the gates. With `given_ids`, the kernel only weighs those."""
    tokens, experts = logits.shape
    return KernelCall(
        kernel=choose_experts,
        inputs=[logits, valid.astype(jnp.int32), logits if given_ids is None else given_ids],
        outputs=[jax.ShapeDtypeStruct((tokens, top_k), dtype) for dtype in (jnp.int32, jnp.float32)],
        grid=(tokens, 1),
        warps=1,
        constants={
            "EXPERTS": experts,
            "PADDED": triton.next_power_of_2(max(experts, top_k)),
            "TOP_K": top_k,
            "REPLAYS": given_ids is not None,
        },
    )


@triton.jit
def choose_experts(
    logits,
    valid,
    given_ids,
    ids,
    gates,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    TOP_K: tl.constexpr,
    REPLAYS: tl.constexpr,
):
    """Each program takes one token. Lane k ends with its k-th expert."""
    token = tl.program_id(0)
    lanes = tl.arange(0, PADDED)
    own_logits = tl.load(logits + token * EXPERTS + lanes, lanes < EXPERTS, other=float("-inf"))
    is_valid = tl.load(valid + token) != 0

    left = tl.where(own_logits == own_logits, own_logits, float("inf"))  # A NaN is chosen, so that it is seen.
    own_ids = tl.zeros([PADDED], tl.int32)
    chosen_logits = tl.full([PADDED], float("-inf"), tl.float32)
    for k in tl.static_range(TOP_K):
        expert = tl.where(is_valid, tl.load(given_ids + token * TOP_K + k), 0) if REPLAYS else tl.argmax(left, 0)
        logit = tl.sum(tl.where(lanes == expert, own_logits, 0.0))
        left = tl.where(lanes == expert, float("-inf"), left)
        own_ids = tl.where(lanes == k, expert, own_ids)
        chosen_logits = tl.where(lanes == k, logit, chosen_logits)

    is_unknown = (own_ids < 0) | (own_ids >= EXPERTS)  # A graph cannot raise, so such an id poisons its token.
    weights = tl.where(is_unknown, float("nan"), tl.exp(chosen_logits - tl.max(chosen_logits)))
    tl.store(ids + token * TOP_K + lanes, tl.where(is_valid, own_ids, -1), lanes < TOP_K)
    tl.store(gates + token * TOP_K + lanes, weights / tl.sum(weights), lanes < TOP_K)
