"""The two drafters, their settings, and the policy that rations them."""

import dataclasses
import json
import logging
import random

import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from jax_moe import LLM
from jax_moe.checkpoint.config_file import ConfigFile
from jax_moe.checkpoint.formats.draft_head import load_head, read_config
from jax_moe.engine.messages import NewRequest
from jax_moe.engine.scheduling.request import Request
from jax_moe.engine.speculation import config as speculative_config
from jax_moe.engine.speculation.config import SpeculativeConfig
from jax_moe.engine.speculation.policy import DraftPolicy, Outcome, StepCosts
from jax_moe.ops.attention.batch import Batch
from jax_moe.ops.ngram import continuation
from tests.support.checkpoints import SMALL, edit_json
from tests.support.drafts import eagle3, head_config, ngram, write_head
from tests.support.engines import GREEDY, PROMPTS, engine_of, run
from tests.support.processes import ROOT

ALONE = SMALL | {"max_num_seqs": 1, "max_num_batched_tokens": 8}
# About GPT-OSS 20b on an H100, in GB.
COSTS = StepCosts(fixed=4.2, experts=10.2, inactive=7 / 8, per_token=0.03, per_key=0, drafting=2.4)

FLAT = {"speculators_model_type": None, "architectures": ["LlamaForCausalLMEagle3"], "vocab_size": 261}

find = jax.jit(lambda tokens, last: continuation(tokens, last, shortest=2, longest=4, count=3))


@given(st.lists(st.integers(0, 2), min_size=16, max_size=16), st.integers(1, 16))
def test_ngram_continues_the_first_of_the_longest_matches(tokens, length):
    text = tokens[:length]
    ends = [end for size in (4, 3, 2) for end in range(size, length) if text[end - size : end] == text[-size:]]
    drafts, is_found = find(np.array(tokens), length - 1)

    assert is_found == bool(ends)

    policy = DraftPolicy(SpeculativeConfig.of(ngram(3, prompt_lookup_min=2, prompt_lookup_max=4)), COSTS)
    request = Request(NewRequest(0, [], GREEDY, 0), 64, frozenset())
    for token in text:  # The bytes of each differ, so nothing matches across their edges.
        request.tokens.reply.append(0x01020304 + 16 * token)
        is_expected = policy.expects_drafts([request])
    assert is_expected == bool(ends)

    if ends:
        assert drafts.tolist() == (text[ends[0] :] * 3)[:3]


@pytest.fixture(scope="module")
def head(narrow_model, tmp_path_factory):
    taps = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}  # The last is the output of the last layer.
    return write_head(tmp_path_factory.mktemp("head"), narrow_model.config, norm_before_fc=True, **taps)


def test_a_head_drafts_in_the_engine_as_it_does_without_a_cache(narrow, narrow_model, head, want, monkeypatch, caplog):
    """Across steps and pages, and after a prefix hit. It is seeded, so its drafts are rejected."""
    monkeypatch.setattr("jax_moe.engine.device.forward._FEWEST_TOKENS_TO_SKIP", 1)
    engine = engine_of(narrow_model, **ALONE, speculative_config=eagle3(head))
    monkeypatch.setattr(DraftPolicy, "wants_drafts", True)
    monkeypatch.setattr(DraftPolicy, "lengths", lambda *_: [3])
    seen = []
    sample = engine.runner.sample

    def watched(step, allowed):
        if step.bucket.drafts:
            seen.append((len(step.plan.scheduled[0].request.tokens), engine.runner.drafts()[0]))
        return sample(step, allowed)

    monkeypatch.setattr(engine.runner, "sample", watched)
    with caplog.at_level(logging.WARNING):
        cold, hit = run(engine, [PROMPTS[4]] * 2, GREEDY)
    assert cold.token_ids == hit.token_ids == want[4] and hit.cached_tokens == 16
    assert caplog.text.count("hardly ever accepted") == 1

    text = np.array(PROMPTS[4] + want[4])
    ours = load_head(str(head), None, narrow_model)
    first_states = np.asarray(ours.first_states(hidden_states_of(narrow.oracle, text)))
    whole = Batch.of_rows(len(first_states), jax.numpy.array([len(first_states)]))

    @jax.jit
    def one_pass(states, following):
        states, _ = ours(states, following, whole)
        return states, ours.likeliest(states)

    checked = 0
    for known, drafts in seen:
        states, following = first_states.copy(), np.roll(text, -1)
        for position, draft in enumerate(drafts, known - 2):
            new_states, likeliest = map(np.asarray, one_pass(states, following))
            assert draft == likeliest[position]
            states[position + 1], following[position + 1] = new_states[position], draft
            checked += 1
    assert checked > 60


