"""What only a GPU can show: real `matmul_ogs` at full width, CUDA graphs, and the memory checker."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

import bridge
import jax_moe
from bridge.experts import router
from bridge.experts.weights import in_checkpoint_order
from jax_moe import LLM, SamplingParams
from jax_moe.engine import sizing
from jax_moe.ops.attention import attend, cudnn
from jax_moe.ops.attention.merge import merge
from jax_moe.ops.kv_cache import KV, RowGroup
from tests.support.checkpoints import logits_of, tokens
from tests.support.processes import script
from tests.support.reference import Layer, worst_row_error

pytestmark = pytest.mark.gpu
GREEDY = SamplingParams(temperature=0, max_tokens=240, ignore_eos=True)


@pytest.fixture
def entries(monkeypatch):
    """One item for each time that Python runs the experts."""
    ogs, seen = bridge.kernels.select.ogs(), []
    run = ogs.run

    def counted(spec, tokens, weights, out, scratch):
        seen.append({"x": tokens.x.data_ptr(), "weight": weights[0].weight.data_ptr(), "out": out.data_ptr()})
        run(spec, tokens, weights, out, scratch)

    monkeypatch.setattr(ogs, "run", counted)
    return seen


@pytest.mark.parametrize(("experts", "counts"), [(32, (1, 2, 33, 2048)), (128, (8, 1000))])
def test_full_width(experts, counts):
    layer = Layer.seeded(experts, 2880, 2880 if experts == 32 else 320)
    weights = layer.experts()
    for count in counts:
        inputs = layer.inputs(count)
        assert worst_row_error(bridge.moe(*inputs, weights), layer(*inputs)) < 0.01
    restored = in_checkpoint_order(weights)
    for got, want in zip((*restored.gate_up[:2], *restored.down[:2]), layer.packed, strict=True):
        assert np.array_equal(got, want)


@pytest.mark.parametrize(
    "counts",
    [
        [0, 1, 32, 33, 64, 65, 127, 128, 129, 160, 161, 192, 193, 256, 257, 400],  # Tiles of 128, 64 and 32 rows.
        [0, 0, 0, 0, 0, 1, 2, 3, 16, 17, 31, 32, 33, 48, 49, 65],  # Of 32 and 16.
        [65] * 16,  # As many tall tiles as these slots can need.
    ],
)
def test_experts_that_end_on_either_side_of_a_tiles_edge(counts):
    layer, generator = Layer.seeded(len(counts)), np.random.default_rng(0)
    weights, (x, _, gates) = layer.experts(), layer.inputs(sum(counts), top_k=1)
    for _ in range(3):  # Each routing is new to the graph that replays it.
        ids = generator.permutation(np.repeat(generator.permutation(len(counts)), counts))[:, None]
        assert worst_row_error(jax.jit(bridge.moe)(x, ids, gates, weights), layer(x, ids, gates)) < 0.01


@pytest.mark.parametrize("count", [5, 300])
def test_the_experts_work_on_xlas_own_buffers_and_allocate_nothing(entries, count):
    layer = Layer.seeded()
    x, ids, gates = map(jnp.asarray, layer.inputs(count))
    experts, call = layer.experts(), jax.jit(bridge.moe)
    call(x, ids, gates, experts).block_until_ready()
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    x = x + 1
    y = call(x, ids, gates, experts).block_until_ready()
    arrays = {"x": x, "weight": experts.gate_up.weight, "out": y}
    assert entries[-1] == {name: array.unsafe_buffer_pointer() for name, array in arrays.items()}
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations


@pytest.mark.parametrize(("count", "experts"), [(1, 32), (33, 128), (5, 6)])
def test_the_fused_router_against_pytorch(count, experts):
    torch.manual_seed(0)
    x, scale, weight, bias = (torch.randn(s).bfloat16() for s in ((count, 2880), 2880, (experts, 2880), experts))
    weight, valid = weight / 64, np.arange(count) != 2
    normed = torch.nn.functional.rms_norm(x.float(), [2880], scale.float(), 1e-5)
    arrays = [jnp.asarray(each.float().numpy(), jnp.bfloat16) for each in (x, scale, weight, bias)]
    got_x, ids, gates = router.fused(None, 1e-5, 4)(arrays[0], jnp.asarray(valid), *arrays[1:])
    np.testing.assert_allclose(np.float32(got_x), normed, rtol=2**-8)
    top = (torch.tensor(np.float32(got_x)) @ weight.float().T + bias.float()).topk(4)
    np.testing.assert_array_equal(ids, np.where(valid[:, None], top.indices, -1))
    np.testing.assert_allclose(gates, top.values.softmax(1), atol=1e-5)


def test_ogs_refuses_what_it_cannot_run():
    layer = Layer.seeded()
    with pytest.raises(ValueError, match="by bfloat16, not float32"):
        bridge.moe(*layer.inputs(2, dtype=np.float32), layer.experts())
    with pytest.raises(ValueError, match="laid out for the torch backend"):
        bridge.moe(*layer.inputs(2), layer.experts(backend="torch"))
    with pytest.raises(ValueError, match="multiples of 64"):
        Layer.seeded(intermediate=96).experts()


def scribble():
    gc.collect()
    torch.cuda.empty_cache()
    return [torch.full((size,), torch.nan, device="cuda") for size in (1 << 8, 1 << 14, 1 << 18, 1 << 22) * 4]


def test_a_captured_torch_call_keeps_its_temporaries():
    calls = []

    def fn(x):
        calls.append(1)
        return (x @ torch.eye(256, device=x.device) + 1).flip(0).flip(0)

    x = jnp.zeros((256, 256))
    f = bridge.torch_call(fn, x, capture=True)
    step = jax.jit(lambda x: f(f(x) * 2) / 4 + f(f(x * 2) + 1) / 4 - 0.5, donate_argnums=0)
    for count in range(20):
        if count == 10:
            calls.clear()
        theirs = scribble()
        torch.cuda.synchronize()
        x = step(x).block_until_ready()
        assert all(tensor.isnan().all() for tensor in theirs)
    assert not calls
    np.testing.assert_array_equal(x, np.full((256, 256), 20))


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


def test_compute_sanitizer_finds_nothing():
    code = """
        import numpy as np, bridge
        generator, arrays = np.random.default_rng(0), []
        for outputs in (5760, 2880):
            arrays += [generator.integers(0, 256, (4, outputs, 90, 16), np.uint8), np.full((4, outputs, 90), 120, "u1")]
        x, ids = np.ones((3, 2880), "bfloat16"), np.int32([[0, 1, 2, 3], [-1, 3, -1, -1], [-1] * 4])
        experts = bridge.Experts.mxfp4(*arrays)
        for rows in (np.arange(1), np.arange(9) % 3, np.arange(200) % 3):  # Each of the kernels.
            print(np.float32(bridge.moe(x[rows], ids[rows], np.ones((len(rows), 4), "f4"), experts)).any(axis=1)[:3])
    """
    # With one allocation for each buffer, the checker knows where each ends.
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"]
    output = script(code, prefix=sanitizer, XLA_PYTHON_CLIENT_ALLOCATOR="platform", PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    assert "[ True]\n[ True  True False]" in output and "ERROR SUMMARY: 0 errors" in output
