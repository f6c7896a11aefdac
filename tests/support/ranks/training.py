"""Checks of gradients, adapters and a loop of reinforcement learning."""

import time

import jax
import numpy as np
import torch
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

import jax_moe
from jax_moe import LLM, SamplingParams
from jax_moe.distributed.ranks import everyone
from jax_moe.model import sharding
from tests.support.ranks import job
from tests.support.ranks.job import (
    FOLDER,
    FOR_ONE_PROMPT,
    GIVEN,
    GREEDY,
    RANK,
    ids_of,
    own,
    own_experts,
    shard,
    sharded,
)
from tests.support.reference import relative_error


def gradients():
    """Sums over the ranks through JAX."""
    from tests.support.checkpoints import by_name

    model, want = jax_moe.load(GIVEN["dense"], mesh=job.mesh), np.load(FOLDER / "gradients.npz")
    gradient = nnx.jit(nnx.grad(lambda model, *batch: model.logprobs(*batch).sum()))
    ours = by_name(gradient(model, sharded(GIVEN["ids"]), sharded(GIVEN["lengths"])))
    assert set(ours) == set(want)
    for name, got in ours.items():
        assert relative_error(shard(got), own_experts(want[name]) if "experts" in name else want[name]) < 1e-4, name


def packed_gradients():
    """The sequences of `gradients`, two in a row."""
    from tests.support.checkpoints import by_name

    examples = [row[:length] for row, length in zip(GIVEN["ids"], GIVEN["lengths"], strict=True)]
    pairs = list(zip(examples[::2], examples[1::2], strict=True))
    ids = [(first + second + [0] * 48)[:48] for first, second in pairs]
    lengths = [len(first + second) for first, second in pairs]
    segment_ids = [np.int32(np.arange(48) >= len(first)) for first, _ in pairs]

    def total(model, ids, lengths, segment_ids):
        return model.logprobs(ids, lengths, segment_ids=segment_ids).sum()

    model, want = jax_moe.load(GIVEN["dense"], mesh=job.mesh), np.load(FOLDER / "gradients.npz")
    ours = by_name(nnx.jit(nnx.grad(total))(model, *map(sharded, (ids, lengths, segment_ids))))
    for name, got in ours.items():
        assert relative_error(shard(got), own_experts(want[name]) if "experts" in name else want[name]) < 1e-4, name


def adapters():
    """Leaves their gradients in PEFT's folder, and new adapters beside it."""
    model = jax_moe.load(GIVEN["mxfp4"], mesh=job.mesh, adapter=FOLDER / "adapter")
    assert ids_of(LLM(model, **FOR_ONE_PROMPT).generate(GIVEN["prompts"][1], GREEDY)) == [GIVEN["adapted"]]

    gradient = nnx.grad(lambda model, ids: model.logprobs(ids).sum(), argnums=nnx.DiffState(0, nnx.LoRAParam))
    nnx.update(model, nnx.jit(gradient)(model, sharded(GIVEN["ids"])))
    jax_moe.save_adapter(model, FOLDER / "adapter-gradients")

    model = jax_moe.load(GIVEN["mxfp4"], mesh=job.mesh)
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
        got = jax_moe.load(FOLDER / name, mesh=job.mesh)(ids)
        np.testing.assert_allclose(shard(got), 2 * own(np.load(FOLDER / "logits.npy")), atol=2e-4)


def own_gradients():
    """On a GPU: each rank's gradients of its own sequences' loss, with no JAX collective."""
    from tests.support.checkpoints import by_name

    model, want = jax_moe.load(GIVEN["mxfp4"], mesh=job.mesh), np.load(FOLDER / f"gradients-{RANK}.npz")
    model = sharding.own_part(model, job.mesh)
    model.mesh = None
    batch = [own(GIVEN[name]) for name in ("ids", "lengths")] + [own(np.load(FOLDER / "routing.npy"))]
    ours = by_name(nnx.jit(nnx.grad(lambda model, *batch: model.logprobs(*batch).sum()))(model, *batch))
    errors = {name: relative_error(got, want[name]) for name, got in ours.items() if "experts" not in name}
    print("worst gradient error", max(errors.values()), "limit", GIVEN["noise"])
    assert max(errors.values()) < GIVEN["noise"], errors


def reinforce():
    """Generate, train, update, generate; and leave a checkpoint of the result."""
    model = jax_moe.load(GIVEN["dense"], mesh=job.mesh)
    llm, sampled = LLM(model, **FOR_ONE_PROMPT, enable_return_routed_experts=True), []
    params = SamplingParams(max_tokens=12, seed=RANK, logprobs=0, ignore_eos=True)
    gradient = nnx.jit(nnx.grad(lambda model, ids, routing: -model.logprobs(ids, expert_ids=routing).mean()))
    for _ in range(2):
        choice = llm.generate([1, 2, 3], params)[0].outputs[0]
        rows = NamedSharding(job.mesh, PartitionSpec(job.mesh.axis_names))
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


def late_rank():
    """On a GPU: while rank 1 is late for a pass, rank 0 has given its card nothing that waits for it."""
    model, ids = jax_moe.load(GIVEN["mxfp4"], mesh=job.mesh), sharded(GIVEN["ids"])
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
