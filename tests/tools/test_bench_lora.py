import json
import time

import jax
import numpy as np
import pytest
import torch

import jax_moe
from bridge.tools import kernel_trace, peft_trainer
from bridge.tools.kernel_trace import Kernel
from jax_moe.cli import main
from jax_moe.cli.bench import shared
from jax_moe.tools.bench import floor
from jax_moe.tools.bench.engine import suite as engine_suite
from jax_moe.tools.bench.engine.cases import CASES, Case, Setup
from jax_moe.tools.bench.hardware import Ceilings
from jax_moe.tools.bench.profile import training_step
from jax_moe.tools.bench.training import peer, suite
from jax_moe.tools.bench.training.cases import TRAINING_CASES, TrainingCase, time_steps
from jax_moe.tools.weights import seeded

pytestmark = pytest.mark.usefixtures("few_shapes")
PACKED = TrainingCase("lora-packed", (13, 5, 22))
ATTENTION = [("fusion_norm", 1), ("nvjet_qkv", 10), ("attend_tiles", 900), ("gemm_fusion_out", 8)]
FORWARD = [*ATTENTION, ("_logits", 2), ("_sort", 3), ("_matmul_ogs", 50)]
BACKWARD = [*ATTENTION, ("_sort", 3), ("_multiply", 30), ("_outer_products", 70), ("key_gradients", 2000)]
HEAD = [("nvjet_head", 300), ("input_reduce_fusion", 40)]


def trace(steps):
    """Of two layers, in hundredths of a millisecond. The GPU is idle for one more after each kernel."""
    kernels = []
    now = 0
    for name, duration in (2 * FORWARD + HEAD + 2 * BACKWARD + [("loop_subtract_fusion", 5)]) * steps:
        kernels.append(Kernel(10 * now, 10 * duration, name))
        now += duration + 1
    return kernels


def printed_rows(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeded")
    seeded.write(folder, "tiny")
    return str(folder)


def test_we_and_the_peer_train_on_the_same_packed_examples(capsys, monkeypatch, checkpoint):
    def peer_in_this_process(argv):
        assert argv[-2:] == ["--only-peer", f"--weights-of-parent={checkpoint}"]
        return peer.rows(checkpoint, [PACKED], None, {})

    def traced(work):
        work()
        return trace(steps=2)

    monkeypatch.setitem(TRAINING_CASES, "lora-packed", PACKED)
    monkeypatch.setattr(shared, "_rows_of_process", peer_in_this_process)
    monkeypatch.setattr(kernel_trace, "check_available", lambda: None)
    monkeypatch.setattr(kernel_trace, "record", traced)
    words = "bench lora --cases lora-packed --peer transformers --profile --json"
    assert main([*words.split(), f"--model={checkpoint}"]) == 0

    theirs, _, ours, step, *_ = printed_rows(capsys)
    assert theirs["settings"] == "float32, eager, grouped_mm"
    assert ours["loss"] == pytest.approx(theirs["loss"], abs=2e-4)
    assert ours["ratio"] == pytest.approx(theirs["peer_ms"] / ours["jax_moe_ms"], abs=0.01)
    assert ours["tok_per_s"] == pytest.approx(40_000 / ours["jax_moe_ms"], rel=0.05, abs=1)
    assert (step["profile"], step["experts_forward_ms"]) == ("lora-packed", 1.06)


@pytest.mark.slow
def test_the_default_case_with_the_baseline_and_the_peers_own_process(capfd):
    assert main(["bench", "lora", "--tokens", "16", "24", "--peer=transformers", "--json"]) == 0

    rows = printed_rows(capfd)
    for tokens, theirs, ours in zip((16, 24), rows[:2], rows[3:], strict=True):
        assert (ours["case"], ours["tokens"], ours["weights"]) == ("lora-step", tokens, "seeded")
        assert min(ours["jax_moe_ms"], ours["pure_jax_ms"]) > 0 and ours["peer_ms"] == theirs["peer_ms"]
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=2e-4)


