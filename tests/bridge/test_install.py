"""The Makefile, on tools that only record their arguments, and the install page's setting for DeepEP."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.processes import ROOT, environment

# It stands for Python, and for every program of the environment that it makes.
TOOL = """#!/bin/sh
echo "$(basename "$0") $*" >> log
case "$*" in
"-m venv .venv") mkdir -p .venv/bin; for it in python pip uv pytest ruff mypy jax-moe; do cp "$0" .venv/bin/$it; done ;;
install*cuda*) mkdir -p .venv/lib/python3.12/site-packages/jax_cuda13_plugin ;;
esac
"""
CUDA = Path("/usr/local/cuda")


def make(folder, *calls, python="./python"):
    """What ran, for these calls of `make` in a new checkout."""
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    (folder / "python").write_text(TOOL)
    (folder / "python").chmod(0o755)

    variables = environment(MAKEFLAGS=None, VENV=None, PYTHON=python)
    for call in calls:
        subprocess.run(["make", *call.split()], cwd=folder, env=variables, check=True, capture_output=True)
    return (folder / "log").read_text()


@pytest.mark.parametrize(
    ("calls", "program"),
    [
        (["gpu", "test"], "pytest"),
        (["gpu", "test INSTALLER=uv"], "pytest"),
        (["gpu", "demo"], "jax-moe"),
        (["gpu", "lint"], "mypy"),
        (["gpu test"], "pytest"),
    ],
)
def test_the_gpu_environment_stays(tmp_path, calls, program):
    log = make(tmp_path, *calls)
    assert "torch==" not in log
    assert "--editable .[cuda,dev]" in log
    assert log.count("-m venv") == 1  # Another Python would take the environment over.
    assert log.splitlines()[-1].startswith(program)


def test_a_python_that_cannot_run_a_gpu_is_passed_over_or_named(tmp_path, monkeypatch):
    for name in ("python3.12", "python3.13", "python3.14"):
        (tmp_path / name).write_text("#!/bin/sh\nexit 1")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    with pytest.raises(subprocess.CalledProcessError) as caught:
        make(tmp_path, "gpu", python="python3.14")
    assert b"A GPU needs Python 3.12, 3.13 or 3.14" in caught.value.stderr

    (tmp_path / "python3.13").write_text(TOOL)
    assert "python3.13 -m venv .venv" in make(tmp_path, "gpu", python="python3.14")


def test_the_cpu_environment_has_the_tested_torch(tmp_path):
    assert "torch==2.13.0 --editable .[dev]" in make(tmp_path, "test")


def test_pip_installs_torch_before_uv_installs_the_rest(tmp_path):
    log = make(tmp_path, "lint INSTALLER=uv")
    assert re.search(r"^pip install .* torch==2.13.0\nuv pip install .* torch==2.13.0 --editable .\[dev\]$", log, re.M)


@pytest.mark.any_device
@pytest.mark.skipif(not (CUDA / "include/cccl").exists(), reason="needs the CUDA 13 toolkit")
def test_the_install_page_lets_a_host_compiler_find_what_nvshmem_includes():
    settings = re.findall(r"^export .*", (ROOT / "docs/install.md").read_text(), re.M)
    preprocess = f"echo '#include <cuda/std/tuple>' | c++ -std=c++17 -I{CUDA}/include -M -x c++ -"

    def run(*lines):
        variables = environment(CPATH=None, CPLUS_INCLUDE_PATH=None)
        return subprocess.run("\n".join(lines), shell=True, env=variables, capture_output=True, text=True, check=False)

    assert "cuda/std/tuple: No such file" in run(preprocess).stderr
    assert run(*settings, preprocess).returncode == 0
