"""`jax-moe serve` on a GPU, with the small trained model."""

import numpy as np
import pytest
import torch

import jax_moe
from tests.cli.test_serve_command import VLLM, serving
from tests.support.trained import held_out, logprobs_of, oracle_of

pytestmark = pytest.mark.gpu
SIZES = ["--max-num-seqs=8", "--max-num-batched-tokens=128", "--block-size=128", "--kv-cache-bytes=256M"]


def echoed(server, prompts, new_tokens):
    """Each prompt with its reply, and the logprobs of all their tokens but the first."""
    body = {"prompt": prompts.tolist(), "max_tokens": new_tokens, "echo": True, "logprobs": 0, "seed": 0}
    status, response = server.send("/v1/completions", body | {"return_token_ids": True})
    assert status == 200, response
    replies = [choice["token_ids"][-new_tokens:] for choice in response["choices"]]
    logprobs = [choice["logprobs"]["token_logprobs"][1:] for choice in response["choices"]]
    return np.hstack([prompts, replies]), np.float32(logprobs)


@pytest.mark.usefixtures("deepep")
def test_vllms_command_on_two_ranks_has_the_held_out_loss_of_one(trained, tmp_path):
    prompts = held_out(trained, 16, 400)
    flags, variables = [*VLLM.split(), *SIZES], {"VLLM_ALL2ALL_BACKEND": "deepep_high_throughput"}
    with serving(trained, tmp_path / "log", flags, **variables) as (_, server):
        ids, logprobs = echoed(server, prompts, 40)
        assert all(server.metrics()[f"generation_tokens_total@{rank}"] for rank in "01")
    log = (tmp_path / "log").read_text()
    assert "DeepEP" in log and "ogs backend" in log, log

    one_rank = np.asarray(jax_moe.load(trained).logprobs(ids))
    exact = logprobs_of(oracle_of(trained, torch.float32), ids)
    losses = [-each[:, :399].mean() for each in (logprobs, one_rank, exact)]
    print("held-out loss on two ranks, on one, and of transformers in float32", *losses)
    assert losses == pytest.approx([losses[2]] * 3, rel=1e-3)
    assert np.abs(logprobs - exact).mean() < 0.01


def test_a_batch_invariant_server_equals_the_trainer(trained, tmp_path):
    with serving(trained, tmp_path / "log", ["--batch-invariant", *SIZES]) as (_, server):
        ids, logprobs = echoed(server, held_out(trained, 11, 150), 40)
    np.testing.assert_array_equal(logprobs, jax_moe.load(trained, batch_invariant=True).logprobs(ids))
