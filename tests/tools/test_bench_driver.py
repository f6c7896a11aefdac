"""What the cases ask of an engine, and the figures that they give, on an engine whose times are known."""

import itertools
import json
import operator
import os
import sys
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from jax_moe.cli import launcher, main
from jax_moe.tools.bench.engine import cases
from jax_moe.tools.bench.engine.cases import CASES, Case
from jax_moe.tools.bench.engine.driver import Driver
from jax_moe.tools.weights import seeded

PAGE = 4


def common_length(first, second):
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


class PaperLLM:
    """A call takes 1 ms for each prompt token that its cache lacks, and 10 ms for each token of its longest reply."""

    def __init__(self, checkpoint=None, **arguments):
        self.arguments = arguments
        self.model_config = SimpleNamespace(max_model_len=arguments.get("max_model_len"))
        self.now = 0.0
        self.calls = []
        self.history = []

    def collective_rpc(self, method):
        self.calls.append(method)

    def get_metrics(self):
        """In each call, two runs of drafts have three tokens accepted."""
        counts = {"drafts": 2, "accepted_tokens": 3}
        return [SimpleNamespace(name=f"vllm:spec_decode_num_{n}", value=c * len(self.calls)) for n, c in counts.items()]

    def generate(self, inputs, params, use_tqdm):
        prompts = [each["prompt_token_ids"] for each in inputs]
        self.calls.append((prompts, params))

        results = []
        for prompt, each in zip(prompts, params, strict=True):
            common = max((common_length(prompt[:-1], seen) for seen in self.history), default=0)
            cached = common // PAGE * PAGE
            reply = [len(self.history)] * each.max_tokens
            self.history.append(prompt + reply[:-1])
            self.now += (len(prompt) - cached) / 1000
            results.append(SimpleNamespace(num_cached_tokens=cached, outputs=[SimpleNamespace(token_ids=reply)]))
        self.now += max(each.max_tokens for each in params) / 100
        return results


@pytest.fixture
def llm(monkeypatch):
    llm = PaperLLM()
    monkeypatch.setattr("jax_moe.tools.bench.engine.driver.time", SimpleNamespace(perf_counter=lambda: llm.now))
    monkeypatch.setattr("jax_moe.tools.bench.engine.driver.gc", SimpleNamespace(collect=list, freeze=list))
    return llm


def speed_of(llm, case):
    driver = Driver(llm, SimpleNamespace, vocab_size=1000)
    driver.warm_up(case)
    return driver.measure(case)


def test_decoding_after_cached_prompts(llm):
    speed = speed_of(llm, Case(5, 22, 99, cached=True))  # Each prompt runs 2 tokens again.
    assert (speed.milliseconds, speed.tok_per_s) == (5 * 2 + 990, 495)
    assert speed.steady_tok_per_s == 500  # Five tokens in each step of 10 ms.
    assert speed.run.cached == round(20 / 22, 3)


def test_a_prefill_finds_nothing_of_the_warm_up_or_of_an_earlier_run(llm):
    speed = speed_of(llm, Case(3, 330, 1, runs=3))
    assert (speed.milliseconds, speed.tok_per_s, speed.run.cached) == (990 + 10, 990, None)


def test_the_next_turn_has_the_reply_and_a_follow_up(llm):
    speed = speed_of(llm, Case(2, 8, 6, system_prompt=40, turns=2, follow_up=3))
    (first, _), (second, _) = llm.calls[-2:]
    assert first[0][:40] == first[1][:40] and first[0][40:] != first[1][40:]
    assert [(turn[:48], len(set(turn[48:54])), len(turn)) for turn in second] == [(turn, 1, 57) for turn in first]

    assert speed.run.cached == round(52 / 53, 3)  # Whole pages of the prompt and of all but the reply's last token.
    assert speed.milliseconds == (48 + 8 + 60) + (5 + 5 + 60)
    assert speed.run.tokens == 2 * 2 * 6


def test_a_call_in_which_a_request_failed_is_not_timed():
    failed = SimpleNamespace(outputs=[SimpleNamespace(token_ids=[1], error="the logits are NaN")])
    llm = SimpleNamespace(generate=lambda *_, **__: [failed])
    with pytest.raises(ValueError, match="a request failed: the logits are NaN"):
        speed_of(llm, Case(1, 9, 1))


def test_rollouts_are_groups_on_one_prompt_with_a_long_tail_of_lengths(llm):
    case = CASES["rollouts"]._replace(prompt=9)
    Driver(llm, SimpleNamespace, vocab_size=1000).run(case, "timed")
    ((prompts, params),) = llm.calls
    assert np.unique(prompts, axis=0, return_counts=True)[1].tolist() == [16] * 16
    assert {(each.temperature, each.logprobs, each.ignore_eos) for each in params} == {(1, 0, True)}

    lengths = [each.max_tokens for each in params]
    assert np.mean(lengths) == pytest.approx(140, abs=0.5) and max(lengths) > 8 * np.median(lengths)
    assert case.context == 9 + max(lengths)


