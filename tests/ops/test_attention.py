"""The kernels that this device uses, cuDNN's on a GPU, against attention written out in NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_moe.ops.attention import attend_uncached
from jax_moe.ops.kv_cache import CacheSpec
from jax_moe.ops.pool import KV
from jax_moe.ops.step import RowGroup, StepInputs
from jax_moe.tools.bench import seeded

pytestmark = pytest.mark.any_device
HEADS, KV_HEADS, DIM, PAGES = 16, 2, 64, 11
TABLE = np.int32([[7, 2, 9, 4, 0]])


def written_out(q, k, v, sinks, window):
    group = q.shape[1] // KV_HEADS
    q, k, v = (np.float64(array) for array in (q, k.repeat(group, 1), v.repeat(group, 1)))
    distance = np.arange(len(q))[:, None] - np.arange(len(q))
    logits = np.einsum("qhd,khd->hqk", q, k, optimize=True) / np.sqrt(DIM)
    weights = np.where((distance >= 0) & (distance < (window or len(q))), np.exp(logits), 0)
    weights /= weights.sum(-1, keepdims=True) + np.exp(np.float64(sinks))[:, None, None]
    return (weights @ v.swapaxes(0, 1)).swapaxes(0, 1)


def random_inputs(length, scale=1):
    generator = np.random.default_rng(0)
    q, k, v = (generator.standard_normal((length, heads, DIM)) for heads in (HEADS, KV_HEADS, KV_HEADS))
    return [array.astype(jnp.bfloat16) for array in (q * scale, k, v, generator.normal(2.5 * scale, 1, HEADS))]


def empty_cache(window, fill=0.0, lookahead=0):
    config = dataclasses.replace(seeded.config("tiny"), num_kv_heads=KV_HEADS, windows=(window,))
    (cache,) = CacheSpec(config, jnp.dtype("bfloat16"), lookahead=lookahead).allocate(PAGES, 3)
    return jax.tree.map(lambda array: array + fill, cache)


def rows_of(start, count, rows, width, **options):
    """One sequence, at slot 1, laid out over that many rows."""
    offsets = np.arange(rows, dtype=np.int32) * width
    counts = np.clip(count - offsets, 0, width).astype(np.int32)
    starts = np.where(counts, start + offsets, 0)
    pages = TABLE.repeat(rows, 0)
    return RowGroup(start=starts, count=counts, slot=np.int32(counts > 0), pages=pages, width=width, **options)


@jax.jit
def attend(cache, q, k, v, sinks, rows):
    return cache.attend(q, KV(k, v), sinks, StepInputs.of([rows]))


def through_cache(q, k, v, sinks, window, chunks, fill=0.0):
    """Each chunk is (rows, width)."""
    cache = empty_cache(window, fill)
    start = 0
    outs = []
    for rows, width in chunks:
        count = min(rows * width, len(q) - start)
        parts = [np.pad(x[start : start + count], ((0, rows * width - count), (0, 0), (0, 0))) for x in (q, k, v)]
        out, cache = attend(cache, *parts, sinks, rows_of(start, count, rows, width))
        outs.append(np.asarray(out, np.float32)[:count])
        start += count
    assert start == len(q)
    return np.concatenate(outs)


def error(got, want):
    return np.max(np.linalg.norm(got - want, axis=(1, 2)) / np.linalg.norm(want, axis=(1, 2)))


CHUNKS = {
    "decode": [(1, 1)] * 300,
    "aligned": [(2, 128), (4, 128)],
    "unaligned": [(1, 5), (1, 1), (1, 200), (1, 1), (1, 200)],
}


@pytest.mark.parametrize("window", [None, 128])
@pytest.mark.parametrize("chunks", CHUNKS)
@pytest.mark.parametrize("fill", [0.0, np.nan])
def test_cached_attention_even_with_nan_in_every_unused_slot(window, chunks, fill):
    inputs = random_inputs(300)
    assert error(through_cache(*inputs, window, CHUNKS[chunks], fill), written_out(*inputs, window)) < 0.01


@pytest.mark.gpu
def test_a_sequence_that_fills_whole_steps_and_then_part_of_one():
    """The first two steps attend as one long row each, and the third row by row."""
    length, pages = 2 * 32 * 128 + 200, 70
    q, k, v, sinks = random_inputs(length)
    q = q[:, :4]
    sinks = sinks[:4]
    config = dataclasses.replace(seeded.config("tiny"), num_kv_heads=KV_HEADS, windows=(None,))
    (cache,) = jax.tree.map(lambda array: array + np.nan, CacheSpec(config, jnp.dtype("bfloat16")).allocate(pages, 0))
    table = np.random.default_rng(0).permutation(pages).astype(np.int32)[None].repeat(32, 0)

    outs = []
    for start in range(0, length, 4096):
        count = min(4096, length - start)
        parts = [np.pad(x[start : start + count], ((0, 4096 - count), (0, 0), (0, 0))) for x in (q, k, v)]
        out, cache = attend(cache, *parts, sinks, dataclasses.replace(rows_of(start, count, 32, 128), pages=table))
        outs.append(np.float32(out)[:count])
    assert error(np.concatenate(outs), written_out(q, k, v, sinks, None)) < 0.01


@pytest.mark.parametrize("window", [None, 128, 6])
@pytest.mark.parametrize("length", [1, 601])
def test_whole_sequence(window, length):
    q, k, v, sinks = inputs = random_inputs(length)
    step = StepInputs.of_sequences(length, np.int32([0]), np.int32([length]))
    out = attend_uncached(q, KV(k, v), sinks, step, window)
    assert error(np.float32(out), written_out(*inputs, window)) < 0.01


@pytest.mark.parametrize("window", [None, 128])
def test_large_logits_keep_the_sinks_weight(window):
    inputs = random_inputs(300, scale=16)
    got, want = (x[100:] for x in (through_cache(*inputs, window, CHUNKS["aligned"]), written_out(*inputs, window)))
    assert np.linalg.norm(got - want) / np.linalg.norm(want) < 0.006


@pytest.mark.parametrize("chunks", CHUNKS)
def test_the_sink_counts_once_however_the_keys_are_split(chunks):
    q, k, v, sinks = random_inputs(300)
    out = through_cache(q * 0, k, np.ones_like(v), sinks * 0, None, CHUNKS[chunks])
    n = np.arange(1, 301)[:, None, None]
    np.testing.assert_allclose(out, np.broadcast_to(n / (n + 1), out.shape), atol=2**-7)


@pytest.mark.parametrize("window", [None, 128])
def test_tentative_tokens_that_are_not_committed_leave_no_trace(window):
    """Each step has four tokens. Those that it takes back are noise, and the steps cross a page's and a ring's end."""
    q, k, v, sinks = inputs = random_inputs(300)
    start = 240
    _, cache = attend(
        empty_cache(window, np.nan, 4), q[:start], k[:start], v[:start], sinks, rows_of(0, start, 1, start)
    )

    outs = []
    for accepted in [1, 4, 2, 3] * 4:
        is_kept = np.arange(4)[:, None, None] < accepted
        parts = [np.where(is_kept, x[start : start + 4], x[:4] * 9) for x in (q, k, v)]
        rows = rows_of(start, 4, 1, 4, tentative=True)
        out, cache = attend(cache, *parts, sinks, rows)
        cache = cache.commit(rows, np.int32([accepted]))
        outs.append(np.float32(out)[:accepted])
        start += accepted

    last = [x[start : start + 1] for x in (q, k, v)]
    outs.append(np.float32(attend(cache, *last, sinks, rows_of(start, 1, 1, 1))[0]))
    assert error(np.concatenate(outs), written_out(*inputs, window)[240 : start + 1]) < 0.01


@pytest.mark.gpu
def test_a_pool_past_31_bits():
    q, k, v = (jax.random.normal(jax.random.key(i), (300, heads, 64), "bfloat16") for i, heads in enumerate((64, 8, 8)))
    spec = CacheSpec(dataclasses.replace(seeded.config("20b"), windows=(None,)), jnp.dtype("bfloat16"))
    in_place = jax.jit(attend, donate_argnums=0)

    outs = []
    for pages in (8, spec.max_pages):
        (cache,) = spec.allocate(pages, 0)
        table = np.int32([[pages - 1, pages // 2 + 1, 2]])
        for first, end in ((0, 149), (149, 298), (298, 299)):
            rows = dataclasses.replace(rows_of(first, end - first, 1, end - first), pages=table)
            out, cache = in_place(cache, q[first:end], k[first:end], v[first:end], jnp.zeros(64), rows)
            outs.append(np.float32(out))
    np.testing.assert_allclose(np.concatenate(outs[3:]), np.concatenate(outs[:3]), atol=0.01)
