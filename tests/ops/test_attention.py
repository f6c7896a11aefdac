"""The kernels that this device uses, cuDNN's on a GPU, against attention written out in NumPy."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from jax_moe.ops import kv_cache
from jax_moe.ops.attention import attend
from jax_moe.ops.kv_cache import KV, RowGroup
from jax_moe.tools.bench import seeded

pytestmark = pytest.mark.any_device
HEADS, KV_HEADS, DIM, PAGES = 16, 2, 64, 11
TABLE = np.int32([[7, 2, 9, 4, 0]])


def written_out(q, k, v, sinks, window):
    q, k, v = (np.float64(array) for array in (q, k.repeat(HEADS // KV_HEADS, 1), v.repeat(HEADS // KV_HEADS, 1)))
    distance = np.arange(len(q))[:, None] - np.arange(len(q))
    logits = np.einsum("qhd,khd->hqk", q, k, optimize=True) / np.sqrt(DIM)
    weights = np.where((distance >= 0) & (distance < (window or len(q))), np.exp(logits), 0)
    weights /= weights.sum(-1, keepdims=True) + np.exp(np.float64(sinks))[:, None, None]
    return (weights @ v.swapaxes(0, 1)).swapaxes(0, 1)


def random_inputs(length, scale=1):
    generator = np.random.default_rng(0)
    q, k, v = (generator.standard_normal((length, heads, DIM)) for heads in (HEADS, KV_HEADS, KV_HEADS))
    return [array.astype(jnp.bfloat16) for array in (q * scale, k, v, generator.normal(2.5 * scale, 1, HEADS))]


def through_cache(q, k, v, sinks, window, chunks, fill=0.0):
    """Each chunk is (rows, width): one sequence, at slot 1, laid out over that many rows."""
    config = dataclasses.replace(seeded.config("tiny"), num_kv_heads=KV_HEADS, windows=(window,))
    pool = kv_cache.allocate(config, jnp.bfloat16, PAGES, 128, 3)[0] + fill
    start, outs = 0, []
    for rows, width in chunks:
        count = min(rows * width, len(q) - start)
        offsets = np.arange(rows, dtype=np.int32) * width
        counts = np.clip(count - offsets, 0, width).astype(np.int32)
        group = RowGroup(
            np.where(counts, start + offsets, 0), counts, np.int32(counts > 0), TABLE.repeat(rows, 0), width
        )
        parts = [np.pad(x[start : start + count], ((0, rows * width - count), (0, 0), (0, 0))) for x in (q, k, v)]
        out, pool = attend(parts[0], KV(*parts[1:]), sinks, (group,), pool, window)
        outs.append(np.asarray(out, np.float32)[:count])
        start += count
    assert start == len(q)
    return np.concatenate(outs)


def error(got, want):
    return np.max(np.linalg.norm(got - want, axis=(1, 2)) / np.linalg.norm(want, axis=(1, 2)))


CHUNKS = {
    "decode": [(1, 1)] * 300,
    "tiles": [(2, 128), (4, 128)],
    "unaligned": [(1, 5), (1, 1), (1, 200), (1, 1), (1, 200)],
}


@pytest.mark.parametrize("window", [None, 128])
@pytest.mark.parametrize("chunks", CHUNKS)
@pytest.mark.parametrize("fill", [0.0, np.nan])
def test_cached_attention_even_with_nan_in_every_unused_slot(window, chunks, fill):
    inputs = random_inputs(300)
    assert error(through_cache(*inputs, window, CHUNKS[chunks], fill), written_out(*inputs, window)) < 0.01


@pytest.mark.parametrize("window", [None, 128, 6])
@pytest.mark.parametrize("length", [1, 601])
def test_whole_sequence(window, length):
    q, k, v, sinks = inputs = random_inputs(length)
    rows = RowGroup(np.int32([0]), np.int32([length]), np.int32([0]), TABLE, length)
    out, _ = attend(q, KV(k, v), sinks, (rows,), None, window)
    assert error(np.float32(out), written_out(*inputs, window)) < 0.01


@pytest.mark.parametrize("window", [None, 128])
def test_large_logits_keep_the_sinks_weight(window):
    inputs = random_inputs(300, scale=16)
    got, want = (x[100:] for x in (through_cache(*inputs, window, CHUNKS["tiles"]), written_out(*inputs, window)))
    assert np.linalg.norm(got - want) / np.linalg.norm(want) < 0.006


@pytest.mark.parametrize("chunks", CHUNKS)
def test_the_sink_counts_once_however_the_keys_are_split(chunks):
    q, k, v, sinks = random_inputs(300)
    out = through_cache(q * 0, k, np.ones_like(v), sinks * 0, None, CHUNKS[chunks])
    n = np.arange(1, 301)[:, None, None]
    np.testing.assert_allclose(out, np.broadcast_to(n / (n + 1), out.shape), atol=2**-7)
