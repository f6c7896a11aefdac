"""Drafts change no answer. The oracle is an engine without them, which runs one request at a time."""

import random
from unittest import mock

import numpy as np
import pytest

from jax_moe import SamplingParams, StructuredOutputsParams
from jax_moe.engine import engine as engine_module
from jax_moe.engine import sizing
from jax_moe.engine.device.weights import Flat
from jax_moe.engine.workload import ANY_WORKLOAD
from jax_moe.sampling_params import SamplerTier, SamplerVariant
from jax_moe.text.grammar.matcher import Matcher
from tests.support.adapters import EVERYWHERE, write_adapter
from tests.support.checkpoints import SMALL, tokens
from tests.support.drafts import FicklePolicy, ToldDrafter, ngram
from tests.support.engines import GREEDY, PAGE_BYTES, WINDOW_BYTES, drain, engine_of, like

DRAFTS = 3
MOST_REQUESTS = 6
OPTIONS = SMALL | {"max_num_batched_tokens": 8, "enable_return_routed_experts": True}
OPTIONS |= {"enable_lora": True, "max_loras": 1, "max_lora_rank": 4}
COMMON = tokens(40, seed=7).tolist()
KINDS = [
    {"temperature": 0},
    {},
    {"top_p": 0.8, "top_k": 20},
    {"temperature": 0, "frequency_penalty": 1, "repetition_penalty": 1.5},
    {"presence_penalty": -2, "min_tokens": 7, "logit_bias": {5: 4}},
    {"structured_outputs": StructuredOutputsParams(regex="([a-f]{2}[0-9],){1,5}")},
]


def told(texts, wrong=0.0):
    """Each draft is wrong with that chance."""
    table = np.zeros((MOST_REQUESTS, SMALL["max_model_len"] + DRAFTS), np.int32)
    for row, text in zip(table, texts, strict=False):
        row[: len(text)] = text
    is_wrong = np.random.default_rng(len(texts)).random(table.shape) < wrong
    return ToldDrafter(0, 0, table, np.where(is_wrong, (table + 1) % 256, table))


def with_one_sampler(engine):
    """Which can do all that any request asks for, so that little compiles."""
    variants = frozenset([SamplerVariant(SamplerTier.FULL, logprobs=True)])
    engine.compile_for(ANY_WORKLOAD._replace(variants=variants, prompt_logprobs=False), progress=False)
    engine.runner.precompiled = variants
    return engine


@pytest.fixture(scope="module")
def plain(narrow_model):
    return with_one_sampler(engine_of(narrow_model, **OPTIONS | {"max_num_seqs": 1}, enable_prefix_caching=False))


