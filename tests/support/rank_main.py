"""What each process of a test job runs: rank_main.py PORT RANKS RANK FOLDER CHECK...

Each check asserts on this rank's own shards, so none needs a JAX collective unless it says so. CHECK:G runs it in
groups of G ranks.
"""

import atexit
import gc
import json
import re
import socket
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

import bridge
import jax_moe
from jax_moe import LLM, SamplingParams, StructuredOutputsParams
from jax_moe.checkpoint.formats.shards import Safetensors
from jax_moe.distributed.ranks import everyone
from jax_moe.engine import sizing
from jax_moe.model import sharding

port, RANKS, RANK = map(int, sys.argv[1:4])
FOLDER = Path(sys.argv[4])
GIVEN = json.loads((FOLDER / "given.json").read_text())
SMALL = {"block_size": 8, "max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 64}
# Each rank traces every shape of step, and one short prompt needs few.
FOR_ONE_PROMPT = SMALL | {"max_num_seqs": 1, "max_num_batched_tokens": 8}
GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)

atexit.unregister(gc.freeze)  # A test checks that the ranks exit cleanly, so they exit as a user's do.
if "hosts" in GIVEN:
    socket.gethostname = lambda: GIVEN["hosts"][RANK]
mesh = jax_moe.distributed.initialize(f"127.0.0.1:{port}", RANKS, RANK)
ON_GPU = jax.default_backend() == "gpu"
DTYPE, NOISE = (jnp.bfloat16, 0.01) if ON_GPU else (np.float32, 1e-5)


def own(array):
    return np.split(np.asarray(array), RANKS)[RANK]


def group_size():
    return mesh.shape["experts"]


def own_experts(array):
    return np.split(np.asarray(array), group_size())[RANK % group_size()]


def sharded(array, on=None):
    on = on or mesh
    return jax.make_array_from_process_local_data(NamedSharding(on, PartitionSpec(on.axis_names)), own(array))


def sharded_experts(array):
    return jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec("experts")), own_experts(array))


def shard(array):
    return np.asarray(array.addressable_data(0), np.float32)


def ids_of(results):
    return [result.outputs[0].token_ids for result in results]


