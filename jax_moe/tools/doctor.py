"""The checks of `jax-moe doctor`. Each returns what it found, or raises with what to do about it."""

import os
import platform
import re
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from packaging.requirements import Requirement

INSTALL = 'in the checkout, run: make gpu (or pip install ".[cuda]")'
_CODES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_WORST_ROW = 0.01
_MOST_FOR_JAX = 0.95


class Finding(NamedTuple):
    name: str
    verdict: Literal["ok", "warning", "FAILED"]
    text: str


class Doubt(Exception):
    """It works, but not as well as it could, or not as it was tested."""


def _installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def versions() -> str:
    needs = map(Requirement, metadata.requires("jax-moe") or ()) if _installed("jax-moe") else ()
    for need in (each for each in needs if each.marker is None):
        if (found := _installed(need.name)) is None or not need.specifier.contains(found, prereleases=True):
            raise ValueError(f'{need.name} is {found or "missing"}: pip install "{need}"')
    names = ("jax", "flax", "torch", "triton")
    return ", ".join([f"Python {platform.python_version()}", *(f"{n} {_installed(n)}" for n in names if _installed(n))])


def devices() -> str:
    import jax

    from bridge.interop import card, device, gpu_count, on_gpu
    from bridge.kernels.family import family_of

    if not on_gpu():
        hidden = jax.config.values["jax_platforms"] == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if not hidden and (gpu_count() or Path("/dev/nvidiactl").exists()):
            raise ValueError(f"this machine has an NVIDIA GPU, and JAX does not use it: {INSTALL}")
        raise Doubt("JAX sees no GPU. Everything runs on the CPU, many times slower")
    name, capability = card()
    major = device.cuda_major_version()
    if not _installed(f"jax-cuda{major}-plugin"):
        raise ValueError(f"torch is built for CUDA {major}, and JAX for another: {INSTALL}")
    family_of(card())
    found = f"{jax.local_device_count()} x {name}, CUDA {major}"
    if capability[0] != 9:
        raise Doubt(f"{found}. Only Hopper cards have been tested; the MoE call below checks this one")
    return found


def memory_settings() -> str:
    from jax_moe.distributed import memory

    name, share = memory.chosen_share()
    if not re.fullmatch(r"[01]?\.\d+|1\.?", share) or not 0 < float(share) <= _MOST_FOR_JAX:
        raise ValueError(f"{name}={share} leaves torch and CUDA no room: unset it, or keep it up to {_MOST_FOR_JAX}")
    if (allocator := os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR", "default")) not in ("default", "bfc"):
        raise Doubt(f"XLA_PYTHON_CLIENT_ALLOCATOR={allocator} moves buffers, so CUDA graphs do not replay: unset it")
    if "xla_gpu_enable_command_buffer" in os.environ.get("XLA_FLAGS", ""):
        raise Doubt("XLA_FLAGS sets xla_gpu_enable_command_buffer, and decode is slow without CUDA graphs: remove it")
    return f"JAX takes {float(share):.0%} of a GPU"


def kernels() -> str:
    from bridge.interop import on_gpu
    from bridge.kernels import select

    if not on_gpu():
        return "not needed on a CPU"
    select.resolve_backend("ogs")
    return "release 3.5"


def deepep() -> str:
    from bridge.exchange import deepep
    from bridge.interop import gpu_count, on_gpu

    if not on_gpu():
        return "not needed on a CPU"
    try:
        return str(Path(deepep.library().__file__ or "").parent)
    except ImportError as error:
        if gpu_count() > 1:
            raise Doubt(str(error)) from None
        return "not installed, and not needed for one GPU"


def peer_access() -> str:
    from bridge.interop import device, gpu_count

    if gpu_count() < 2:
        return "not needed without several GPUs"
    if pairs := device.pairs_without_peer_access():
        raise Doubt(f"GPUs {pairs[0]} cannot reach each other's memory, which DeepEP needs: use --exchange all_to_all")
    return f"between all {gpu_count()} GPUs"


def moe_call() -> str:
    """Both of the GPU's kernels, against the layer written out in NumPy."""
    import jax.numpy as jnp

    import bridge
    from bridge.kernels import select

    generator, experts, size = np.random.default_rng(0), 4, 256
    packed, matrices = [], []
    for outputs in (2 * size, size):
        blocks = generator.integers(0, 256, (experts, outputs, size // 32, 16), np.uint8)
        scales = generator.integers(120, 123, blocks.shape[:3], np.uint8)
        values = _CODES[np.stack([blocks & 15, blocks >> 4], axis=-1)] * 2.0 ** (scales[..., None, None] - 127.0)
        packed += [blocks, scales]
        matrices.append(values.reshape(experts, outputs, size))
    weights, worst = bridge.Experts.mxfp4(*packed), 0.0
    for tokens in (1, 200):
        x = generator.standard_normal((tokens, size)).astype(jnp.bfloat16)
        ids, gates = generator.random((tokens, experts)).argsort()[:, :2], np.tile([0.7, 0.3], (tokens, 1))
        both = np.einsum("ti,eoi->teo", np.float64(x), matrices[0])
        gate, up = np.minimum(both[..., ::2], 7), np.clip(both[..., 1::2], -7, 7)
        rows = np.einsum("tei,eoi->teo", gate / (1 + np.exp(-1.702 * gate)) * (up + 1), matrices[1])
        want = (np.take_along_axis(rows, ids[..., None], axis=1) * gates[..., None]).sum(1)
        got = np.asarray(bridge.moe(x, ids, gates, weights), np.float64)
        worst = np.max([worst, *(np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1))])
    if not worst < _WORST_ROW:
        raise ValueError(
            f"a row is off by {worst:.3f}, and the limit is {_WORST_ROW}: {INSTALL}, or use --backend torch"
        )
    return f"worst row error {worst:.4f}, on the {select.resolve_backend('auto')} backend"


def fits(source: str, dtype: str, ranks: int) -> str:
    """From the config alone, so nothing large is downloaded."""
    from jax_moe.checkpoint import loading
    from jax_moe.checkpoint.reader import Checkpoint
    from jax_moe.distributed import memory

    checkpoint = Checkpoint(source)
    size = loading.weight_bytes(checkpoint.config, loading.compute_dtype(dtype), checkpoint.claims_packed, ranks)
    return f"the weights take {size / 1e9:.1f} GB of the {memory.check_fits(source, size) / 1e9:.1f} GB that are free"


def examine(source: str | None, dtype: str, ranks: int) -> Iterator[Finding]:
    checks: dict[str, Callable[[], str]] = {
        "versions": versions,
        "memory": memory_settings,
        "devices": devices,
        "triton_kernels": kernels,
        "DeepEP": deepep,
        "peer access": peer_access,
        "MoE call": moe_call,
    }
    if source:
        checks["model"] = lambda: fits(source, dtype, ranks)
    for name, check in checks.items():
        try:
            yield Finding(name, "ok", check())
        except Doubt as doubt:
            yield Finding(name, "warning", str(doubt))
        except Exception as error:  # A broken install can raise anything.
            text = " ".join(str(error).split())[-600:]
            known = isinstance(error, ValueError | OSError | RuntimeError) or "install" in text
            yield Finding(name, "FAILED", text if known else f"{type(error).__name__}: {text}; {INSTALL}")
