"""The model in bfloat16 at full width, on a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

import jax_moe
from jax_moe import LLM, SamplingParams
from tests.support.checkpoints import logits_of, tokens

pytestmark = pytest.mark.gpu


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

    # The engine's own path: chunks over pages, and then decode.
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
