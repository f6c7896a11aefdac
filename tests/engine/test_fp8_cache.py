"""`kv_cache_dtype="fp8"`, against `transformers` with its keys and values rounded in the same way."""

import numpy as np
import pytest
import torch
import transformers

from jax_moe import LLM, SamplingParams
from jax_moe.ops.kernels import Kernels
from tests.support.checkpoints import tokens
from tests.support.same_bits import reported

SIZES = {"block_size": 8, "max_num_seqs": 1, "max_num_batched_tokens": 8, "kv_cache_bytes": 1 << 20}


class RoundingCache(transformers.DynamicCache):
    def update(self, keys, values, *args, **options):
        rounded = (each.to(torch.float8_e4m3fn).float() for each in (keys, values))
        return super().update(*rounded, *args, **options)


def test_it_rounds_keys_and_values_and_holds_more_of_them(narrow, narrow_model):
    lossy = LLM(narrow_model, **SIZES, kv_cache_dtype="fp8")
    assert lossy._engine.limits.pages == 4 * LLM(narrow_model, **SIZES)._engine.limits.pages
    (result,) = lossy.generate(tokens(13), SamplingParams(max_tokens=9, ignore_eos=True, logprobs=0, prompt_logprobs=0))
    ids = torch.tensor([result.prompt_token_ids + result.outputs[0].token_ids])

    def error(cache):
        logprobs = narrow.oracle(ids, past_key_values=cache).logits[0, :-1].log_softmax(-1).detach()
        return np.abs(reported(result) - logprobs.gather(1, ids[:, 1:].T)[:, 0].numpy()).mean()

    assert error(RoundingCache()) < 1e-3
    assert error(None) > 1e-2


def test_what_it_cannot_go_with(narrow_model, monkeypatch):
    with pytest.raises(ValueError, match="must be auto or fp8 for a model in float32"):
        LLM(narrow_model, kv_cache_dtype="bfloat16")
    with pytest.raises(ValueError, match="fp8 cannot go with batch_invariant"):
        LLM("/no/weights/are/read", kv_cache_dtype="fp8", batch_invariant=True)
    monkeypatch.setattr(Kernels, "batch_invariant", True)
    with pytest.raises(ValueError, match="fp8 cannot go with batch_invariant"):
        LLM(narrow_model, kv_cache_dtype="fp8")
