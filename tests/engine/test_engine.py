"""The engine's own interface: requests in, updates out."""

import dataclasses
from contextlib import contextmanager

import jax
import numpy as np
import pytest

from bridge.interop.device import Card
from jax_moe import SamplingParams
from jax_moe.engine import sizing
from jax_moe.engine.device import forward, programs
from jax_moe.engine.messages import NewRequest, Update
from jax_moe.frontend import offline
from jax_moe.frontend.link import decode, encode
from jax_moe.sampling_params import SamplerTier, SamplerVariant
from jax_moe.text.encoder import Prompt
from tests.support.checkpoints import SMALL, greedy_of, logits_of, routing_of, tokens
from tests.support.engines import GREEDY, PAGE_BYTES, PROMPTS, WINDOW_BYTES, drain, engine_of, like, run
from tests.support.servers import sent

ONE_AT_A_TIME = SMALL | {"max_num_seqs": 2, "max_num_batched_tokens": 8}


@pytest.fixture(scope="module")
def engine(narrow_model):
    return engine_of(narrow_model, **SMALL)


@pytest.fixture(scope="module")
def multi_step(narrow_model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sizing.DEFAULTS, "cpu", sizing.DEFAULTS["cpu"]._replace(multi_step=3, multi_step_requests=2))
        return engine_of(narrow_model, **ONE_AT_A_TIME)


@contextmanager
def compilations():
    seen = []

    def listener(event, *args, **kwargs):
        if event.endswith("backend_compile_duration"):
            seen.append(kwargs)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


@pytest.mark.parametrize("shared", [7, 8, 11, 16, 21, 40])
def test_a_prefix_hit_equals_a_cold_run(narrow, engine, shared):
    """With pages of 8 and a window of 6, the hits end inside the window of the first new token, and before it."""
    first = tokens(40, seed=100 + shared).tolist()
    prompt = first[:shared] + [255 - token for token in first[shared : shared + 3]]
    run(engine, [first], like(GREEDY, max_tokens=1))
    (hit,) = run(engine, [prompt], GREEDY)
    assert hit.cached_tokens == min(shared, 39) // 8 * 8
    assert hit.token_ids == greedy_of(narrow.oracle, prompt, 20)


@pytest.mark.parametrize("name", ["engine", "multi_step"])
def test_the_next_turn_finds_the_last_reply(narrow, name, request):
    engine = request.getfixturevalue(name)
    prompt = tokens(5, seed=300).tolist()
    (reply,) = run(engine, [prompt], GREEDY)

    next_turn = [*prompt, *reply.token_ids, 1, 2]
    (hit,) = run(engine, [next_turn], GREEDY)
    assert hit.cached_tokens == 24
    assert hit.token_ids == greedy_of(narrow.oracle, next_turn, 20)


def test_one_step_computes_a_prompt_once_for_all_its_completions(narrow, engine):
    prompt = tokens(10, seed=301).tolist()
    first, second = run(engine, [prompt, prompt], GREEDY)
    assert (first.cached_tokens, second.cached_tokens) == (0, 8)
    assert first.token_ids == second.token_ids == greedy_of(narrow.oracle, prompt, 20)


def test_a_cached_prefix_has_its_routing(narrow, narrow_model):
    engine = engine_of(narrow_model, **SMALL, enable_return_routed_experts=True)
    prompt = tokens(10, seed=302).tolist()

    # Its first request is gone before the step's results come.
    aborted = engine.add(prompt, GREEDY)
    engine.step()
    engine.abort(aborted)
    (reply,) = run(engine, [prompt], GREEDY)

    next_turn = [*prompt, *reply.token_ids, 1]
    (hit,) = run(engine, [next_turn], like(GREEDY, max_tokens=1))
    assert (reply.cached_tokens, hit.cached_tokens) == (8, 24)
    np.testing.assert_array_equal(
        np.concatenate(hit.routed_experts), routing_of(narrow.oracle, np.array([next_turn]))[0]
    )


