"""XLA's buffers as torch tensors, and XLA's stream as torch's."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import numpy as np
import torch
from jax.typing import DTypeLike


def as_tensor(buffer: Any) -> torch.Tensor:
    """A view of an XLA buffer, valid until the custom call returns."""
    # Given the buffer itself, torch would ask it to synchronise streams.
    return torch.from_dlpack(buffer.__dlpack__())


def torch_dtype(dtype: DTypeLike) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)


def zeros(shapes: Sequence[Any], device: torch.device) -> list[torch.Tensor]:
    return [torch.zeros(each.shape, dtype=torch_dtype(each.dtype), device=device) for each in shapes]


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


@functools.cache
def _graph_pool(device: torch.device) -> torch.cuda.MemPool:
    # Never released: a graph replays into these addresses long after torch has freed the tensors.
    return torch.cuda.MemPool()


@contextmanager
def on_xla_stream(context: Any, device: torch.device) -> Iterator[None]:
    """Queue torch's work behind XLA's, so that neither side has to wait for the device."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(context.stream, device)))
            if torch.cuda.is_current_stream_capturing():
                stack.enter_context(torch.cuda.use_mem_pool(_graph_pool(device), device))
        yield


@functools.cache
def _side_stream(stream: torch.cuda.Stream, index: int) -> torch.cuda.Stream:
    # Each stream has its own, since one that XLA records draws them into its graph.
    return torch.cuda.Stream(stream.device)


@contextmanager
def forked(count: int) -> Iterator[list[torch.cuda.Stream]]:
    """The current stream and others that run beside it, from its work so far until the block ends."""
    main = torch.cuda.current_stream()
    others = [_side_stream(main, index) for index in range(1, count)]
    for stream in others:
        stream.wait_stream(main)
    try:
        yield [main, *others]
    finally:
        for stream in others:
            main.wait_stream(stream)


def gpu_count() -> int:
    """Without starting CUDA or JAX."""
    return torch.cuda.device_count()


def torch_peak_bytes() -> int:
    return torch.cuda.max_memory_reserved(torch_device()) if on_gpu() else 0
