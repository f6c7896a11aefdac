import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import bridge
from bridge.kernels.mxfp4 import unpacking
from tests.support.reference import Layer, worst_row_error

pytestmark = pytest.mark.any_device
BFLOAT16_NOISE = 0.01


@pytest.fixture(scope="module")
def layer():
    return Layer.seeded(experts=32)


@pytest.fixture(scope="module")
def experts(layer):
    return layer.experts()


@pytest.mark.parametrize("kind", ["mxfp4", "dense"])
@pytest.mark.parametrize("tokens", [1, 3, 37, 700])
def test_bfloat16_matches_float32_pytorch(layer, kind, tokens):
    inputs = layer.inputs(tokens)
    y = jax.jit(bridge.moe)(*inputs, layer.experts(kind))
    assert y.dtype == jnp.bfloat16
    assert worst_row_error(y, layer(*inputs)) < BFLOAT16_NOISE


@pytest.mark.parametrize(("kind", "backend"), [("mxfp4", "torch"), ("dense", "auto")])
def test_float32_matches_pytorch(layer, kind, backend):
    inputs = layer.inputs(37, dtype=np.float32)
    y = bridge.moe(*inputs, layer.experts(kind, np.float32), backend)
    assert worst_row_error(y, layer(*inputs)) < 1e-5


def test_another_activation_and_top_k():
    layer = Layer.seeded(experts=5, alpha=1.0, limit=None)
    x, ids, gates = layer.inputs(20, top_k=3)
    assert worst_row_error(bridge.moe(x * 4, ids, gates, layer.experts()), layer(x * 4, ids, gates)) < BFLOAT16_NOISE


@pytest.mark.parametrize("kind", ["mxfp4", "dense"])
def test_plain_swiglu(kind):
    layer = Layer.seeded(alpha=1, limit=None, up_offset=0)
    x, ids, gates = layer.inputs(20)
    y, pull_back = jax.vjp(lambda x: bridge.moe(x, ids, gates, layer.experts(kind)), x)
    assert worst_row_error(y, layer(x, ids, gates)) < BFLOAT16_NOISE
    assert worst_row_error(pull_back(x)[0], layer.gradients(x, ids, gates, x)[0]) < 2 * BFLOAT16_NOISE

    with pytest.raises(ValueError, match="needs limit=None"):
        Layer.seeded(up_offset=0).experts(kind)


@pytest.mark.parametrize("tokens", [2, 40])
def test_every_pair_on_two_experts(layer, experts, tokens):
    x, ids, gates = layer.inputs(tokens)
    assert worst_row_error(bridge.moe(x, ids % 2 * 31, gates, experts), layer(x, ids % 2 * 31, gates)) < BFLOAT16_NOISE


def test_minus_one_is_no_expert_whatever_its_gate(layer, experts):
    x, _, _ = layer.inputs(1)
    y = bridge.moe(x, [[-1, 2, -1, -1]], [[np.nan, 0.5, 9, np.inf]], experts)
    assert worst_row_error(y, layer(x, [[2]], np.float32([[0.5]]))) < BFLOAT16_NOISE


@pytest.mark.parametrize(("count", "empty"), [(1, [0]), (37, [1]), (37, slice(None))])
def test_a_row_without_experts_is_exactly_zero(layer, experts, count, empty, monkeypatch):
    kernel = bridge.kernels.select.kernel(bridge.kernels.resolve_backend("auto"))
    run, calls = kernel.run, []

    def poisoned(spec, tokens, weights, out, scratch):
        calls.append(spec)
        for tensor in jax.tree.leaves((out, scratch)):
            tensor.fill_(torch.nan if tensor.is_floating_point() else 2**30)
        run(spec, tokens, weights, out, scratch)

    monkeypatch.setattr(kernel, "run", poisoned)
    x, ids, gates = layer.inputs(count)
    ids[empty], x[empty] = -1, np.nan
    y = np.asarray(bridge.moe(x, ids, gates, experts), np.float32)
    assert calls
    assert not y[empty].any()
    assert worst_row_error(y, layer(x, ids, gates)) < BFLOAT16_NOISE


