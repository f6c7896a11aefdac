import json
import re
import sys

import numpy as np
import pytest

import jax_moe
from bridge.tools import kernel_trace
from bridge.tools.kernel_trace import Kernel
from jax_moe.cli import main
from jax_moe.engine.draft_policy import DraftPolicy
from jax_moe.engine.options import EngineOptions
from jax_moe.tools.bench import engines, floor, layer, parts, peer, plot, profile, seeded, startup, timing
from jax_moe.tools.bench.cases import CASES, Case
from jax_moe.tools.bench.hardware import Ceilings
from jax_moe.tools.bench.timing import Arrival, Run
from tests.support.engines import drain
from tests.support.reference import Layer, worst_row_error

# Each kernel's name and microseconds. The GPU is idle for one more after each.
LAYER = [
    ("input_reduce_fusion", 2),
    ("nvjet_qkv", 10),
    ("loop_rotate_fusion", 3),
    ("cudnn_sdpa", 20),
    ("nvjet_out", 8),
    ("_logits", 4),
    ("_choose", 1),
    ("_product", 50),
    ("_sum", 5),
]
ENDING = [("input_reduce_fusion", 2), ("nvjet_head", 300), ("input_argmax_fusion", 7)]


def trace(steps):
    kernels = []
    now = 0
    for name, duration in (2 * LAYER + ENDING) * steps:
        kernels.append(Kernel(now, duration, name))
        now += duration + 1
    return kernels


def traced(work):
    work()
    return trace(steps=4)


def test_the_command_reports_every_row(capsys, monkeypatch, tmp_path):
    monkeypatch.setitem(CASES, "decode-1", Case(1, 20, 9))
    monkeypatch.setitem(CASES, "prefill", Case(1, 20, 1))
    monkeypatch.setitem(CASES, "full-load", Case(2, 20, 5, whole_call=True))
    for name in ("own-loop", "mixed"):
        monkeypatch.setitem(CASES, name, Case(2, 20, 5))
    sizes = "--max-num-seqs=1", "--max-num-batched-tokens=128"
    cases = "decode-1", "prefill", "full-load", "mixed", "own-loop"
    assert main(["bench", "--tokens", "1", "--cases", *cases, "--http", "--json", *sizes]) == 0

    (tmp_path / "rows").write_text(printed := capsys.readouterr().out)
    device, one_layer, decode, prefill, full, http, mixed, loop = map(json.loads, printed.splitlines())
    assert min(full["tok_per_s"], http["tok_per_s"], loop["tok_per_s"]) > 0 and http["case"] == "full-load, HTTP"
    assert mixed["compiles"] == 0 < mixed["steps_with_python"]  # A CPU replays nothing.
    assert main(["bench", "plot", f"--rows={tmp_path / 'rows'}", f"--output={tmp_path / 'plot.png'}"]) == 0
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert device["device"] == "cpu"
    assert min(one_layer["jax_moe_us"], one_layer["pure_jax_us"], one_layer["floor_us"]) > 0
    assert one_layer["marlin_us"] is None
    assert (decode["experts_used"], decode["weights"], prefill["case"]) == (4, "seeded", "prefill")


def test_the_structured_case_keeps_to_its_schema_without_a_tokenizer(tmp_path):
    seeded.write(tmp_path, "tiny")
    case = CASES["decode-32-structured"]._replace(requests=1, prompt=20, new_tokens=100)
    options = EngineOptions(max_num_seqs=1, max_num_batched_tokens=128, max_model_len=128)
    engine = engines.Engines(jax_moe.load(tmp_path), options, [case]).warm(case)

    engines.submit(engine, case, "timed")
    (reply,) = drain(engine)
    text = engine.constraints.grammars.tokenizer.decode(reply.token_ids, skip_special_tokens=False)
    assert re.match(r'\[\s*\{\s*"name"\s*:\s*".*"kind"', text, re.DOTALL) and len(reply.token_ids) == 100


@pytest.mark.slow
def test_the_speculative_cases_get_the_acceptance_that_they_set(capsys, monkeypatch):
    monkeypatch.setattr(DraftPolicy, "lengths", lambda policy, requests: [policy._config.num_speculative_tokens])
    monkeypatch.setattr(DraftPolicy, "wants_drafts", True)
    cases = "decode-1-eagle3", "decode-1-ngram", "rejected-eagle3"
    sizes = "--max-num-seqs=1", "--max-num-batched-tokens=128", "--max-model-len=2048", "--no-enable-prefix-caching"
    assert main(["bench", "engine", "--cases", *cases, "--json", *sizes]) == 0

    _, *rows = map(json.loads, capsys.readouterr().out.splitlines())
    assert [row["acceptance"] for row in rows] == ["synthetic"] * 3
    assert [row["acceptance_length"] for row in rows] == pytest.approx([2.65, 8, 1], abs=0.15)


