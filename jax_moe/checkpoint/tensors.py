"""The tensors of a checkpoint, read in slabs; and the safetensors files that hold them."""

import abc
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from safetensors import SafetensorError, safe_open

from jax_moe.checkpoint.settings import Settings
from jax_moe.textfile import refuse_lfs_pointer

INDEX = "model.safetensors.index.json"
_FLOATS = ("BF16", "F16", "F32")
_SLAB = 1 << 26  # Elements read at once: the host never holds a large tensor whole.


class Stored(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: str


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except SafetensorError as error:
        refuse_lfs_pointer(path)
        raise ValueError(f"{path} is cut off or is not a safetensors file: {error}") from None


def _shards(folder: Path) -> list[Path]:
    if not (folder / INDEX).is_file():
        # Dot files are the resource forks that macOS leaves in archives.
        paths = sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith("."))
        if not paths:
            raise FileNotFoundError(f"{folder} has no .safetensors file; pickled weights are never read")
        return paths
    index = Settings.read(folder / INDEX)
    names = sorted({str(name) for name in index.get("weight_map", kind=dict).values()})
    for name in names:
        if Path(name).name != name:
            index.refuse(f"it names {name!r}, which is not a file of its own folder")
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder / name} is missing; {INDEX} names it")
    return [folder / name for name in names]


class Tensors(abc.ABC):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.stored: dict[str, Stored] = {}

    @abc.abstractmethod
    def _rows(self, name: str, rows: slice) -> np.ndarray: ...

    def check(self, name: str, shape: tuple[int, ...], packed: bool) -> None:
        if name not in self.stored:
            raise ValueError(f"{self.folder}: tensor {name} is missing")
        path, actual, dtype = self.stored[name]
        if actual != shape:
            raise ValueError(f"{path}: tensor {name} has shape {list(actual)}, but the config implies {list(shape)}")
        if dtype not in (allowed := ("U8",) if packed else _FLOATS):
            raise ValueError(f"{path}: tensor {name} is {dtype}, not {' or '.join(allowed)}")

    def _slabs(self, name: str, rows: range | None) -> Iterator[tuple[slice, np.ndarray]]:
        shape = self.stored[name].shape
        rows, step = rows or range(shape[0]), max(1, _SLAB // math.prod(shape[1:]))
        for first in rows[::step]:
            span = slice(first, min(first + step, rows.stop))
            yield span, self._rows(name, span)

    def read(self, name: str, dtype: DTypeLike, rows: range | None) -> jax.Array:
        """Those rows of the tensor, or all, on the default device. It is cast to `dtype` unless it is packed."""
        dtype = "uint8" if self.stored[name].dtype == "U8" else dtype
        slabs = [jax.device_put(slab).astype(dtype).block_until_ready() for _, slab in self._slabs(name, rows)]
        return jnp.concatenate(slabs) if len(slabs) > 1 else slabs[0]

    def read_as_stored(self, name: str) -> np.ndarray:
        """On the host, which never holds it twice."""
        whole = np.empty(self.stored[name].shape, self._rows(name, slice(0, 1)).dtype)
        for span, slab in self._slabs(name, None):
            whole[span] = slab
        return whole


class Safetensors(Tensors):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        for path in _shards(folder):
            with _opened(path) as file:
                for name in file.offset_keys():
                    if name in self.stored:
                        raise ValueError(f"tensor {name} is in both {self.stored[name].path} and {path}")
                    view = file.get_slice(name)
                    self.stored[name] = Stored(path, tuple(view.get_shape()), view.get_dtype())

    def _rows(self, name: str, rows: slice) -> np.ndarray:
        with _opened(self.stored[name].path) as file:  # Closing unmaps the pages that were read.
            return file.get_slice(name)[rows]


def shard_name(number: int, count: int) -> str:
    return f"model-{number:05}-of-{count:05}.safetensors"


def write_index(folder: Path, weight_map: dict[str, str], total_bytes: int) -> None:
    (folder / INDEX).write_text(
        json.dumps({"metadata": {"total_size": total_bytes}, "weight_map": weight_map}, indent=2)
    )
