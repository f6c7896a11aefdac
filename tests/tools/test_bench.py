import json
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import jax_moe
from bridge.tools import kernel_trace
from bridge.tools.kernel_trace import Kernel
from jax_moe.cli import main
from jax_moe.cli.bench import shared
from jax_moe.engine.speculation.policy import DraftPolicy
from jax_moe.tools.bench import exchange, floor, hardware, layer, plot
from jax_moe.tools.bench.engine import peer, suite
from jax_moe.tools.bench.engine.cases import CASES, Case
from jax_moe.tools.bench.hardware import Ceilings
from jax_moe.tools.bench.profile import engine_step, parts
from jax_moe.tools.weights import seeded
from tests.support.checkpoints import copy
from tests.support.reference import Layer, worst_row_error

pytestmark = pytest.mark.usefixtures("few_shapes")

# Each kernel's name and microseconds. The GPU is idle for one more after each.
LAYER = [
    ("input_reduce_fusion", 2),
    ("nvjet_qkv", 10),
    ("loop_rotate_fusion", 3),
    ("attend_tiles", 20),
    ("nvjet_out", 8),
    ("_logits", 4),
    ("_choose", 1),
    ("_product", 50),
    ("_sum", 5),
]
ENDING = [("input_reduce_fusion", 2), ("nvjet_head", 300), ("input_argmax_fusion", 7)]
SIZES = "--max-num-seqs=1", "--max-num-batched-tokens=128", "--max-model-len=128"


def trace(steps, ending=ENDING):
    kernels = []
    now = 0
    for name, duration in (2 * LAYER + ending) * steps:
        kernels.append(Kernel(now, duration, name))
        now += duration + 1
    return kernels


def traced(work):
    work()
    return trace(steps=4)


@pytest.fixture
def paper_device(monkeypatch):
    """It reads a gigabyte a second, and multiplies in no time."""
    monkeypatch.setattr(hardware, "measure", lambda: Ceilings("paper", 1e9, 1e30))


