import copy
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from jax.sharding import PartitionSpec

import bridge
import jax_moe
from bridge.experts import router
from bridge.kernels import select
from tests.support.checkpoints import by_name, gradients_of, routing_of, tokens
from tests.support.reference import Layer, relative_error

X = np.random.default_rng(0).standard_normal((3, 4, 5)).astype(np.float32)
W = X[0, 0] * 2
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def returning(x, w):
    return torch.sin(x) * w


def writing(x, w, *, out):
    torch.mul(torch.sin(x), w, out=out)


def in_jax(x, w):
    return jnp.sin(x) * w


def total(f):
    return lambda *args: (f(*args) ** 2).sum()


def in_shard_map(f):
    mesh, rows = jax.sharding.Mesh(jax.local_devices()[:1], ("x",)), PartitionSpec("x")
    return jax.shard_map(f, mesh=mesh, in_specs=(rows, PartitionSpec()), out_specs=rows)


def scanned(f):
    return lambda x, w: jax.lax.scan(lambda x, _: (f(x, w), None), x, length=2)[0]


def both(f):
    return jax.grad(total(f), (0, 1))


TRANSFORMATIONS = {
    "grad": lambda f, x, w: both(f)(x[0], w),
    "grad of one": lambda f, x, w: jax.grad(total(f))(x[0], w),
    "vmap": lambda f, x, w: jax.vmap(f, (0, None))(x, w),
    "vmap twice": lambda f, x, w: jax.vmap(jax.vmap(f, (0, None)), (0, None))(jnp.stack([x, x / 2]), w),
    "vmap of weights": lambda f, x, w: jax.vmap(f, (None, 0))(x[0], jnp.stack([w, w / 2])),
    "grad of vmap": lambda f, x, w: both(jax.vmap(f, (0, None)))(x, w),
    "vmap of grad": lambda f, x, w: jax.vmap(both(f), (0, None))(x, w),
    "grad of scan": lambda f, x, w: both(scanned(f))(x[0], w),
    "grad of remat": lambda f, x, w: both(jax.checkpoint(f))(x[0], w),
    "grad of shard_map": lambda f, x, w: jax.jit(both(in_shard_map(f)))(x[0], w),
}


@pytest.mark.parametrize("fn", [returning, writing])
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_torch_call(fn, name):
    ours, want = (TRANSFORMATIONS[name](f, X, W) for f in (bridge.torch_call(fn, X[0]), in_jax))
    jax.tree.map(close, ours, want)


def test_torch_call_with_integers_and_an_unused_result():
    shapes = X[0, :2], jax.ShapeDtypeStruct((2,), np.int32), X[0]
    f = bridge.torch_call(lambda x, rows: (x[rows], rows + 1, x * 3), shapes)
    want = np.zeros((4, 5))
    want[3] = 2
    np.testing.assert_array_equal(jax.grad(lambda x: f(x, jnp.array([3, 3]))[0].sum())(X[0]), want)


def test_a_function_that_autograd_cannot_follow_says_so():
    f = bridge.torch_call(lambda x: torch.from_numpy(x.detach().numpy() * 2), X)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="autograd sees no path"):
        jax.grad(total(f))(X).block_until_ready()


@pytest.fixture(scope="module")
def layer():
    return Layer.seeded(hidden=64)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_moe(layer, name):
    experts, (x, ids, gates) = layer.experts("dense", np.float32), layer.inputs(12, dtype=np.float32)

    def ours(x, down):
        return bridge.moe(x, ids[:4], gates[:4], dataclasses.replace(experts, down=experts.down._replace(weight=down)))

    def written_out(x, down):
        first = jnp.einsum("th,tkhi->tki", x, experts.gate_up.weight[ids[:4]]) + experts.gate_up.bias[ids[:4]]
        gate, up = jnp.minimum(first[..., ::2], 7), jnp.clip(first[..., 1::2], -7, 7)
        second = jnp.einsum("tki,tkih->tkh", gate * jax.nn.sigmoid(1.702 * gate) * (up + 1), down[ids[:4]])
        return jnp.einsum("tk,tkh->th", gates[:4], second + experts.down.bias[ids[:4]])

    got, want = (TRANSFORMATIONS[name](f, x.reshape(3, 4, -1), experts.down.weight) for f in (ours, written_out))
    assert max(jax.tree.leaves(jax.tree.map(relative_error, got, want))) < 1e-4


def test_vmap_over_tokens_is_one_call(layer, monkeypatch):
    kernel = select.reference()
    run = kernel.run
    sizes = []

    def counted(spec, *args):
        sizes.append(spec.tokens)
        run(spec, *args)

    monkeypatch.setattr(kernel, "run", counted)
    inputs = layer.inputs(7, dtype=np.float32)
    close(jax.vmap(bridge.moe, (0, 0, 0, None))(*inputs, layer.experts()), layer(*inputs))
    assert sizes == [7]


def test_eval_shape_and_what_cannot_work(layer, narrow_model):
    (x, ids, gates), experts = layer.inputs(3, dtype=np.float32), layer.experts()
    assert jax.eval_shape(lambda model: model(tokens(2, 5)), narrow_model).shape == (2, 5, 261)
    for f in (lambda x: bridge.moe(x, ids, gates, experts), bridge.torch_call(torch.sin, x)):
        assert jax.eval_shape(f, x).shape == x.shape
        with pytest.raises(TypeError, match="forward-mode"):
            jax.jvp(f, (x,), (x,))
        with pytest.raises(NotImplementedError, match="first derivatives in reverse mode only"):
            jax.grad(total(jax.grad(total(f))))(x)
    with pytest.raises(NotImplementedError, match="attention over the cache has no gradient"):
        nnx.grad(lambda model: model.step(tokens(1, 2), model.init_cache(1, 4))[0].sum())(narrow_model)


