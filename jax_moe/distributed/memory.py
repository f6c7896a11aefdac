"""The one place that divides the device's memory: between JAX and torch, and between the KV cache and the rest."""

import logging
import math
import os

import jax
import psutil

from bridge.interop import first_gpu_bytes, gpu_bytes

logger = logging.getLogger(__name__)

# JAX holds the weights, the cache and all scratch. The rest is for CUDA's contexts and graphs, and for torch.
_JAX_SHARE = 0.9
# In a lone process that only generates, torch has neither gradients nor an exchange.
_MOST_ENGINE_SHARE = 0.97
_OUTSIDE_ENGINE = 2.5e9  # Bytes. CUDA's context takes about 1.3 GB, and its graphs and kernels some more.
_CONTEXT_SHARE = 0.04  # What each further process on the same card takes beside its part.
_SETTING = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_USER_SETTINGS = ("XLA_CLIENT_MEM_FRACTION", _SETTING)
_MOST_FOR_WEIGHTS = 0.9  # Of what is free, where we choose how many ranks share them.
_GPU_SPARE = 0.02  # Of what is free: the allocator cannot fill every gap.
_GPU_GRAIN = 1 << 26  # The cache's size is compiled in, so a few bytes more at the next start must not change it.
_CPU_CACHE = 1 << 30  # The host's memory is shared with other programs, so the default stays small.


def _default_share(processes: int = 1) -> str:
    return f"{(_JAX_SHARE - _CONTEXT_SHARE * (processes - 1)) / processes:.3f}"


def share_device(processes: int = 1) -> None:
    """Start JAX with more than its default 75% of the GPU, in which 120b does not fit one 80 GB card.

    This has no effect once JAX has started, or if the user has chosen a share.
    """
    _start_jax(_default_share(processes))


def share_device_with_engine(utilization: float | None) -> None:
    """Start JAX as `share_device` does, with the larger share that suits a process which only generates."""
    _start_jax(str(utilization or _engine_share()))


def bytes_in_use() -> int:
    """Return what JAX uses of this process's GPU, or 0 on a CPU."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_in_use", 0)


def _engine_share() -> float:
    if (total := first_gpu_bytes()) is None:
        return _JAX_SHARE
    return min(max(1 - _OUTSIDE_ENGINE / total, _JAX_SHARE), _MOST_ENGINE_SHARE)


def _start_jax(share: str) -> None:
    if any(name in os.environ for name in _USER_SETTINGS):
        return
    # JAX takes the share only from the environment. It is not left there, for the user's subprocesses to inherit.
    os.environ[_SETTING] = share
    try:
        jax.local_devices()
    finally:
        del os.environ[_SETTING]


def chosen_share() -> tuple[str, str]:
    """Return the variable that sets JAX's share, and its value. If the user has set none, set ours and leave it set."""
    name = next((name for name in _USER_SETTINGS if name in os.environ), _SETTING)
    return name, os.environ.setdefault(name, _default_share())


def _free_on_gpu() -> int | None:
    stats = jax.local_devices()[0].memory_stats() or {}
    return stats["bytes_limit"] - stats["bytes_in_use"] if stats.get("bytes_limit") else None


def free_bytes() -> float:
    """Return what JAX can still allocate."""
    if jax.default_backend() == "cpu":
        return psutil.virtual_memory().available + psutil.swap_memory().free
    return _free_on_gpu() or math.inf


def leaves_room_for_a_cache(weight_bytes: int) -> bool:
    return weight_bytes <= _MOST_FOR_WEIGHTS * free_bytes()


def check_fits(name: str, weight_bytes: int) -> float:
    """Raise `ValueError` if the weights do not fit the device. Otherwise return its free bytes."""
    free = free_bytes()
    if weight_bytes > free:
        device = jax.local_devices()[0]
        where = "the host has" if device.platform == "cpu" else f"JAX's share of the {device.device_kind} has"
        raise ValueError(
            f"{name} does not fit: its weights take {weight_bytes / 1e9:.1f} GB on each rank, and {where} "
            f"{free / 1e9:.1f} GB free. Use bfloat16, or share the experts among more GPUs with "
            "--data-parallel-size and --expert-parallel-size"
        )
    return free


def cache_bytes_on_cpu(utilization: float | None) -> int:
    if utilization is not None:
        logger.warning("gpu_memory_utilization does nothing on a CPU: kv_cache_bytes sets the cache's size")
    return min(_CPU_CACHE, psutil.virtual_memory().available // 2)


def free_for_engine(utilization: float | None) -> int:
    """Return the GPU's bytes that are left for the KV cache and for a step's temporaries."""
    if (free := _free_on_gpu()) is None:
        raise ValueError("JAX's allocator does not report its free memory: pass kv_cache_bytes")
    if utilization is not None:
        free -= _bytes_above(utilization)
    return int(free * (1 - _GPU_SPARE)) // _GPU_GRAIN * _GPU_GRAIN


def _bytes_above(utilization: float) -> int:
    """Return by how much JAX's share, which was fixed when JAX started, exceeds this fraction of the GPU."""
    total = gpu_bytes()
    share = jax.local_devices()[0].memory_stats()["bytes_limit"] / total
    if round(share, 2) < round(utilization, 2):
        logger.warning(
            "gpu_memory_utilization is %s, but JAX has started with %.2f of the GPU: set %s to give it more",
            utilization,
            share,
            _SETTING,
        )
    return max(0, int((share - utilization) * total))