def contract(exchange, hidden=2880):
    from tests.support.reference import Layer, relative_error, worst_row_error

    layer = Layer.seeded(8, hidden + -hidden % 64, 64)
    layer.matrices = [layer.matrices[0][:, :hidden], layer.matrices[1][..., :hidden]]
    layer.biases[1] = layer.biases[1][:, :hidden]
    experts = jax.tree.map(sharded_experts, layer.experts() if hidden % 64 == 0 else layer.experts("dense", DTYPE))
    call = jax.jit(lambda *args: bridge.moe(*args, mesh=mesh, exchange=exchange))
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
    assert bridge.exchange.choose_exchange("deepep", mesh, 8 // RANKS, 2880, "bfloat16") is uncaptured
    assert not uncaptured.capturable
    contract("deepep")


def independent_calls():
    """No data dependency orders the two layers, and each rank is ready for another one first, in both passes."""
    from tests.support.reference import Layer, relative_error

    layer, rows = Layer.seeded(), PartitionSpec(mesh.axis_names)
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

    late = jax.shard_map(delayed, mesh=mesh, in_specs=rows, out_specs=rows)

    @jax.jit
    def both(inputs, pauses, ids, gates, experts):
        def one(x, pause):
            y, pull_back = jax.vjp(lambda x: bridge.moe(x, ids, gates, experts, mesh=mesh), late(x, pause))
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
    from tests.support.reference import Layer, relative_error

    layer, kernel = Layer.seeded(), bridge.kernels.select.reference()
    x, ids, gates = layer.inputs(7 * RANKS, dtype=np.float32)
    arguments = *map(sharded, (x, ids, gates)), jax.tree.map(sharded_experts, layer.experts("dense", np.float32))

    def total(*arguments):
        y = bridge.moe(*arguments, mesh=mesh)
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


def other_weights():
    """Rank 1 loads a copy of the checkpoint in which one value differs, or none."""
    for name in ("none", "layers.1.qkv", "head", "layers.0.experts.down_scales"):
        try:
            jax_moe.load(FOLDER / f"changed-{name}" if RANK == 1 else GIVEN["mxfp4"], mesh=mesh)
        except ValueError as error:
            assert f"rank 1 has another model: its checksum of {name} is" in str(error)
        else:
            assert name == "none"


def own_shard_map():
    from tests.support.reference import Layer, relative_error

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


def logits():
    read, rows = Safetensors.read_rows, set()

    def spy(self, name, span):
        rows.update(range(span.start, span.stop) if "experts" in name else ())
        return read(self, name, span)

    Safetensors.read_rows = spy
    model = jax_moe.load(GIVEN["mxfp4"], mesh=mesh)
    assert sorted(rows) == own_experts(np.arange(8)).tolist()
    ids, want = np.array(GIVEN["ids"]), own(np.load(FOLDER / "logits.npy"))
    np.testing.assert_allclose(shard(jax.jit(lambda model, ids: model(ids))(model, sharded(ids))), want, atol=1e-4)
    _, cache = model.step(ids[:, :-1], model.init_cache(len(ids), 32))
    np.testing.assert_allclose(shard(model.step(ids[:, -1:], cache)[0]), want[:, -1:], atol=1e-4)


def generate():
    llm = LLM(GIVEN["mxfp4"], mesh=mesh, **SMALL)
    # Every rank but the last has work, and then only the last has any.
    for mine in (slice(RANK, None, RANKS - 1) if RANK < RANKS - 1 else slice(0), slice(RANK == RANKS - 1)):
        assert ids_of(llm.generate(GIVEN["prompts"][mine], GREEDY)) == GIVEN["greedy"][mine]
    try:
        llm.generate([[9999 if RANK == 1 else 1]])
    except ValueError as error:
        assert str(error).startswith("rank 1: prompt 0: token id 9999")
    else:
        raise AssertionError("a bad prompt on one rank must raise on all")
    assert ids_of(llm.generate(GIVEN["prompts"][RANK], GREEDY)) == [GIVEN["greedy"][RANK]]


def structured():
    """Rank 0 is under a grammar, while the other draws a banned token again."""
    llm = LLM(GIVEN["mxfp4"], mesh=mesh, **SMALL)
    prompt = GIVEN["prompts"][1]
    free = GIVEN["greedy"][1]
    if RANK == 0:
        digits = SamplingParams(n=2, structured_outputs=StructuredOutputsParams(regex="[0-9]{5}"))
        (result,) = llm.generate(prompt, digits)
        assert [bool(re.fullmatch("[0-9]{5}", each.text)) for each in result.outputs] == [True, True]
    else:
        with mock.patch("jax_moe.text.encoder.Prompt.bad_words", [[free[4]]]):
            (banned,) = ids_of(llm.generate(prompt, GREEDY))
        assert len(banned) == 20 and free[4] not in banned
        assert banned[: free.index(free[4])] == free[: free.index(free[4])]

    # A request that fails ends neither its own rank's call nor the other's.
    endless = SamplingParams(structured_outputs=StructuredOutputsParams(grammar='start: "ab" more\nmore: more "c"'))
    first, second = llm.generate([prompt, prompt], [GREEDY if RANK else endless, GREEDY])
    assert (first.outputs[0].finish_reason == "error") == (RANK == 0) and second.outputs[0].token_ids == free


def gradients():
    """Sums over the ranks through JAX."""
    from tests.support.checkpoints import by_name
    from tests.support.reference import relative_error

    model, want = jax_moe.load(GIVEN["dense"], mesh=mesh), np.load(FOLDER / "gradients.npz")
    gradient = nnx.jit(nnx.grad(lambda model, *batch: model.logprobs(*batch).sum()))
    ours = by_name(gradient(model, sharded(GIVEN["ids"]), sharded(GIVEN["lengths"])))
    assert set(ours) == set(want)
    for name, got in ours.items():
        assert relative_error(shard(got), own_experts(want[name]) if "experts" in name else want[name]) < 1e-4, name


def packed_gradients():
    """The sequences of `gradients`, two in a row."""
    from tests.support.checkpoints import by_name
    from tests.support.reference import relative_error

    examples = [row[:length] for row, length in zip(GIVEN["ids"], GIVEN["lengths"], strict=True)]
    pairs = list(zip(examples[::2], examples[1::2], strict=True))
    ids = [(first + second + [0] * 48)[:48] for first, second in pairs]
    lengths = [len(first + second) for first, second in pairs]
    segment_ids = [np.int32(np.arange(48) >= len(first)) for first, _ in pairs]

    def total(model, ids, lengths, segment_ids):
        return model.logprobs(ids, lengths, segment_ids=segment_ids).sum()

    model, want = jax_moe.load(GIVEN["dense"], mesh=mesh), np.load(FOLDER / "gradients.npz")
    ours = by_name(nnx.jit(nnx.grad(total))(model, *map(sharded, (ids, lengths, segment_ids))))
    for name, got in ours.items():
        assert relative_error(shard(got), own_experts(want[name]) if "experts" in name else want[name]) < 1e-4, name


def adapters():
    """Leaves their gradients in PEFT's folder, and new adapters beside it."""
    model = jax_moe.load(GIVEN["mxfp4"], mesh=mesh, adapter=FOLDER / "adapter")
    assert ids_of(LLM(model, **FOR_ONE_PROMPT).generate(GIVEN["prompts"][1], GREEDY)) == [GIVEN["adapted"]]

    gradient = nnx.grad(lambda model, ids: model.logprobs(ids).sum(), argnums=nnx.DiffState(0, nnx.LoRAParam))
    nnx.update(model, nnx.jit(gradient)(model, sharded(GIVEN["ids"])))
    jax_moe.save_adapter(model, FOLDER / "adapter-gradients")

    model = jax_moe.load(GIVEN["mxfp4"], mesh=mesh)
    try:
        jax_moe.add_lora(model, rngs=nnx.Rngs(RANK))
    except ValueError as error:
        assert "other adapters: its key" in str(error)
    else:
        raise AssertionError("ranks must not start from different adapters")
    jax_moe.add_lora(model, rngs=nnx.Rngs(0))
    jax_moe.save_adapter(model, FOLDER / "new-adapter")

    model.head.weight[...] *= 2
    jax_moe.save_adapter(model, FOLDER / "adapter-with-head")
    jax_moe.save(model, FOLDER / "packed-with-adapter")
    ids = np.array(GIVEN["ids"])
    for name in ("adapter-with-head", "packed-with-adapter"):
        got = jax_moe.load(FOLDER / name, mesh=mesh)(ids)
        np.testing.assert_allclose(shard(got), 2 * own(np.load(FOLDER / "logits.npy")), atol=2e-4)


def own_gradients():
    """On a GPU: each rank's gradients of its own sequences' loss, with no JAX collective."""
    from tests.support.checkpoints import by_name
    from tests.support.reference import relative_error

    model, want = jax_moe.load(GIVEN["mxfp4"], mesh=mesh), np.load(FOLDER / f"gradients-{RANK}.npz")
    model = sharding.own_part(model, mesh)
    model.mesh = None
    batch = [own(GIVEN[name]) for name in ("ids", "lengths")] + [own(np.load(FOLDER / "routing.npy"))]
    ours = by_name(nnx.jit(nnx.grad(lambda model, *batch: model.logprobs(*batch).sum()))(model, *batch))
    errors = {name: relative_error(got, want[name]) for name, got in ours.items() if "experts" not in name}
    print("worst gradient error", max(errors.values()), "limit", GIVEN["noise"])
    assert max(errors.values()) < GIVEN["noise"], errors


def reinforce():
    """Generate, train, update, generate; and leave a checkpoint of the result."""
    model = jax_moe.load(GIVEN["dense"], mesh=mesh)
    llm, sampled = LLM(model, **FOR_ONE_PROMPT, enable_return_routed_experts=True), []
    params = SamplingParams(max_tokens=12, seed=RANK, logprobs=0, ignore_eos=True)
    gradient = nnx.jit(nnx.grad(lambda model, ids, routing: -model.logprobs(ids, expert_ids=routing).mean()))
    for _ in range(2):
        choice = llm.generate([1, 2, 3], params)[0].outputs[0]
        rows = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        batch = np.array([[1, 2, 3, *choice.token_ids]]), choice.routed_experts[None]
        ids, routing = (jax.make_array_from_process_local_data(rows, array) for array in batch)
        sampled.append([each[token].logprob for each, token in zip(choice.logprobs, choice.token_ids, strict=True)])
        np.testing.assert_allclose(shard(model.logprobs(ids, expert_ids=routing))[0, 2:], sampled[-1], atol=1e-4)
        llm.sleep()
        nnx.update(
            model, jax.tree.map(lambda w, d: w - 0.1 * d, nnx.state(model, nnx.Param), gradient(model, ids, routing))
        )
        llm.update_weights(model)
        llm.wake_up()
    assert sum(sampled[1]) > sum(sampled[0]) + 1
    jax_moe.save(model, FOLDER / "saved")
    np.save(FOLDER / f"saved-{RANK}.npy", shard(model(np.array(GIVEN["ids"]))))


def restore():
    got = jax_moe.load(FOLDER / "saved", mesh=mesh)(np.array(GIVEN["ids"]))
    want = np.concatenate([np.load(FOLDER / f"saved-{rank}.npy") for rank in range(2)])
    np.testing.assert_allclose(shard(got), own(want), atol=1e-4)


def loopback_only():
    import psutil

    listening = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}
    assert listening and listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}, listening


