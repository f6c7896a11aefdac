"""The tensors of a checkpoint, read in slabs; and the safetensors files that hold them."""

import abc
import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from safetensors import SafetensorError, safe_open

from jax_moe.checkpoint.config_file import ConfigFile
from jax_moe.textfile import refuse_lfs_pointer

INDEX = "model.safetensors.index.json"
_FLOATS = ("BF16", "F16", "F32")
_DTYPES = {"BF16": jnp.bfloat16, "F16": np.float16, "F32": np.float32, "U8": np.uint8}
_READERS = 4
_SLAB = 1 << 26  # Elements read at once: the host never holds a large tensor whole.


class Stored(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: str


def _contents(path: Path) -> dict[str, tuple[Stored, int]]:
    """Each tensor, and where in the file it begins."""
    try:
        with safe_open(path, framework="numpy"), path.open("rb") as file:  # The library checks the header.
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            return {
                name: (Stored(path, tuple(entry["shape"]), entry["dtype"]), file.tell() + entry["data_offsets"][0])
                for name, entry in header.items()
                if name != "__metadata__"
            }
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
    index = ConfigFile.read(folder / INDEX)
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

    def _spans(self, name: str, rows: range | None) -> list[slice]:
        shape = self.stored[name].shape
        rows, step = rows or range(shape[0]), max(1, _SLAB // math.prod(shape[1:]))
        return [slice(first, min(first + step, rows.stop)) for first in rows[::step]]

    def read(self, name: str, dtype: DTypeLike, rows: range | None) -> jax.Array:
        """Those rows of the tensor, or all, on the default device. It is cast to `dtype` unless it is packed."""
        dtype = "uint8" if self.stored[name].dtype == "U8" else dtype

        def upload(span: slice) -> jax.Array:
            return jax.device_put(self._rows(name, span)).block_until_ready()

        with ThreadPoolExecutor(_READERS) as pool:
            slabs = [slab.astype(dtype) for slab in pool.map(upload, self._spans(name, rows))]
        return jnp.concatenate(slabs) if len(slabs) > 1 else slabs[0]

    def read_as_stored(self, name: str) -> np.ndarray:
        """On the host, which never holds it twice."""
        whole = np.empty(self.stored[name].shape, self._rows(name, slice(0, 1)).dtype)
        for span in self._spans(name, None):
            whole[span] = self._rows(name, span)
        return whole


class Safetensors(Tensors):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._offsets: dict[str, int] = {}
        for path in _shards(folder):
            for name, (stored, offset) in _contents(path).items():
                if name in self.stored:
                    raise ValueError(f"tensor {name} is in both {self.stored[name].path} and {path}")
                self.stored[name], self._offsets[name] = stored, offset

    def _rows(self, name: str, rows: slice) -> np.ndarray:
        # The library's own reader holds the GIL, and takes a page fault for every 4 KiB.
        path, shape, dtype = self.stored[name]
        slab = np.empty((rows.stop - rows.start, *shape[1:]), _DTYPES[dtype])
        with path.open("rb") as file:
            file.seek(self._offsets[name] + rows.start * slab[0].nbytes)
            if file.readinto(slab.view(np.uint8).data) != slab.nbytes:
                raise ValueError(f"{path} was cut off while it was read")
        return slab


def shard_name(number: int, count: int) -> str:
    return f"model-{number:05}-of-{count:05}.safetensors"


def write_index(folder: Path, weight_map: dict[str, str], total_bytes: int) -> None:
    (folder / INDEX).write_text(
        json.dumps({"metadata": {"total_size": total_bytes}, "weight_map": weight_map}, indent=2)
    )