def printed_rows(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_the_ceilings_on_paper(monkeypatch):
    seconds = iter([2**-5, 2**-9])  # To negate 2**25 floats, and to multiply two matrices of 1024 squared.
    monkeypatch.setattr(hardware, "seconds_per_call", lambda *_: next(seconds))
    assert hardware.measure() == ("cpu", 2**33, 2**40)


def test_a_calls_time_leaves_out_its_compilation(monkeypatch):
    clock = [0.0]

    def step(calls):
        clock[0] += 0.004 if calls else 60
        return calls + 1

    monkeypatch.setattr(hardware, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    assert hardware.seconds_per_call(step, 0) == pytest.approx(0.004)


def test_the_layers_row_on_paper(paper_device, capsys, monkeypatch, tmp_path):
    def a_millisecond(step, x, ranks):
        assert np.isfinite(np.float32(step(x))).all()
        return 1e-3

    monkeypatch.setattr(layer, "seconds_per_call", a_millisecond)
    assert main(["bench", "layer", "--tokens", "1", "--json"]) == 0
    device, row = rows = printed_rows(capsys)
    assert (device["device"], device["copy_GB_per_s"]) == ("paper", 1)
    assert (row["jax_moe_us"], row["pure_jax_us"]) == (1000 / 16, 1000 / 2)  # The calls in a chain.
    assert row["floor_us"] == round(4 * 3 * 128 * 64 * 17 / 32 / 1000, 1)

    (tmp_path / "rows").write_text("\n".join(map(json.dumps, rows)))
    assert main(["bench", "plot", f"--rows={tmp_path / 'rows'}", f"--output={tmp_path / 'plot.png'}"]) == 0
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_exchanges_rows_on_paper(monkeypatch, caplog):
    def choose(name, *_):
        if name == "deepep":
            raise ValueError("DeepEP needs GPUs")
        return SimpleNamespace(ranks=2, capturable=True)

    monkeypatch.setattr(exchange, "choose_exchange", choose)
    monkeypatch.setattr(exchange.logger, "handlers", [caplog.handler])
    world = exchange.group.World(["host"] * 2, ["a", "a"], have_rdma=[False] * 2, are_before_hopper=[False] * 2)
    monkeypatch.setattr(exchange.group, "world", lambda: world)
    monkeypatch.setattr(
        layer, "microseconds", lambda bare, _, routes, *__: len(routes[0]) * (5 if bare.combines else 2)
    )
    mesh = SimpleNamespace(size=1, axis_sizes=(1, 2))

    (row,) = exchange.rows(seeded.config("tiny"), [8], mesh)
    assert (row["exchange"], row["dispatch_us"], row["combine_us"], row["shared_card"]) == ("all_to_all", 16, 24, True)
    assert "The deepep exchange is left out: DeepEP needs GPUs" in caplog.text

    monkeypatch.setattr(layer, "microseconds", lambda *_: None)
    with pytest.raises(RuntimeError, match="8 tokens ran out of memory"):
        list(exchange.rows(seeded.config("tiny"), [8], mesh))


def test_one_engine_serves_plain_and_structured_cases_without_a_tokenizer(paper_device, capsys, monkeypatch):
    generate, calls = jax_moe.LLM.generate, []

    def noted(llm, *arguments, **options):
        calls.append((llm, generate(llm, *arguments, **options)))
        return calls[-1][1]

    monkeypatch.setattr(jax_moe.LLM, "generate", noted)
    monkeypatch.setitem(CASES, "decode-1", Case(1, 20, 9, temperature=1.0, cached=True))
    monkeypatch.setitem(CASES, "decode-32-structured", Case(1, 20, 100, temperature=1.0, structured=True))
    assert main(["bench", "engine", "--cases", "decode-1", "decode-32-structured", "--json", *SIZES]) == 0

    _, plain, structured = printed_rows(capsys)
    assert plain["tok_per_s"] == pytest.approx(9000 / plain["ms"], rel=0.02, abs=1)
    # One step reads the dense weights, the head, four experts in each layer, and 25 keys and values in each.
    step_bytes = 4 * (2 * 128 * (512 + 256 + 8) + 1024 * 128) + 2 * 4 * 3 * 128 * 64 * 17 / 32 + 4 * 2 * 25 * 256
    assert plain["floor_tok_per_s"] == round(1e9 / step_bytes)
    assert plain["compiles"] == 0 and plain["python_calls"] >= 2 * 9  # A CPU replays nothing.
    assert (plain["weights"], structured["case"]) == ("seeded", "decode-32-structured")

    (llm,) = {llm for llm, _ in calls}
    text = llm.get_tokenizer().decode(calls[-1][1][0].outputs[0].token_ids)
    assert re.match(r'\[\s*\{\s*"name"\s*:\s*".*"kind"', text, re.DOTALL)


def test_the_experts_used_are_those_of_the_decode_steps():
    def result(*routing):  # Of one layer, for a prompt of one token.
        return SimpleNamespace(
            prompt_token_ids=[0], outputs=[SimpleNamespace(routed_experts=np.array(routing)[:, None])]
        )

    assert suite.experts_used([result([8, 9], [0, 1], [0, 1]), result([6, 7], [1, 0], [2, 1])]) == 2.5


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


def test_the_code_cases_draft_from_held_out_text_with_a_real_acceptance(
    paper_device, narrow, tmp_path, capsys, monkeypatch
):
    monkeypatch.setitem(CASES, "code-1-ngram", CASES["code-1-ngram"]._replace(prompt=20, new_tokens=40, batches=2))
    generate, prompts = jax_moe.LLM.generate, []

    def noted(llm, inputs, *arguments, **options):
        prompts.append(llm.get_tokenizer().decode(inputs[0]["prompt_token_ids"]))
        return generate(llm, inputs, *arguments, **options)

    monkeypatch.setattr(jax_moe.LLM, "generate", noted)
    folder = copy(narrow.mxfp4, tmp_path / "model")
    command = ["bench", "engine", "--cases=code-1-ngram", f"--model={folder}", "--json", *SIZES]
    assert main(command) == 1
    assert "held-out.txt is missing" in printed_rows(capsys)[-1]["error"]

    # A head of zeros always picks token 0, so a reply repeats itself from its sixth token on.
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["lm_head.weight"] *= 0
    save_file(tensors, folder / "model.safetensors")
    (folder / "held-out.txt").write_text("def first(): return 1\n\ndef last(): return 20")
    assert main(command) == 0
    _, row = printed_rows(capsys)
    assert row["acceptance"] == "real" and row["acceptance_length"] > 2
    assert prompts[-2:] == ["def first(): return ", "ef last(): return 20"]


def test_a_case_that_fails_loses_no_other_row(paper_device, capsys, monkeypatch):
    def peer_that_dies(argv):
        assert "--only-peer" in argv
        yield {"case": "decode-1-routed", "peer_tok_per_s": 2}
        raise ValueError("it died")

    monkeypatch.setitem(CASES, "decode-1-routed", CASES["decode-1-routed"]._replace(prompt=20, new_tokens=9))
    monkeypatch.setattr(peer, "check", lambda *_: None)
    monkeypatch.setattr(shared, "_rows_of_process", peer_that_dies)
    monkeypatch.setattr(kernel_trace, "check_available", lambda: None)
    monkeypatch.setattr(kernel_trace, "record", traced)
    monkeypatch.setitem(CASES, "too-long", CASES["decode-1-routed"]._replace(new_tokens=200))
    cases = "too-long", "decode-1-routed"
    assert main(["bench", "engine", "--cases", *cases, "--peer=vllm", "--profile", "--json", *SIZES]) == 1

    printed = capsys.readouterr()
    _, died, _, too_long, routed, *profiles = map(json.loads, printed.out.splitlines())
    assert died == {"case": "vllm", "error": "it died"}
    assert "needs a context of 220" in too_long["error"]
    assert routed["ratio"] == pytest.approx(routed["tok_per_s"] / 2, abs=0.3)
    assert routed["experts_used"] == routed["even_routing"] == 4
    assert [row["experts_us"] for row in profiles if "steps" in row] == [110, 110]
    assert "these cases failed: vllm, too-long" in printed.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("engine --peer vllm", "the peer needs vLLM"),
        ("engine --peer-arguments {}", "need --peer"),
        ("lora --only-peer", "need --peer"),
        ("engine --peer vllm --cases decode-1 decode-1-eagle3", "must agree in their speculation"),
        ("engine --peer vllm --cases decode-1 decode-1-routed", "must agree"),
        ("engine --peer vllm --cases decode-1-ngram", "finds no drafts"),
        ("engine --peer vllm --cases decode-32-adapter", "cannot run decode-32-adapter"),
        ("engine --peer vllm -dp 2", "on one rank"),
        ("engine --cases decode-1-ngram --speculative-config {}", "has its own speculation"),
        ("engine --cases everyday", "needs --kv-cache-bytes"),
        ("engine --requests 3", "only of the sweep and full-load"),
        ("engine --model m --shape tiny", "cannot go with --model"),
        ("checkpoint folder --shape trained --layers 1", "cannot go with --shape trained"),
        ("exchange", "needs --data-parallel-size 2 or more"),
        ("profile", "JAX sees none"),
        ("lora --profile", "JAX sees none"),
        ("lora --cases lora-packed --tokens 64", "only of the lora-step case"),
    ],
)
def test_what_cannot_run_is_refused(capsys, monkeypatch, words, message):
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert main(["bench", *words.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "required: suite"),
        ("layer --cases decode-1", "unrecognized arguments: --cases"),
        ("lora --peer vllm", "invalid choice: 'vllm'"),
        ("engine --cases lora-packed", "invalid choice: 'lora-packed'"),
        ("lora --tokens 1", "must be at least 2"),
    ],
)
def test_a_suite_takes_only_its_own_flags(capsys, words, message):
    with pytest.raises(SystemExit):
        main(["bench", *words.split()])
    assert message in capsys.readouterr().err


