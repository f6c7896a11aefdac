import json

import numpy as np
import pytest

import jax_moe
from jax_moe.cli import main
from jax_moe.tools.bench import floor, layer, shapes
from jax_moe.tools.bench.hardware import Ceilings
from tests.support.reference import Layer, worst_row_error


def test_the_command_reports_every_row(capsys, monkeypatch, tmp_path):
    monkeypatch.setitem(shapes.CASES, "decode-1", shapes.Case(1, 20, 9))
    monkeypatch.setitem(shapes.CASES, "prefill", shapes.Case(1, 20, 1))
    for name in ("full-load", "own-loop", "mixed"):
        monkeypatch.setitem(shapes.CASES, name, shapes.Case(2, 20, 5))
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
