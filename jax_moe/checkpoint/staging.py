"""Writing a folder so that it appears whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jax_moe.distributed.ranks import Ranks


def _sync(folder: Path) -> None:
    for path in (folder, *folder.rglob("*")):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def staged(target: Path, ranks: Ranks) -> Iterator[Path]:
    """A folder beside `target`, renamed to it at the end. A kill leaves it behind, so write `config.json` last."""
    target = target.expanduser().resolve()
    folder = target.with_name(f"{target.name}.partial-{ranks.all_gather(secrets.token_hex(4))[0]}")
    try:
        with ranks.synchronized():
            if target.exists() and not (target.is_dir() and not any(target.iterdir())):
                raise FileExistsError(f"{target} exists, and is never overwritten: choose another path, or remove it")
            if ranks.rank == 0:
                folder.mkdir(parents=True)
        with ranks.synchronized():
            if not folder.is_dir():
                raise OSError(f"{target.parent} is not the folder that rank 0 sees: save to a shared file system")
        yield folder
        with ranks.synchronized():
            if ranks.rank == 0:
                _sync(folder)
                folder.rename(target)  # Fails if another writer got there first.
    finally:
        if ranks.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
