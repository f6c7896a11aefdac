"""The experts with FP8 activations, against float32.

E4M3 has three bits of mantissa, so one rounding is wrong by 2.7% on average. The layer rounds twice, and SwiGLU
multiplies two rounded sums, which makes about 4.5% in all.
"""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from bridge.exchange.base import Identity
from bridge.experts import with_adapters
from bridge.experts.autodiff import on_this_rank
from bridge.experts.layer import MoeBackend
from bridge.spec import Adapters, LowRank
from tests.support.reference import Layer, relative_error, worst_row_error

pytestmark = pytest.mark.gpu

FP8 = MoeBackend("ogs", Identity(), activation_dtype="fp8")
TOKENS = 512


@pytest.fixture(autouse=True)
def needs_hopper():
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only Hopper has these kernels")


@functools.cache
def seeded():
    """Return a layer with GPT-OSS's hidden size, whose sides both end in half a step and in a part of a block."""
    return Layer.seeded(32, 2880, 320)


def in_fp8(inputs, experts):
    return np.float32(on_this_rank(FP8, *inputs, experts))


@pytest.mark.parametrize("count", [TOKENS, 1000, 4096])
def test_a_large_batch_is_as_near_to_float32_as_e4m3_allows(fp8_calls, count):
    layer = seeded()
    inputs = layer.inputs(count)
    got, want = in_fp8(inputs, layer.experts()), layer(*inputs)
    assert fp8_calls == [count]
    assert 0.02 < relative_error(got, want) < 0.055
    assert worst_row_error(got, want) < 0.09


def test_a_small_batch_stays_in_bfloat16(fp8_calls):
    layer = seeded()
    inputs = layer.inputs(32)
    assert worst_row_error(in_fp8(inputs, layer.experts()), layer(*inputs)) < 0.01
    assert not fp8_calls


@pytest.mark.parametrize("count", [TOKENS, 1000, 4096])
def test_experts_that_end_on_either_side_of_a_tiles_edge_and_pairs_without_one(count):
    layer, generator = seeded(), np.random.default_rng(0)
    experts, (x, _, gates) = layer.experts(), layer.inputs(count)
    for edges in ([32, 64, 96, 128], [160, 192, 256]):  # The second routing is new to the graph that replays it.
        counts = [1] + [edge + step for edge in edges for step in (-1, 0, 1)]
        ids = np.full(4 * count, -1, np.int32)
        ids[: sum(counts)] = np.repeat(generator.permutation(32)[: len(counts)], counts)
        inputs = x, generator.permutation(ids).reshape(count, 4), gates
        assert worst_row_error(in_fp8(inputs, experts), layer(*inputs)) < 0.12


def test_huge_tiny_and_zero_activations():
    layer = seeded()
    x, ids, gates = layer.inputs(TOKENS)
    x[:100, 7] = 10_000
    x[100:200] *= 1e-20
    x[200:300] = 0
    x[300:400] *= 10_000
    got, want = in_fp8((x, ids, gates), layer.experts()), layer(x, ids, gates)

    assert np.isfinite(got).all()
    for rows in (slice(0, 100), slice(100, 300), slice(400, None)):
        assert relative_error(got[rows], want[rows]) < 0.06
    # SwiGLU is a step at this size, so each sum whose sign the rounding changes is wholly wrong.
    assert relative_error(got[300:400], want[300:400]) < 0.3


@pytest.mark.parametrize("span", [16, 100])
def test_block_scales_far_apart(span):
    base, generator = seeded(), np.random.default_rng(0)
    packed = list(base.packed)
    for index in (1, 3):
        scales = packed[index]
        packed[index] = np.uint8(scales - generator.integers(0, span, scales.shape) * (np.arange(scales.shape[2]) > 1))
    layer = Layer(packed, [np.zeros_like(bias) for bias in base.biases])
    inputs = layer.inputs(TOKENS)
    assert relative_error(in_fp8(inputs, layer.experts()), layer(*inputs)) < 0.06


def test_a_block_of_zeros_with_a_large_scale_does_not_hurt_its_neighbours():
    base = seeded()

    def with_scale(scale):
        blocks, scales = base.packed[0].copy(), base.packed[1].copy()
        blocks[:, :, 0], scales[:, :, 0] = 0, scale
        return in_fp8(base.inputs(TOKENS), Layer([blocks, scales, *base.packed[2:]], base.biases).experts())

    assert relative_error(with_scale(base.packed[1].min() + 12), with_scale(0)) < 0.005


def test_layers_without_such_a_kernel_are_refused_even_in_a_small_batch():
    layer = Layer.seeded()
    adapter = LowRank(jnp.zeros((8, 64, 4), jnp.bfloat16), jnp.zeros((8, 4, 128), jnp.bfloat16))
    for experts, message in [
        (layer.experts("dense"), "needs experts in MXFP4"),
        (with_adapters(layer.experts(), Adapters(None, adapter)), "cannot run with adapters on the experts"),
        (Layer.seeded(limit=None).experts(), "needs SwiGLU's limit"),
    ]:
        with pytest.raises(ValueError, match=f'moe_activation_dtype="fp8" {message}'):
            in_fp8(layer.inputs(2), experts)