def replay():
    """On a GPU: logits as on one rank, no Python in steady steps, and no hang when one rank captures again."""
    from tests.support.reference import relative_error

    model, ids = jax_moe.load(GIVEN["wide"], mesh=mesh), np.array(GIVEN["ids"])
    one_rank = np.load(FOLDER / "logits.npy")
    error = relative_error(shard(model(ids))[..., :4096], own(one_rank))
    print("logits against one rank", error, "limit", GIVEN["noise"])
    assert error < GIVEN["noise"]

    ogs, entries = bridge.kernels.select.ogs(), []
    run, ogs.run = ogs.run, lambda *args: entries.append(1) or run(*args)
    with multi_step(1):
        engine = LLM(model, kv_cache_bytes=1 << 30, max_num_seqs=1)._engine

    def decode(move_weights_at):
        engine.add(ids[RANK].tolist(), SamplingParams(temperature=0, max_tokens=40, ignore_eos=True))
        new = []
        counts = []
        while not engine.idle:
            entries.clear()
            new += [token for update in engine.step() for token in update.token_ids]
            counts.append(len(entries))
            if len(counts) == move_weights_at:  # New addresses make XLA capture again.
                weights = sharding.own_part(model, mesh)
                engine.runner.set_weights(jax.tree.map(lambda w: jnp.copy(w) if w.dtype == np.uint8 else w, weights))
                time.sleep(0.2)
        return new, counts

    want, counts = decode(None)
    assert not any(counts[10:]), counts
    got, counts = decode(15 + 5 * RANK)
    assert counts[15 + 5 * RANK] and got == want, counts


