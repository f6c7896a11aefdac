"""What a reinforcement-learning loop needs of one model object."""

import gc
from unittest import mock

import jax
import numpy as np
import pytest
from flax import nnx

import jax_moe
from jax_moe import LLM, SamplingParams
from jax_moe.model.linear import project_and_add
from jax_moe.ops import dense, routing, single_token
from jax_moe.ops.step import StepInputs
from tests.support.adapters import write_adapter
from tests.support.checkpoints import SMALL, greedy_of, ids_of, routing_of, tokens

SAMPLED = SamplingParams(max_tokens=20, seed=0, logprobs=0, ignore_eos=True)
PROMPTS = [tokens(length, seed=length).tolist() for length in (20, 9, 3, 30)]
ONE_TOKEN_PRODUCTS = ("norm_matvec", "matvec_residual", "matvec")


def sampled_logprobs(choice):
    return [each[token].logprob for each, token in zip(choice.logprobs, choice.token_ids, strict=True)]


def live_bytes():
    return sum({array.unsafe_buffer_pointer(): array.nbytes for array in jax.live_arrays()}.values())


def test_weights_are_shared_and_sleep_frees_the_cache(narrow_model):
    gc.collect()  # Earlier tests' garbage would otherwise go at any moment.
    before, budget = live_bytes(), 200_000
    llm = LLM(narrow_model, **SMALL, kv_cache_bytes=budget)
    assert 0.9 * budget < live_bytes() - before < 1.01 * budget
    want = llm.generate(PROMPTS[0], SAMPLED)
    llm.sleep()
    assert live_bytes() - before < 0.01 * budget
    with pytest.raises(ValueError, match="asleep"):
        llm.generate(PROMPTS[0])
    llm.wake_up()
    assert llm.generate(PROMPTS[0], SAMPLED) == want


def test_update_weights_merges_adapters_and_compiles_nothing(narrow, model, caplog):
    tuned, rngs = jax_moe.load(narrow.mxfp4), nnx.Rngs(0)
    llm = LLM(tuned, **SMALL)
    before = llm.generate(PROMPTS[0], SAMPLED)[0].outputs[0]
    attention, moe = tuned.blocks[1].attention, tuned.blocks[0].moe
    for owner, name in ((attention, "qkv"), (attention, "out"), (moe, "router"), (tuned, "head")):
        base, random = getattr(owner, name), nnx.initializers.normal(0.3)
        setattr(
            owner,
            name,
            nnx.LoRA(base.in_features, 2, base.out_features, base_module=base, b_initializer=random, rngs=rngs),
        )

    llm.update_weights(tuned)
    with jax.log_compiles():
        after = llm.generate(PROMPTS[0], SAMPLED)[0].outputs[0]
    assert "Compiling" not in caplog.text
    assert after.token_ids != before.token_ids and isinstance(attention.qkv, nnx.LoRA)
    unmerged = tuned.logprobs(np.array([PROMPTS[0] + after.token_ids]))
    np.testing.assert_allclose(sampled_logprobs(after), unmerged[0, -20:], atol=1e-4)
    with pytest.raises(ValueError, match="differ from the LLM's in architecture"):
        llm.update_weights(model)


class Doubled(nnx.LoRA):
    def __call__(self, x, **options):
        return self.base_module(x, **options) + 2 * x @ self.lora_a[...] @ self.lora_b[...]


class Squashed(nnx.LoRA):
    def __call__(self, x, **options):
        return self.base_module(x, **options) + jax.nn.relu(x @ self.lora_a[...]) @ self.lora_b[...]


def with_lora(base, rank, kind=nnx.LoRA):
    random = nnx.initializers.normal(0.3)
    return kind(base.in_features, rank, base.out_features, base_module=base, b_initializer=random, rngs=nnx.Rngs(0))


def wrapped(folder, kind):
    model = jax_moe.load(folder)
    attention = model.blocks[1].attention
    attention.out = with_lora(attention.out, rank=2, kind=kind)
    return model


def test_a_subclass_of_lora_is_merged_as_it_computes_or_is_refused(narrow):
    doubled = wrapped(narrow.mxfp4, Doubled)
    choice = LLM(doubled, **SMALL).generate(PROMPTS[0], SAMPLED)[0].outputs[0]
    unmerged = doubled.logprobs(np.array([PROMPTS[0] + choice.token_ids]))
    np.testing.assert_allclose(sampled_logprobs(choice), unmerged[0, -20:], atol=1e-4)

    with pytest.raises(ValueError, match="Squashed is not a linear function"):
        LLM(wrapped(narrow.mxfp4, Squashed), **SMALL)


def test_a_subclass_of_lora_is_saved_as_it_computes_or_is_refused(narrow, tmp_path):
    doubled, ids = wrapped(narrow.mxfp4, Doubled), tokens(1, 9)
    jax_moe.save(doubled, tmp_path / "doubled")
    np.testing.assert_allclose(jax_moe.load(tmp_path / "doubled")(ids), doubled(ids), atol=1e-4)

    with pytest.raises(ValueError, match="Squashed is not a linear function"):
        jax_moe.save(wrapped(narrow.mxfp4, Squashed), tmp_path / "squashed")
    assert [path.name for path in tmp_path.iterdir()] == ["doubled"]


