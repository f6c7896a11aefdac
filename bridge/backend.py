"""Picks a kernel and an exchange, owns their state, and warms them up."""

import functools
import importlib
import importlib.util
import logging
from pathlib import Path
from typing import Any, cast

import jax
import torch
from jax.sharding import Mesh

from bridge import deepep, dlpack, group, plain
from bridge.all_to_all import AllToAll
from bridge.exchange import Exchange, Identity
from bridge.spec import Kernel, MoeSpec, Projection, Routed

logger = logging.getLogger(__name__)

INSTALL_TRITON_KERNELS = (
    'pip install "git+https://github.com/triton-lang/triton@v3.5.1#subdirectory=python/triton_kernels"'
)


@functools.cache
def resolve(backend: str) -> str:
    """The name of the backend that will run. Raises if it cannot: there is no falling back."""
    if backend not in ("auto", "ogs", "torch"):
        raise ValueError(f"unknown backend {backend!r}: choose auto, ogs or torch")
    device = dlpack.torch_device()
    if backend == "auto":
        backend = "ogs" if device.type == "cuda" else "torch"
        logger.info("The experts run on the %s backend (%s)", backend, device)
    if backend == "ogs":
        if device.type != "cuda":
            raise ValueError("the ogs backend needs an NVIDIA GPU, and JAX is running on the CPU")
        check_card(*dlpack.card())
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
    return importlib.import_module("bridge.ogs")


def kernel(backend: str) -> Kernel:
    return cast(Kernel, ogs() if backend == "ogs" else plain)


@functools.cache
def warm_up(backend: str, spec: MoeSpec, weights: tuple[Projection, Projection]) -> None:
    """Compile the kernel for these shapes now, since XLA may capture the very first call."""
    device = dlpack.torch_device()

    def zeros(shape: tuple[int, ...], dtype: Any) -> torch.Tensor:
        return torch.zeros(shape, dtype=dlpack.torch_dtype(dtype), device=device)

    # No token has an expert, so no weight is read, and one can stand for all.
    # Blackwell's kernel describes the weights to the copy engine, which wants their real strides.
    def repeated(array: jax.ShapeDtypeStruct) -> torch.Tensor:
        experts = array.shape[0] if dlpack.card()[1] >= (10, 0) else 1
        return zeros((experts, *array.shape[1:]), array.dtype).expand(array.shape)

    x, slots = zeros((spec.tokens, spec.hidden), spec.dtype), (spec.tokens, spec.top_k)
    tokens = Routed(x, zeros(slots, "int32") - 1, zeros(slots, "float32"))
    scratch = tuple(zeros(array.shape, array.dtype) for array in kernel(backend).scratch(spec))
    with torch.cuda.device(device):
        kernel(backend).run(spec, tokens, jax.tree.map(repeated, weights), x, scratch)


def exchange(name: str, mesh: Mesh | None, experts: int, hidden: int, dtype: str) -> Exchange:
    """The exchange for ranks that hold `experts` experts each. Every rank must ask for a new one at the same point."""
    if name not in ("auto", "deepep", "all_to_all"):
        raise ValueError(f"unknown exchange {name!r}: choose auto, deepep or all_to_all")
    if mesh is None or mesh.size == 1:
        return Identity()
    return _exchange(name, experts, hidden, dtype)


@functools.cache
def _exchange(name: str, experts: int, hidden: int, dtype: str) -> Exchange:
    obstacle = deepep.obstacle(group.world().hosts, experts, hidden, dtype) if dlpack.on_gpu() else "DeepEP needs GPUs"
    if name == "deepep" and obstacle:
        raise ValueError(f"{obstacle}: choose the all_to_all exchange")
    if name == "auto":
        level = logging.WARNING if obstacle and dlpack.on_gpu() else logging.INFO
        logger.log(level, "Ranks exchange tokens through %s", f"all_to_all, since {obstacle}" if obstacle else "DeepEP")
    return _all_to_all() if obstacle or name == "all_to_all" else _deepep(hidden)


@functools.cache
def _all_to_all() -> Exchange:
    world = group.world()
    if world.shares_a_card:
        logger.warning("NCCL refuses ranks that share a GPU, so all_to_all goes through the host, uncaptured")
    return AllToAll(world.nccl if dlpack.on_gpu() and not world.shares_a_card else world.gloo, dlpack.torch_device())


@functools.cache
def _deepep(hidden: int) -> Exchange:
    world = group.world()
    if across_nodes := len(set(world.hosts)) > 1:
        logger.warning("Across nodes DeepEP cannot be captured: every MoE layer runs Python and waits for the device")
    return deepep.DeepEP(world.gloo, dlpack.torch_device(), hidden, across_nodes)
