"""The tensors in a folder of safetensors files."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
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


class Tensors:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.stored: dict[str, Stored] = {}
        for path in _shards(folder):
            with _opened(path) as file:
                for name in file.offset_keys():
                    if name in self.stored:
                        raise ValueError(f"tensor {name} is in both {self.stored[name].path} and {path}")
                    view = file.get_slice(name)
                    self.stored[name] = Stored(path, tuple(view.get_shape()), view.get_dtype())

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def check(self, name: str, shape: tuple[int, ...], packed: bool) -> None:
        if name not in self.stored:
            raise ValueError(f"{self.folder}: tensor {name} is missing")
        path, actual, dtype = self.stored[name]
        if actual != shape:
            raise ValueError(f"{path}: tensor {name} has shape {list(actual)}, but the config implies {list(shape)}")
        if dtype not in (allowed := ("U8",) if packed else _FLOATS):
            raise ValueError(f"{path}: tensor {name} is {dtype}, not {' or '.join(allowed)}")

    def read(self, name: str, dtype: jnp.dtype) -> jax.Array:
        """The tensor on the default device, in `dtype` unless it is packed."""
        path, shape, stored = self.stored[name]
        step = max(1, _SLAB // math.prod(shape[1:]))
        slabs = []
        for first in range(0, shape[0], step):
            with _opened(path) as file:  # Closing unmaps the pages that were read.
                slab = jax.device_put(file.get_slice(name)[first : min(first + step, shape[0])])
            slabs.append((slab if stored == "U8" else slab.astype(dtype)).block_until_ready())
        return jnp.concatenate(slabs) if len(slabs) > 1 else slabs[0]
