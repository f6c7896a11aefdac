"""Checks of `bridge.moe` and its exchanges, against plain NumPy and PyTorch."""

import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

import bridge
import jax_moe
from jax_moe import LLM
from tests.support.ranks import job
from tests.support.ranks.job import (
    DTYPE,
    FOLDER,
    FOR_ONE_PROMPT,
    GIVEN,
    GREEDY,
    NOISE,
    RANK,
    RANKS,
    group_size,
    ids_of,
    own,
    own_experts,
    shard,
    sharded,
    sharded_experts,
)
from tests.support.reference import Layer, relative_error, worst_row_error


def contract(exchange, hidden=2880):
    layer = Layer.seeded(8, hidden + -hidden % 64, 64)
    layer.matrices = [layer.matrices[0][:, :hidden], layer.matrices[1][..., :hidden]]
    layer.biases[1] = layer.biases[1][:, :hidden]
    experts = jax.tree.map(sharded_experts, layer.experts() if hidden % 64 == 0 else layer.experts("dense", DTYPE))
    call = jax.jit(lambda *args: bridge.moe(*args, mesh=job.mesh, exchange=exchange))
    x, even, gates = layer.inputs(16 * RANKS, dtype=DTYPE)
    idle = np.where(np.arange(len(x))[:, None] < 16, -1, even)
    for name, ids in {
        "even": even,
        "all to one": even % (8 // group_size()),
        "idle rank": idle,
        "empty": even * 0 - 1,
    }.items():
        error = worst_row_error(shard(call(*map(sharded, (x, ids, gates)), experts)), own(layer(x, ids, gates)))
        print(f"{exchange}, {name}: worst row error {error:.4f}")
        assert error < NOISE
    assert np.isnan(shard(call(*map(sharded, (x, even + 8, gates)), experts))).all()

    def pull_back(x, ids, gates, experts, d_out):
        return jax.vjp(lambda x, gates: call(x, ids, gates, experts), x, gates)[1](d_out)

    d_out = x[::-1].copy()
    ours = jax.jit(pull_back)(*map(sharded, (x, idle, gates)), experts, sharded(d_out))
    for got, want in zip(ours, layer.gradients(x, idle, gates, d_out), strict=False):
        assert relative_error(shard(got), own(want)) < 3 * NOISE

    if hidden % 64 == 0:
        ones = bridge.Experts.mxfp4(*(array * 0 for array in layer.packed), None, np.ones((8, hidden)))
        y = call(*map(sharded, (x, even, gates * 0 + 0.25)), jax.tree.map(sharded_experts, ones))
        assert (shard(y) == 1).all()


def all_to_all():
    contract("all_to_all")


def deepep():
    contract("deepep")


def deepep_padded():
    contract("deepep", hidden=72)


def deepep_as_across_nodes():
    """Its padding and its counts on the host, though on one node's kernels."""
    apart = bridge.exchange.group.world()._replace(hosts=list(map(str, range(RANKS))))
    bridge.exchange.select._deepep.cache_clear()
    with mock.patch.object(bridge.exchange.group, "world", return_value=apart):
        uncaptured = bridge.exchange.select._deepep(RANKS, 2880)
    bridge.exchange.select._exchange.cache_clear()
    assert bridge.exchange.choose_exchange("deepep", job.mesh, 8 // RANKS, 2880, "bfloat16") is uncaptured
    assert not uncaptured.capturable
    contract("deepep")


def independent_calls():
    """No data dependency orders the two layers, and each rank is ready for another one first, in both passes."""
    layer, rows = Layer.seeded(), PartitionSpec(job.mesh.axis_names)
    x, ids, gates = layer.inputs(16 * RANKS, dtype=DTYPE)
    inputs = [x, x[::-1].copy()]
    pauses = [np.float32(np.arange(RANKS) % 2 == turn) / 5 for turn in (0, 1)]

    def slowly(x, pause):
        time.sleep(float(pause.detach()[0]))
        return x.clone()

    def delayed(x, pause):
        square = jnp.full((512, 512), x[0, 0])  # XLA goes on from a large product on another thread.
        x = jnp.where((square @ square).sum() < 0, 0, x)
        return bridge.torch_call(slowly, x)(x, pause)

    late = jax.shard_map(delayed, mesh=job.mesh, in_specs=rows, out_specs=rows)

    @jax.jit
    def both(inputs, pauses, ids, gates, experts):
        def one(x, pause):
            y, pull_back = jax.vjp(lambda x: bridge.moe(x, ids, gates, experts, mesh=job.mesh), late(x, pause))
            return y, *pull_back(late(2 * x, pause))

        return list(map(one, inputs, pauses))

    operands = [[sharded(each) for each in group] for group in (inputs, pauses)] + [sharded(ids), sharded(gates)]
    experts = jax.tree.map(sharded_experts, layer.experts())
    for _ in range(3):
        for each, (y, d_x) in zip(inputs, both(*operands, experts), strict=True):
            assert relative_error(shard(y), own(layer(each, ids, gates))) < NOISE
            assert relative_error(shard(d_x), own(layer.gradients(each, ids, gates, 2 * each)[0])) < 3 * NOISE


def large_calls():
    """Seven tokens go in three calls, and each rank has scratch for those of one call only."""
    layer, kernel = Layer.seeded(), bridge.kernels.select.reference()
    x, ids, gates = layer.inputs(7 * RANKS, dtype=np.float32)
    arguments = *map(sharded, (x, ids, gates)), jax.tree.map(sharded_experts, layer.experts("dense", np.float32))

    def total(*arguments):
        y = bridge.moe(*arguments, mesh=job.mesh)
        return y.sum(), y

    with (
        mock.patch("bridge.experts.autodiff._MOST_RECEIVED", 3 * RANKS),
        mock.patch.object(kernel, "backward_scratch", wraps=kernel.backward_scratch) as scratch,
    ):
        (d_x, d_experts), y = jax.jit(jax.grad(total, (0, 3), has_aux=True))(*arguments)
    assert {call.args[0].tokens for call in scratch.call_args_list} == {2 * RANKS, 3 * RANKS}

    want = layer.gradients(x, ids, gates, np.ones_like(x))
    assert relative_error(shard(y), own(layer(x, ids, gates))) < 1e-5
    assert relative_error(shard(d_x), own(want[0])) < 1e-5
    assert relative_error(shard(d_experts.down.weight), own_experts(want[3])) < 1e-5


def own_shard_map():
    layer, explicit = Layer.seeded(), jax.make_mesh((RANKS,), ("x",))
    x, ids, gates = layer.inputs(4 * RANKS, dtype=np.float32)
    arguments = jax.tree.map(
        lambda array: sharded(array, explicit), (x, ids, gates, layer.experts("dense", np.float32))
    )
    rows = PartitionSpec("x")
    inside = jax.shard_map(lambda *args: bridge.moe(*args, mesh=explicit), mesh=explicit, in_specs=rows, out_specs=rows)
    with jax.set_mesh(explicit):
        for call in (inside, lambda *args: bridge.moe(*args, mesh=explicit)):
            d_x, d_experts = jax.jit(jax.grad(lambda *args, call=call: call(*args).sum(), (0, 3)))(*arguments)
            want = layer.gradients(x, ids, gates, np.ones_like(x))
            assert relative_error(shard(d_x), own(want[0])) < 1e-5
            assert relative_error(shard(d_experts.down.weight), own(want[3])) < 1e-5

        model = jax_moe.load(GIVEN["dense"], mesh=explicit)
        np.testing.assert_allclose(shard(model(np.array(GIVEN["ids"]))), own(np.load(FOLDER / "logits.npy")), atol=1e-4)
        assert ids_of(LLM(model, **FOR_ONE_PROMPT).generate(GIVEN["prompts"][1], GREEDY)) == [GIVEN["greedy"][1]]


def deepep_missing_on_one_rank():
    from bridge.exchange import deepep, select

    library = mock.Mock(side_effect=ImportError("it is not here") if RANK == 1 else None)
    with mock.patch.object(deepep, "library", library):
        try:
            select._deepep(RANKS, 2880)
        except ImportError as error:
            assert str(error).startswith("it is not here" if RANK == 1 else "rank 1 cannot load DeepEP")
        else:
            raise AssertionError("it must fail on every rank")
