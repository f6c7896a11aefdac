"""Checks that the right `triton_kernels` is installed."""

import importlib
import importlib.util
from pathlib import Path

_INSTALL = 'pip install "git+https://github.com/triton-lang/triton@v3.5.1#subdirectory=python/triton_kernels"'


def check_triton_kernels() -> None:
    problem = _wrong_release() or _failure_to_load()
    if problem:
        raise ImportError(f"the ogs backend needs release 3.5.1 of triton_kernels, and {problem}. Run: {_INSTALL}")


def _wrong_release() -> str | None:
    """Every release calls itself 1.0.0, so this goes by the files that it holds."""
    spec = importlib.util.find_spec("triton_kernels")
    if spec is None:
        return "it is not installed"

    def has(name: str) -> bool:
        return any(Path(folder, name).exists() for folder in spec.submodule_search_locations or ())

    if not has("matmul_ogs.py") and not has("matmul_details"):
        return "this is the unrelated PyPI package of that name: uninstall it"
    if not has("routing.py"):  # 3.6 removed it.
        return "this one is newer"
    if not has("matmul_ogs_details/_reduce_grouped.py"):  # 3.5 added it.
        return "this one is older"
    return None


def _failure_to_load() -> str | None:
    try:
        importlib.import_module("triton_kernels.matmul_ogs")
        importlib.import_module("bridge.kernels.ogs")
    except ImportError as error:
        return f"it does not load ({error}); it runs on Triton 3.6, which torch 2.11 brings"
    return None