def hidden_states_of(oracle, ids):
    """Before each layer, and after the last but before its norm."""
    last = []
    with torch.no_grad(), oracle.model.norm.register_forward_pre_hook(lambda _, inputs: last.extend(inputs)):
        states = oracle(torch.tensor(ids[None]), output_hidden_states=True).hidden_states
    return [each[0].numpy() for each in (*states[:-1], *last)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (FLAT | {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state must be True, not False"),
        (FLAT | {"architectures": ["Other"]}, r"no EAGLE-3 head.*\['Other'\].* or the method ngram"),
        ({"eagle_aux_hidden_state_layer_ids": None}, r"gives no eagle_aux.* the default, .* is \[2, 1, -1\].* Add"),
        ({"speculators_model_type": "dflash"}, "only an eagle3 draft head.*dflash"),
        ({"target_hidden_size": 64}, "for another model: its target_hidden_size is 64"),
        ({"eagle_aux_hidden_state_layer_ids": [0, 1, 3]}, "from 0, the embedding, to 2, the output of"),
        ({"transformer_layer_config": {"model_type": "qwen3"}}, "model_type must be 'llama', not 'qwen3'"),
        ({"draft_vocab_size": 100}, "d2t must be 100 integers"),
        ({"fc_norm": True, "norm_before_fc": True}, "exclude each other"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(narrow_model, tmp_path, changes, message):
    edit_json(write_head(tmp_path, narrow_model.config) / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        LLM(narrow_model, speculative_config=eagle3(tmp_path))


@pytest.mark.parametrize(
    ("nested", "on_top", "taps"),
    [
        ([1, 17, 33], None, (2, 18, 34)),  # SpecForge's for 120b.
        ([24, 30, 36], None, (24, 30, 36)),  # NVIDIA's third head, which TensorRT-LLM is given as 23, 29 and 35.
        (None, None, (2, 18, 33)),
        ([2, 9, 20], [3, 10, 21], (3, 10, 21)),
    ],
)
def test_the_taps_of_a_flat_config(narrow_model, nested, on_top, taps):
    key = "eagle_aux_hidden_state_layer_ids"
    target = dataclasses.replace(narrow_model.config, windows=(None,) * 36)
    layer = head_config(target, 200)["transformer_layer_config"]
    config = read_config(ConfigFile(ROOT, FLAT | layer | {"eagle_config": {key: nested}, key: on_top}), target)
    assert (config.taps, config.draft_vocab) == (taps, target.vocab_size)


def test_a_head_over_the_whole_vocabulary_may_use_the_models_last_matrix(narrow_model, tmp_path):
    path = write_head(tmp_path, narrow_model.config, narrow_model.config.vocab_size) / "model.safetensors"
    save_file({name: tensor for name, tensor in load_file(path).items() if name != "lm_head.weight"}, path)
    head = load_head(str(tmp_path), None, narrow_model).weights.head
    np.testing.assert_array_equal(head.weight[...], narrow_model.head.weight[...])


def test_a_head_may_lack_its_embedding_but_not_lead_outside_the_vocabulary(narrow_model, tmp_path):
    path = write_head(tmp_path, narrow_model.config) / "model.safetensors"
    tensors = load_file(path)
    del tensors["embed_tokens.weight"]
    save_file(tensors, path)
    embedding = load_head(str(tmp_path), None, narrow_model).weights.embedding
    np.testing.assert_array_equal(embedding[...], narrow_model.embedding[...])

    save_file(tensors | {"d2t": tensors["d2t"] + 100}, path)
    with pytest.raises(ValueError, match="d2t leads outside the vocabulary"):
        load_head(str(tmp_path), None, narrow_model)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("ngram", "speculative_config"),
        ([], "must be a dict"),
        ({"method": "medusa"}, "ngram or eagle3, not 'medusa'"),
        ({"num_speculative_tokens": 2}, "requires the key method"),
        ({"method": "ngram"}, "requires the key num_speculative_tokens"),
        ({"model": "a/head", "num_speculative_tokens": None}, "requires the key num_speculative_tokens"),
        (ngram(0), "num_speculative_tokens must be an integer from 1 to 31, not 0"),
        (ngram(2, method=""), "ngram or eagle3, not ''"),
        (ngram(2, draft_tensor_parallel_size=2), "draft_tensor_parallel_size of speculative_config must be 1, not 2"),
        (ngram(2, parallel_drafting=True), "parallel_drafting of speculative_config must be False"),
        (ngram(2, suffix_decoding_max_tree_depth=24), "no key 'suffix_decoding_max_tree_depth'"),
        (ngram(2, rejection_sample_method="block"), "must be 'standard', not 'block'"),
        (ngram(2, model="x"), "ngram takes no model"),
        (ngram(2, prompt_lookup_min=4, prompt_lookup_max=3), "more than prompt_lookup_max"),
        (ngram(2, synthetic_acceptance_length=2), "jax-moe bench has cases"),
        (ngram(2, rejection_sample_method="synthetic"), "must be 'standard', not 'synthetic'"),
        ({"method": "eagle3", "num_speculative_tokens": 2}, "needs a draft head: the key model is required"),
    ],
)
def test_bad_settings_are_refused_before_the_model_is_read(config, message):
    with pytest.raises(ValueError, match=message):
        LLM("no/such/folder", speculative_config=config)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"model": "ngram"}, ngram(2)),
        ({"model": "[ngram]", "method": None}, ngram(2)),
        ({"method": "[ngram]"}, ngram(2)),
        (ngram(2, model="[ngram]"), ngram(2)),
        (ngram(2, draft_tensor_parallel_size=1, draft_sample_method="greedy", parallel_drafting=False), ngram(2)),
        (ngram(2, draft_tensor_parallel_size=None, quantization=None), ngram(2)),
        ({"model": "a/head"}, eagle3("a/head", 2)),
    ],
)
def test_vllms_spellings_mean_the_same(theirs, ours):
    assert SpeculativeConfig.of(theirs | {"num_speculative_tokens": 2}) == SpeculativeConfig(**ours)


