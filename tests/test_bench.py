import json

import numpy as np
import pytest
from reference import Layer, worst_row_error

import jax_moe
from jax_moe.bench import engine, layer, shapes
from jax_moe.bench.hardware import Ceilings
from jax_moe.cli import main


def test_the_command_reports_every_row(capsys, monkeypatch):
    monkeypatch.setitem(shapes.CASES, "decode-1", shapes.Case(1, 20, 9))
    monkeypatch.setitem(shapes.CASES, "prefill", shapes.Case(1, 20, 1))
    assert main(["bench", "--tokens", "1", "--cases", "decode-1", "prefill", "--json"]) == 0
    device, one_layer, decode, prefill = map(json.loads, capsys.readouterr().out.splitlines())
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
    seconds = engine._floor(jax_moe.load(narrow.mxfp4), Ceilings("", False, 1.0, 1e30), np.array([99]), 1, 4)
    assert seconds == pytest.approx(4 * (dense + cache) + experts)
