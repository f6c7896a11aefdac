"""An engine that screens its head draws the tokens of the whole head. On a CPU, the kernels run in the interpreter."""

import jax
import pytest
from flax import nnx

import jax_moe
from jax_moe.engine import sizing
from jax_moe.engine.device import head_screen
from jax_moe.ops import attention
from tests.support.checkpoints import tokens
from tests.support.engines import GREEDY, engine_of, like, run

pytest.importorskip("triton", reason="Triton exists only for Linux")
from jax_moe.ops import screen
from tests.support.launchers import Interpreter

ON_GPU = jax.default_backend() == "gpu"
LIMITS = {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 16, "enable_prefix_caching": False}


@pytest.fixture
def model(request, monkeypatch):
    monkeypatch.setattr(sizing, "_SCREEN_SHARE", 1)
    if ON_GPU:
        return jax_moe.load(request.getfixturevalue("wide"))
    monkeypatch.setattr(head_screen, "on_gpu", lambda: True)
    monkeypatch.setattr(screen, "applies", lambda weight: True)
    monkeypatch.setattr(attention, "launcher", lambda: Interpreter(90))
    return nnx.clone(request.getfixturevalue("narrow_model"))


@pytest.mark.any_device
def test_the_whole_heads_tokens_before_and_after_new_weights(model):
    """Logprobs need every logit, so a request that asks for them is not screened."""
    engine = engine_of(model, **LIMITS, kv_cache_bytes=1 << 26)
    prompts = tokens(3, 5, vocab=model.config.vocab_size).tolist()
    assert engine.runner._screen is not None

    def replies(count, **changes):
        params = like(GREEDY, max_tokens=60 if ON_GPU else 3, seed=0, ignore_eos=True, **changes)
        return [update.token_ids for update in run(engine, prompts[:count], params)]

    for count, temperature in [(3, 0), (3, 1), (1, 1)] if ON_GPU else [(3, 1)]:
        before = replies(count, temperature=temperature)
        assert before == replies(count, temperature=temperature, logprobs=0)

    model.head.weight[...] = -model.head.weight[...]
    engine.update_weights(model)
    assert before != replies(count, temperature=1) == replies(count, temperature=1, logprobs=0)


@pytest.mark.any_device
def test_an_adapter_on_the_head_turns_the_screen_off(model):
    assert engine_of(model, **LIMITS, kv_cache_bytes=1 << 26, enable_lora=True).runner._screen is None
    jax_moe.add_lora(model, targets=["head"], rngs=nnx.Rngs(0))
    assert engine_of(model, **LIMITS, kv_cache_bytes=1 << 26).runner._screen is None
