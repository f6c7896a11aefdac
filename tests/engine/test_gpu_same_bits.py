"""With `batch_invariant`, every way to a token's logits gives the same bits. Seeded weights amplify any rounding."""

import copy
import functools
import runpy
import shutil
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from flax import nnx

import jax_moe
from jax_moe import LLM, LoRARequest
from jax_moe.engine.speculation.policy import DraftPolicy
from jax_moe.model import lora
from jax_moe.ops.kernels import Kernels
from jax_moe.tools.bench.engine.speculation import SyntheticConfig
from jax_moe.tools.weights import seeded
from tests.support.checkpoints import ids_of
from tests.support.drafts import eagle3, ngram
from tests.support.processes import ROOT
from tests.support.same_bits import assert_equal_to_one_pass, packed, pairs_with_one_pass, reported, sampling
from tests.support.trained import held_out

pytestmark = pytest.mark.gpu
FEW = {"max_num_seqs": 4, "max_num_batched_tokens": 128, "max_model_len": 512, "kv_cache_bytes": 1 << 29}
SEEDED = {"20b": 24, "120b": 2}  # Layers.


@pytest.fixture(scope="module", params=["trained", "20b"])
def model(request, tmp_path_factory):
    if request.param == "trained":
        return jax_moe.load(request.getfixturevalue("trained"), batch_invariant=True)
    folder = tmp_path_factory.mktemp("seeded")
    seeded.write(folder, request.param, SEEDED[request.param])
    model = jax_moe.load(folder, batch_invariant=True)
    shutil.rmtree(folder)
    return model


def prompts_of(model, lengths, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.integers(model.config.vocab_size, size=length).tolist() for length in lengths]


@pytest.mark.parametrize("model", ["trained", *SEEDED], indirect=True)
def test_random_batches_of_every_size(model):
    """The cache is so small that requests are preempted, and the long prompts are cut wherever a step ends."""
    config, generator = model.config, np.random.default_rng(0)
    page_bytes = 128 * config.num_layers // 2 * 2 * config.num_kv_heads * config.head_dim * model.dtype.itemsize
    llm = LLM(model, max_num_seqs=128, max_num_batched_tokens=2048, kv_cache_bytes=230 * page_bytes)
    engine = llm._engine

    def log_uniform(most, count):
        return np.exp(generator.uniform(0, np.log(most), count)).astype(int).tolist()

    prompts = prompts_of(model, [4090, *log_uniform(300, 100), *generator.integers(120, 128, 60)])
    params = [sampling(new) for new in (90, 60, *log_uniform(40, 159))]
    with mock.patch.object(engine.runner, "forward", wraps=engine.runner.forward) as forward:
        together = llm.generate(prompts, params)
        alone, again = (llm.generate(prompts[0], params[0])[0] for _ in range(2))
        prefixes = [
            llm.generate(prompts[0][:size], sampling(1, prompt_logprobs=0))[0] for size in engine.limits.token_sizes
        ]

    buckets = [call.args[1] for call in forward.call_args_list]
    assert {bucket.tokens for bucket in buckets if bucket.steps == 1} == set(engine.limits.token_sizes)
    assert any(bucket.steps > 1 for bucket in buckets)
    assert engine.status.preemptions and again.num_cached_tokens

    assert ids_of([alone, again]) == 2 * ids_of(together[:1])
    assert_equal_to_one_pass(model.logprobs, [*together, alone, again, *prefixes])


def test_without_the_option_the_comparison_fails(model):
    plain = copy.copy(model)
    plain.kernels = Kernels()
    results = LLM(plain, **FEW | {"max_num_seqs": 1}).generate(prompts_of(model, [100]), sampling(100))
    sampled, trained = pairs_with_one_pass(plain.logprobs, results)
    print("mean gap without the option", np.abs(sampled - trained).mean())
    assert (sampled != trained).mean() > 0.5


def test_steps_and_whole_passes_in_a_users_jit(model):
    tokens, lengths = np.int32(prompts_of(model, [150] * 3)), np.int32([150, 131, 140])

    @jax.jit
    def padded(model):
        """XLA knows these tokens and their positions, so it may compute with them as it compiles."""
        return model(tokens, lengths)

    whole = padded(model)
    cache = model.init_cache(3, 150)
    for start, end in [(0, 129), (129, 130), (130, 131)]:
        logits, cache = model.step(tokens[:, start:end], cache)
        assert (logits == whole[:, start:end]).all()

    @jax.jit
    def decoded(model):
        _, cache = model.step(tokens[:, :129], model.init_cache(3, 150))
        return model.step(tokens[:, 129:130], cache)[0]

    assert (decoded(model) == whole[:, 129:130]).all()

    rows = np.asarray(model.logprobs(tokens, lengths))
    tokens, total, segment_ids = packed([row[:length] for row, length in zip(tokens, lengths, strict=True)])
    (row,) = np.asarray(model.logprobs(tokens, total, segment_ids=segment_ids))
    np.testing.assert_array_equal(row[row != 0], rows[rows != 0])


