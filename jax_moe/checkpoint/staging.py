"""Writing a folder so that it appears whole or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jax_moe.distributed.ranks import Ranks

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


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
    new_parents = [parent for parent in target.parents if not parent.exists()]
    try:
        with ranks.synchronized():
            if target.exists() and not (target.is_dir() and not any(target.iterdir())):
                raise FileExistsError(f"{target} exists, and is never overwritten: choose another path, or remove it")
            if os.path.ismount(target):
                raise ValueError(f"{target} is a mount point, which cannot be replaced: name a new folder inside it")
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
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        named = OSError(f"cannot write {target}: {error.strerror}")  # A failed write names no file.
        named.errno = error.errno
        raise named from error
    finally:
        if ranks.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
            for parent in new_parents:
                with suppress(OSError):  # It holds the checkpoint, or someone else's files.
                    parent.rmdir()