def test_the_rollouts_and_their_baseline_differ_only_in_their_sharing(llm):
    for name, distinct in {"rollouts-512": 32, "rollouts-512-unshared": 512}.items():
        driver = Driver(PaperLLM(), SimpleNamespace, vocab_size=1000)
        run = driver.run(CASES[name]._replace(prompt=9), "timed")
        ((prompts, _),) = driver.llm.calls
        assert (len(np.unique(prompts, axis=0)), run.tokens) == (distinct, 512 * 224)


def test_batches_of_source_code_are_evenly_spaced_and_their_times_add_up(llm):
    driver = Driver(llm, SimpleNamespace, vocab_size=1000, source_code=range(33))
    run = driver.run(Case(2, 3, 5, source_code=True, batches=2), "timed")
    assert [prompts for prompts, _ in llm.calls] == [[[0, 1, 2], [20, 21, 22]], [[10, 11, 12], [30, 31, 32]]]
    assert (run.tokens, run.seconds) == (20, pytest.approx(2 * (0.006 + 0.05)))


def test_a_sweep_computes_each_prompt_once(llm):
    for case in cases.chosen(["sweep"], [2, 7], None).values():
        speed_of(llm, case)
    assert len({tuple(prompt) for prompts, _ in llm.calls for prompt in prompts}) == 7


@pytest.mark.parametrize(("max_num_seqs", "requests"), [(256, 1000), (700, 1400), (None, 2048)])
def test_churn_has_more_requests_than_can_run(max_num_seqs, requests):
    assert cases.chosen(["churn"], [], max_num_seqs)["churn"].requests == requests


def test_the_conversations_fill_four_fifths_of_the_cache():
    each = 12 * (4000 + 32 + 64 + 32 + 128) * 2 * 512 * 2  # Of 20b's layers, 12 see only a window of 128.
    assert cases.filling_cache(CASES["conversations"], seeded.config("20b"), 2, 100 * each).requests == 80


@pytest.fixture
def run_peer(llm, monkeypatch, capsys, narrow):
    """Return a function that runs a short case on a paper vLLM, and returns its row."""

    def start(checkpoint, **arguments):
        llm.__init__(checkpoint, **arguments)
        return llm

    vllm = SimpleNamespace(LLM=start, SamplingParams=SimpleNamespace, __version__="9", __spec__=time.__spec__)
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(launcher, "reserve_stdout_for_results", lambda: None)

    def run(name, *flags):
        monkeypatch.setitem(CASES, name, CASES[name]._replace(requests=5, prompt=22, new_tokens=99))
        words = f"bench engine --cases {name} --peer vllm --only-peer --json"
        assert main([*words.split(), f"--model={narrow.mxfp4}", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_the_peer_runs_without_fp8_activations_and_says_so(llm, run_peer):
    with mock.patch("jax_moe.tools.bench.engine.peer.logger") as logger:
        row = run_peer("decode-32-eagle3", "--moe-activation-dtype=fp8")
    assert row["lossy"] is None and "moe_activation_dtype" not in llm.arguments
    assert "The peer does not get --moe-activation-dtype" in logger.warning.call_args_list[0].args[0]


def test_the_peer_gets_our_fp8_cache_and_our_drafter(llm, run_peer):
    row = run_peer("decode-32-eagle3", "--kv-cache-dtype=fp8")
    assert (row["lossy"], row["acceptance_length"], llm.arguments["kv_cache_dtype"]) == ("kv_cache_dtype", 2.5, "fp8")
    assert llm.arguments["speculative_config"] == {
        "method": "eagle3",
        "model": mock.ANY,
        "num_speculative_tokens": 3,
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_length": 2.65,
    }

    ngram = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}
    assert run_peer("decode-32", f"--speculative-config={json.dumps(ngram)}")["lossy"] is None
    assert llm.arguments["speculative_config"] == ngram
    assert 5 * 3 in llm.arguments["compilation_config"]["cudagraph_capture_sizes"]


def test_the_peer_gets_our_limits_and_the_same_calls(llm, run_peer):
    row = run_peer("decode-32", '--peer-arguments={"seed":3}', "--kv-cache-bytes=4096", "--max-num-seqs=7")
    assert (row["peer"], row["peer_tok_per_s"], row["peer_steady_tok_per_s"]) == ("vLLM 9", 495, 500)
    want = {"kv_cache_memory_bytes": 4096, "max_num_seqs": 7, "enable_prefix_caching": True, "seed": 3}
    assert want.items() <= llm.arguments.items()
    assert {5, 2048} <= set(llm.arguments["compilation_config"]["cudagraph_capture_sizes"])
    assert llm.calls[0] == "compile_routing_kernels"
