"""Our own format: the canonical tensors in Orbax, beside Hugging Face's config and tokenizer files.

jax_moe.json        the format's version
config.json, ...    as in a Hugging Face checkpoint
weights/SHARD/      an Orbax checkpoint (Zarr 3 in OCDBT) for each shard, so that writing can stream
"""

import json
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import jax
import numpy as np
import tensorstore
from flax import traverse_util

from jax_moe.checkpoint.config_file import ConfigFile
from jax_moe.checkpoint.formats.tensors import DTYPES, StoredTensor, TensorReader, raise_if_os_error

VERSION = 1
MANIFEST = "jax_moe.json"
WEIGHTS = "weights"

_DTYPE_NAMES = {dtype.name: name for name, dtype in DTYPES.items()}
_CHUNK_BYTES = 32 << 20  # A rank reads whole chunks.
_WRITE_BUFFER_GB = 2
_FAILING_SECONDS = 1


def write_manifest(folder: Path) -> None:
    (folder / MANIFEST).write_text(json.dumps({"format": "jax-moe", "version": VERSION}) + "\n")


def has_manifest(folder: Path) -> bool:
    """Return whether the folder is in our own format. Refuse a version that this release cannot read."""
    if not (folder / MANIFEST).is_file():
        return False

    ConfigFile.read(folder / MANIFEST).check_version(VERSION)
    return True


class OrbaxTensors(TensorReader):
    """Reads through TensorStore, beneath Orbax, so that a rank gets its rows without waiting for the others."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._arrays: dict[str, tensorstore.TensorStore] = {}
        for path in sorted((folder / WEIGHTS).glob("*/")):
            try:
                self._add_shard(path)
            except ValueError as error:
                raise _damaged(path, error) from None

    def _add_shard(self, path: Path) -> None:
        database = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{path.resolve()}/"}}
        keys = tensorstore.KvStore.open(database).result().list().result()

        for key in keys:
            name, _, file = key.decode().partition("/")
            if file != "zarr.json":  # Each array has one such key, beside those of its chunks.
                continue
            spec = {"driver": "zarr3", "kvstore": database | {"path": name}, "fill_missing_data_reads": False}
            array = tensorstore.open(spec, read=True).result()
            dtype = _DTYPE_NAMES.get(array.dtype.name, array.dtype.name)
            self._arrays[name] = array
            self.stored[name] = StoredTensor(path, array.shape, dtype)

    def read_rows(self, name: str, rows: slice) -> np.ndarray:
        try:
            return self._arrays[name][rows].read().result()
        except ValueError as error:
            raise _damaged(self.stored[name].path, error) from None


def _damaged(path: Path, error: ValueError) -> ValueError:
    reason, _, _ = str(error).partition(" [")  # TensorStore appends its source locations in brackets.
    return ValueError(f"{path} is damaged or cut off: {reason}")


def write_shard(folder: Path, name: str, tensors: Mapping[str, jax.Array | np.ndarray], alone: bool = False) -> None:
    """Write one shard into a checkpoint's folder. Every process must call this, unless rank 0 writes `alone`."""
    import orbax.checkpoint as ocp  # Slow to import, and loading does without it.

    tree = traverse_util.unflatten_dict(tensors, sep=".")
    chunking = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES), tree)

    writers = ocp.options.MultiprocessingOptions(active_processes={0} if alone else None)
    handler = ocp.PyTreeCheckpointHandler(
        use_zarr3=True, use_compression=False, save_concurrent_gb=_WRITE_BUFFER_GB, multiprocessing_options=writers
    )

    path = folder / WEIGHTS / name
    path.parent.mkdir(exist_ok=True)
    try:
        with _plain_name(path.parent) as parent, ocp.Checkpointer(handler, multiprocessing_options=writers) as writer:
            writer.save(parent / path.name, args=ocp.args.PyTreeSave(tree, chunking))
    except ValueError as error:
        raise_if_os_error(error, path)
        raise


@contextmanager
def _plain_name(folder: Path) -> Iterator[Path]:
    """Yield a link to the folder. Orbax reads `[a]` in a path as a pattern, and `/s3/a` or `/hf/a` as a URL."""
    with tempfile.TemporaryDirectory() as scratch:
        if "[" in scratch:
            raise ValueError(f"Orbax cannot write by way of {scratch}: set TMPDIR to a path without brackets")
        link = Path(scratch) / WEIGHTS
        link.symlink_to(folder.resolve())
        try:
            yield link
        except BaseException:
            _stop_writes_through(link)
            raise


def _stop_writes_through(link: Path) -> None:
    """Replace the link with a plain file, under which every write fails at once.

    After one write has failed, Orbax leaves the others running, and they would make their folders again.
    It has no way to wait for them.
    """
    blocker = link.with_name("blocker")
    with suppress(OSError):  # This disk may be the full one.
        blocker.touch()
        blocker.replace(link)
    time.sleep(_FAILING_SECONDS)
