"""This machine's devices, as torch sees them."""

import ctypes
import itertools
from typing import NamedTuple

import jax
import torch

Capability = tuple[int, int]  # (9, 0) for an H100.


class Card(NamedTuple):
    name: str
    capability: Capability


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


def card() -> Card:
    """The GPU on which JAX computes."""
    device = torch_device()
    return Card(torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device))


def card_uuid(device: torch.device | int) -> str:
    """What tells a GPU from all others, as `nvidia-smi` writes it."""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}"


def cuda_starts() -> bool:
    """Whether torch's CUDA runs on this machine's driver."""
    return torch.cuda.is_available()


def gpu_count() -> int:
    """Without starting CUDA or JAX."""
    return torch.cuda.device_count()


def gpu_bytes() -> int:
    return torch.cuda.get_device_properties(torch_device()).total_memory


def first_gpu_bytes() -> int | None:
    """Without starting JAX. None if torch can use no GPU."""
    return torch.cuda.get_device_properties(0).total_memory if cuda_starts() else None


def torch_peak_bytes() -> int:
    return torch.cuda.max_memory_reserved(torch_device()) if on_gpu() else 0


def release_torch_cache() -> None:
    """Give the driver what torch has freed. CUDA graphs and kernels take their memory from the same small rest."""
    torch.cuda.empty_cache()


def cuda_major_version() -> int | None:
    """Of the CUDA that torch is built for, or None for a CPU build."""
    if torch.version.cuda is None:
        return None
    return int(torch.version.cuda.partition(".")[0])


def cublas_version() -> tuple[int, int]:
    """The release of cuBLAS in this process, such as (13, 1). It needs a CUDA build of torch."""
    # Torch has loaded the library, so its name leads to the copy that XLA uses too.
    library = ctypes.CDLL(f"libcublasLt.so.{cuda_major_version()}")
    number = library.cublasLtGetVersion()  # 130100 for 13.1.0
    return number // 10000, number // 100 % 100


def pairs_without_peer_access() -> list[tuple[int, int]]:
    pairs = itertools.combinations(range(torch.cuda.device_count()), 2)
    return [pair for pair in pairs if not torch.cuda.can_device_access_peer(*pair)]
