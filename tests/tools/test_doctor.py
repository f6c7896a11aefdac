import sys

import jax.numpy as jnp
import pytest

from bridge.interop.device import Card
from bridge.kernels import install, reference
from bridge.kernels.family import family_of
from jax_moe.checkpoint import loading
from jax_moe.cli import main
from jax_moe.tools.bench import seeded
from tests.support.checkpoints import copy


@pytest.mark.any_device
def test_a_sound_machine(narrow, capsys):
    assert main(["doctor", "--model", str(narrow.mxfp4)]) == 0
    printed = capsys.readouterr().out
    assert "worst row error 0.00" in printed and "the weights take 0.0 GB" in printed
    print(printed)


def test_each_failure_has_its_fix(monkeypatch, capsys):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.99")
    monkeypatch.setattr(reference, "swiglu", lambda both, *_: both[..., ::2])
    assert main(["doctor"]) == 1
    out, err = capsys.readouterr()
    assert "leaves torch and CUDA no room: unset it" in out and "a row is off by" in out
    assert "these checks failed: memory, MoE call" in err


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["__init__.py", "add_vectors.py"], "the unrelated PyPI package"),
        (["__init__.py", "matmul_ogs.py"], "this one is newer"),
        (["__init__.py", "matmul_ogs.py", "routing.py"], "this one is older"),
    ],
)
def test_the_wrong_triton_kernels(tmp_path, monkeypatch, files, message):
    (tmp_path / "triton_kernels").mkdir()
    for name in files:
        (tmp_path / "triton_kernels" / name).touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "triton_kernels", raising=False)
    with pytest.raises(ImportError, match=f"{message}.*pip install"):
        install.check_triton_kernels()


def test_an_unsupported_gpu_is_named():
    with pytest.raises(ValueError, match=r"Tesla T4 \(compute capability 7.5\) is not supported"):
        family_of(Card("Tesla T4", (7, 5)))


@pytest.mark.parametrize(("shape", "ranks", "gigabytes"), [("20b", 1, 13.8), ("120b", 1, 65.2), ("120b", 2, 34.8)])
def test_the_published_sizes(shape, ranks, gigabytes):
    size = loading.weight_bytes(seeded.config(shape), jnp.dtype("bfloat16"), True, ranks)
    assert size / 1e9 == pytest.approx(gigabytes, abs=0.06)


@pytest.mark.parametrize("command", [["doctor"], ["generate", "Hi"]])
def test_a_model_that_will_not_fit_is_refused_before_its_weights_are_read(narrow, tmp_path, capsys, command):
    folder = copy(narrow.mxfp4, tmp_path / "huge", vocab_size=2**31 - 1)
    (folder / "model.safetensors").unlink()
    assert main([*command, "--model", str(folder)]) == 1
    assert "does not fit: its weights take 2199.0 GB on each rank, and the host has" in "".join(capsys.readouterr())