@pytest.mark.parametrize("method", ["ngram", "eagle3"])
def test_drafts(model, method, tmp_path, monkeypatch):
    """Acceptance is synthetic, so that drafts are kept and dropped at every place."""
    monkeypatch.setattr(DraftPolicy, "wants_drafts", True)
    seeded.write_draft_head(tmp_path, model.config)
    config = SyntheticConfig(**(ngram(7) if method == "ngram" else eagle3(tmp_path)), acceptance_length=2.65)
    llm = LLM(model, **FEW | {"max_num_seqs": 2, "max_num_batched_tokens": 16}, speculative_config=config)
    results = llm.generate(prompts_of(model, [100, 3]), [sampling(200), sampling(40)])
    assert llm._engine.status.acceptance_length > 2
    assert_equal_to_one_pass(model.logprobs, results)


def test_real_drafts_change_no_token(trained, monkeypatch):
    monkeypatch.setattr(DraftPolicy, "wants_drafts", True)
    model, prompts = jax_moe.load(trained, batch_invariant=True), held_out(trained, 4, 200).tolist()
    params = [sampling(200, temperature=temperature) for temperature in (0, 0.3, 0.7, 1)]
    drafting = LLM(model, **FEW, speculative_config=ngram(4))
    got, want = (llm.generate(prompts, params) for llm in (drafting, LLM(model, **FEW)))
    assert drafting._engine.status.accepted_tokens > 50
    assert ids_of(got) == ids_of(want)
    np.testing.assert_array_equal(list(map(reported, got)), list(map(reported, want)))


def with_adapter(model, rank, targets):
    model = nnx.clone(model)
    jax_moe.add_lora(model, rank, alpha=7, targets=targets, rngs=nnx.Rngs(rank))
    for number, adapter in enumerate(lora.adapters_of(model).values()):
        adapter.b[...] = 0.1 * jax.random.normal(jax.random.key(number), adapter.b.shape)
    return model


def under_grad(model, *batch, **options):
    graph, adapters, frozen = nnx.split(model, nnx.LoRAParam, ...)

    def loss(adapters, frozen):
        logprobs = nnx.merge(graph, adapters, frozen).logprobs(*batch, **options)
        return logprobs.sum(), logprobs

    gradients, logprobs = jax.jit(jax.grad(loss, has_aux=True))(adapters, frozen)
    assert all(np.isfinite(each).all() and np.any(each) for each in jax.device_get(jax.tree.leaves(gradients)))
    return logprobs


def test_an_adapter_on_the_model_at_a_temperature_and_under_grad(model):
    adapted = with_adapter(model, 16, lora.TARGETS)
    llm = LLM(adapted, **FEW, logprobs_mode="processed_logprobs")
    params = [sampling(new, temperature=0.7) for new in (30, 9, 5)]
    results = llm.generate(prompts_of(model, [200, 3, 40]), params)
    assert_equal_to_one_pass(functools.partial(under_grad, adapted, temperature=0.7), results)


def test_adapters_from_the_bank_beside_requests_without_one(model, tmp_path):
    models = {
        "none": model,
        "some": with_adapter(model, 3, ["attention"]),
        "all": with_adapter(model, 24, lora.TARGETS),
    }
    for name in ("some", "all"):
        jax_moe.save_adapter(models[name], tmp_path / name)
    requests = [None, LoRARequest("some", 1, str(tmp_path / "some")), LoRARequest("all", 2, str(tmp_path / "all"))]

    llm = LLM(model, **FEW, enable_lora=True, max_lora_rank=24)
    results = llm.generate(prompts_of(model, [140] * 3), [sampling(new) for new in (20, 12, 30)], lora_request=requests)
    for own, result in zip(models.values(), results, strict=True):
        assert_equal_to_one_pass(own.logprobs, [result])


def test_grpo_has_no_gap(trained, tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(trained, tmp_path / "model")
    template = "{% for message in messages %}# {{ message.content }}\n{% endfor %}total = "
    (folder / "chat_template.jinja").write_text(template)
    flags = ["--steps=8", "--group=8", "--max-tokens=4", "--learning-rate=3e-3"]
    monkeypatch.setattr(sys, "argv", ["grpo.py", str(folder), str(tmp_path / "out"), *flags])
    adapters = runpy.run_path(str(ROOT / "examples/grpo.py"), run_name="__main__")["model"].blocks[0].attention.lora

    printed = capsys.readouterr().out
    print(printed)
    assert printed.count("gap in logprobs 0\n") == 8
    assert np.abs(adapters["q"].b[...]).max() > 5e-3  # More than one step can move it.
