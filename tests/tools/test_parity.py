import re

import pytest
from safetensors.torch import load_file, save_file

from jax_moe.cli import main
from tests.support.checkpoints import copy, write_granite


def parity(*args):
    return main(["parity", "--tokens", "40", *map(str, args)])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_holds(narrow, capsys, dtype):
    assert parity("--model", narrow.mxfp4, "--dtype", dtype) == 0
    assert "top-1 agreement" in capsys.readouterr().out


@pytest.mark.gpu
def test_it_holds_at_full_width(wide):
    assert parity("--model", wide, "--tokens", 300) == 0


def test_it_reports_what_an_fp8_cache_costs(narrow, capsys):
    assert parity("--model", narrow.mxfp4, "--kv-cache-dtype", "fp8") == 0
    exact, lossy = map(float, re.findall(r"KL (\S+),", capsys.readouterr().out))
    assert abs(exact) < 1e-6 and 1e-5 < lossy < 0.5


@pytest.mark.parametrize(
    ("flags", "message"), [([], "needs an NVIDIA GPU"), (["--kv-cache-dtype=fp8"], "cannot go with batch_invariant")]
)
def test_batch_invariance_is_refused_before_the_reference_runs(narrow, capsys, monkeypatch, flags, message):
    monkeypatch.delattr("bridge.tools.oracle.trace")
    assert parity("--model", narrow.mxfp4, "--batch-invariant", *flags) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("tokens", "message"), [(300, "needs the ogs backend on a Hopper"), (64, "needs --tokens above")]
)
def test_fp8_activations_are_refused_where_their_kernel_would_not_run(narrow, capsys, monkeypatch, tokens, message):
    monkeypatch.delattr("bridge.tools.oracle.trace")
    flags = ["--backend=torch", "--moe-activation-dtype=fp8", f"--tokens={tokens}"]
    assert parity("--model", narrow.mxfp4, *flags) == 1
    assert message in capsys.readouterr().err


def test_granite_and_a_layout_that_transformers_cannot_read(narrow, tmp_path, capsys):
    write_granite(tmp_path)
    assert parity("--model", tmp_path) == 0
    assert parity("--model", narrow.original, "--reference", narrow.dense) == 0
    assert parity("--model", narrow.original) == 1
    assert "give its Hugging Face form as --reference" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("tensor", "part"),
    [
        ("model.layers.1.self_attn.sinks", "layer 1"),
        ("model.layers.0.mlp.experts.down_proj_scales", "layer 0"),
        ("model.layers.1.mlp.router.bias", "layer 1"),
        ("lm_head.weight", "head"),
    ],
)
def test_one_wrong_tensor_is_traced_to_its_layer(narrow, tmp_path, capsys, tensor, part):
    path = copy(narrow.mxfp4, tmp_path / "wrong") / "model.safetensors"
    tensors = load_file(path)
    save_file(tensors | {tensor: tensors[tensor].flip(0)}, path)
    assert parity("--model", path.parent, "--reference", narrow.mxfp4) == 1
    assert f"error: {part} is the first part that differs" in capsys.readouterr().err
