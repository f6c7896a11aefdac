"""XLA's buffers as torch tensors."""

from typing import Protocol

import numpy as np
import torch
from jax.typing import DTypeLike


class Buffer(Protocol):
    def __dlpack__(self) -> object: ...


def as_tensor(buffer: Buffer) -> torch.Tensor:
    """A view of an XLA buffer, valid until the custom call returns."""
    # Given the buffer itself, torch would ask it to synchronise streams.
    return torch.from_dlpack(buffer.__dlpack__())


def torch_dtype(dtype: DTypeLike) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)