def test_a_prefix_hit_at_the_published_window(tiny, model):
    engine = engine_of(model, max_model_len=1024)
    first = tokens(400).tolist()
    run(engine, [first], like(GREEDY, max_tokens=1))

    prompts = [[*first[:length], 1, 2] for length in (128, 200, 390)]
    hits = run(engine, prompts, like(GREEDY, max_tokens=2, logprobs=0))
    assert [hit.cached_tokens for hit in hits] == [128, 128, 384]
    for prompt, hit in zip(prompts, hits, strict=True):
        want = jax.nn.log_softmax(logits_of(tiny.oracle, [prompt + hit.token_ids])[0, -3:-1]).max(axis=1)
        np.testing.assert_allclose([next(iter(each.values())).logprob for each in hit.logprobs], want, atol=1e-4)


def test_after_warming_up_nothing_compiles(narrow_model, want):
    engine = engine_of(narrow_model, **ONE_AT_A_TIME | {"max_num_seqs": 1})
    engine.warm_up(progress=False)
    edits = {"presence_penalty": 1e-9, "min_tokens": 1}
    kinds = [{}, {"logprobs": 1}, {"prompt_logprobs": 1}, {"temperature": 1, "top_k": 1}, edits]

    with compilations() as seen:
        for prompt, kind in zip(PROMPTS, kinds, strict=False):
            engine.add(prompt, like(GREEDY, **kind))
        results = drain(engine)
        assert not seen
        jax.jit(lambda: 1)()
        assert seen
    assert [result.token_ids for result in results] == want[:5]


def test_nothing_compiles_between_the_launches_of_a_warm_up(multi_step):
    """On a GPU, that would evict the graphs which they have recorded."""
    workload = multi_step.workload([(5, like(GREEDY, top_p=0.9, temperature=1, logprobs=1))])
    multi_step.compile_for(workload, progress=False)
    with compilations() as seen:
        multi_step.warm_up(progress=False, workload=workload)
    assert not seen


def test_a_lone_request_gets_the_same_tokens_several_at_a_time(engine, multi_step):
    random = like(GREEDY, temperature=1, seed=3)
    (whole,) = run(engine, PROMPTS[1:2], random)
    stopped = like(random, stop_token_ids=whole.token_ids[8:9])
    edited = like(stopped, min_tokens=11, frequency_penalty=1, repetition_penalty=2, top_p=0.9, logprobs=1)
    for params in (stopped, random, edited):
        (got,) = run(multi_step, PROMPTS[1:2], params)
        (expected,) = run(engine, PROMPTS[1:2], params)
        assert got.token_ids == expected.token_ids
        assert [list(each) for each in got.logprobs] == [list(each) for each in expected.logprobs]


def test_a_request_that_arrives_joins_multi_step_decoding(multi_step, want):
    multi_step.add(PROMPTS[4], like(GREEDY, temperature=1e-4))
    early = []
    while not early or len(early[-1].token_ids) == 1:
        assert not multi_step.idle
        early += multi_step.step()
    assert len(early[-1].token_ids) == 3

    first, second = run(multi_step, PROMPTS[5:6], GREEDY)
    said = [token for update in early for token in update.token_ids]
    assert [said + first.token_ids, second.token_ids] == want[4:6]


def test_a_stop_string_cuts_an_update_short(engine, multi_step):
    def complete(engine, params):
        ((_, result),) = offline.generate(engine, [offline.Task("", Prompt(None, PROMPTS[1]), params)], progress=False)
        return result.outputs[0]

    stops = {character for character in complete(engine, GREEDY).text if character.isascii()}
    lengths = set()
    for stop in stops:
        got = complete(multi_step, like(GREEDY, stop=stop))
        assert got == complete(engine, like(GREEDY, stop=stop))
        lengths.add(len(got.token_ids) % 3)
    assert len(lengths) > 1


def test_a_dear_sampler_does_not_outlive_its_request(engine, monkeypatch):
    variants = []
    sample = engine.runner.sample

    def watched(step, allowed):
        variants.append(step.variant)
        return sample(step, allowed)

    monkeypatch.setattr(engine.runner, "sample", watched)

    engine.add(PROMPTS[1], like(GREEDY, max_tokens=2, logprobs=1))
    run(engine, PROMPTS[1:2], like(GREEDY, max_tokens=4))
    assert variants == [SamplerVariant(logprobs=True)] * 2 + [SamplerVariant()] * 2


