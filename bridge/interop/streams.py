"""XLA's stream as torch's, and streams that run beside it."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Protocol

import torch


class ExecutionContext(Protocol):
    """What XLA tells a custom call."""

    @property
    def stream(self) -> int:
        """The handle of the CUDA stream on which the call is to queue its work."""


@contextmanager
def on_xla_stream(context: ExecutionContext, device: torch.device) -> Iterator[None]:
    """Queue torch's work behind XLA's, so that neither side has to wait for the device."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stream = torch.cuda.ExternalStream(context.stream, device)
            stack.enter_context(torch.cuda.stream(stream))
            if torch.cuda.is_current_stream_capturing():
                stack.enter_context(torch.cuda.use_mem_pool(_graph_pool(device), device))
        yield


@contextmanager
def forked(count: int) -> Iterator[list[torch.cuda.Stream]]:
    """`count` streams that run side by side until the block ends: the current one, and others that branch off it."""
    main = torch.cuda.current_stream()
    others = [_side_stream(main, index) for index in range(1, count)]
    for stream in others:
        stream.wait_stream(main)
    try:
        yield [main, *others]
    finally:
        for stream in others:
            main.wait_stream(stream)


@functools.cache
def _graph_pool(device: torch.device) -> torch.cuda.MemPool:
    # Never released: a graph replays into these addresses long after torch has freed the tensors.
    return torch.cuda.MemPool()


@functools.cache
def _side_stream(stream: torch.cuda.Stream, index: int) -> torch.cuda.Stream:
    # Each stream has its own, since one that XLA records draws them into its graph.
    return torch.cuda.Stream(stream.device)
