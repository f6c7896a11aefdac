"""What the engine samples on a GPU, against one pass of the model over the same tokens."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_moe
from jax_moe import LLM, SamplingParams
from jax_moe.model import transformer
from jax_moe.ops.attention.batch import Batch
from jax_moe.tools.bench.engine.suite import with_expert_adapter
from tests.support.checkpoints import tokens
from tests.support.engines import engine_of, like, run

pytestmark = pytest.mark.gpu
MEDIAN_ERROR = 0.05
LARGEST_ERROR = 0.3


@pytest.fixture(scope="module")
def model(wide):
    return jax_moe.load(wide)


def check_against_one_pass(model, results):
    """The routing is replayed: with seeded weights, rounding alone sends many tokens to other experts."""
    length = max(len(result.prompt_token_ids + result.outputs[0].token_ids) for result in results)
    ids = np.array([np.resize(result.prompt_token_ids + result.outputs[0].token_ids, length) for result in results])
    routing = np.stack([np.resize(result.outputs[0].routed_experts, (length - 1, 4, 4)) for result in results])

    for result, whole in zip(results, np.asarray(model.logprobs(ids, expert_ids=routing)), strict=True):
        choice = result.outputs[0]
        sampled = [each[token].logprob for each, token in zip(choice.logprobs, choice.token_ids, strict=True)]
        errors = np.abs(whole[len(result.prompt_token_ids) - 1 :][: len(sampled)] - sampled)
        print("median and largest logprob error", np.median(errors), errors.max())
        assert np.median(errors) < MEDIAN_ERROR
        assert errors.max() < LARGEST_ERROR


def test_several_requests(model):
    prompts = [tokens(length, seed=length, vocab=201088).tolist() for length in (3, 250, 700)]
    params = SamplingParams(max_tokens=40, top_p=0.9, top_k=50, seed=0, logprobs=0, ignore_eos=True)
    sizes = {"kv_cache_bytes": 1 << 30, "max_num_seqs": 4, "max_num_batched_tokens": 256}
    results = LLM(model, **sizes, enable_return_routed_experts=True).generate(prompts, params)

    check_against_one_pass(model, results)
    for choice in (result.outputs[0] for result in results):
        assert max(each[token].rank for each, token in zip(choice.logprobs, choice.token_ids, strict=True)) <= 50


def test_samples_that_share_their_prompts_pages(model):
    prompts = [tokens(length, seed=length, vocab=201088).tolist() for length in [700] * 11 + [30] + [400] * 3]
    params = [SamplingParams(max_tokens=20 + seed, seed=seed, logprobs=0, ignore_eos=True) for seed in range(15)]
    sizes = {"kv_cache_bytes": 1 << 30, "max_num_seqs": 16, "max_num_batched_tokens": 256}
    results = LLM(model, **sizes, enable_return_routed_experts=True).generate(prompts, params)

    assert results[1].num_cached_tokens == 640
    check_against_one_pass(model, results)


@pytest.mark.parametrize("temperature", [0, 1])
def test_one_request(model, temperature):
    """A single token takes kernels of its own, for attention's matrices and for its window."""
    llm = LLM(model, max_model_len=512, max_num_seqs=2, enable_return_routed_experts=True)
    params = SamplingParams(max_tokens=150, temperature=temperature, seed=0, logprobs=0, ignore_eos=True)
    results = llm.generate(tokens(300, vocab=201088).tolist(), params)

    check_against_one_pass(model, results)
    choice = results[0].outputs[0]
    ranks = {each[token].rank for each, token in zip(choice.logprobs, choice.token_ids, strict=True)}
    assert (ranks == {1}) == (temperature == 0)


