"""Trained weights on the tuned path. With `-rP`, these tests print the figures of docs/tested.md."""

import io
import json
import re
from contextlib import redirect_stdout
from unittest import mock

import numpy as np
import pytest
import torch

import jax_moe
from jax_moe.cli import main, process
from tests.support.trained import distributions_of, held_out, logprobs_of, oracle_of

pytestmark = pytest.mark.gpu
PROMPTS, PROMPT, NEW = 16, 160, 352
SIZES = {"max_model_len": 640, "max_num_seqs": PROMPTS, "max_num_batched_tokens": 4096, "kv_cache_bytes": 1 << 28}


@pytest.fixture(scope="module")
def exact(trained):
    return oracle_of(trained, torch.float32)


@pytest.fixture
def matmul_ogs():
    from bridge.kernels.large import forward as large_batch

    with mock.patch.object(large_batch, "matmul_ogs", wraps=large_batch.matmul_ogs) as watched:
        yield watched


def test_generate_continues_held_out_source(trained, exact, entries, matmul_ogs, tmp_path, monkeypatch):
    monkeypatch.setattr(process, "keep_compiled_code", lambda: None)  # It would last for the other tests.
    prompts = held_out(trained, PROMPTS, PROMPT)
    texts = [bytes(row.tolist()).decode() for row in prompts]
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))

    flags = [f"--model={trained}", f"--input={tmp_path / 'prompts.jsonl'}", f"--max-tokens={NEW}"]
    flags += [f"--{name}={value}" for name, value in SIZES.items()]
    with redirect_stdout(io.StringIO()) as printed:
        assert main(["generate", "--json", "--temperature=0", "--traceback", *flags]) == 0
    results = [json.loads(line) for line in printed.getvalue().splitlines()]

    new = np.array([result["token_ids"] for result in results])
    likeliest = distributions_of(exact, np.concatenate([prompts, new], axis=1))[:, PROMPT - 1 :].argmax(-1)
    steps_with_python = len(entries) / exact.config.num_hidden_layers
    print(f"Greedy tokens that float32 picks too: {np.mean(new == likeliest):.4f}")
    print(f"Steps that ran Python, warm-up included: {steps_with_python}, for {NEW} tokens")
    for text, result in zip(texts[::4], results[::4], strict=True):
        print(f"{text[-60:]!r} -> {result['text'][:90]!r}")

    assert [result["text"] for result in results] == [bytes(row.tolist()).decode() for row in new]
    assert np.mean(new == likeliest) > 0.98
    assert matmul_ogs.called
    assert steps_with_python < NEW / 4


def test_logprobs_are_closer_to_float32_than_those_of_transformers_in_bfloat16(trained, exact):
    text = held_out(trained, PROMPTS, PROMPT + NEW)
    llm = jax_moe.LLM(jax_moe.load(trained), **SIZES)
    params = jax_moe.SamplingParams(max_tokens=NEW, logprobs=0, prompt_logprobs=0)  # Greedy text would be too easy.
    results = llm.generate(text[:, :PROMPT], params, use_tqdm=False)

    ids = np.array([result.prompt_token_ids + result.outputs[0].token_ids for result in results])
    tops = [result.prompt_logprobs[1:] + result.outputs[0].logprobs for result in results]
    ours = [[top[token].logprob for top, token in zip(*row, strict=True)] for row in zip(tops, ids[:, 1:], strict=True)]
    want = logprobs_of(exact, ids)
    our_errors = np.abs(ours - want)
    their_errors = np.abs(logprobs_of(oracle_of(trained, torch.bfloat16), ids) - want)

    loss = -logprobs_of(exact, text).mean()
    print(f"Held-out loss: {loss:.3f} nats a byte")
    parts = {"prompts": np.s_[:, : PROMPT - 1], "sampled tokens": np.s_[:, PROMPT - 1 :]}
    for name, part in parts.items():
        for who, errors in (("jax-moe", our_errors[part]), ("transformers in bfloat16", their_errors[part])):
            print(f"Logprobs of {name} from float32's, {who}: mean {errors.mean():.4f}, most {errors.max():.3f}")

    assert loss < 1.6  # The bytes' frequencies alone give about 3.2.
    assert all(our_errors[part].mean() < their_errors[part].mean() for part in parts.values())


def prompt_loss(results):
    scored = [zip(result.prompt_logprobs[1:], result.prompt_token_ids[1:], strict=True) for result in results]
    return -np.mean([top[token].logprob for each in scored for top, token in each])


def test_an_fp8_cache_raises_the_held_out_loss_by_under_half_a_percent(trained, exact):
    from jax_moe.ops.launch import Launcher

    ids, params = held_out(trained, 64, 512), jax_moe.SamplingParams(max_tokens=1, prompt_logprobs=0)
    with mock.patch.object(Launcher, "compile", autospec=True, side_effect=Launcher.compile) as compiled:
        results = jax_moe.LLM(trained, **SIZES, kv_cache_dtype="fp8").generate(ids, params)
    calls = [each.args[1] for each in compiled.call_args_list]
    assert {call.inputs[1].dtype.name for call in calls if call.kernel.__name__ == "attend_tiles"} == {"float8_e4m3fn"}

    lossy, want = prompt_loss(results), -logprobs_of(exact, ids).mean()
    print("held-out loss with an FP8 cache, and of transformers in float32", lossy, want)
    assert lossy < 1.005 * want


@pytest.fixture
def hopper():
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only Hopper has the experts' FP8 kernels")


def test_fp8_activations_raise_the_held_out_loss_by_under_half_a_percent(hopper, trained, exact, fp8_calls):
    ids, params = held_out(trained, 64, 512), jax_moe.SamplingParams(max_tokens=1, prompt_logprobs=0)
    model = jax_moe.load(trained)
    lossy = prompt_loss(jax_moe.LLM(model, **SIZES, moe_activation_dtype="fp8").generate(ids, params))
    assert max(fp8_calls) >= ids.shape[1]

    want = -logprobs_of(exact, ids).mean()
    print("held-out loss with FP8 activations, and of transformers in float32", lossy, want)
    assert lossy < 1.005 * want

    fp8_calls.clear()
    np.asarray(model.logprobs(ids[:2]))
    assert not fp8_calls  # The user's own model stays exact.


def test_parity_reports_what_fp8_activations_cost(hopper, trained, fp8_calls, capsys):
    assert main(["parity", f"--model={trained}", "--moe-activation-dtype=fp8", "--traceback"]) == 0
    exact_kl, lossy_kl = map(float, re.findall(r"KL (\S+),", capsys.readouterr().out))
    print("KL from transformers in bfloat16, and with FP8 activations", exact_kl, lossy_kl)
    assert fp8_calls and exact_kl != lossy_kl and lossy_kl < 0.05