def test_a_wrapped_layer_keeps_the_kernels_for_one_token(narrow, monkeypatch):
    model, x = wrapped(narrow.mxfp4, nnx.LoRA), np.random.default_rng(0).standard_normal((1, 256), np.float32)
    layer, residual, calls = model.blocks[1].attention.out, np.ones((1, 128), np.float32), []
    matvec = single_token.matvec_residual
    monkeypatch.setattr(dense, "use_matvec", lambda x: True)
    monkeypatch.setattr(single_token, "matvec_residual", lambda *arrays: calls.append(1) or matvec(*arrays))

    np.testing.assert_allclose(project_and_add(residual, x, layer), residual + layer(x), atol=1e-4)
    assert calls


def test_a_step_through_wrapped_layers_takes_each_kernel_for_one_token(narrow, monkeypatch):
    model = jax_moe.load(narrow.mxfp4)
    model.head = with_lora(model.head, rank=3)
    for block in model.blocks:
        block.attention.qkv = with_lora(block.attention.qkv, rank=3)
        block.attention.out = with_lora(block.attention.out, rank=3)
    want = model([[5]])

    kernels = {name: mock.Mock(wraps=getattr(single_token, name)) for name in ONE_TOKEN_PRODUCTS}
    monkeypatch.setattr(dense, "use_matvec", lambda x: True)
    with mock.patch.multiple(single_token, **kernels):
        logits, _ = model.step([[5]], model.init_cache(1, 8))

    np.testing.assert_allclose(logits, want, atol=1e-4)
    assert not [name for name, kernel in kernels.items() if not kernel.called]


@pytest.mark.any_device
def test_a_wrapped_router_keeps_its_kernels_and_routes_as_it_computes(narrow):
    moe = jax_moe.load(narrow.mxfp4).blocks[0].moe
    moe.router = with_lora(moe.router, rank=2)
    x = jax.random.normal(jax.random.key(0), (16, 128), moe.norm.scale.dtype)

    with mock.patch.object(routing, "norm_and_choose", wraps=routing.norm_and_choose) as fast_path:
        _, expert_ids = moe(x, StepInputs.of_sequences(16, np.array([0]), np.array([16])), None)

    logits = np.asarray(moe.router(moe.norm(x), dtype=np.float32))
    chosen = np.take_along_axis(logits, np.asarray(expert_ids), axis=1)
    assert fast_path.called
    np.testing.assert_allclose(chosen, -np.sort(-logits)[:, : moe.top_k], atol=0.02)


def test_the_engine_samples_with_unmerged_adapters_and_takes_new_ones_without_compiling(narrow, tmp_path, caplog):
    oracles = [write_adapter(narrow.dense, tmp_path / str(seed), seed) for seed in (0, 1)]
    first, second = (jax_moe.load(narrow.mxfp4, adapter=tmp_path / str(seed)) for seed in (0, 1))
    greedy = jax_moe.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)

    llm = LLM(first, **SMALL)
    assert ids_of(llm.generate(PROMPTS[0], greedy)) == [greedy_of(oracles[0], PROMPTS[0], 8)]
    with jax.log_compiles():
        llm.update_weights(second)
        assert ids_of(llm.generate(PROMPTS[0], greedy)) == [greedy_of(oracles[1], PROMPTS[0], 8)]
    assert "Compiling" not in caplog.text

    with pytest.raises(ValueError, match="other adapters than the LLM's"):
        llm.update_weights(jax_moe.load(narrow.mxfp4))


def test_routing_is_returned_even_after_preemption_and_can_be_replayed(narrow, narrow_model):
    llm = LLM(narrow_model, **SMALL, kv_cache_bytes=12 * 8192, enable_return_routed_experts=True)
    results = llm.generate(PROMPTS, SAMPLED)
    assert llm._engine.status.preemptions
    for result in results:
        choice = result.outputs[0]
        ids = np.array([result.prompt_token_ids + choice.token_ids])
        np.testing.assert_array_equal(choice.routed_experts, routing_of(narrow.oracle, ids[:, :-1])[0])

    routing = choice.routed_experts[None]
    np.testing.assert_allclose(
        narrow_model.logprobs(ids, expert_ids=routing)[0, -20:], sampled_logprobs(choice), atol=1e-4
    )
    assert (
        np.abs(
            narrow_model.logprobs(ids, expert_ids=(routing + 1) % 8)[0, -20:] - np.array(sampled_logprobs(choice))
        ).max()
        > 0.1
    )
    for bad, message in ((routing + 8, "from 0 to 7"), (routing[:, 3:], r"must be integers \[1, 49, 2, 4\]")):
        with pytest.raises(ValueError, match=message):
            narrow_model.logprobs(ids, expert_ids=bad)


def test_a_dropped_model_frees_its_arrays(narrow):
    def live_bytes_after_a_run():
        LLM(narrow.mxfp4, **SMALL).generate([1, 2, 3])
        gc.collect()
        return sum(array.nbytes for array in jax.live_arrays())

    gc.collect()
    before = sum(array.nbytes for array in jax.live_arrays())
    assert max(live_bytes_after_a_run() for _ in range(2)) < before + 10_000  # The weights are 1.3 MB.
