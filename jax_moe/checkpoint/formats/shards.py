"""Hugging Face's safetensors files, and the index that lists them."""

import json
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jax_moe.checkpoint.config_file import ConfigFile
from jax_moe.checkpoint.formats.tensors import DTYPES, StoredTensor, TensorReader, raise_if_os_error
from jax_moe.textfile import JsonObject, refuse_lfs_pointer

INDEX = "model.safetensors.index.json"
WEIGHTS_SETTING = "transformers_weights"  # With it, a config names its own file of weights, or its own index.

_SINGLE_FILE = "model.safetensors"
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_LENGTH_BYTES = 8  # A file is the length of its header, the header in JSON, and then the tensors' bytes.


class Safetensors(TensorReader):
    def __init__(self, folder: Path, paths: Iterable[Path]) -> None:
        super().__init__(folder)
        self.metadata: dict[str, str] = {}
        self._offsets: dict[str, int] = {}  # Where each tensor begins in its file.
        for path in paths:
            self._add_shard(path)

    def _add_shard(self, path: Path) -> None:
        header, data_start = _read_header(path)
        self.metadata |= header.pop("__metadata__", None) or {}
        for name, entry in header.items():
            if name in self.stored:
                raise ValueError(f"tensor {name} is in both {self.stored[name].path} and {path}")
            self.stored[name] = StoredTensor(path, tuple(entry["shape"]), entry["dtype"])
            self._offsets[name] = data_start + entry["data_offsets"][0]

    def read_rows(self, name: str, rows: slice) -> np.ndarray:
        # The library's own reader holds the GIL, and takes a page fault for every 4 KiB.
        tensor = self.stored[name]
        slab = np.empty((rows.stop - rows.start, *tensor.shape[1:]), DTYPES[tensor.dtype])
        row_bytes = slab[0].nbytes

        with tensor.path.open("rb") as file:
            file.seek(self._offsets[name] + rows.start * row_bytes)
            bytes_read = file.readinto(slab.view(np.uint8).data)
        if bytes_read != slab.nbytes:
            raise ValueError(f"{tensor.path} was cut off while it was read")
        return slab


def _read_header(path: Path) -> tuple[JsonObject, int]:
    """Return the header, and the offset at which the tensors' bytes begin."""
    try:
        with safe_open(path, framework="numpy"):  # The library checks the header.
            pass
    except SafetensorError as error:
        refuse_lfs_pointer(path)
        raise ValueError(f"{path} is cut off or is not a safetensors file: {error}") from None

    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        return json.loads(file.read(length)), _LENGTH_BYTES + length


def shards_of(folder: Path, config_file: ConfigFile) -> list[Path]:
    """Return the files that `transformers` would load. Saving over a folder leaves older ones beside them."""
    if config_file.has(WEIGHTS_SETTING):
        path = _named_file(folder, config_file.get(WEIGHTS_SETTING, kind=str), config_file)
        return _shards_in_index(folder, path) if path.name.endswith(".index.json") else [path]
    if (folder / _SINGLE_FILE).is_file():
        return [folder / _SINGLE_FILE]
    if (folder / INDEX).is_file():
        return _shards_in_index(folder, folder / INDEX)

    names = sorted(path.name for path in folder.iterdir())
    refuse_pickles(folder, names)

    # Dot files are the resource forks that macOS leaves in archives.
    paths = [folder / name for name in names if name.endswith(".safetensors") and not name.startswith(".")]
    if not paths:
        raise FileNotFoundError(f"{folder} has no .safetensors file; pickled weights are never read")
    return paths


def refuse_pickles(where: object, names: Collection[str]) -> None:
    """Refuse a folder with these files if `transformers` would take its weights from a pickle."""
    if _SINGLE_FILE in names or INDEX in names:
        return
    for name in _PICKLES:
        if name in names:
            raise ValueError(f"{where} has its weights in {name}; pickled weights are never read")


def _shards_in_index(folder: Path, path: Path) -> list[Path]:
    index = ConfigFile.read(path)
    weight_map = index.get("weight_map", kind=dict)
    names = sorted({str(name) for name in weight_map.values()})
    return [_named_file(folder, name, index) for name in names]


def _named_file(folder: Path, name: str, named_by: ConfigFile) -> Path:
    if Path(name).name != name:
        named_by.refuse(f"it names {name!r}, which is not a file of its own folder")
    if not (folder / name).is_file():
        raise FileNotFoundError(f"{folder / name} is missing; {named_by.path.name} names it")
    return folder / name


def shard_name(number: int, count: int) -> str:
    return f"model-{number:05}-of-{count:05}.safetensors"


def write_shard(path: Path, tensors: dict[str, np.ndarray], **metadata: str) -> None:
    # The library renames a private temporary file over this one, whose mode is the one that the umask asks for.
    path.touch()
    mode = path.stat().st_mode

    try:
        save_file(tensors, path, metadata={"format": "pt"} | metadata)
    except SafetensorError as error:
        raise_if_os_error(error, path)
        raise

    if path.stat().st_mode != mode:  # Some mounts have one mode for all files, and refuse chmod.
        path.chmod(mode)


def index_text(weight_map: dict[str, str], total_bytes: int) -> str:
    """Return the contents of the index. `weight_map` gives the file of each tensor."""
    return json.dumps({"metadata": {"total_size": total_bytes}, "weight_map": weight_map}, indent=2)
