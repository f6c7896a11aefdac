"""Writing a checkpoint so that it loads whole or not at all."""

import abc
import errno
import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jax_moe.checkpoint.config_file import CONFIG
from jax_moe.checkpoint.storage import stores
from jax_moe.distributed.ranks import Ranks

logger = logging.getLogger(__name__)

UNFINISHED = "unfinished-"  # Begins the name of the object with which a writer claims its place in a store.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Stage(abc.ABC):
    """A local `folder` to write into, on the way to the target. Rank 0 alone calls the methods."""

    folder: Path
    description: str  # Of the target, for errors.
    is_shared: bool  # Whether the other ranks write into `folder` too.

    @abc.abstractmethod
    def begin(self) -> None:
        """Make `folder`, unless the target is taken."""

    @abc.abstractmethod
    def flush(self) -> None:
        """Pass on the files that are in `folder`, which must be complete."""

    @abc.abstractmethod
    def commit(self) -> None:
        """Make the target a checkpoint that loads."""

    @abc.abstractmethod
    def clean_up(self) -> None:
        """Remove whatever was not committed."""


@contextmanager
def staged(target: str | os.PathLike[str], ranks: Ranks, config: str = CONFIG) -> Iterator[Stage]:
    """Yield a stage for `target`, and commit it if the block succeeds.

    A kill leaves the stage behind, so write the file named `config` last: without it, a folder does not load.
    """
    token = ranks.all_gather(secrets.token_hex(4))[0]
    with ranks.synchronized():
        stage = _StoreStage(target, token, config) if stores.is_url(target) else _LocalStage(target, token)

    try:
        with ranks.synchronized(), _naming_the_target(stage):
            if ranks.rank == 0:
                stage.begin()
        with ranks.synchronized():
            if stage.is_shared and not stage.folder.is_dir():
                raise OSError(f"{stage.folder.parent} is not the folder that rank 0 sees: save to a shared file system")

        with _naming_the_target(stage):
            yield stage

        with ranks.synchronized(), _naming_the_target(stage):
            if ranks.rank == 0:
                stage.commit()
    finally:
        if ranks.rank == 0:
            stage.clean_up()


@contextmanager
def _naming_the_target(stage: Stage) -> Iterator[None]:
    """Name the target when a disk is full. The system's error names no file, or one that the user does not know."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        named = OSError(f"cannot write {stage.description}: {error.strerror}")
        named.errno = error.errno
        raise named from error


def _taken(target: object) -> FileExistsError:
    return FileExistsError(f"{target} exists, and is never overwritten: choose another path, or remove it")


class _LocalStage(Stage):
    """A folder beside the target, which is renamed to it."""

    is_shared = True

    def __init__(self, target: str | os.PathLike[str], token: str) -> None:
        stores.refuse_collapsed_url(target)
        self._target = Path(target).expanduser().resolve()
        self._new_parents = [parent for parent in self._target.parents if not parent.exists()]
        self.folder = self._target.parent / f"{self._target.name}.partial-{token}"
        self.description = str(self._target)

    def begin(self) -> None:
        is_empty_folder = self._target.is_dir() and not any(self._target.iterdir())
        if self._target.exists() and not is_empty_folder:
            raise _taken(self._target)
        if os.path.ismount(self._target):
            raise ValueError(f"{self._target} is a mount point, which cannot be replaced: name a new folder inside it")
        self.folder.mkdir(parents=True)

    def flush(self) -> None:
        pass

    def commit(self) -> None:
        for path in (self.folder, *self.folder.rglob("*")):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        self.folder.rename(self._target)  # Fails if another writer got there first.

    def clean_up(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        for parent in self._new_parents:
            with suppress(OSError):  # It holds the checkpoint, or someone else's files.
                parent.rmdir()


class _StoreStage(Stage):
    """A temporary folder that is uploaded after each shard. A store cannot rename, so uploading the config commits."""

    is_shared = False

    def __init__(self, url: str | os.PathLike[str], token: str, config: str) -> None:
        self._config = config
        self._store = stores.StoreFolder(url)
        self._claim = f"{UNFINISHED}{token}"
        self._sizes: dict[str, int] = {}  # Of the objects that are uploaded.
        self._to_remove: list[str] = []
        self.folder = Path(tempfile.gettempdir()) / f"jax-moe-{token}"
        self.description = f"{self._store.url} by way of {self.folder.parent}"

    def begin(self) -> None:
        if self._store.objects():
            raise _taken(self._store.url)

        self.folder.mkdir(mode=0o700)
        (self.folder / self._claim).write_text("This checkpoint is being written, or its writer was killed.\n")
        self.flush()

        # Of two writers that begin together, at least one sees the other's claim.
        if self._store.objects().keys() - {self._claim}:
            raise _taken(self._store.url)

    def flush(self) -> None:
        for path in sorted(self.folder.rglob("*")):
            name = path.relative_to(self.folder).as_posix()
            if path.is_file() and name != self._config:
                self._store.upload(path, name)
                self._sizes[name] = path.stat().st_size
                self._to_remove.append(name)
                path.unlink()

    def commit(self) -> None:
        self.flush()

        objects = self._store.objects()
        for name, size in self._sizes.items():
            if name not in objects or objects[name].size != size:
                raise OSError(f"cannot write {self._store.url}: {name} was changed or removed after its upload")

        # An upload can succeed and still report a failure, so from here on the weights must stay.
        self._to_remove = []
        self._store.upload(self.folder / self._config, self._config)
        self._to_remove = [self._claim]

    def clean_up(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        try:
            for name in reversed(self._to_remove):  # The claim goes last.
                self._store.remove(name)
        except OSError as error:
            logger.warning("Objects are left over: %s", error)