def test_a_step_is_sampled_only_once_the_host_has_the_tokens_before(engine, monkeypatch):
    known = []
    sample = engine.runner.sample

    def watched(step, allowed):
        known.append(len(step.plan.scheduled[0].request.tokens))
        return sample(step, allowed)

    monkeypatch.setattr(engine.runner, "sample", watched)
    run(engine, [[1, 2]], like(GREEDY, max_tokens=4))
    assert known == [2, 3, 4, 5]


def test_windowed_layers_keep_only_their_window(narrow_model):
    """This is room for one window, and for one layer's 64 tokens."""
    budget = WINDOW_BYTES + 8 * PAGE_BYTES
    assert engine_of(narrow_model, **SMALL, kv_cache_bytes=budget).limits.context == 64
    with pytest.raises(ValueError, match="holds 56 tokens"):
        engine_of(narrow_model, **SMALL, kv_cache_bytes=budget - 1)


@pytest.mark.parametrize(
    ("options", "tier"),
    [
        ({"temperature": 0, "top_k": 5, "top_p": 0.5}, SamplerTier.GREEDY),
        ({"top_k": -1}, SamplerTier.PLAIN),
        ({"temperature": 0, "logit_bias": {1: 1}}, SamplerTier.FULL),
        ({"logit_bias": {}}, SamplerTier.PLAIN),
        ({"top_p": 0.5}, SamplerTier.FILTERED),
        ({"temperature": 0, "frequency_penalty": 1}, SamplerTier.FULL),
    ],
)
def test_a_request_takes_the_lowest_tier_that_applies_its_options(options, tier):
    assert SamplerVariant.of(SamplingParams(**options)).tier == tier


def test_messages_reach_another_rank_whole(engine):
    params = SamplingParams(top_k=3, top_p=0.9, seed=1, stop=["x"], stop_token_ids=[7], logprobs=2, prompt_logprobs=1)
    params = like(params, logit_bias={3: 0.5})
    new = NewRequest(1, [2, 3], params, 2**64 - 1, cache_salt="é\ud800")
    assert sent(new) == new

    (update,) = run(engine, PROMPTS[1:2], dataclasses.replace(params, max_tokens=2))
    assert isinstance(update, Update) and update.logprobs and update.prompt_logprobs
    assert decode(encode(update), Update) == update

    routing = np.arange(24, dtype=np.int32).reshape(4, 3, 2)
    (received,) = decode(encode(Update(1, [2], routed_experts=[routing])), Update).routed_experts
    np.testing.assert_array_equal(received, routing, strict=True)


@pytest.mark.parametrize(
    ("capability", "cublas", "concurrent"),
    [((9, 0), (13, 1), True), ((10, 0), (13, 1), False), ((10, 3), (12, 9), False), ((10, 0), (13, 2), True)],
)
def test_kernels_do_not_run_side_by_side_where_cublas_could_corrupt_them(monkeypatch, capability, cublas, concurrent):
    monkeypatch.setattr(programs, "on_gpu", lambda: True)
    monkeypatch.setattr(programs, "card", lambda: Card("", capability))
    monkeypatch.setattr(programs, "cublas_version", lambda: cublas)
    assert ("CONCURRENT" in programs.decode_options().values()) == concurrent


@pytest.mark.parametrize(("prompt_logprobs", "last_layer"), [(None, 1), (0, 300)])
def test_the_last_layer_runs_its_experts_only_for_tokens_whose_results_are_read(
    narrow, narrow_model, prompt_logprobs, last_layer
):
    engine = engine_of(narrow_model, max_model_len=512, max_num_seqs=1)
    prompt, params = tokens(300).tolist(), like(GREEDY, max_tokens=1, prompt_logprobs=prompt_logprobs)
    engine.add(prompt, params)
    buffers = engine.runner.buffers
    buffers.upload(engine.scheduler.schedule())

    state = (buffers.inputs, buffers.state.slots, forward.Memory(buffers.cache))
    hidden, _ = jax.jit(forward.forward, static_argnums=(0, 1))(512, None, narrow_model, None, *state)
    assert (np.asarray(hidden.expert_ids) >= 0).all(axis=2).sum(axis=0).tolist() == [300, last_layer]
    np.testing.assert_allclose(
        narrow_model.head(hidden.states[299]), logits_of(narrow.oracle, [prompt])[0, -1], atol=1e-4
    )
