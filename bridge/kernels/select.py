"""Picks the experts' kernel, checks that it can run, and warms it up."""

import functools
import importlib
import importlib.util
import logging
from pathlib import Path
from typing import Any, cast

import jax
import torch

from bridge.interop import dlpack
from bridge.interop.device import card, torch_device
from bridge.kernels import reference
from bridge.spec import Kernel, MoeSpec, Projection, Routed

logger = logging.getLogger(__name__)

INSTALL_TRITON_KERNELS = (
    'pip install "git+https://github.com/triton-lang/triton@v3.5.1#subdirectory=python/triton_kernels"'
)


@functools.cache
def resolve_backend(backend: str) -> str:
    """The name of the backend that will run. Raises if it cannot: there is no falling back."""
    if backend not in ("auto", "ogs", "torch"):
        raise ValueError(f"unknown backend {backend!r}: choose auto, ogs or torch")
    device = torch_device()
    if backend == "auto":
        backend = "ogs" if device.type == "cuda" else "torch"
        logger.info("The experts run on the %s backend (%s)", backend, device)
    if backend == "ogs":
        if device.type != "cuda":
            raise ValueError("the ogs backend needs an NVIDIA GPU, and JAX is running on the CPU")
        check_card(*card())
        check_triton_kernels()
    return backend


def check_card(name: str, capability: tuple[int, int]) -> None:
    if capability < (8, 0):
        raise ValueError(
            f"the {name} (compute capability {capability[0]}.{capability[1]}) is not supported: the GPU kernels need "
            "Ampere (8.0) or newer. The torch backend, in float32, runs on it slowly"
        )


def check_triton_kernels() -> None:
    def has(module: str) -> bool:
        return (folder / module).exists()

    spec = importlib.util.find_spec("triton_kernels")
    folder = Path(next(iter(spec.submodule_search_locations or ()), "")) if spec else Path()
    # Every release calls itself 1.0.0, so go by what it holds: 3.5 added the last file, and 3.6 removed the one before.
    if spec is None:
        found = "it is not installed"
    elif not (has("matmul_ogs.py") or has("matmul_details")):
        found = "this is the unrelated PyPI package of that name: uninstall it"
    elif not has("routing.py"):
        found = "this one is newer"
    elif not has("matmul_ogs_details/_reduce_grouped.py"):
        found = "this one is older"
    else:
        try:
            ogs()
            return
        except ImportError as error:
            found = f"it does not load ({error}); it runs on Triton 3.6, which torch 2.11 brings"
    raise ImportError(
        f"the ogs backend needs release 3.5.1 of triton_kernels, and {found}. Run: {INSTALL_TRITON_KERNELS}"
    )


def ogs() -> Any:
    """The `ogs` module, imported late because Triton is absent on most CPU machines."""
    return importlib.import_module("bridge.kernels.ogs")


def kernel(backend: str) -> Kernel:
    return cast(Kernel, ogs() if backend == "ogs" else reference)


@functools.cache
def warm_up(backend: str, spec: MoeSpec, weights: tuple[Projection, Projection]) -> None:
    """Compile the kernel for these shapes now, since XLA may capture the very first call."""
    device = torch_device()

    def zeros(shape: tuple[int, ...], dtype: Any) -> torch.Tensor:
        return torch.zeros(shape, dtype=dlpack.torch_dtype(dtype), device=device)

    # No token has an expert, so no weight is read, and one can stand for all.
    # Blackwell's kernel describes the weights to the copy engine, which wants their real strides.
    def repeated(array: jax.ShapeDtypeStruct) -> torch.Tensor:
        experts = array.shape[0] if card()[1] >= (10, 0) else 1
        return zeros((experts, *array.shape[1:]), array.dtype).expand(array.shape)

    x, slots = zeros((spec.tokens, spec.hidden), spec.dtype), (spec.tokens, spec.top_k)
    tokens = Routed(x, zeros(slots, "int32") - 1, zeros(slots, "float32"))
    scratch = tuple(zeros(array.shape, array.dtype) for array in kernel(backend).scratch(spec))
    with torch.cuda.device(device):
        kernel(backend).run(spec, tokens, jax.tree.map(repeated, weights), x, scratch)
