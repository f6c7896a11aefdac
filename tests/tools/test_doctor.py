import sys
import sysconfig

import jax.numpy as jnp
import pynvml
import pytest

import bridge.interop
from bridge.interop import device
from bridge.interop.device import Card
from bridge.kernels import install
from bridge.kernels.family import family_of
from bridge.kernels.reference import kernel as reference
from jax_moe.checkpoint import loading
from jax_moe.cli import main
from jax_moe.tools.doctor import machine
from jax_moe.tools.weights import seeded
from tests.support.checkpoints import copy
from tests.support.nvidia import fake_nvml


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


def findings(monkeypatch):
    """Of every check but the slow one, by name."""
    monkeypatch.setattr(machine, "moe_call", lambda: "skipped")
    return {name: f"{verdict}: {text}" for name, verdict, text in machine.examine(None, "auto", 1)}


OLD_DRIVER = "FAILED: the NVIDIA driver is 575.57.08, and CUDA 13 needs 580 or newer"
NOT_INSTALLED = "FAILED: this machine has an NVIDIA GPU, and JAX does not use it: in the checkout, run: make gpu"
MISMATCH = "FAILED: the NVIDIA driver does not answer (RM has detected an NVML/RM version mismatch"


@pytest.mark.parametrize(
    ("version", "cuda_starts", "driver", "devices"),
    [
        ("575.57.08", False, OLD_DRIVER, OLD_DRIVER),
        ("575.57.08", True, "ok: 575.57.08", NOT_INSTALLED),
        ("580.65.06", False, "ok: 580.65.06", NOT_INSTALLED),
        (pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH), False, MISMATCH, MISMATCH),
    ],
    ids=["old", "old but enough", "new", "updated without a restart"],
)
def test_a_gpu_that_jax_does_not_use(monkeypatch, version, cuda_starts, driver, devices):
    fake_nvml(monkeypatch, driver=version)
    monkeypatch.setattr(machine, "_gpus_are_hidden", lambda: False)
    monkeypatch.setattr(bridge.interop, "gpu_count", lambda: 1)
    monkeypatch.setattr(device, "cuda_starts", lambda: cuda_starts)

    found = findings(monkeypatch)
    assert found["driver"].startswith(driver)
    assert found["devices"].startswith(devices)


def test_a_machine_without_a_driver_is_sound(monkeypatch):
    fake_nvml(monkeypatch, driver=pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    monkeypatch.setattr(machine, "_gpus_are_hidden", lambda: False)
    assert findings(monkeypatch)["driver"] == "ok: no NVIDIA driver is loaded"


def test_an_install_for_cuda_without_a_card_has_that_one_fault(monkeypatch):
    monkeypatch.setattr(machine, "_gpus_are_hidden", lambda: False)
    installed = machine.installed
    monkeypatch.setattr(machine, "installed", lambda name: name == "jax-cuda13-plugin" or installed(name))
    (fault,) = (text for text in findings(monkeypatch).values() if not text.startswith("ok"))
    assert fault.startswith("FAILED: JAX is installed for CUDA, but this machine has no NVIDIA GPU")


@pytest.mark.parametrize(
    ("files", "variable", "finding"),
    [
        (["Python.h"], None, "FAILED: Triton needs a C compiler, and there is none: install gcc"),
        (["Python.h", "gcc"], "gcc-99", "FAILED: Triton needs a C compiler, and CC=gcc-99 names no program"),
        (["gcc"], None, "FAILED: Triton needs Python's headers"),
        (["Python.h", "clang"], None, "ok: "),
        (["Python.h", "gcc-99"], "gcc-99", "ok: "),
    ],
)
def test_what_triton_needs_to_build_its_launchers(monkeypatch, tmp_path, files, variable, finding):
    for name in files:
        (tmp_path / name).touch(mode=0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    if variable:
        monkeypatch.setenv("CC", variable)
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    monkeypatch.setattr(bridge.interop, "on_gpu", lambda: True)

    assert findings(monkeypatch)["C compiler"].startswith(finding)


@pytest.mark.parametrize(
    ("links", "capability", "deepep", "peers"),
    [
        ([], (9, 0), "ok: not needed without NVLink", "warning: some GPUs have no NVLink between them"),
        (["01"], (8, 0), "ok: not needed before Hopper", "ok: between all 2 GPUs"),
        (["01"], (9, 0), "warning: the deepep exchange needs DeepEP", "ok: between all 2 GPUs"),
    ],
)
def test_two_gpus_without_deepep(monkeypatch, links, capability, deepep, peers):
    monkeypatch.setattr(bridge.interop, "card", lambda: Card("a card", capability))
    fake_nvml(monkeypatch, links=links)
    monkeypatch.setitem(sys.modules, "deep_ep", None)
    monkeypatch.setattr(bridge.interop, "on_gpu", lambda: True)
    monkeypatch.setattr(bridge.interop, "gpu_count", lambda: 2)
    monkeypatch.setattr(device, "card_uuid", str)
    monkeypatch.setattr(device, "pairs_without_peer_access", list)

    found = findings(monkeypatch)
    assert found["DeepEP"].startswith(deepep)
    assert found["peer access"].startswith(peers)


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
