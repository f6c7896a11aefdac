"""Adapters in bfloat16, through the GPU's kernels and CUDA graphs."""

import copy

import numpy as np
import pytest
import torch
from flax import nnx
from safetensors.numpy import load_file

import jax_moe
from jax_moe import LLM, LoRARequest, SamplingParams
from tests.support.adapters import adapter_gradients, write_adapter
from tests.support.checkpoints import SMALL, routing_of, tokens
from tests.support.reference import relative_error

pytestmark = pytest.mark.gpu

IDS = tokens(4, 48)


def test_gradients_are_as_close_to_float32_as_those_of_peft(narrow, tmp_path):
    oracle = write_adapter(narrow.dense, tmp_path / "adapter", lora_alpha=1)
    theirs = adapter_gradients(copy.deepcopy(oracle).to(torch.bfloat16), IDS)
    want = adapter_gradients(oracle.to(torch.bfloat16).float(), IDS)
    routing = routing_of(oracle, IDS)[:, :-1]

    model = jax_moe.load(narrow.mxfp4, adapter=tmp_path / "adapter")
    gradient = nnx.grad(lambda model: model.logprobs(IDS, None, routing).sum(), argnums=nnx.DiffState(0, nnx.LoRAParam))
    nnx.update(model, nnx.jit(gradient)(model))
    jax_moe.save_adapter(model, tmp_path / "gradients")
    ours = load_file(tmp_path / "gradients" / "adapter_model.safetensors")

    errors = np.array([[relative_error(each[name], want[name]) for each in (ours, theirs)] for name in want])
    print("worst gradient error, ours and theirs:", errors.max(0))
    assert (errors[:, 0] < 1.5 * errors[:, 1]).all() and errors[:, 0].max() < 0.08


def test_each_request_is_sampled_as_its_adapter_scores_it(narrow, tmp_path):
    folders = [tmp_path / str(seed) for seed in range(2)]
    for seed, folder in enumerate(folders):
        write_adapter(narrow.dense, folder, seed, lora_alpha=1)
    models = [jax_moe.load(narrow.mxfp4, adapter=folder) for folder in folders]

    llm = LLM(narrow.mxfp4, **SMALL, enable_lora=True, enable_return_routed_experts=True, kv_cache_bytes=1 << 20)
    params = SamplingParams(max_tokens=24, logprobs=0, ignore_eos=True)
    for order in (folders, folders[::-1]):  # The second call replays graphs over places that were written again.
        llm.update_weights(jax_moe.load(narrow.mxfp4))
        results = llm.generate([IDS[0, :9]] * 2, params, lora_request=[LoRARequest("a", 1, each) for each in order])

        for folder, result in zip(order, results, strict=True):
            choice = result.outputs[0]
            ids = [result.prompt_token_ids + choice.token_ids]
            sampled = [each[token].logprob for each, token in zip(choice.logprobs, choice.token_ids, strict=True)]
            gaps = [
                np.abs(each.logprobs(ids, None, choice.routed_experts[None])[0, -24:] - np.array(sampled)).mean()
                for each in models
            ]

            own = folders.index(folder)
            print("mean gap to its own adapter, and to the other:", gaps[own], gaps[1 - own])
            assert gaps[own] < 0.05 < gaps[1 - own]
