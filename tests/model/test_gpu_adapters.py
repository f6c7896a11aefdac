"""Adapters in bfloat16, through the GPU's kernels and CUDA graphs."""

import copy
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from flax import nnx
from safetensors.numpy import load_file

import jax_moe
from jax_moe import LLM, LoRARequest, SamplingParams
from tests.support.adapters import adapter_gradients, write_adapter
from tests.support.checkpoints import SMALL, by_name, routing_of, tokens
from tests.support.processes import free_port, job
from tests.support.reference import relative_error

pytestmark = pytest.mark.gpu

IDS = tokens(4, 48)


class Peft(NamedTuple):
    """What `peft` finds for the adapter in `folder / "adapter"`."""

    folder: Path
    routing: np.ndarray
    float32: dict[str, np.ndarray]  # Gradients, by their names in the adapter's file.
    bfloat16: dict[str, np.ndarray]


@pytest.fixture
def peft(narrow, tmp_path):
    oracle = write_adapter(narrow.dense, tmp_path / "adapter", lora_alpha=1)
    bfloat16 = adapter_gradients(copy.deepcopy(oracle).to(torch.bfloat16), IDS)
    float32 = adapter_gradients(oracle.to(torch.bfloat16).float(), IDS)
    return Peft(tmp_path, routing_of(oracle, IDS)[:, :-1], float32, bfloat16)


def check_as_close_to_float32(model, gradients, peft):
    nnx.update(model, gradients)
    jax_moe.save_adapter(model, peft.folder / "gradients")
    ours = load_file(peft.folder / "gradients" / "adapter_model.safetensors")

    errors = np.array(
        [[relative_error(each[name], want) for each in (ours, peft.bfloat16)] for name, want in peft.float32.items()]
    )
    print("worst gradient error, ours and theirs:", errors.max(0))
    assert (errors[:, 0] < 1.5 * errors[:, 1]).all() and errors[:, 0].max() < 0.08


def test_gradients_are_as_close_to_float32_as_those_of_peft(narrow, peft):
    def total(model):
        return model.logprobs(IDS, None, peft.routing).sum()

    model = jax_moe.load(narrow.mxfp4, adapter=peft.folder / "adapter")
    gradient = nnx.grad(total, argnums=nnx.DiffState(0, nnx.LoRAParam))
    check_as_close_to_float32(model, nnx.jit(gradient)(model), peft)


@pytest.mark.usefixtures("deepep")
def test_gradients_on_two_ranks_are_as_close_to_float32_as_those_of_peft(narrow, peft):
    np.savez(peft.folder / "batch.npz", ids=IDS, routing=peft.routing)
    port = free_port()
    codes, logs = job(
        2, lambda rank: ["-m", "tests.support.adapter_rank_main", port, 2, rank, narrow.mxfp4, peft.folder]
    )
    print(logs[0][-3000:])
    assert codes == [0, 0], "\n".join(log[-3000:] for log in logs)

    model = jax_moe.load(narrow.mxfp4, adapter=peft.folder / "adapter")
    gradients = nnx.state(model, nnx.LoRAParam)
    ranks = [np.load(peft.folder / f"gradients-{rank}.npz") for rank in range(2)]
    for name, (_, variable) in zip(by_name(gradients), nnx.to_flat_state(gradients), strict=True):
        parts = [each[name] for each in ranks]
        variable[...] = np.concatenate(parts) if "experts" in name else sum(parts)
    check_as_close_to_float32(model, gradients, peft)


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
