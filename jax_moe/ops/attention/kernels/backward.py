"""The gradients of attention without a cache. One kernel sums over the keys and one over the queries, so no sum races.

Both compute the weights again from the log-sum-exp, which counts the sink. A query sees the tokens from its entry of
`first_keys` up to itself. Those entries never decrease, so a kernel skips all blocks of other examples.
"""

from typing import NamedTuple

import jax
import triton
import triton.language as tl

from jax_moe.ops.attention.kernels.forward import LOG2_E
from jax_moe.ops.launch import Blocks, KernelCall

PADDING = 128  # The arrays of one number for each token are padded to a multiple of this, which every block divides.


class Tuning(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None


class Saved(NamedTuple):
    queries: jax.Array  # [tokens, heads * dim], rotated.
    pool: jax.Array  # [1, kv_heads, 2, tokens, dim]
    d_out: jax.Array  # [tokens, heads * dim]
    lse: jax.Array  # [heads, padded tokens]
    deltas: jax.Array  # [heads, padded tokens]: the product of each output with its gradient.
    first_keys: jax.Array  # [padded tokens]
    query_ends: jax.Array  # [padded tokens]: the first query that no longer sees each key.


def queries_call(saved: Saved, tuning: Tuning) -> KernelCall:
    """Describe a launch that gives the gradient of the rotated queries."""
    grid = (triton.cdiv(len(saved.queries), tuning.queries), len(saved.lse))
    return _call(query_gradients, saved, tuning, saved.queries.shape, grid)


def keys_call(saved: Saved, tuning: Tuning) -> KernelCall:
    """Describe a launch that gives the gradient of the rotated keys and the values: [tokens, 2, kv_heads, dim]."""
    _, kv_heads, _, tokens, dim = saved.pool.shape
    return _call(key_gradients, saved, tuning, (tokens, 2, kv_heads, dim), (kv_heads, triton.cdiv(tokens, tuning.keys)))


def _call(
    kernel: triton.JITFunction, saved: Saved, tuning: Tuning, shape: tuple[int, ...], grid: tuple[int, int]
) -> KernelCall:
    _, kv_heads, _, tokens, dim = saved.pool.shape
    width = saved.queries.shape[1]
    return KernelCall(
        kernel=kernel,
        inputs=[
            Blocks(saved.queries, width, (tuning.queries, dim)),
            Blocks(saved.pool, dim, (tuning.keys, dim)),
            Blocks(saved.d_out, width, (tuning.queries, dim)),
            saved.lse,
            saved.deltas,
            saved.first_keys,
            saved.query_ends,
            tokens,
        ],
        outputs=[jax.ShapeDtypeStruct(shape, saved.queries.dtype)],
        grid=grid,
        warps=tuning.warps,
        stages=tuning.stages,
        registers=tuning.registers,
        constants={
            "KV_HEADS": kv_heads,
            "GROUP": len(saved.lse) // kv_heads,
            "DIM": dim,
            "QUERIES": tuning.queries,
            "KEYS": tuning.keys,
            "PADDING": PADDING,
            "SCALE": dim**-0.5,
        },
    )


@triton.jit
def query_gradients(
    queries,
    pool,
    d_outs,
    lse,
    deltas,
    first_keys,
    _query_ends,
    token_count,
    d_queries,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PADDING: tl.constexpr,
    SCALE: tl.constexpr,
):
    """Each program takes a block of one head's queries. The last blocks have the most keys, so they go first."""
    start = (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERIES
    head = tl.program_id(1)
    token = start + tl.arange(0, QUERIES)
    at = head * tl.cdiv(token_count, PADDING) * PADDING + token
    own_lse = tl.load(lse + at)[:, None]
    delta = tl.load(deltas + at)[:, None]
    q = queries.load([start, head * DIM])
    d_out = d_outs.load([start, head * DIM])
    key_row = head // GROUP * 2 * token_count

    # The blocks that every query sees need no mask. They lie between two runs of blocks that do.
    first = tl.load(first_keys + start) // KEYS
    end = tl.cdiv(start + QUERIES, KEYS)
    plain_first = tl.minimum(tl.cdiv(tl.load(first_keys + start + QUERIES - 1), KEYS), end)
    plain_count = tl.maximum((start + 1) // KEYS - plain_first, 0)

    d_q = tl.zeros([QUERIES, DIM], tl.float32)
    for block in range(plain_first, plain_first + plain_count):
        k = pool.load([key_row + block * KEYS, 0])
        v = pool.load([key_row + token_count + block * KEYS, 0])
        weights = tl.exp2(tl.fma(tl.dot(q, k.T), SCALE * LOG2_E, -own_lse))
        d_q = tl.dot((weights * (tl.dot(d_out, v.T) - delta)).to(k.dtype), k, d_q)

    first_key = tl.load(first_keys + token)[:, None]
    for index in range(first, end - plain_count):
        block = tl.where(index < plain_first, index, index + plain_count)
        k = pool.load([key_row + block * KEYS, 0])
        v = pool.load([key_row + token_count + block * KEYS, 0])
        key = block * KEYS + tl.arange(0, KEYS)
        weights = tl.exp2(tl.fma(tl.dot(q, k.T), SCALE * LOG2_E, -own_lse))
        weights = tl.where((key >= first_key) & (key <= token[:, None]), weights, 0.0)
        d_q = tl.dot((weights * (tl.dot(d_out, v.T) - delta)).to(k.dtype), k, d_q)

    target = d_queries + (token.to(tl.int64)[:, None] * (KV_HEADS * GROUP) + head) * DIM + tl.arange(0, DIM)
    tl.store(target, (d_q * SCALE).to(q.dtype), token[:, None] < token_count)


@triton.jit
def key_gradients(
    queries,
    pool,
    d_outs,
    lse,
    deltas,
    _first_keys,
    query_ends,
    token_count,
    d_pool,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PADDING: tl.constexpr,
    SCALE: tl.constexpr,
):
    """Each program takes a block of one head's keys, through all the query heads of its group."""
    kv_head = tl.program_id(0)
    start = tl.program_id(1) * KEYS
    key = start + tl.arange(0, KEYS)
    k = pool.load([kv_head * 2 * token_count + start, 0])
    v = pool.load([(kv_head * 2 + 1) * token_count + start, 0])
    rows = (queries, d_outs, lse, deltas, tl.cdiv(token_count, PADDING) * PADDING)

    # The blocks that see every key need no mask. They lie between two runs of blocks that do.
    first = start // QUERIES
    end = tl.cdiv(tl.load(query_ends + start + KEYS - 1), QUERIES)
    plain_first = tl.cdiv(start + KEYS - 1, QUERIES)
    plain_count = tl.maximum(tl.load(query_ends + start) // QUERIES - plain_first, 0)

    d_k = tl.zeros([KEYS, DIM], tl.float32)
    d_v = tl.zeros([KEYS, DIM], tl.float32)
    for index in range(plain_first * GROUP, (plain_first + plain_count) * GROUP):
        head = kv_head * GROUP + index % GROUP
        d_k, d_v = _add_queries(rows, index // GROUP * QUERIES, head, k, v, None, d_k, d_v, QUERIES, DIM, SCALE)

    query_end = tl.load(query_ends + key)[:, None]
    for index in range(first * GROUP, (end - plain_count) * GROUP):
        head = kv_head * GROUP + index % GROUP
        block = index // GROUP
        query_start = tl.where(block < plain_first, block, block + plain_count) * QUERIES
        token = query_start + tl.arange(0, QUERIES)
        is_seen = (token >= key[:, None]) & (token < query_end)
        d_k, d_v = _add_queries(rows, query_start, head, k, v, is_seen, d_k, d_v, QUERIES, DIM, SCALE)

    target = d_pool + (key.to(tl.int64)[:, None] * (2 * KV_HEADS) + kv_head) * DIM + tl.arange(0, DIM)
    tl.store(target, (d_k * SCALE).to(k.dtype), key[:, None] < token_count)
    tl.store(target + KV_HEADS * DIM, d_v.to(v.dtype), key[:, None] < token_count)


@triton.jit
def _add_queries(
    rows, start, head, k, v, is_seen, d_k, d_v, QUERIES: tl.constexpr, DIM: tl.constexpr, SCALE: tl.constexpr
):
    """Add one block of queries to the gradients. The weights are transposed here: [keys, queries]."""
    queries, d_outs, lse, deltas, padded_count = rows
    at = tl.multiple_of(head * padded_count + start, QUERIES) + tl.arange(0, QUERIES)
    q = queries.load([start, head * DIM])
    d_out = d_outs.load([start, head * DIM])

    weights = tl.exp2(tl.fma(tl.dot(k, q.T), SCALE * LOG2_E, -tl.load(lse + at)[None, :]))
    if is_seen is not None:
        weights = tl.where(is_seen, weights, 0.0)
    d_v = tl.dot(weights.to(q.dtype), d_out, d_v)
    d_logits = weights * (tl.dot(v, d_out.T) - tl.load(deltas + at)[None, :])
    return tl.dot(d_logits.to(q.dtype), q, d_k), d_v
