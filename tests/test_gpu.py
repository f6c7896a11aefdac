"""What only a GPU can show: the whole model at full width, in CUDA graphs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

import jax_moe
from jax_moe import LLM, SamplingParams
from jax_moe.engine import sizing
from jax_moe.ops.attention import attend, cudnn
from jax_moe.ops.attention.merge import merge
from jax_moe.ops.kv_cache import KV, RowGroup
from tests.support.checkpoints import logits_of, tokens

pytestmark = pytest.mark.gpu
GREEDY = SamplingParams(temperature=0, max_tokens=240, ignore_eos=True)


def page_by_page(q, pool, pages, lengths, paged=cudnn.paged):
    """Given several pages, cuDNN adds their results in whatever order they finish, so no two runs round alike."""
    size = pool.shape[2]
    parts = [paged(q, pool, pages[:, at, None], jnp.clip(lengths - at * size, 0, size)) for at in range(pages.shape[1])]
    return merge(parts)


def test_steady_decode_replays_and_equals_the_uncaptured_path(wide, entries, monkeypatch):
    model, prompts = jax_moe.load(wide), [tokens(length, seed=length, vocab=201088).tolist() for length in (100, 300)]

    def run(between_steps=lambda: None, **options):
        engine, counts = LLM(model, max_model_len=640, max_num_seqs=4, **options)._engine, []
        requests = [engine.add(prompt, GREEDY) for prompt in prompts]
        while engine.busy:
            entries.clear()
            engine.step()
            counts.append(len(entries))
            between_steps()
        return [request.new_tokens for request in requests], counts[20:220]

    def disturb():
        torch.cuda.empty_cache()
        [torch.full((size,), torch.nan, device="cuda") for size in (1 << 8, 1 << 14, 1 << 18, 1 << 22)]

    assert run()[1] == [0] * 200
    monkeypatch.setattr(cudnn, "paged", page_by_page)
    jax.clear_caches()
    want, counts = run(enforce_eager=True)
    assert counts == [4] * 200
    assert len(set(want[0])) > 100
    for got, counts in (run(), run(disturb)):
        assert counts == [0] * 200
        assert got == want
    jax.clear_caches()


def test_logits_are_as_close_to_float32_as_those_of_transformers(wide):
    ids, unpack = tokens(2, 300, vocab=201088), transformers.Mxfp4Config(dequantize=True)
    options = {"dtype": torch.bfloat16, "device_map": "cuda", "experts_implementation": "eager"}
    oracle = transformers.GptOssForCausalLM.from_pretrained(wide, quantization_config=unpack, **options)
    theirs = logits_of(oracle, ids)
    want = logits_of(torch.nn.Module.float(oracle), ids)
    del oracle
    torch.cuda.empty_cache()

    model = jax_moe.load(wide)
    logits, cache = model.step(ids[:, :260], model.init_cache(2, 300))
    stepped = [logits]
    for position in range(260, 300):
        logits, cache = model.step(ids[:, position, None], cache)
        stepped.append(logits)
    for ours in (model(ids), np.concatenate(stepped, axis=1)):
        print(
            "logit error, ours and theirs:", *(np.linalg.norm(x - want) / np.linalg.norm(want) for x in (ours, theirs))
        )
        assert np.linalg.norm(ours - want) < 1.5 * np.linalg.norm(theirs - want)

    # The engine's own path: tiles over pages, and then decode.
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    results = LLM(model, kv_cache_bytes=1 << 30).generate(ids, params)
    ours = [
        [each[t].logprob for each, t in zip(r.prompt_logprobs[1:], r.prompt_token_ids[1:], strict=True)]
        for r in results
    ]
    theirs, want = (
        jnp.take_along_axis(jax.nn.log_softmax(x[:, :-1]), ids[:, 1:, None], 2)[..., 0] for x in (theirs, want)
    )
    assert np.linalg.norm(np.array(ours) - want) < 1.5 * np.linalg.norm(theirs - want)


def test_generated_logprobs_agree_with_one_whole_pass(wide):
    model, prompts = (
        jax_moe.load(wide),
        [tokens(length, seed=length, vocab=201088).tolist() for length in (3, 250, 700)],
    )
    params = SamplingParams(max_tokens=40, top_p=0.9, top_k=50, seed=0, logprobs=0, ignore_eos=True)
    sizes = {"kv_cache_bytes": 1 << 30, "max_num_seqs": 4, "max_num_batched_tokens": 256}
    results = LLM(model, **sizes, enable_return_routed_experts=True).generate(prompts, params)
    ids = np.array([(r.prompt_token_ids + r.outputs[0].token_ids + [0] * 700)[:740] for r in results])
    # With seeded weights, rounding alone sends enough tokens to other experts to reach the limit below.
    routing = np.stack([np.resize(result.outputs[0].routed_experts, (739, 4, 4)) for result in results])
    for result, whole in zip(results, np.asarray(model.logprobs(ids, expert_ids=routing)), strict=True):
        choice, first = result.outputs[0], len(result.prompt_token_ids) - 1
        sampled = [each[token] for each, token in zip(choice.logprobs, choice.token_ids, strict=True)]
        assert max(each.rank for each in sampled) <= 50
        errors = np.abs(whole[first : first + 40] - [each.logprob for each in sampled])
        print("median and largest logprob error", np.median(errors), errors.max())
        assert np.median(errors) < 0.05


def test_one_request_agrees_with_one_whole_pass(wide):
    """A single token takes kernels of its own, for attention's matrices and for its window."""
    model, prompt = jax_moe.load(wide), tokens(300, vocab=201088).tolist()
    llm = LLM(model, max_model_len=512, max_num_seqs=2, enable_return_routed_experts=True)
    choice = llm.generate(prompt, SamplingParams(max_tokens=150, seed=0, logprobs=0, ignore_eos=True))[0].outputs[0]
    sampled = [each[token].logprob for each, token in zip(choice.logprobs, choice.token_ids, strict=True)]
    whole = model.logprobs([prompt + choice.token_ids], expert_ids=choice.routed_experts[None])
    assert np.median(np.abs(whole[0, 299:] - np.array(sampled))) < 0.05