@pytest.mark.parametrize("adapted", [False, True], ids=["plain", "adapter"])
def test_replaying_the_routing_narrows_the_gap_between_sampler_and_trainer(model, adapted):
    model = with_expert_adapter(model) if adapted else model
    prompts = tokens(8, 64, vocab=model.config.vocab_size)
    llm = LLM(model, kv_cache_bytes=1 << 30, max_model_len=256, max_num_seqs=8, enable_return_routed_experts=True)
    params = [SamplingParams(max_tokens=128, seed=seed, logprobs=0, ignore_eos=True) for seed in range(len(prompts))]
    choices = [result.outputs[0] for result in llm.generate(prompts.tolist(), params)]

    ids = np.hstack([prompts, [choice.token_ids for choice in choices]])
    sampled = [
        [each[token].logprob for each, token in zip(choice.logprobs, choice.token_ids, strict=True)]
        for choice in choices
    ]

    def gaps(label, routing):
        found = np.abs(np.asarray(model.logprobs(ids, expert_ids=routing))[:, -128:] - sampled)
        figures = found.mean(), np.median(found), np.quantile(found, 0.99), found.max()
        print(f"gap {label}: mean, median, 99th percentile and largest", *(f"{each:.4f}" for each in figures))
        return found

    replayed = gaps("with replay", np.stack([choice.routed_experts for choice in choices]))
    own = gaps("without replay", None)
    assert np.median(replayed) < MEDIAN_ERROR
    assert replayed.max() < LARGEST_ERROR
    assert replayed.mean() < own.mean()


@jax.jit
def logits_with_routing(model, ids, routing):
    step = Batch.of_rows(len(ids), jnp.array([len(ids)]))
    return model.head(transformer.forward(model, ids, step, expert_ids=routing).hidden, dtype=jnp.float32)


def test_every_token_of_multi_step_decoding_is_the_likeliest(model):
    engine = engine_of(model, max_model_len=512, max_num_seqs=1, enable_return_routed_experts=True)
    prompt = tokens(100, vocab=model.config.vocab_size).tolist()
    engine.add(prompt, SamplingParams(max_tokens=201, temperature=0, ignore_eos=True))

    updates = []
    while not engine.idle:
        updates += engine.step()
    assert [len(update.token_ids) for update in updates] == [1] + [4] * 50

    new = [token for update in updates for token in update.token_ids]
    routing = np.concatenate([run for update in updates for run in update.routed_experts])
    logits = np.asarray(logits_with_routing(model, np.array(prompt + new[:-1]), routing))[len(prompt) - 1 :]
    shortfall = logits.max(axis=1) - logits[np.arange(len(new)), new]
    print("shortfalls: share, mean and largest", (shortfall > 0).mean(), shortfall.mean(), shortfall.max())

    # Rounding swaps only near ties. The two best logits are 0.3 apart on average, and an H100 rounds each by 0.024.
    # Noise of 1.5 times that keeps each bound 999 times in 1,000. Sampling at a temperature of 0.1 breaks all three.
    assert (shortfall > 0).mean() < 0.15
    assert shortfall.mean() < 0.008
    assert shortfall.max() < 0.25


def test_a_prefix_hit_gives_the_logits_of_a_cold_run(model):
    """With one page in a step, both runs compute the last page in the same kernels."""
    engine = engine_of(model, max_model_len=1024, max_num_seqs=1, max_num_batched_tokens=128)
    prompt, other = tokens(2, 300, vocab=201088).tolist()
    cold, _, hit = run(engine, [prompt, other, prompt], SamplingParams(max_tokens=1, temperature=0, logprobs=20))

    assert (cold.cached_tokens, hit.cached_tokens) == (0, 256)
    want = {token: each.logprob for token, each in cold.logprobs[0].items()}
    assert {token: each.logprob for token, each in hit.logprobs[0].items()} == pytest.approx(want, abs=1e-3)


def test_skipping_the_last_layer_for_unread_tokens_leaves_the_first_logprobs(model):
    """Prompt logprobs read every token's output, so that nothing is skipped for them."""
    engine = engine_of(model, max_model_len=512, max_num_seqs=1, enable_prefix_caching=False)
    prompt = tokens(300, vocab=model.config.vocab_size).tolist()
    params = SamplingParams(max_tokens=1, temperature=0, logprobs=20)
    (skipped,) = run(engine, [prompt], like(params, logprobs=10))
    (whole,) = run(engine, [prompt], like(params, prompt_logprobs=0))

    errors = [abs(each.logprob - whole.logprobs[0][token].logprob) for token, each in skipped.logprobs[0].items()]
    assert max(errors) < MEDIAN_ERROR
