"""This machine's devices, as torch sees them."""

import itertools

import jax
import torch


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def torch_device() -> torch.device:
    """The device on which JAX computes by default, as torch names it."""
    if not on_gpu():
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RuntimeError(
            f"JAX uses a GPU but torch {torch.__version__} sees none: install a CUDA build of torch, "
            "or set JAX_PLATFORMS=cpu"
        )
    return torch.device("cuda", jax.local_devices()[0].local_hardware_id)


def card() -> tuple[str, tuple[int, int]]:
    """The GPU's name and compute capability."""
    return torch.cuda.get_device_name(torch_device()), torch.cuda.get_device_capability(torch_device())


def gpu_count() -> int:
    """Without starting CUDA or JAX."""
    return torch.cuda.device_count()


def torch_peak_bytes() -> int:
    return torch.cuda.max_memory_reserved(torch_device()) if on_gpu() else 0


def cuda_version() -> str | None:
    return torch.version.cuda


def pairs_without_peer_access() -> list[tuple[int, int]]:
    pairs = itertools.combinations(range(torch.cuda.device_count()), 2)
    return [pair for pair in pairs if not torch.cuda.can_device_access_peer(*pair)]