def test_one_expert_named_twice_counts_twice(layer, experts):
    x, ids, gates = layer.inputs(37)
    ids[:] = 31
    assert worst_row_error(bridge.moe(x, ids, gates, experts), layer(x, ids, gates)) < BFLOAT16_NOISE


def test_the_down_bias_is_weighted_by_the_gates(layer):
    blocks = [np.zeros_like(array) for array in layer.packed]
    experts = bridge.Experts.mxfp4(*blocks, None, np.ones((32, 128)))
    x, ids, _ = layer.inputs(3)
    np.testing.assert_array_equal(bridge.moe(x, ids, np.full((3, 4), 0.25), experts), np.ones((3, 128)))


@pytest.mark.parametrize(("byte", "scale", "values"), [(0x21, 127, [0.5, 1]), (0xF7, 128, [12, -12])])
def test_mxfp4_bytes(byte, scale, values):
    blocks, scales = torch.full((1, 16), byte, dtype=torch.uint8), torch.tensor([scale], dtype=torch.uint8)
    assert unpacking.unpack(blocks, scales, torch.float32).tolist() == values * 16


def test_mxfp4_stays_packed(layer, experts):
    held = sum(leaf.nbytes for leaf in jax.tree.leaves(experts) if leaf.dtype == np.uint8)
    assert held < sum(matrix.numel() for matrix in layer.matrices) * 0.75


def test_leading_axes_views_and_no_tokens(layer, experts):
    x, ids, gates = layer.inputs(37)
    want = bridge.moe(x, ids, gates, experts)
    np.testing.assert_array_equal(bridge.moe(x[None], ids[None], gates[None], experts)[0], want)
    from_views = jax.jit(lambda x, ids, gates, experts: bridge.moe(x.T, ids[:, ::2], gates.T, experts))
    np.testing.assert_array_equal(from_views(x.T, np.repeat(ids, 2, axis=1), gates.T, experts), want)
    assert bridge.moe(x[:0], ids[:0], gates[:0], experts).shape == (0, 128)


@pytest.mark.parametrize("bad", [32, -2])
def test_an_id_that_names_no_expert_is_never_silent(layer, experts, bad):
    x, ids, gates = layer.inputs(3)
    ids[1, 2] = bad
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"expert id {bad} is neither"):
        bridge.moe(x, ids, gates, experts, "torch").block_until_ready()
    if jax.default_backend() == "gpu":
        assert np.isnan(np.float32(bridge.moe(x, ids, gates, experts))).all(axis=1).tolist() == [False, True, False]


def test_bad_arguments(layer, experts):
    x, ids, gates = layer.inputs(3)
    for message, arguments in {
        r"x must be \[..., 128\]": (x[:, :64], ids, gates, experts),
        "expert_ids and gates must both be": (x, ids, gates[:, :2], experts),
        "expert_ids must be integers": (x, gates, gates, experts),
        "bfloat16 or float32": (x.astype(np.float16), ids, gates, experts),
        "but the experts are float32": (x, ids, gates, layer.experts("dense", np.float32)),
        "unknown backend": (x, ids, gates, experts, "pallas"),
    }.items():
        with pytest.raises(ValueError, match=message):
            bridge.moe(*arguments)
    with pytest.raises(ValueError, match=r"gate_up must be float32\[2, 8, 8\], not float32\[2, 8, 4\]"):
        bridge.Experts.dense(np.zeros((2, 8, 4), np.float32), np.zeros((2, 4, 8), np.float32))
    with pytest.raises(ValueError, match="gate_up_scales must be uint8"):
        bridge.Experts.mxfp4(layer.packed[0], np.float32(layer.packed[1]), *layer.packed[2:])