def test_a_case_that_fails_loses_no_other_row(capsys, monkeypatch):
    def peer_that_dies(checkpoint, flags):
        yield {"case": "decode-1-routed", "peer_tok_per_s": 2}
        raise ValueError("it died")

    monkeypatch.setitem(CASES, "decode-1-routed", CASES["decode-1-routed"]._replace(prompt=20, new_tokens=9))
    monkeypatch.setattr(peer, "check_installed", lambda: None)
    monkeypatch.setattr(peer, "rows_of_own_process", peer_that_dies)
    monkeypatch.setattr(kernel_trace, "check_available", lambda: None)
    monkeypatch.setattr(kernel_trace, "record", traced)
    sizes = "--max-num-seqs=1", "--max-num-batched-tokens=128", "--max-model-len=128"
    cases = "long-prompt", "decode-1-routed"
    assert main(["bench", "engine", "--cases", *cases, "--peer=vllm", "--profile", "--json", *sizes]) == 1

    printed = capsys.readouterr()
    _, died, _, too_long, routed, _, step, *_ = map(json.loads, printed.out.splitlines())
    assert died == {"case": "vLLM", "error": "it died"}
    assert "needs a context of 100001" in too_long["error"]
    assert routed["ratio"] == pytest.approx(routed["tok_per_s"] / 2, abs=0.3)
    assert (step["profile"], step["experts_us"]) == ("decode-1-routed", 110)
    assert "these cases failed: vLLM, long-prompt" in printed.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("engine --peer vllm", "the peer needs vLLM"),
        ("peer", "the peer needs vLLM"),
        ("engine --peer-arguments {}", "needs --peer vllm"),
        ("layer --cases ready", "belong to the engine suite"),
        ("profile --cases mixed", "no peer and no profile"),
        ("peer --cases decode-1 decode-1-eagle3", "the same speculation"),
        ("peer --cases decode-1-ngram", "finds no drafts"),
        ("engine --cases decode-1-ngram --speculative-config {}", "has its own speculation"),
        ("profile", "JAX sees none"),
        ("lora --profile", "JAX sees none"),
        ("lora --peer vllm", "the peer of the lora suite is transformers"),
        ("engine --peer transformers", "the peer of the engine is vllm"),
        ("engine --cases lora-packed", "belongs to the lora suite"),
        ("lora --cases decode-1", "decode-1 is not a training case"),
        ("lora --cases lora-packed --tokens 64", "only of the lora-step case"),
        ("lora --tokens 1", "at least 2 tokens"),
    ],
)
def test_what_cannot_run_is_refused(capsys, monkeypatch, words, message):
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert main(["bench", *words.split()]) == 1
    assert message in capsys.readouterr().err


def test_a_server_that_cannot_start_is_not_timed(tmp_path):
    with pytest.raises(RuntimeError, match=r"ended before it was ready.*--tensor-parallel-size"):
        next(startup.rows(str(tmp_path), ["--tensor-parallel-size=2"]))


def test_decode_is_timed_over_the_steps_after_the_last_prompt():
    first = [Arrival(seconds, 0, 1) for seconds in (1, 10, 10.5, 11, 11.5, 12)]
    second = [Arrival(seconds, 1, 1) for seconds in (10, 10.5, 11, 11.5, 12, 99)]
    run = Run(99, sorted(first + second))
    assert timing.speed(Case(2, 20, 6), run) == (4, 2)  # Two requests, with a step every half second.
    assert timing.speed(Case(2, 20, 6, whole_call=True), run).tokens_per_second == 12 / 99

    with pytest.raises(RuntimeError, match="made 12 tokens, and not the 14"):
        timing.speed(Case(2, 20, 7), run)


def test_the_parts_of_a_step_on_paper():
    steps = parts.split_into_steps(trace(steps=3), num_layers=2)
    assert profile.step_row("case", steps) == {
        "profile": "case",
        "steps": 3,
        "step_us": 535.7,
        "experts_us": 2 * (50 + 5),
        "router_us": 2 * (4 + 1),
        "dense_us": 2 * (2 + 10 + 8),
        "attention_us": 2 * (3 + 20),
        "head_us": 2 + 300,
        "sampler_us": 7,
        "idle_us": 20.7,  # The 62 gaps between 63 kernels.
    }
    by_kernel = profile.kernel_rows("case", [step.kernels for step in steps])
    slowest = [(row["kernel"], row["calls"], row["total_us"]) for row in by_kernel[:2]]
    assert slowest == [("nvjet_head", 1, 300), ("_product", 2, 100)]


def test_a_layer_that_the_trace_lacks_does_not_shift_the_later_steps():
    kernels = trace(steps=4)
    first_sum = next(index for index, kernel in enumerate(kernels) if kernel.name == "_sum")
    row = profile.step_row("case", parts.split_into_steps(kernels[first_sum + 1 :], num_layers=2))
    assert (row["steps"], row["head_us"], row["dense_us"]) == (3, 2 + 300, 2 * (2 + 10 + 8))


def test_the_plot_shows_a_peer_that_wins(monkeypatch, tmp_path):
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: figures.append(figure))
    work = {"case": "prefill", "requests": 16, "experts": 32}
    rows = [
        work | {"tok_per_s": 50, "floor_tok_per_s": 100, "weights_GB": 13.8},
        work | {"peer": "vLLM", "peer_tok_per_s": 75},
        work | {"peer": "vLLM", "peer_tok_per_s": 90, "experts": 128},
        {"case": "long-prompt", "error": "it failed"},
    ]
    plot.draw(rows, tmp_path / "plot.png")
    assert [bar.get_width() for bar in figures[0].axes[0].patches] == [0.5, 0.75]


def test_the_pure_jax_baseline_computes_the_same_layer():
    oracle = Layer.seeded()
    oracle.biases = [bias * 0 for bias in oracle.biases]
    inputs = oracle.inputs(9, dtype=np.float32)
    assert worst_row_error(layer.ragged_layer(*inputs, [m.numpy() for m in oracle.matrices]), oracle(*inputs)) < 1e-5


def test_the_floor_of_a_decode_step_on_paper(narrow):
    dense = 2 * 128 * (512 + 256 + 8) + 261 * 128
    experts = 2 * 4 * 3 * 128 * 64 * 17 / 32
    cache = (6 + 100) * 2 * 128
    seconds = floor.pass_seconds(jax_moe.load(narrow.mxfp4), Ceilings("", False, 1.0, 1e30), np.array([99]), 1, 4)
    assert seconds == pytest.approx(4 * (dense + cache) + experts)
