"""Attention against the same written out in NumPy.

On a CPU, the reference runs, and the kernels run in Triton's interpreter. On a GPU they run as they are compiled for
that card, and for Ampere.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_moe.ops import attention
from jax_moe.ops.attention.batch import Batch, PageTables
from jax_moe.ops.attention.cache import empty_pool
from jax_moe.ops.attention.reference import Reference
from jax_moe.ops.attention.sharing import shared_prefixes
from jax_moe.ops.attention.tiles import Tile, part_starts, tiles_of
from jax_moe.tools.weights import seeded

pytest.importorskip("triton", reason="Triton exists only for Linux")
from jax_moe.ops.attention.kernels import TritonAttention, store, tuning
from tests.support.launchers import Interpreter, OnThisCard

pytestmark = pytest.mark.any_device
ON_GPU = jax.default_backend() == "gpu"
DTYPE = jnp.dtype("bfloat16" if ON_GPU else "float32")
TOLERANCE = 0.012 if ON_GPU else 1e-4
THETA = 10_000.0


def config_of(heads=16, kv_heads=2, dim=64):
    sizes = {"num_heads": heads, "num_kv_heads": kv_heads, "head_dim": dim}
    if not ON_GPU:  # A launch has programs for every part of the context, and the interpreter runs the idle ones.
        sizes["context_length"] = 1024
    return dataclasses.replace(seeded.config("20b"), **sizes, yarn=None, rope_theta=THETA)


CONFIG = config_of() if ON_GPU else config_of(heads=4, kv_heads=2, dim=16)


@pytest.fixture(params=["kernels", "invariant", "ampere" if ON_GPU else "reference"])
def backend(request, monkeypatch):
    if request.param == "invariant":
        if not ON_GPU:
            monkeypatch.setattr(tuning, "_INVARIANT_PART", 128)  # So that a short sequence has several.
        return TritonAttention(attention.launcher() if ON_GPU else Interpreter(90), batch_invariant=True)
    if request.param == "reference":
        return Reference()
    if request.param == "ampere":
        return TritonAttention(OnThisCard(80))
    return attention.backend_for(DTYPE, 64) if ON_GPU else TritonAttention(Interpreter(90))


@pytest.fixture
def device_backend():
    """The one that the model takes on this device, for tests that the interpreter would take too long for."""
    return attention.backend_for(DTYPE, 64)


def written_out(qkv, sinks, config, window, xp=np):
    """For one whole sequence, in float64; or with `xp=jnp`, differentiably."""
    heads, kv_heads, dim = config.num_heads, config.num_kv_heads, config.head_dim
    qkv, sinks = (np.float64(x) if xp is np else x for x in (qkv, sinks))
    q, k, v = xp.split(qkv.reshape(len(qkv), -1, dim), [heads, heads + kv_heads], axis=1)
    angles = np.arange(len(q))[:, None, None] * THETA ** (-np.arange(0, dim, 2) / dim)

    def rotated(x):
        low, high = xp.split(x, 2, axis=-1)
        cos, sin = np.cos(angles), np.sin(angles)
        return xp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1).swapaxes(0, 1)

    k, v = (x.repeat(heads // kv_heads, axis=0) for x in (rotated(k), v.swapaxes(0, 1)))
    distance = np.arange(len(q))[:, None] - np.arange(len(q))
    logits = rotated(q) @ k.swapaxes(1, 2) / np.sqrt(dim)
    weights = xp.where((distance >= 0) & (distance < (window or len(q))), xp.exp(logits), 0)
    weights /= weights.sum(-1, keepdims=True) + xp.exp(sinks)[:, None, None]
    return (weights @ v).swapaxes(0, 1).reshape(len(q), -1)


def random_qkv(generator, length, config):
    return generator.standard_normal((length, sum(config.qkv_sizes))).astype(DTYPE)


def random_sinks(generator, config):
    return generator.normal(2, 1, config.num_heads).astype(DTYPE)


def worst_error(got, want):
    return np.max(np.linalg.norm(np.float64(got) - want, axis=-1) / np.linalg.norm(want, axis=-1))


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnames="pool")
def cached(backend, config, window, batch, qkv, sinks, pool):
    return attention.attend(qkv, sinks, pool, attention.prepare(backend, config, window, batch, pool))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def uncached(backend, config, window, batch, qkv, sinks):
    return attention.attend(qkv, sinks, None, attention.prepare(backend, config, window, batch, None))[0]


def through_cache(backend, config, window, page_size, sequences, sinks, steps, tokens, first_page=0, dtype=DTYPE):
    """Each step says how many tokens of each sequence it takes. All that is unused holds NaN, released pages too."""
    width = -(-max(map(len, sequences)) // page_size)
    pages = len(sequences) * width
    table = first_page + np.random.default_rng(0).permutation(pages).astype(np.int32).reshape(-1, width)
    pool = jnp.full_like(empty_pool(config, dtype, 1, page_size), jnp.nan).repeat(first_page + pages + 1, axis=0)
    slots = np.arange(len(sequences), dtype=np.int32)[::-1]

    done = np.zeros(len(sequences), np.int32)
    outs = [[] for _ in sequences]
    for counts in np.int32(steps):
        starts = np.cumsum(counts + 1, dtype=np.int32) - counts  # With a token of padding before each.
        qkv = np.full((tokens, sequences[0].shape[1]), np.nan, DTYPE)
        for sequence, start, first, count in zip(sequences, starts, done, counts, strict=True):
            qkv[start : start + count] = sequence[first : first + count]

        is_released = (np.arange(width) + 1) * page_size <= done[:, None] - (window or 2**30) + 1
        live = np.where(is_released, first_page + pages, table)[slots]
        batch = Batch.of(
            tokens, *map(jnp.asarray, (starts, counts, done)), PageTables(*map(jnp.asarray, (live, live, slots)))
        )
        out, pool = cached(backend, config, window, batch, qkv, sinks, pool)

        out = np.asarray(out)
        assert not out[~np.asarray(batch.valid)].any()
        for each, start, count in zip(outs, starts, counts, strict=True):
            each.append(out[start : start + count])
        done = done + counts
    return [np.concatenate(each) for each in outs]


def random_steps(generator, lengths, tokens):
    """Decodes, short runs and pieces of prompts, side by side."""
    left = np.array(lengths)
    while left.any():
        counts = np.zeros_like(left)
        for index in generator.permutation(len(left)):
            wanted = generator.choice([0, 1, 1, 4, generator.integers(tokens), tokens])
            counts[index] = min(wanted, left[index], tokens - len(left) - counts.sum())
        left = left - counts
        yield counts


RAGGED = [
    # Window, page size, heads, tokens in a step.
    (None, 128, CONFIG if ON_GPU else config_of(heads=2, kv_heads=1, dim=16), 256),
    (128, 128, CONFIG, 256),
    (None, 16, config_of(heads=3, kv_heads=1, dim=16), 256),
    (6, 2, CONFIG, 256),
    *(
        pytest.param(*case, marks=pytest.mark.skipif(not ON_GPU, reason="the interpreter is slow"))
        for case in [
            (None, 128, config_of(64, 8), 2048),
            (128, 128, config_of(64, 8), 2048),
            (None, 256, config_of(16, 8), 64),
            (None, 64, CONFIG, 2048),
            (2048, 128, config_of(8, 2, 128), 512),
        ]
    ),
]


@pytest.mark.parametrize(("window", "page_size", "config", "tokens"), RAGGED)
def test_ragged_batches_with_nan_in_every_unused_slot(backend, window, page_size, config, tokens, monkeypatch):
    if not ON_GPU:  # Most of these steps are padding. The other tests store in blocks of the real size.
        monkeypatch.setattr(store, "_ROWS", 128)
    generator = np.random.default_rng(page_size)
    lengths = [2500 if window == 2048 else 1100, 129, 1, 300, 257] if ON_GPU else [270, 1, 17]
    sequences = [random_qkv(generator, length, config) for length in lengths]
    sinks = random_sinks(generator, config)
    steps = list(random_steps(generator, lengths, tokens))

    outs = through_cache(backend, config, window, page_size, sequences, sinks, steps, tokens)
    for out, qkv in zip(outs, sequences, strict=True):
        assert worst_error(out, written_out(qkv, sinks, config, window)) < TOLERANCE
    if ON_GPU:
        again = through_cache(backend, config, window, page_size, sequences, sinks, steps, tokens)
        assert all(map(np.array_equal, outs, again))


@pytest.mark.parametrize("sink", [0, attention.NO_SINK])
def test_the_sink_counts_once_however_the_keys_are_split(device_backend, sink):
    qkv = np.ones((260, sum(CONFIG.qkv_sizes)), DTYPE)
    qkv[:, : CONFIG.qkv_sizes[0]] = 0
    sinks = np.full(CONFIG.num_heads, sink, DTYPE)
    (out,) = through_cache(device_backend, CONFIG, None, 128, [qkv], sinks, [[254], [4], [1], [1]], 256)
    keys = np.arange(1, 261)[:, None]
    np.testing.assert_allclose(
        np.float32(out), np.broadcast_to(keys / (keys + np.exp(sink)), out.shape), rtol=TOLERANCE / 3
    )


def test_large_logits_keep_the_sinks_weight(device_backend):
    generator = np.random.default_rng(0)
    qkv, sinks = random_qkv(generator, 260, CONFIG), generator.normal(40, 1, CONFIG.num_heads).astype(DTYPE)
    qkv[:, : CONFIG.qkv_sizes[0]] *= 16
    (out,) = through_cache(device_backend, CONFIG, None, 128, [qkv], sinks, [[254], [6]], 256)
    want = written_out(qkv, sinks, CONFIG, None)
    assert np.linalg.norm(np.float64(out) - want) / np.linalg.norm(want) < 2 * TOLERANCE


@pytest.mark.parametrize(("window", "width"), [(None, 256), (128, 256), (None, 64)] if ON_GPU else [(None, 256)])
def test_a_pool_can_hold_fp8(device_backend, window, width):
    generator = np.random.default_rng(0)
    qkv, sinks = random_qkv(generator, 260, CONFIG), random_sinks(generator, CONFIG)
    counts = [[width - 2]] * (256 // width)
    counts += [[260 - np.sum(counts)]]
    (out,) = through_cache(device_backend, CONFIG, window, 128, [qkv], sinks, counts, width, dtype=jnp.float8_e4m3fn)
    want = written_out(qkv, sinks, CONFIG, window)
    assert 0.015 < np.linalg.norm(np.float64(out) - want) / np.linalg.norm(want) < 0.06  # It keeps 4 bits of 8.


@pytest.mark.parametrize("value", [-10_000, 10_000, 1e6])
def test_fp8_saturates(device_backend, value):
    """Every key and value is the same, and the sink takes no weight."""
    qkv, sinks = np.full((9, sum(CONFIG.qkv_sizes)), value, DTYPE), np.full(CONFIG.num_heads, attention.NO_SINK, DTYPE)
    (out,) = through_cache(device_backend, CONFIG, None, 128, [qkv], sinks, [[8], [1]], 256, dtype=jnp.float8_e4m3fn)
    np.testing.assert_allclose(np.float32(out), np.sign(value) * 448, rtol=0.01)


@pytest.mark.parametrize(("dtype", "head_dim"), [("float32", 64), ("bfloat16", 80)])
def test_a_gpu_says_when_it_takes_the_reference(monkeypatch, caplog, dtype, head_dim):
    monkeypatch.setattr(attention, "on_gpu", lambda: True)
    assert attention.backend_for.__wrapped__(jnp.dtype(dtype), head_dim) == Reference()
    assert f"not {dtype} heads of {head_dim}" in caplog.text


@pytest.mark.parametrize("window", [None, 128 if ON_GPU else 6])
def test_packed_examples_and_their_gradients(backend, window):
    """The rows end in padding, and the second has more examples than a GPU has spare programs."""
    rows = [[700, 1, 130, 290], [2] * 200 + [600]] if ON_GPU else [[200, 1, 9], [2] * 5]
    width = max(map(sum, rows)) + 3
    segment_ids = np.stack([np.pad(np.repeat(np.arange(len(row)), row), (0, width - sum(row)), "edge") for row in rows])
    valid = np.arange(width) < np.array([sum(row) for row in rows])[:, None]
    batch = Batch.of_examples(jnp.asarray(segment_ids), jnp.asarray(valid))

    generator = np.random.default_rng(0)
    qkv, sinks = random_qkv(generator, batch.tokens, CONFIG), random_sinks(generator, CONFIG)
    d_out = generator.standard_normal((batch.tokens, CONFIG.qkv_sizes[0])).astype(DTYPE)

    def oracle(qkv, sinks):
        parts = []
        for number, row in enumerate(rows):
            examples = jnp.split(qkv[number * width :][:width], np.cumsum(row))[:-1]
            pairs = jnp.stack([each for each in examples if len(each) == 2] or [qkv[:2]])
            of_pairs = iter(jax.vmap(lambda each: written_out(each, sinks, CONFIG, window, jnp))(pairs))
            parts += [
                next(of_pairs) if len(each) == 2 else written_out(each, sinks, CONFIG, window, jnp) for each in examples
            ]
            parts.append(jnp.zeros((width - sum(row), d_out.shape[1])))
        return jnp.concatenate(parts)

    def results(function, *arrays):
        out, pull_back = jax.vjp(function, *arrays[:2])
        d_qkv, d_sinks = pull_back(arrays[2])
        return [out, *jnp.split(d_qkv, np.cumsum(CONFIG.qkv_sizes[:2]), axis=1), d_sinks]

    got = results(functools.partial(uncached, backend, CONFIG, window, batch), qkv, sinks, d_out)
    with jax.default_matmul_precision("highest"), jax.default_device(jax.devices("cpu")[0]):
        want = jax.jit(functools.partial(results, oracle))(*map(np.float32, (qkv, sinks, d_out)))
    for ours, theirs in zip(map(np.float64, got), map(np.float64, want), strict=True):
        assert np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) < TOLERANCE
        assert ours.ndim == 1 or not ours[~valid.reshape(-1)].any()


def test_only_the_queries_with_most_of_the_keys_are_split_and_always_at_the_same_positions():
    assert part_starts(2**17)[[1, 16, 17, 24, -1]].tolist() == [256, 4096, 4608, 8192, 2**17 - 8192]
    lengths = jnp.array([600, 5, *[300] * 30])
    pages = PageTables(*[jnp.zeros((32, 1), jnp.int32)] * 2, jnp.arange(32))
    tiles = tiles_of(Batch.of_rows(1, jnp.ones(32, jnp.int32), lengths - 1, pages), 8, None, part_starts(2**17))

    used = [Tile(*row) for row in tiles.table.tolist() if row[0]]
    spans = [(tile.source, tile.key_start, tile.key_end, tile.part_row) for tile in used]
    assert spans[:4] == [(0, 512, 600, 2), (0, 256, 512, 1), (0, 0, 256, 0), (1, 0, 5, -1)]
    assert spans[4:] == [(request, 0, 300, -1) for request in range(2, 32)]


def test_neighbouring_decodes_are_grouped_by_their_common_pages():
    table = np.arange(9 * 40, dtype=np.int32).reshape(9, 40)
    table[:, :2] = table[0, :2]  # A system prompt, too short beside these requests' own keys.
    table[1:6, :12] = table[1, :12]
    table[3, 10:] = -table[3, 10:]
    table[7:] = table[6]  # Past position 1,100, these are left over from earlier requests.
    positions, counts = jnp.array([2000] * 6 + [1100] * 3), jnp.array([1] * 8 + [2])
    batch = Batch.of(10, jnp.arange(9), counts, positions, PageTables(table, table, jnp.arange(9)))

    shared = shared_prefixes(jax.tree.map(jnp.asarray, batch), 128, most=3)
    assert shared.leader.tolist() == [0, 1, 1, 1, 4, 4, 6, 6, 8]
    assert shared.length.tolist() == [0, 1280, 1280, 1280, 1536, 1536, 1024, 1024, 0]


SHARED = [
    # Page size, and each group's common keys and requests.
    (16, [(290, 3), (0, 1), (530, 2)]),
    *(
        pytest.param(*case, marks=pytest.mark.skipif(not ON_GPU, reason="the interpreter is slow"))
        for case in [(128, [(1500, 19), (0, 2), (400, 8)]), (128, [(300, 9)] * 40), (256, [(2500, 5)])]
    ),
]


@pytest.mark.parametrize(("page_size", "groups"), SHARED)
def test_decodes_that_share_pages_read_them_in_one_tile(page_size, groups):
    """One step of decodes, over a pool that the reference has filled. All that is unused holds NaN."""
    backend = attention.backend_for(DTYPE, 64) if ON_GPU else TritonAttention(Interpreter(90))
    generator = np.random.default_rng(0)
    sinks, width = random_sinks(generator, CONFIG), 3072 // page_size
    sequences, rows = [], []
    for common, count in groups:
        prefix, first = random_qkv(generator, common, CONFIG), len(rows) * width
        for own in generator.integers(1, 300, count):
            sequences.append(np.concatenate([prefix, random_qkv(generator, own, CONFIG)]))
            rows.append(np.arange(width) + np.where(np.arange(width) < common // page_size, first, len(rows) * width))
    table, positions = jnp.array(rows), jnp.array([len(each) - 1 for each in sequences])

    @functools.partial(jax.jit, donate_argnames="pool")
    def fill(pool, qkv, slot):
        batch = Batch.of_rows(len(qkv), positions[slot], pages=PageTables(table, table, slot))
        return Reference().store(qkv, pool, attention.prepare(Reference(), CONFIG, None, batch, pool))[1]

    pool = empty_pool(CONFIG, DTYPE, table.size, page_size) + jnp.nan
    for slot, qkv in enumerate(sequences):
        pool = fill(pool, np.pad(qkv, ((0, 3072 - len(qkv)), (0, 0))), np.int32([slot]))

    batch = Batch.of_rows(1, jnp.ones_like(positions), positions, PageTables(table, table, jnp.arange(len(table))))
    out, pool = cached(backend, CONFIG, None, batch, np.stack([each[-1] for each in sequences]), sinks, pool)
    for index in generator.permutation(len(sequences))[:12]:
        assert worst_error(out[index], written_out(sequences[index], sinks, CONFIG, None)[-1]) < TOLERANCE
    assert np.isfinite(np.float32(out)).all()

    tiles = Tile(*np.asarray(jax.jit(backend.tiles, static_argnums=(1, 2))(batch, CONFIG, None, pool).table).T)
    keys = (tiles.key_end - tiles.key_start)[tiles.query_count > 0]
    assert keys.sum() < 0.75 * sum(map(len, sequences))


@pytest.mark.gpu
@pytest.mark.parametrize(("window", "page_size"), [(None, 128), (None, 16), (128, 128)])
def test_the_same_bits_however_a_sequence_is_cut_and_its_keys_are_split(window, page_size):
    backend, generator = TritonAttention(attention.launcher(), batch_invariant=True), np.random.default_rng(0)
    qkv, sinks = random_qkv(generator, 6300, CONFIG), random_sinks(generator, CONFIG)
    whole = np.asarray(uncached(backend, CONFIG, window, Batch.of_rows(6300, jnp.array([6300])), qkv, sinks))
    assert worst_error(whole[:2500], written_out(qkv[:2500], sinks, CONFIG, window)) < TOLERANCE

    cuts = {2: [1] * 300, 256: [255] * 8 + [5, 6, 1] + [255] * 8 + [1] * 9, 2048: [2045, 7, 2040, 9, 1, 2047, 1]}
    for tokens, counts in cuts.items():
        (out,) = through_cache(backend, CONFIG, window, page_size, [qkv], sinks, np.c_[counts], tokens)
        np.testing.assert_array_equal(np.float32(out), np.float32(whole[: len(out)]), f"in steps of {tokens}")


@pytest.mark.gpu
def test_a_pool_past_32_bits():
    config, generator = config_of(64, 8), np.random.default_rng(0)
    qkv, sinks = random_qkv(generator, 300, config), random_sinks(generator, config)
    backend = attention.backend_for(DTYPE, 64)
    near, far = (
        through_cache(backend, config, None, 128, [qkv], sinks, [[149], [150], [1]], 256, first_page)
        for first_page in (0, 2**15)
    )
    np.testing.assert_array_equal(near, far)


@pytest.mark.gpu
def test_vmap_takes_each_batch_alone():
    generator = np.random.default_rng(0)
    qkv, sinks = random_qkv(generator, 3 * 70, CONFIG).reshape(3, 70, -1), random_sinks(generator, CONFIG)
    batch = Batch.of_rows(70, jnp.array([70]))

    def loss(qkv):
        return uncached(attention.backend_for(DTYPE, 64), CONFIG, None, batch, qkv, sinks).astype(jnp.float32).sum()

    np.testing.assert_array_equal(jax.vmap(jax.grad(loss))(qkv), [jax.grad(loss)(each) for each in qkv])