@pytest.fixture(scope="module")
def drafting(narrow_model):
    """With few pages, and with multi-step decoding."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sizing.DEFAULTS, "cpu", sizing.DEFAULTS["cpu"]._replace(multi_step=3))
        patch.setattr(engine_module, "drafter_for", lambda *_: told([]))
        patch.setattr(engine_module, "DraftPolicy", lambda *_: FicklePolicy(DRAFTS))
        room = WINDOW_BYTES + 14 * PAGE_BYTES
        return with_one_sampler(
            engine_of(narrow_model, **OPTIONS, kv_cache_bytes=room, speculative_config=ngram(DRAFTS))
        )


@pytest.fixture(scope="module")
def adapter(narrow, plain, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    write_adapter(narrow.dense, folder, **EVERYWHERE)
    return plain.read_adapter(folder)


def answers(engine, requests):
    for prompt, params, options in requests:
        engine.add(prompt, params, **options or {})
    return drain(engine)


def drafted(engine, requests, want, wrong=0.0):
    texts = [prompt + update.token_ids for (prompt, _, _), update in zip(requests, want, strict=True)]
    engine.runner._drafter = Flat.of(told(texts, wrong))
    return answers(engine, requests)


def random_request(rng, plain, adapter):
    """It may share the start of its prompt with others, and a token that it would say may stop it or be banned."""
    seed = rng.getrandbits(32)
    prompt = COMMON[: rng.randint(0, 30)] + tokens(rng.randint(1, 9), seed=seed).tolist()
    params = SamplingParams(**rng.choice(KINDS), max_tokens=rng.randint(7, 24), seed=seed, logprobs=2)
    options = {"adapter": rng.choice([None, adapter])}
    if params.structured_outputs or rng.random() < 0.4:
        return prompt, params, options

    (free,) = answers(plain, [(prompt, params, options)])
    said = prompt + free.token_ids[: rng.randint(1, len(free.token_ids))]
    stopped = (prompt, like(params, stop_token_ids=said[-1:]), options)
    return rng.choice([stopped, (prompt, params, options | {"bad_words": [said[-2:]]})])


def assert_same(got, want):
    assert (got.token_ids, got.finish_reason) == (want.token_ids, want.finish_reason)
    np.testing.assert_array_equal(np.concatenate(got.routed_experts), np.concatenate(want.routed_experts))
    for ours, theirs in zip(got.logprobs, want.logprobs, strict=True):
        logprobs = {token: each.logprob for token, each in theirs.items()}
        assert {token: each.logprob for token, each in ours.items()} == pytest.approx(logprobs, abs=1e-4)


@pytest.mark.parametrize("rounds", [2, pytest.param(60, marks=pytest.mark.slow)])
def test_random_requests_with_drafts_that_are_right_wrong_or_partly_right(
    plain, drafting, adapter, rounds, monkeypatch
):
    launches = mock.Mock(wraps=drafting.runner.forward)
    monkeypatch.setattr(drafting.runner, "forward", launches)
    rng = random.Random(0)
    accepted = dict.fromkeys([0, 0.3, 1], 0)
    cached = []

    for _ in range(rounds):
        requests = [random_request(rng, plain, adapter) for _ in range(rng.randint(1, MOST_REQUESTS))]
        want = answers(plain, requests)
        for wrong in accepted:
            before = drafting.status.accepted_tokens
            for ours, theirs in zip(drafted(drafting, requests, want, wrong), want, strict=True):
                assert_same(ours, theirs)
                cached.append(ours.cached_tokens)
            accepted[wrong] += drafting.status.accepted_tokens - before

    assert accepted[0] > accepted[0.3] > 20 * accepted[1]
    assert drafting.status.preemptions and any(cached)
    assert not drafting.status.used_pages
    assert {(1, DRAFTS), (3, DRAFTS)} <= {(call.args[1].steps, call.args[1].drafts) for call in launches.call_args_list}


@pytest.mark.parametrize("share", [0, 1], ids=["multi-step", "drafts"])
def test_several_tokens_of_one_launch_all_get_the_requests_adapter(plain, drafting, adapter, monkeypatch, share):
    monkeypatch.setattr(drafting.draft_policy, "share", share)
    requests = [([1, 2, 3], like(GREEDY, logprobs=0), {"adapter": adapter})]
    want = answers(plain, requests)
    assert_same(drafted(drafting, requests, want)[0], want[0])


@pytest.mark.parametrize("wrong", [0, 0.3, 0.6])
def test_the_next_turn_finds_a_reply_that_was_drafted(plain, drafting, wrong):
    params = like(GREEDY, max_tokens=22, logprobs=0)
    first = [(tokens(5, seed=400 + int(10 * wrong)).tolist(), params, None)]
    (reply,) = drafted(drafting, first, answers(plain, first), wrong)

    next_turn = [([*first[0][0], *reply.token_ids, 1], params, None)]
    (hit,) = answers(drafting, next_turn)
    assert hit.cached_tokens == 24
    assert_same(hit, answers(plain, next_turn)[0])


@pytest.mark.parametrize("is_said", [True, False])
def test_a_grammar_that_fails_after_a_draft_fails_only_if_that_is_accepted(plain, drafting, monkeypatch, is_said):
    params = like(GREEDY, logprobs=0, structured_outputs=StructuredOutputsParams(regex="[a-z]{30}"))
    requests = [([1], params, None)]
    (free,) = answers(plain, requests)

    letters = plain.tokenizer.encode("abcdefghijklmnopqrstuvwxyz", whole_prompt=False)
    fatal = free.token_ids[4] if is_said else min(set(letters) - set(free.token_ids))
    advance = Matcher.advance

    def failing(matcher, token_ids):
        advance(matcher, token_ids)
        if fatal in token_ids:
            matcher.library.consume_token(plain.tokenizer.encode("?", whole_prompt=False)[0])

    monkeypatch.setattr(Matcher, "advance", failing)
    monkeypatch.setattr(drafting.draft_policy, "share", 1)
    drafter = told([[1, *free.token_ids]])
    drafter.guesses[0, 5:] = fatal
    drafting.runner._drafter = Flat.of(drafter)

    (got,) = answers(drafting, requests)
    if is_said:
        assert got.is_bad_request and got.error == answers(plain, requests)[0].error
    else:
        assert_same(got, free)
