"""Adapters on the experts, against plain PyTorch with each adapter added to its matrix."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bridge
from bridge.exchange.base import Identity
from bridge.experts import MoeBackend, dequantized, on_this_rank, with_adapters
from bridge.kernels import resolve_backend
from bridge.spec import Adapters, LowRank
from tests.support.reference import Layer, relative_error, tensor, worst_row_error

pytestmark = pytest.mark.any_device
BFLOAT16_NOISE = 0.015


def seeded_adapters(layer, ranks, dtype=jnp.bfloat16):
    generator = np.random.default_rng(1)

    def low_rank(matrix, rank):
        experts, inputs, outputs = matrix.shape
        a = generator.standard_normal((experts, inputs, rank), np.float32) / inputs**0.5
        b = generator.standard_normal((experts, rank, outputs), np.float32) / rank**0.5 / 2
        return LowRank(a.astype(dtype), b.astype(dtype))

    return Adapters(*(low_rank(*pair) if pair[1] else None for pair in zip(layer.matrices, ranks, strict=True)))


def merged(layer, adapters, part=slice(None)):
    layer = copy.copy(layer)
    layer.matrices = [
        matrix + tensor(each.a[..., part]) @ tensor(each.b[:, part]) if each else matrix
        for matrix, each in zip(layer.matrices, adapters, strict=True)
    ]
    return layer


def check_gradients(layer, experts, adapters, inputs, noise):
    x, ids, gates = inputs
    d_out = x[::-1].copy()

    y, pull_back = jax.vjp(
        lambda x, gates, each: bridge.moe(x, ids, gates, with_adapters(experts, each)), x, gates, adapters
    )
    d_x, d_gates, d_adapters = pull_back(d_out)

    want = merged(layer, adapters).gradients(x, ids, gates, d_out)
    assert worst_row_error(y, merged(layer, adapters)(x, ids, gates)) < noise
    assert relative_error(d_x, want[0]) < noise and relative_error(d_gates, want[1]) < noise
    for got, adapter, d_matrix in zip(d_adapters, adapters, want[2:4], strict=True):
        assert relative_error(got.a, d_matrix @ np.float32(adapter.b).mT) < noise
        assert relative_error(got.b, np.float32(adapter.a).mT @ d_matrix) < noise


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "rank"), [("mxfp4", 0), ("mxfp4", 40), ("dense", 16)])
def test_the_same_bits_at_every_size(kind, rank):
    """For 32 experts, these sizes take each kernel and each height of tile."""
    layer, backend = Layer.seeded(32, 2880, 320), MoeBackend("ogs", Identity(), batch_invariant=True)
    adapters, inputs = seeded_adapters(layer, (rank, rank)), layer.inputs(1100)
    experts = layer.experts(kind)

    def first(count, adapters, mask=None):
        tokens = (each[:count] for each in inputs)
        return np.float32(on_this_rank(backend, *tokens, with_adapters(experts, adapters), mask))

    whole = first(1100, adapters)
    assert worst_row_error(whole, merged(layer, adapters)(*inputs)) < BFLOAT16_NOISE
    unequal = {count: (first(count, adapters) != whole[:count]).sum() for count in (1, 2, 96, 97, 130, 260, 500)}
    assert unequal == dict.fromkeys(unequal, 0)

    zeros = jax.tree.map(np.zeros_like, adapters)
    for count in (2, 130) if rank else ():
        np.testing.assert_array_equal(first(count, zeros), first(1100, Adapters(None, None))[:count])
        np.testing.assert_array_equal(first(count, adapters, np.ones((count, rank), bool)), whole[:count])


@pytest.mark.parametrize(("tokens", "ranks"), [(1, (16, 16)), (37, (3, 0)), (37, (0, 40)), (300, (16, 16))])
def test_the_result(tokens, ranks):
    layer = Layer.seeded(hidden=192)
    adapters, (x, ids, gates) = seeded_adapters(layer, ranks), layer.inputs(tokens)
    ids[::3, 0] = -1
    want = merged(layer, adapters)(x, ids, gates)

    y = jax.jit(bridge.moe)(x, ids, gates, with_adapters(layer.experts(), adapters))
    assert worst_row_error(y, want) < BFLOAT16_NOISE < 0.1 < relative_error(layer(x, ids, gates), want)


@pytest.mark.gpu
def test_full_width():
    layer = Layer.seeded(8, 2880, 2880)
    adapters = seeded_adapters(layer, (16, 16))
    experts, want = with_adapters(layer.experts(), adapters), merged(layer, adapters)
    for count in (1, 32, 300):
        for seed in range(3):  # The later ones replay a graph, in which the kernels overlap.
            inputs = layer.inputs(count, seed=seed)
            assert worst_row_error(jax.jit(bridge.moe)(*inputs, experts), want(*inputs)) < BFLOAT16_NOISE

    for count in (300, 1500):  # The second is so many that the experts are unpacked first.
        check_gradients(layer, layer.experts(), adapters, layer.inputs(count), noise=0.02)


def test_each_token_takes_its_own_adapter_or_none():
    layer = Layer.seeded(hidden=192)
    adapters, inputs = seeded_adapters(layer, (16, 16)), layer.inputs(37)
    parts = [slice(0, 8), slice(8, 16), slice(0)]
    mask = np.arange(16) // 8 == np.arange(37)[:, None] % 3

    backend = MoeBackend(resolve_backend("auto"), Identity())
    y = on_this_rank(backend, *inputs, with_adapters(layer.experts(), adapters), mask)
    for first, part in enumerate(parts):
        assert worst_row_error(y[first::3], merged(layer, adapters, part)(*inputs)[first::3]) < BFLOAT16_NOISE


@pytest.mark.parametrize(
    ("kind", "dtype", "ranks", "noise"),
    [("mxfp4", jnp.bfloat16, (16, 16), 0.02), ("mxfp4", jnp.bfloat16, (3, 80), 0.02), ("dense", "f4", (16, 16), 1e-5)],
)
def test_the_gradients(kind, dtype, ranks, noise):
    layer = Layer.seeded(hidden=192)
    x, ids, gates = layer.inputs(37, dtype=dtype)
    ids[3], ids[4, 1] = -1, -1
    check_gradients(layer, layer.experts(kind, dtype), seeded_adapters(layer, ranks, dtype), (x, ids, gates), noise)


def test_each_example_has_its_own_gradient_under_vmap():
    layer = Layer.seeded(hidden=192)
    experts, adapters = layer.experts(), seeded_adapters(layer, (16, 16))
    examples = [np.stack([array, np.roll(array, 1, 1)]) for array in layer.inputs(37)]

    gradient = jax.grad(lambda adapters, *inputs: bridge.moe(*inputs, with_adapters(experts, adapters)).sum())
    both = jax.vmap(gradient, (None, 0, 0, 0))(adapters, *examples)
    second = gradient(adapters, *(array[1] for array in examples))
    assert relative_error(both.down.b[1], second.down.b) < 1e-3 < relative_error(both.down.b[0], second.down.b)


def test_dequantized_experts_are_those_of_transformers():
    layer = Layer.seeded()
    dense = dequantized(layer.experts(), jnp.dtype("bfloat16"))
    for projection, want in zip((dense.gate_up, dense.down), layer.matrices, strict=True):
        np.testing.assert_array_equal(np.float32(projection.weight), want.cpu().numpy())