def test_running_out_of_memory_is_a_result(capsys, monkeypatch, checkpoint):
    def out_of_memory(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 90GiB")

    monkeypatch.setattr(suite._Trainer, "lower", lambda *_: jax.jit(lambda: 0).lower())
    monkeypatch.setattr(suite._Trainer, "start", out_of_memory)
    assert main(["bench", "lora", "--cases", "lora-64k", "lora-128k", "--json", f"--model={checkpoint}"]) == 0

    _, *rows = printed_rows(capsys)
    assert [(row["tokens"], row["fits"], row["jax_moe_ms"]) for row in rows] == [
        (65_536, False, None),
        (131_072, False, None),
    ]


def test_a_case_that_cannot_be_traced_loses_no_other_row(capsys, monkeypatch, checkpoint):
    def lower(self, case):
        if case.name == "lora-32k":
            raise ValueError("too long")
        return jax.jit(lambda: 0).lower()

    monkeypatch.setattr(suite._Trainer, "lower", lower)
    monkeypatch.setattr(suite._Trainer, "start", lambda *_: lambda: time.sleep(0.001) or 1.0)
    assert main(["bench", "lora", "--cases", "lora-32k", "lora-64k", "--json", f"--model={checkpoint}"]) == 1

    _, failed, timed = printed_rows(capsys)
    assert failed == {"case": "lora-32k", "error": "too long"}
    assert (timed["case"], timed["fits"]) == ("lora-64k", True)


def test_the_peer_saves_memory_only_as_far_as_it_must(monkeypatch, checkpoint):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    def row():
        (only,) = peer.rows(checkpoint, [PACKED], None, {})
        return only

    plain = row()
    monkeypatch.setattr(peft_trainer, "_LOSS_CHUNK", 16)
    monkeypatch.setattr(peft_trainer.PeftTrainer, "_loss", out_of_memory)
    saving = row()
    assert saving["settings"] == plain["settings"] + ", checkpointing, chunked_loss"
    assert saving["loss"] == pytest.approx(plain["loss"], abs=2e-4)

    monkeypatch.setattr(peft_trainer.PeftTrainer, "_chunked_loss", out_of_memory)
    assert (plain["fits"], saving["fits"], row()["fits"]) == (True, True, False)


def test_steps_that_diverge_are_not_timed():
    losses = iter([3.0, *[float("nan")] * 5])
    with pytest.raises(RuntimeError, match="their time means nothing"):
        time_steps(lambda: next(losses))


def test_the_parts_of_a_training_step_on_paper():
    step, *by_kernel = training_step.rows_of_trace(trace(steps=1), "case", lists_all_kernels=True)
    hundredths = {name: round(100 * value) for name, value in step.items() if name != "profile"}
    assert hundredths == {
        "step_ms": 8369,
        "experts_forward_ms": 2 * (3 + 50),
        "experts_backward_ms": 2 * (3 + 30 + 70),
        "dense_ms": 3 * (10 + 8),
        "attention_ms": 4 * 900 + 2 * 2000,
        "head_ms": 300 + 40 + (1 + 10 + 8),  # With what the last layer recomputes before its experts' backward pass.
        "rest_ms": 3 * 1 + 2 * 2 + 5,
        "idle_ms": 32,
    }
    shared = {row["part"]: row["total_us"] for row in by_kernel if row["kernel"] == "_sort"}
    assert shared == {"experts": 60, "backward": 60}


def test_the_floor_of_a_training_step_on_paper(narrow):
    weights = 2 * 128 * (512 + 256 + 8) + 261 * 128 + 2 * 4 * 3 * 128 * 64
    keys = (1 + 2 + 3) * 2 + sum(range(1, 9)) + (21 + 6 + 6)  # One of the two layers has a window of 6.
    case = TrainingCase("case", (3, 8))
    seconds = floor.training_seconds(jax_moe.load(narrow.mxfp4), Ceilings("", 1e30, 1.0), case)
    assert seconds == pytest.approx(4 * 11 * weights + 12 * keys * 256)


def test_the_adapter_case_decodes_with_an_adapter_on_the_same_weights(capsys, monkeypatch, checkpoint):
    models = []

    def noted(model, *arguments, **options):
        models.append(model)
        return jax_moe.LLM(model, *arguments, **options)

    monkeypatch.setattr(engine_suite, "LLM", noted)
    monkeypatch.setitem(CASES, "decode-32", Case(1, 20, 9))
    monkeypatch.setitem(CASES, "decode-32-adapter", Case(1, 20, 9, setup=Setup(adapter=True)))
    words = "bench engine --cases decode-32 decode-32-adapter --json"
    sizes = "--max-num-seqs=1 --max-num-batched-tokens=128 --max-model-len=128"
    assert main([*words.split(), *sizes.split(), f"--model={checkpoint}"]) == 0
    assert [row["case"] for row in printed_rows(capsys)[1:] if row["tok_per_s"]] == ["decode-32", "decode-32-adapter"]

    plain, adapted = models
    assert adapted.embedding.get_value() is plain.embedding.get_value()
    assert plain.blocks[0].moe.experts_lora is None
    down = adapted.blocks[-1].moe.experts_lora["down"]
    assert down.rank == 16 and np.all(down.b[...])
