"""Our own format: the canonical tree in Orbax, beside Hugging Face's config and tokenizer files.

jax_moe.json        the format's version
config.json, ...    as in a Hugging Face checkpoint
weights/GROUP/      an Orbax checkpoint (Zarr 3 in OCDBT) for each layer and table, so that writing can stream
"""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tensorstore
from flax import traverse_util

from jax_moe.checkpoint.canonical import groups
from jax_moe.checkpoint.config_file import ConfigFile
from jax_moe.checkpoint.tensors import Stored, Tensors

VERSION = 1
MANIFEST = "jax_moe.json"
_DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32", "uint8": "U8"}
_CHUNK_BYTES = 32 << 20  # A rank reads whole chunks.
_WRITE_BUFFER_GB = 2


def is_one(folder: Path) -> bool:
    if not (folder / MANIFEST).is_file():
        return False
    manifest = ConfigFile.read(folder / MANIFEST)
    if (version := manifest.count("version")) > VERSION:
        manifest.refuse(f"format version {version} is newer than this release reads ({VERSION}): upgrade jax-moe")
    return True


class Arrays(Tensors):
    """Read through TensorStore, on which Orbax is built: it can give a rank its rows without waiting for the others."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._arrays: dict[str, Any] = {}
        for path in sorted((folder / "weights").glob("*/")):
            store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{path.absolute()}/"}}
            try:
                for key in tensorstore.KvStore.open(store).result().list().result():
                    name, _, file = key.decode().partition("/")
                    if file == "zarr.json":
                        spec = {"driver": "zarr3", "kvstore": store | {"path": name}, "fill_missing_data_reads": False}
                        array = self._arrays[name] = tensorstore.open(spec, read=True).result()
                        self.stored[name] = Stored(path, array.shape, _DTYPES.get(array.dtype.name, array.dtype.name))
            except ValueError as error:
                raise _damaged(path, error) from None

    def _rows(self, name: str, rows: slice) -> np.ndarray:
        try:
            return self._arrays[name][rows].read().result()
        except ValueError as error:
            raise _damaged(self.stored[name].path, error) from None


def _damaged(path: Path, error: Exception) -> ValueError:
    return ValueError(f"{path} is damaged or cut off: {str(error).partition(' [')[0]}")


def write(folder: Path, names: Iterable[str], tensor: Callable[[str], Any], progress: Callable[[], Any]) -> None:
    """With global arrays, every process calls this and writes its own shards."""
    import orbax.checkpoint as ocp  # Slow to import, and loading does without it.

    handler = ocp.PyTreeCheckpointHandler(use_zarr3=True, use_compression=False, save_concurrent_gb=_WRITE_BUFFER_GB)
    with ocp.Checkpointer(handler) as checkpointer:
        for group, members in groups(names).items():
            tree = traverse_util.unflatten_dict({name: tensor(name) for name in members}, sep=".")
            chunks = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES), tree)
            checkpointer.save(folder.absolute() / "weights" / group, args=ocp.args.PyTreeSave(tree, chunks))
            del tree
            progress()


def write_manifest(folder: Path) -> None:
    (folder / MANIFEST).write_text(json.dumps({"format": "jax-moe", "version": VERSION}) + "\n")