@pytest.mark.any_device
@pytest.mark.parametrize(("kind", "hidden"), [("mxfp4", 128), ("mxfp4", 2880), ("dense", 128)])
def test_gradients_of_the_layer_in_bfloat16(kind, hidden):
    layer = Layer.seeded(hidden=hidden, intermediate=192)
    x, ids, gates = layer.inputs(50)
    ids[3], ids[4, 1] = -1, -1
    _, pull_back = jax.vjp(lambda x, gates, experts: bridge.moe(x, ids, gates, experts), x, gates, layer.experts(kind))
    d_x, d_gates, d_experts = pull_back(x[::-1])
    ours = [d_x, d_gates, d_experts.gate_up.weight, d_experts.down.weight, d_experts.gate_up.bias, d_experts.down.bias]
    for got, want in zip(ours, layer.gradients(x, ids, gates, x[::-1].copy()), strict=True):
        assert (kind, got.dtype) == ("mxfp4", jax.dtypes.float0) or relative_error(got, want) < 0.03


IDS, LENGTHS = tokens(2, 200), [200, 150]
score = nnx.jit(nnx.grad(lambda model, *batch: model.logprobs(*batch).sum()))


@pytest.mark.parametrize("layout", ["dense", "mxfp4"])
def test_every_gradient_equals_that_of_transformers(tiny, layout):
    want = gradients_of(tiny.oracle, IDS, LENGTHS)
    ours = by_name(score(jax_moe.load(getattr(tiny, layout)), IDS, np.array(LENGTHS)))
    frozen = {name for name in want if layout == "mxfp4" and "experts" in name and name.endswith("weight")}
    assert set(ours) == set(want) - frozen
    assert max(relative_error(got, want[name]) for name, got in ours.items()) < 1e-4


@pytest.mark.any_device
def test_gradients_in_bfloat16_are_as_close_as_those_of_transformers(tiny):
    rounded = copy.deepcopy(tiny.oracle).to(torch.bfloat16)
    theirs = gradients_of(rounded, IDS, LENGTHS)
    want = gradients_of(rounded.float(), IDS, LENGTHS)
    ours = by_name(score(jax_moe.load(tiny.mxfp4, "bfloat16"), IDS, np.array(LENGTHS), routing_of(rounded, IDS)))
    worst = [max(relative_error(each[name], want[name]) for name in ours) for each in (ours, theirs)]
    print("worst gradient error, ours and theirs:", *worst)
    assert worst[0] < 1.5 * worst[1]


def test_the_model_under_vmap_remat_and_shard_map(narrow_model):
    ids = tokens(3, 2, 9)
    want = narrow_model(ids.reshape(6, 9)).reshape(3, 2, 9, -1)
    close(jax.vmap(narrow_model)(ids), want)
    close(jax.jit(jax.checkpoint(lambda model: model(ids[0])))(narrow_model), want[0])
    close(in_shard_map(lambda ids, model: model(ids))(ids[0], narrow_model), want[0])


def test_one_traced_call_differentiated_for_different_arguments():
    f = bridge.torch_call(returning, X[0])
    for arguments in ((0, 1), 0, (0, 1), 1):
        jax.tree.map(close, *(jax.grad(total(jax.vmap(g, (0, None))), arguments)(X, W) for g in (f, in_jax)))


def test_frozen_experts_cost_no_weight_gradients(layer):
    (x, ids, gates), experts = layer.inputs(3, dtype=np.float32), layer.experts("dense", np.float32)
    loss = total(lambda x, experts: bridge.moe(x, ids, gates, experts))
    programs = [jax.jit(jax.grad(loss, wanted)).lower(x, experts).compile().as_text() for wanted in (0, (0, 1))]
    assert [program.count('custom_call_target="xla_buffer') for program in programs] == [2, 3]


def test_the_fused_router_takes_its_rules_from_the_plain_one(monkeypatch):
    """A stand-in for the kernel, which only a GPU runs, writes zeros: so whatever is not zero came from `plain`."""

    def write_zeros(out, *operands):
        jax.tree.map(torch.Tensor.zero_, out)

    monkeypatch.setattr(router, "_warm_kernel", lambda *shapes: write_zeros)

    def plain(x, valid, scale, weight, bias):
        logits, ids = jax.lax.top_k(x * scale @ weight.T + bias, 2)
        return x * scale, jnp.where(valid[:, None], ids, -1), jax.nn.softmax(logits)

    x, *weights = (np.random.default_rng(0).standard_normal(s, np.float32) for s in ((5, 3, 8), 8, (4, 8), 4))
    results = []
    for route in (plain, router.fused(plain, 0, 2)):

        def gates(x, route=route):
            return route(x, jnp.ones(3, bool), *weights)[2][:, 0].sum()

        gradient = jax.grad(jax.checkpoint(gates))
        results.append([jax.vmap(gates)(x), jax.jit(gradient)(x[0]), jax.vmap(gradient)(x)])
    assert gates(x[0]) == 0
    for want, got in zip(*results, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-6)