def same_bits():
    """On a GPU. One rank's requests end early, so that the other's last tokens travel alone."""
    from tests.support.same_bits import assert_equal_to_one_pass, sampling

    model = jax_moe.load(GIVEN["wide"], mesh=mesh, batch_invariant=True)
    llm = LLM(model, kv_cache_bytes=1 << 29, max_num_seqs=8, max_num_batched_tokens=256, max_model_len=1024)
    lengths = [(300, 20), (5, 3), (77, 9)] if RANK else [(9, 6), (130, 2)]
    prompts = [np.random.default_rng(length).integers(200_000, size=length).tolist() for length, _ in lengths]
    results = llm.generate(prompts, [sampling(new) for _, new in lengths])

    def logprobs(tokens, lengths, segment_ids):
        rows = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        batch = [jax.make_array_from_process_local_data(rows, each) for each in (tokens, lengths, segment_ids)]
        return shard(model.logprobs(*batch[:2], segment_ids=batch[2]))

    assert type(model.blocks[0].moe.backend.exchange).__name__ == "DeepEP"
    assert_equal_to_one_pass(logprobs, results)


def late_rank():
    """On a GPU: while rank 1 is late for a pass, rank 0 has given its card nothing that waits for it."""
    model, ids = jax_moe.load(GIVEN["mxfp4"], mesh=mesh), sharded(GIVEN["ids"])
    # The experts' gradients need no JAX collective within one group.
    wanted = nnx.DiffState(0, nnx.All(nnx.Param, nnx.PathContains("experts")))
    step = nnx.jit(nnx.grad(lambda model, ids: model.logprobs(ids).sum(), argnums=wanted))
    want = jax.tree.map(shard, step(model, ids))

    exchange, entered = model.blocks[0].moe.backend.exchange, []
    dispatch = exchange.dispatch

    def noted(*args):
        if not torch.cuda.is_current_stream_capturing():  # XLA records its graphs before it runs anything.
            entered.append(time.time())
        return dispatch(*args)

    exchange.dispatch = noted
    time.sleep(3 * RANK)
    started = time.time()
    jax.tree.map(np.testing.assert_array_equal, jax.tree.map(shard, step(model, ids)), want)
    assert entered[0] > max(everyone().all_gather(started))


