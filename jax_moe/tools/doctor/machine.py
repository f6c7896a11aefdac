"""Checks one machine's install, driver, devices and kernels."""

import logging
import os
import platform
import re
import shutil
import sysconfig
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from jax_moe.tools.doctor.findings import INSTALL, NOT_NEEDED, CheckWarning, Finding, finding

# The checks import JAX and torch themselves, so that a broken install of either is a finding too.

_OLDEST_DRIVER = 580  # For CUDA 13.
_WORST_ROW = 0.01
_MOST_FOR_JAX = 0.95


def installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _gpus_are_hidden() -> bool:
    """Tell whether the user has asked for the CPU."""
    import jax

    return jax.config.values["jax_platforms"] == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def versions() -> str:
    requirements = metadata.requires("jax-moe") if installed("jax-moe") else None
    for need in map(Requirement, requirements or ()):
        if need.marker is not None:  # It belongs to an extra.
            continue
        found = installed(need.name)
        if found is None or not need.specifier.contains(found, prereleases=True):
            raise ValueError(f'{need.name} is {found or "missing"}: pip install "{need}"')

    packages = [f"{name} {installed(name)}" for name in ("jax", "flax", "torch", "triton") if installed(name)]
    return ", ".join([f"Python {platform.python_version()}", *packages])


def driver() -> str:
    from bridge.interop import device, nvml

    if _gpus_are_hidden():
        return NOT_NEEDED
    version = nvml.driver_version()
    if version is None:
        return "no NVIDIA driver is loaded"

    # An older driver does run a torch for an older CUDA, or any with NVIDIA's compatibility package.
    major = int(version.partition(".")[0])
    if major < _OLDEST_DRIVER and not device.cuda_starts():
        raise ValueError(f"the NVIDIA driver is {version}, and CUDA 13 needs {_OLDEST_DRIVER} or newer: update it")
    return version


def devices() -> str:
    import jax

    from bridge.interop import card, device, gpu_count, on_gpu
    from bridge.kernels.family import GpuFamily, family_of

    has_gpu = gpu_count() > 0 or Path("/dev/nvidiactl").exists()
    if not has_gpu and not _gpus_are_hidden() and any(installed(f"jax-cuda{major}-plugin") for major in (12, 13)):
        logging.getLogger("jax._src.xla_bridge").disabled = True  # It would say the same in a traceback.
        raise ValueError(
            "JAX is installed for CUDA, but this machine has no NVIDIA GPU, or its container was given none"
        )

    if not on_gpu():
        if has_gpu and not _gpus_are_hidden():
            driver()  # If it is at fault, installing packages will not help.
            raise ValueError(f"this machine has an NVIDIA GPU, and JAX does not use it: {INSTALL}")
        raise CheckWarning("JAX sees no GPU. Everything runs on the CPU, many times slower")

    gpu = card()
    major = device.cuda_major_version()
    if not installed(f"jax-cuda{major}-plugin"):
        raise ValueError(f"torch is built for CUDA {major}, and JAX for another: {INSTALL}")

    found = f"{jax.local_device_count()} x {gpu.name}, CUDA {major}"
    if family_of(gpu) is not GpuFamily.HOPPER:
        raise CheckWarning(f"{found}. Only Hopper cards have been tested; the MoE call below checks this one")
    return found


def memory_settings() -> str:
    from jax_moe.distributed import memory

    name, share = memory.chosen_share()
    if not re.fullmatch(r"[01]?\.\d+|1\.?", share) or not 0 < float(share) <= _MOST_FOR_JAX:
        raise ValueError(f"{name}={share} leaves torch and CUDA no room: unset it, or keep it up to {_MOST_FOR_JAX}")

    allocator = os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR", "default")
    if allocator not in ("default", "bfc"):
        raise CheckWarning(
            f"XLA_PYTHON_CLIENT_ALLOCATOR={allocator} moves buffers, so CUDA graphs do not replay: unset it"
        )
    if "xla_gpu_enable_command_buffer" in os.environ.get("XLA_FLAGS", ""):
        raise CheckWarning(
            "XLA_FLAGS sets xla_gpu_enable_command_buffer, and decode is slow without CUDA graphs: remove it"
        )
    return f"JAX may take {float(share):.0%} of any GPU"