def test_a_server_that_cannot_start_is_not_timed(tmp_path, capsys):
    assert main(["bench", "ready", f"--model={tmp_path}", "--", "--pipeline-parallel-size=2"]) == 1
    assert re.search(r"ended before it was ready.*--pipeline-parallel-size", capsys.readouterr().err)


def test_the_parts_of_a_step_on_paper():
    steps = parts.split_into_steps(trace(steps=3), num_layers=2)
    assert engine_step.step_row("case", steps) == {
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
    by_kernel = engine_step.kernel_rows("case", [step.kernels for step in steps])
    slowest = [(row["kernel"], row["calls"], row["total_us"]) for row in by_kernel[:2]]
    assert slowest == [("nvjet_head", 1, 300), ("_product", 2, 100)]


def test_a_screened_head_is_known_by_its_kernels_names():
    screen = [("round_states", 2), ("bound_scores", 150), ("multiply_survivors", 9)]
    kernels = trace(steps=3, ending=[("loop_noise_fusion", 11), *screen, ("input_argmax_fusion", 7)])
    row = engine_step.step_row("case", parts.split_into_steps(kernels, num_layers=2))
    assert (row["head_us"], row["sampler_us"]) == (2 + 150 + 9, 11 + 7)


def test_a_trace_without_the_experts_is_refused():
    kernels = [Kernel(0, 1, "nvjet_qkv")]
    for divide in (parts.place_training_step, lambda kernels: parts.split_into_steps(kernels, num_layers=2)):
        with pytest.raises(RuntimeError, match="It has: nvjet_qkv"):
            divide(kernels)


def test_a_layer_that_the_trace_lacks_does_not_shift_the_later_steps():
    kernels = trace(steps=4)
    first_sum = next(index for index, kernel in enumerate(kernels) if kernel.name == "_sum")
    row = engine_step.step_row("case", parts.split_into_steps(kernels[first_sum + 1 :], num_layers=2))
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
    seconds = floor.pass_seconds(jax_moe.load(narrow.mxfp4), Ceilings("", 1.0, 1e30), 4, np.array([99]), 1, 4)
    assert seconds == pytest.approx(4 * (dense + cache) + experts)


def test_the_floor_reads_a_groups_prompt_once_and_an_fp8_cache_in_bytes(narrow):
    def step_bytes(group_size, cache_itemsize):
        case = Case(8, 1000, 2, cached=True, group_size=group_size)
        return 8e15 / floor.tokens_per_second(model, Ceilings("", 1e15, 1e30), case, cache_itemsize)

    model = jax_moe.load(narrow.mxfp4)  # One of its layers sees every key, and the other six.
    assert step_bytes(1, 4) - step_bytes(4, 4) == pytest.approx(6 * 1000 * 2 * 128 * 4)
    assert step_bytes(1, 4) - step_bytes(1, 1) == pytest.approx(8 * (1002 + 6) * 2 * 128 * 3)
