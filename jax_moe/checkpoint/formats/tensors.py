"""The tensors that a checkpoint stores, read in slabs so that the host never holds a large one whole."""

import abc
import math
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_moe.checkpoint.canonical import Shape

# The dtypes that can be read, under safetensors' names for them.
DTYPES = {
    "BF16": np.dtype(jnp.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
    "U8": np.dtype(np.uint8),
}
SLAB_SIZE = 1 << 25  # Elements read at once.
_READERS = 8  # Threads.


def raise_if_os_error(error: Exception, path: Path) -> None:
    """Raise the system's error that a message of safetensors or of TensorStore quotes, if it quotes one."""
    if code := re.search(r"(?:\(os error |os_error_code=')(\d+)", str(error)):
        raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from error


class StoredTensor(NamedTuple):
    path: Path
    shape: Shape
    dtype: str  # As safetensors names it.


class TensorReader(abc.ABC):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.stored: dict[str, StoredTensor] = {}

    @abc.abstractmethod
    def read_rows(self, name: str, rows: slice) -> np.ndarray: ...

    def check(self, name: str, shape: Shape, packed: bool) -> None:
        if name not in self.stored:
            raise ValueError(f"{self.folder}: tensor {name} is missing")

        tensor = self.stored[name]
        if tensor.shape != shape:
            raise ValueError(
                f"{tensor.path}: tensor {name} has shape {list(tensor.shape)}, but the config implies {list(shape)}"
            )

        allowed = ["U8"] if packed else ["BF16", "F16", "F32"]
        if tensor.dtype not in allowed:
            raise ValueError(f"{tensor.path}: tensor {name} is {tensor.dtype}, not {' or '.join(allowed)}")

    def to_device(self, name: str, dtype: DTypeLike, rows: range | None) -> jax.Array:
        """Read those rows of a tensor, or all of them, to the default device."""

        def upload(slab: slice) -> jax.Array:
            return jax.device_put(self.read_rows(name, slab)).block_until_ready()

        with ThreadPoolExecutor(_READERS) as pool:
            uploads = pool.map(upload, self._slabs(name, rows))
            arrays = [array.astype(dtype) for array in uploads]
        return jnp.concatenate(arrays) if len(arrays) > 1 else arrays[0]

    def to_host(self, name: str) -> np.ndarray:
        """Read a whole tensor as it is stored, without holding it twice."""
        tensor = self.stored[name]
        whole = np.empty(tensor.shape, DTYPES[tensor.dtype])
        for slab in self._slabs(name, rows=None):
            whole[slab] = self.read_rows(name, slab)
        return whole

    def read_floats(self, name: str, shape: Shape) -> np.ndarray:
        """Check that a tensor has that shape and is not packed, and read it to the host."""
        self.check(name, shape, packed=False)
        return self.to_host(name)

    def _slabs(self, name: str, rows: range | None) -> list[slice]:
        shape = self.stored[name].shape
        if rows is None:
            rows = range(shape[0])

        rows_per_slab = max(1, SLAB_SIZE // math.prod(shape[1:]))
        starts = range(rows.start, rows.stop, rows_per_slab)
        return [slice(start, min(start + rows_per_slab, rows.stop)) for start in starts]