def c_compiler() -> str:
    """Look for a compiler where Triton does, which builds a Python extension to launch each kernel."""
    from bridge.interop import on_gpu

    if not on_gpu():
        return NOT_NEEDED

    chosen = os.environ.get("CC")
    compiler = shutil.which("gcc") or shutil.which("clang")
    if chosen is not None:
        compiler = shutil.which(chosen)
        if compiler is None:
            raise ValueError(f"Triton needs a C compiler, and CC={chosen} names no program: correct it, or unset it")
    if compiler is None:
        raise ValueError("Triton needs a C compiler, and there is none: install gcc or clang, or name one in CC")

    header = Path(sysconfig.get_path("include"), "Python.h")
    if not header.exists():
        raise ValueError(f"Triton needs Python's headers, and {header} is missing: install them (python3-dev)")
    return compiler


def kernels() -> str:
    from bridge.interop import on_gpu
    from bridge.kernels import select

    if not on_gpu():
        return NOT_NEEDED
    select.resolve_backend("ogs")
    return "release 3.5"


def _gpus_lack_nvlink() -> bool:
    from bridge.interop import device, gpu_count, nvml

    return nvml.have_nvlink([device.card_uuid(index) for index in range(gpu_count())]) is False


def deepep() -> str:
    from bridge.exchange import deepep
    from bridge.interop import card, gpu_count, on_gpu
    from bridge.kernels.family import GpuFamily, family_of

    if not on_gpu():
        return NOT_NEEDED
    try:
        return str(Path(deepep.library().__file__ or "").parent)
    except ImportError as error:
        if gpu_count() < 2:
            return "not needed for one GPU"
        if _gpus_lack_nvlink():
            return "not needed without NVLink"
        if family_of(card()) is GpuFamily.AMPERE:
            return "not needed before Hopper"
        raise CheckWarning(str(error)) from None


def peer_access() -> str:
    from bridge.interop import device, gpu_count, on_gpu

    if not on_gpu() or gpu_count() < 2:
        return "not needed without several GPUs"
    if _gpus_lack_nvlink():
        raise CheckWarning(
            "some GPUs have no NVLink between them, which DeepEP needs: ranks on those will use all_to_all"
        )

    pairs = device.pairs_without_peer_access()
    if pairs:
        raise CheckWarning(
            f"GPUs {pairs[0]} cannot reach each other's memory, which DeepEP needs: use --exchange all_to_all"
        )
    return f"between all {gpu_count()} GPUs"


def moe_call() -> str:
    from bridge.kernels import select
    from jax_moe.tools.doctor.moe_values import worst_row_error

    worst = worst_row_error()
    if not worst < _WORST_ROW:
        raise ValueError(
            f"a row is off by {worst:.3f}, and the limit is {_WORST_ROW}: {INSTALL}, or use --backend torch"
        )
    return f"worst row error {worst:.4f}, on the {select.resolve_backend('auto')} backend"


def same_bits() -> str:
    from bridge.interop import on_gpu
    from jax_moe.tools.doctor import invariance

    if not on_gpu():
        return "batch_invariant is not offered on a CPU"
    unequal, total = invariance.unequal_tokens()
    if unequal:
        raise CheckWarning(f"batch_invariant does not hold on this card: {unequal} of {total} tokens got other logits")
    return f"with batch_invariant, {total} tokens get equal logits in one pass, in pieces and as decodes"


def fits(source: str, dtype: str, ranks: int) -> str:
    """Check that the weights fit. This reads only the config, so nothing large is downloaded."""
    from jax_moe.checkpoint import loading
    from jax_moe.checkpoint.reader import Checkpoint
    from jax_moe.distributed import memory

    checkpoint = Checkpoint(source)
    size = loading.weight_bytes(checkpoint.config, loading.compute_dtype(dtype), checkpoint.claims_packed, ranks)
    return f"the weights take {size / 1e9:.1f} GB of the {memory.check_fits(source, size) / 1e9:.1f} GB that are free"


def examine(source: str | None, dtype: str, ranks: int) -> Iterator[Finding]:
    """Yield the findings of this process alone, as one of `ranks` that share the experts."""
    checks: dict[str, Callable[[], str]] = {
        "versions": versions,
        "memory": memory_settings,
        "driver": driver,
        "devices": devices,
        "C compiler": c_compiler,
        "triton_kernels": kernels,
        "DeepEP": deepep,
        "peer access": peer_access,
        "MoE call": moe_call,
        "same bits": same_bits,
    }
    if source:
        checks["model"] = lambda: fits(source, dtype, ranks)

    for name, check in checks.items():
        yield finding(name, check)