def test_the_manual_lists_the_keys_that_we_lack():
    page = (ROOT / "docs/vllm.md").read_text().partition("## Speculative decoding")[2].partition("\n## ")[0]
    assert not [name for name in speculative_config._LACKING if f"`{name}`" not in page]


@pytest.mark.parametrize(
    ("config", "line"),
    [
        (ngram(4, prompt_lookup_max=3), "ngram, up to 4 draft tokens a step, from matches of 3 tokens"),
        (eagle3("a/head"), "eagle3, up to 3 draft tokens a step, from the head a/head"),
    ],
)
def test_the_start_says_that_speculation_is_on(config, line, caplog):
    with caplog.at_level(logging.INFO, logger="jax_moe"):
        DraftPolicy(SpeculativeConfig.of(config), COSTS)
    assert caplog.text.count(f"Speculative decoding is on: {line}") == 1


def simulated(rate_at, requests=1, drafts=3, steps=4000):
    """The speed with the policy over that without drafts, and the mean length of the drafts."""
    policy = DraftPolicy(SpeculativeConfig.of(json.dumps(ngram(drafts))), COSTS)
    running = [Request(NewRequest(0, [1], GREEDY, 0), 64, frozenset()) for _ in range(requests)]
    rng = random.Random(0)
    plain_cost = COSTS.of(requests, 0)
    tokens = cost = 0

    for step in range(steps):
        if not policy.wants_drafts:
            policy.note_plain_steps(1)
            tokens, cost = tokens + requests, cost + plain_cost
            continue

        outcomes = []
        for request, length in zip(running, policy.lengths(running), strict=True):
            accepted = next((index for index in range(length) if rng.random() >= rate_at(step)), length)
            outcomes.append(Outcome(request, length, accepted))
        policy.note_drafts(outcomes)
        tokens += sum(1 + outcome.accepted for outcome in outcomes)
        cost += COSTS.of(sum(1 + outcome.drafted for outcome in outcomes), 0) + COSTS.drafting
    return tokens / requests * plain_cost / cost, policy.draft_tokens / policy.drafts


@pytest.mark.parametrize("requests", [1, 4, 32])
@pytest.mark.parametrize("rate", [0, 0.2, 0.4])
def test_poor_drafts_cost_little(requests, rate):
    speed, _ = simulated(lambda step: rate, requests, steps=1000)
    assert speed > 0.98


def test_good_drafts_are_long_and_middling_ones_short():
    speed, length = simulated(lambda step: 1, drafts=7)
    assert speed > 3 and length == 7
    speed, length = simulated(lambda step: 0.7, drafts=7)
    assert speed > 1.1 and 2 < length < 6


def test_drafts_come_back_when_they_pay_again():
    speed, _ = simulated(lambda step: step > 2000)
    assert speed > 1.5


@pytest.mark.parametrize("steps_in_a_launch", [1, 4])
def test_plain_steps_pay_back_what_drafts_lost(steps_in_a_launch):
    """A rejected draft loses 1.505 steps here. Three leave the balance at -0.515, and each plain step adds 0.01."""
    costs = StepCosts(fixed=1, experts=0, inactive=0, per_token=0, per_key=0, drafting=1.505)
    policy = DraftPolicy(SpeculativeConfig.of(ngram(1)), costs)
    request = Request(NewRequest(0, [1], GREEDY, 0), 64, frozenset())
    while policy.wants_drafts:
        policy.note_drafts([Outcome(request, drafted=1, accepted=0)])

    for _ in range(0, 52, steps_in_a_launch):
        assert not policy.wants_drafts
        policy.note_plain_steps(steps_in_a_launch)
    assert policy.wants_drafts
