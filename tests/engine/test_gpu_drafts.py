"""Steps with drafts on a GPU. Acceptance is synthetic, so that drafts are kept and dropped at every place."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_moe
from jax_moe import LLM, SamplingParams
from jax_moe.checkpoint.formats.draft_head import load_head
from jax_moe.engine.speculation.policy import DraftPolicy
from jax_moe.ops.attention.batch import Batch, PageTables
from jax_moe.ops.attention.cache import empty_pool
from jax_moe.tools.bench.engine.speculation import SyntheticConfig
from jax_moe.tools.weights import seeded
from tests.engine.test_gpu_logprobs import check_against_one_pass
from tests.support.checkpoints import tokens
from tests.support.drafts import eagle3, ngram
from tests.support.engines import engine_of, like

pytestmark = pytest.mark.gpu
SIZES = {"max_model_len": 1024, "max_num_seqs": 4, "max_num_batched_tokens": 128, "enable_return_routed_experts": True}
SAMPLED = SamplingParams(max_tokens=200, top_p=0.9, seed=0, logprobs=0, ignore_eos=True)


@pytest.fixture(scope="module")
def model(wide):
    return jax_moe.load(wide)


@pytest.fixture(scope="module")
def head(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("head")
    seeded.write_draft_head(folder, model.config)
    return folder


@pytest.fixture(params=["ngram", "eagle3"])
def config(request, head):
    return SyntheticConfig(**(ngram(7) if request.param == "ngram" else eagle3(head)), acceptance_length=2.65)


def prompt_of(model, length):
    return tokens(length, seed=length, vocab=model.config.vocab_size).tolist()


def test_logprobs_are_those_of_one_pass(model, config, monkeypatch):
    """For a lone request, which has kernels of its own, and for several, of which one goes on from the first."""
    monkeypatch.setattr(DraftPolicy, "wants_drafts", True)
    llm = LLM(model, **SIZES, speculative_config=config)
    (first,) = llm.generate(prompt_of(model, 100), SAMPLED)
    check_against_one_pass(model, [first])

    next_turn = first.prompt_token_ids + first.outputs[0].token_ids[:160]
    prompts = [next_turn, prompt_of(model, 3), prompt_of(model, 250)]
    check_against_one_pass(model, llm.generate(prompts, like(SAMPLED, max_tokens=40)))
    assert llm._engine.status.acceptance_length > 2


def test_steps_with_and_without_drafts_take_turns_and_replay(model, config, entries, monkeypatch):
    engine = engine_of(model, **SIZES, speculative_config=config)
    params = like(SAMPLED, max_tokens=900)
    engine.warm_up(progress=False, workload=engine.workload([(100, params)]))
    engine.add(prompt_of(model, 100), params)

    counts = []
    while not engine.idle:
        monkeypatch.setattr(DraftPolicy, "wants_drafts", len(counts) % 16 < 12)
        entries.clear()
        engine.step()
        counts.append(len(entries))

    print("layers that ran Python in each launch", counts)
    assert engine.status.drafts > 150
    assert not any(counts)


def test_the_heads_kernels_for_one_token_give_the_logits_of_one_pass(model, head):
    head = load_head(str(head), None, model)
    length = 130
    states = jax.random.normal(jax.random.key(0), (length, model.config.hidden_size), model.dtype)
    following = np.array(prompt_of(model, length))

    @jax.jit
    def last_logits(head, states, following, start, cache):
        pages = None if cache is None else PageTables(jnp.array([[1, 0]]), jnp.array([[1, 0]]), jnp.array([0]))
        batch = Batch.of_rows(len(states), jnp.array([len(states)]), start[None], pages)
        states, cache = head(states, following, batch, cache)
        return head.logits(states[-1:]), cache

    want, _ = last_logits(head, states, following, 0, None)
    cache = empty_pool(head.config.layer, head.dtype, 2, 128)
    _, cache = last_logits(head, states[:128], following[:128], 0, cache)
    for at in range(128, length):
        got, cache = last_logits(head, states[at : at + 1], following[at : at + 1], at, cache)

    print("largest error of a logit", np.abs(got - want).max(), "of", np.abs(want).max())
    assert np.abs(got - want).max() < 0.03 * np.abs(want).max()
