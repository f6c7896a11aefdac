"""Applies RoPE to a step's queries and keys, and writes its keys and values into a pool."""

import jax
import triton
import triton.language as tl

from jax_moe.ops.attention.cache import Heads
from jax_moe.ops.launch import KernelCall
from jax_moe.ops.rope import Rotation

_ROWS = 32  # Heads that a program rotates at once.


def call(qkv: jax.Array, rotation: Rotation, write_index: jax.Array, pool: jax.Array) -> KernelCall:
    """Describe a launch that gives the rotated queries, zero for padding, and the pool. `qkv` may have no queries."""
    heads = Heads.of(qkv, pool)
    tokens = len(qkv)
    group = triton.next_power_of_2(max(heads.group, 1))
    block = max(_ROWS // group, 1)
    return KernelCall(
        kernel=rotate_and_store,
        inputs=[qkv, rotation.cos, rotation.sin, write_index, pool, tokens, pool.shape[3]],
        outputs=[
            jax.ShapeDtypeStruct((tokens, max(heads.query_size, 1)), qkv.dtype),
            jax.ShapeDtypeStruct(pool.shape, pool.dtype),
        ],
        aliases={4: 1},
        grid=(triton.cdiv(tokens, block), heads.kv),
        constants={
            "KV_HEADS": heads.kv,
            "GROUP": heads.group,
            "PADDED_GROUP": group,
            "DIM": heads.dim,
            "TOKENS": block,
        },
    )


@triton.jit
def rotate_and_store(
    qkv,
    cos,
    sin,
    write_index,
    _pool_before,
    token_count,
    page_size,
    queries,
    pool,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    DIM: tl.constexpr,
    TOKENS: tl.constexpr,
):
    """Each program takes a few tokens, and one key head with its group of query heads."""
    HEADS: tl.constexpr = KV_HEADS * GROUP
    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * DIM
    first = tl.program_id(0).to(tl.int64) * TOKENS
    kv_head = tl.program_id(1)

    token = first + tl.arange(0, TOKENS)[:, None]
    in_batch = token < token_count
    index = tl.load(write_index + token, in_batch, other=-1)
    source = qkv + token * WIDTH + (HEADS + kv_head) * DIM
    values = tl.load(source + KV_HEADS * DIM + tl.arange(0, DIM), in_batch)
    low, high = _rotated(source, cos, sin, token, in_batch, DIM)

    if GROUP > 0:
        row = tl.arange(0, TOKENS * PADDED_GROUP)[:, None]
        row_token = first + row // PADDED_GROUP
        column = (kv_head * GROUP + row % PADDED_GROUP) * DIM
        exists = (row_token < token_count) & (row % PADDED_GROUP < GROUP)
        is_valid = tl.load(write_index + row_token, exists, other=-1) >= 0
        q_low, q_high = _rotated(qkv + row_token * WIDTH + column, cos, sin, row_token, exists, DIM)
        q_target = queries + row_token * (HEADS * DIM) + column
        _store_halves(q_target, tl.where(is_valid, q_low, 0.0), tl.where(is_valid, q_high, 0.0), exists, DIM)

    page = (index // page_size).to(tl.int64)
    target = pool + ((page * KV_HEADS + kv_head) * 2 * page_size + index % page_size) * DIM
    _store_halves(target, low, high, index >= 0, DIM)
    tl.store(target + page_size * DIM + tl.arange(0, DIM), values.to(pool.dtype.element_ty), index >= 0)


@triton.jit
def _rotated(heads, cos, sin, token, mask, DIM: tl.constexpr):
    lanes = tl.arange(0, DIM // 2)
    low = tl.load(heads + lanes, mask).to(tl.float32)
    high = tl.load(heads + DIM // 2 + lanes, mask).to(tl.float32)
    cosine = tl.load(cos + token * (DIM // 2) + lanes, mask)
    sine = tl.load(sin + token * (DIM // 2) + lanes, mask)
    return low * cosine - high * sine, high * cosine + low * sine


@triton.jit
def _store_halves(heads, low, high, mask, DIM: tl.constexpr):
    lanes = tl.arange(0, DIM // 2)
    tl.store(heads + lanes, low.to(heads.dtype.element_ty), mask)
    tl.store(heads + DIM // 2 + lanes, high.to(heads.dtype.element_ty), mask)
