"""Checks of a model's logits, and of generation."""

import re
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import bridge
import jax_moe
from jax_moe import LLM, SamplingParams, StructuredOutputsParams
from jax_moe.checkpoint.formats.shards import Safetensors
from jax_moe.distributed.ranks import everyone
from jax_moe.engine import sizing
from jax_moe.model import sharding
from tests.support.ranks import job
from tests.support.ranks.job import (
    FOLDER,
    FOR_ONE_PROMPT,
    GIVEN,
    GREEDY,
    ON_GPU,
    RANK,
    RANKS,
    SMALL,
    group_size,
    ids_of,
    own,
    own_experts,
    shard,
    sharded,
)
from tests.support.reference import relative_error


def logits():
    read, rows = Safetensors.read_rows, set()

    def spy(self, name, span):
        rows.update(range(span.start, span.stop) if "experts" in name else ())
        return read(self, name, span)

    Safetensors.read_rows = spy
    model = jax_moe.load(GIVEN["mxfp4"], mesh=job.mesh)
    assert sorted(rows) == own_experts(np.arange(8)).tolist()
    ids, want = np.array(GIVEN["ids"]), own(np.load(FOLDER / "logits.npy"))
    np.testing.assert_allclose(shard(jax.jit(lambda model, ids: model(ids))(model, sharded(ids))), want, atol=1e-4)
    _, cache = model.step(ids[:, :-1], model.init_cache(len(ids), 32))
    np.testing.assert_allclose(shard(model.step(ids[:, -1:], cache)[0]), want[:, -1:], atol=1e-4)


def logits_on_one_axis():
    job.mesh = jax.sharding.Mesh(job.mesh.devices.ravel(), ("experts",))
    logits()


def generate():
    llm = LLM(GIVEN["mxfp4"], mesh=job.mesh, **SMALL)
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
    llm = LLM(GIVEN["mxfp4"], mesh=job.mesh, **SMALL)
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


def replay():
    """On a GPU: logits as on one rank, no Python in steady steps, and no hang when one rank captures again."""
    model, ids = jax_moe.load(GIVEN["wide"], mesh=job.mesh), np.array(GIVEN["ids"])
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
                weights = sharding.own_part(model, job.mesh)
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

    model = jax_moe.load(GIVEN["wide"], mesh=job.mesh, batch_invariant=True)
    llm = LLM(model, kv_cache_bytes=1 << 29, max_num_seqs=8, max_num_batched_tokens=256, max_model_len=1024)
    lengths = [(300, 20), (5, 3), (77, 9)] if RANK else [(9, 6), (130, 2)]
    prompts = [np.random.default_rng(length).integers(200_000, size=length).tolist() for length, _ in lengths]
    results = llm.generate(prompts, [sampling(new) for _, new in lengths])

    def logprobs(tokens, lengths, segment_ids):
        rows = NamedSharding(job.mesh, PartitionSpec(job.mesh.axis_names))
        batch = [jax.make_array_from_process_local_data(rows, each) for each in (tokens, lengths, segment_ids)]
        return shard(model.logprobs(*batch[:2], segment_ids=batch[2]))

    assert type(model.blocks[0].moe.backend.exchange).__name__ == "DeepEP"
    assert_equal_to_one_pass(logprobs, results)


def launches():
    """A lone request's launches take several steps. Each group runs its rounds while the other makes no call."""
    from bridge.interop.custom_call import PYTHON_CALL_EVENT
    from jax_moe.tools.bench.engine.events import counting_events

    options = {"kv_cache_bytes": 1 << 30, "max_num_seqs": 2} if ON_GPU else FOR_ONE_PROMPT | {"max_num_seqs": 2}
    with multi_step(4):
        engine = LLM(GIVEN["wide" if ON_GPU else "mxfp4"], mesh=job.mesh, **options)._engine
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