def launches():
    """A lone request's launches take several steps. Each group runs its rounds while the other makes no call."""
    from bridge.interop.custom_call import PYTHON_CALL_EVENT
    from jax_moe.tools.bench.engine.events import counting_events

    options = {"kv_cache_bytes": 1 << 30, "max_num_seqs": 2} if ON_GPU else FOR_ONE_PROMPT | {"max_num_seqs": 2}
    with multi_step(4):
        engine = LLM(GIVEN["wide" if ON_GPU else "mxfp4"], mesh=mesh, **options)._engine
    runner = engine.runner
    is_last = engine.group.rank == group_size() - 1

    def decode(prompts):
        """Each prompt's new tokens, and each launch's bucket with its calls of Python."""
        replies = {engine.add(GIVEN["prompts"][index], GREEDY): [] for index in prompts}
        seen = []
        with counting_events() as events, mock.patch.object(runner, "forward", wraps=runner.forward) as forward:
            while not (seen and engine.idle):
                for update in engine.step():
                    replies[update.request_id] += update.token_ids
                seen.append((forward.called and forward.call_args.args[1], events.pop(PYTHON_CALL_EVENT, 0)))
                forward.reset_mock()
        return dict(zip(prompts, replies.values(), strict=True)), [each for each in seen if each[0]]

    def rounds():
        """With one request on each rank; on the last only; and with two on the others, which forces single steps."""
        return [decode(prompts) for prompts in ([0], [1] if is_last else [], [1] if is_last else [0, 1])]

    if ON_GPU:  # To compile and to capture. A new program evicts the graphs of the others.
        rounds()
        rounds()
    for turn in range(RANKS // group_size()):
        if turn == RANK // group_size():
            replies, seen = zip(*rounds(), strict=True)
        everyone().all_gather(None)

    assert [max(bucket.steps for bucket, _ in each) for each in seen] == [4, 4, 4 if group_size() == 1 else 1], seen
    if ON_GPU:
        assert type(runner._model.module().blocks[0].moe.backend.exchange).__name__ == "DeepEP"
        assert not any(calls for each in seen for _, calls in each[3:]), seen
        gathered = everyone().all_gather(replies)
        assert gathered[:2] == gathered[2:] and all(len(ids) == 20 for each in replies for ids in each.values())
    else:
        assert all(ids == GIVEN["greedy"][index] for each in replies for index, ids in each.items())


def multi_step(steps):
    defaults = sizing.DEFAULTS[jax.default_backend()]._replace(multi_step=steps, multi_step_requests=1)
    return mock.patch.dict(sizing.DEFAULTS, {jax.default_backend(): defaults})


def doctor():
    """On sound ranks, and then with one that has another torch and whose exchange swaps two rows."""
    from bridge.exchange.all_to_all import AllToAll
    from jax_moe.tools.doctor import cluster
    from jax_moe.tools.doctor import machine as one_rank

    def findings():
        with mock.patch.object(one_rank, "moe_call", lambda: "skipped"):
            found = cluster.examine(mesh, GIVEN["mxfp4"], "auto", "auto")
            return {name: f"{verdict}: {text}" for name, verdict, text in found}

    sound = findings()
    assert sound["eager values"] == "ok: 2304 rows of each rank equal NumPy's", sound
    assert sound["same versions"] == "ok: on every rank" and sound["speed"].startswith("ok: there and back takes")

    installed, sum_at_owners = one_rank.installed, AllToAll._sum_at_owners
    with ExitStack() as faults:
        if RANK == 1:
            other_torch = mock.Mock(side_effect=lambda name: "2.99" if name == "torch" else installed(name))
            faults.enter_context(mock.patch.object(one_rank, "installed", other_torch))
            swapping = mock.patch.object(
                AllToAll, "_sum_at_owners", lambda self, rows: sum_at_owners(self, rows[[1, 0, *range(2, len(rows))]])
            )
            faults.enter_context(swapping)
        faulty = findings()
    assert faulty["same versions"].startswith("FAILED: rank 1: torch is 2.99, and 2."), faulty
    assert re.match(r"FAILED: rank 0: \d+ of 2304 rows came back wrong", faulty["eager values"]), faulty
    assert "speed" not in faulty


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


def save():
    jax_moe.save(jax_moe.load(GIVEN["dense"], mesh=mesh), FOLDER / f"saved-in-groups-of-{group_size()}")


def restore_all():
    for size in (1, 2, 4):
        got = jax_moe.load(FOLDER / f"saved-in-groups-of-{size}", mesh=mesh)(np.array(GIVEN["ids"]))
        np.testing.assert_allclose(shard(got), own(np.load(FOLDER / "logits.npy")), atol=1e-4)


def groups_by_hosts():
    from jax_moe.distributed import groups

    assert dict(mesh.shape) == {"groups": 2, "experts": 2}
    assert groups.single_group_unless(mesh, fits=lambda ranks: ranks == 2) is mesh
    assert dict(groups.single_group_unless(mesh, fits=lambda ranks: RANK != 3).shape) == {"groups": 1, "experts": 4}


def logits_on_one_axis():
    global mesh
    mesh = jax.sharding.Mesh(mesh.devices.ravel(), ("experts",))
    logits()


for check in sys.argv[5:]:
    name, _, size = check.partition(":")
    mesh = jax_moe.distributed.initialize(expert_parallel_size=int(size) if size else None)
    globals()[name]()
    print(f"passed {check}", flush=True)