def test_bursts_run_no_python_and_choose_the_likeliest_tokens(wide, entries):
    model, prompt = jax_moe.load(wide), tokens(100, vocab=201088).tolist()
    engine = LLM(model, max_model_len=512, max_num_seqs=1)._engine
    request = engine.add(prompt, GREEDY)
    while len(request.new_tokens) < 20:
        engine.step()
    entries.clear()
    while len(request.new_tokens) < 220:
        engine.step()
    assert engine._pending.burst and not entries
    # A router that rounding flips changes about a quarter of the tokens. A wrong position would change all.
    likeliest = model([request.tokens[:-1]])[0, 99:].argmax(-1)
    print("tokens that agree", agree := np.mean(likeliest == np.array(request.new_tokens)))
    assert agree > 0.6


def test_a_pool_past_31_bits():
    q, k, v = (jax.random.normal(jax.random.key(i), (300, heads, 64), "bfloat16") for i, heads in enumerate((64, 8, 8)))
    step, outs = jax.jit(attend, static_argnums=5, donate_argnums=4), []
    for pages in (8, sizing._MAX_POOL_ELEMENTS // (2 * 128 * 8 * 64)):
        pool, table = jnp.zeros((pages, 2, 128, 8, 64), "bfloat16"), np.int32([[pages - 1, pages // 2 + 1, 2]])
        for first, end in ((0, 149), (149, 298), (298, 299)):
            rows = RowGroup(np.int32([first]), np.int32([end - first]), np.int32([0]), table, end - first)
            out, pool = step(q[first:end], KV(k[first:end], v[first:end]), jnp.zeros(64), (rows,), pool, None)
            outs.append(np.float32(out))
    np.testing.assert_allclose(np.concatenate(outs[3:]), np.concatenate(outs[:3]), atol=0.01)


def test_a_prefix_hit_gives_the_logits_of_a_cold_run(wide):
    """With one tile in a step, both runs compute the last tile in the same kernels."""
    engine = LLM(wide, max_model_len=1024, max_num_seqs=1, max_num_batched_tokens=128)._engine
    prompt, other = tokens(2, 300, vocab=201088).tolist()
    cold, _, hit = (
        engine.add(each, SamplingParams(max_tokens=1, temperature=0, logprobs=20)) for each in (prompt, other, prompt)
    )
    while engine.step() is not None:
        pass
    assert (cold.cached, hit.cached) == (0, 256)
    want = {token: each.logprob for token, each in cold.logprobs[0].items()}
    assert {token: each.logprob for token, each in hit.logprobs[0].items()} == pytest.approx(want, abs=1e-3)
