"""XLA's buffers as torch tensors."""

from collections.abc import Sequence
from typing import Any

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
