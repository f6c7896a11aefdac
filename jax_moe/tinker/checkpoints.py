"""The server's checkpoints. Each is a folder that the server names, and a record in it says what clients call it.

TIME-KIND-TOKEN/tinker.json       the record, with the format's version
TIME-weights-TOKEN/weights/       an Orbax checkpoint of the adapter and of Adam's moments
TIME-sampler_weights-TOKEN/       an adapter in PEFT's format
latest                            a link to the last sampler weights that were saved
"""

import fcntl
import logging
import re
import secrets
import shutil
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from jax_moe.checkpoint.config_file import ConfigFile
from jax_moe.checkpoint.storage.staging import staged
from jax_moe.distributed.ranks import ranks_of
from jax_moe.textfile import JsonObject
from jax_moe.tinker.sizes import AdapterShape

logger = logging.getLogger(__name__)

VERSION = 1
_RECORD = "tinker.json"
_LATEST = "latest"
_FOLDER = re.compile(r"\d{8}-\d{6}-(sampler_)?weights-[0-9a-f]{8}")
_NAME = re.compile(r"\w[\w.-]{0,199}")  # The SDK puts it into URLs unescaped.

Kind = Literal["weights", "sampler_weights"]


class NotFoundError(ValueError):
    """The client has named something that the server does not have."""


class RunInfo(msgspec.Struct, frozen=True):
    """The facts of a training run that never change."""

    id: str
    base_model: str  # The name that clients know it by.
    base_digest: str  # It tells the base's weights from others of the same name.
    shape: AdapterShape
    user_metadata: JsonObject | None = None


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of `tinker.json`."""

    version: int = VERSION
    run: RunInfo
    kind: Kind
    name: str
    steps: int  # How many the optimizer has taken.
    time: datetime
    expires_at: datetime | None = None
    user_metadata: dict[str, str] | None = None

    @property
    def path(self) -> str:
        return f"tinker://{self.run.id}/{self.kind}/{self.name}"


class Checkpoint(NamedTuple):
    record: Record
    folder: Path


class Checkpoints:
    """The folder of all checkpoints. Any thread may look one up, but only one thread may write."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser().resolve()
        if self.folder.is_file():
            raise ValueError(f"--checkpoint-dir must be a folder, but {self.folder} is a file")
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = (self.folder / ".lock").open("w")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise OSError(f"another server is using {self.folder}: choose another --checkpoint-dir") from None

        self._by_path: dict[str, Checkpoint] = {}
        found = []
        for each in self.folder.iterdir():
            name, is_partial, _ = each.name.partition(".partial-")
            if _FOLDER.fullmatch(name) and is_partial:  # Its writer was killed.
                shutil.rmtree(each)
            elif _FOLDER.fullmatch(name):
                found.append(Checkpoint(_read_record(each / _RECORD), each))
        for checkpoint in sorted(found, key=lambda each: each.record.time):
            self._add(checkpoint)
        self._link_latest()

    def close(self) -> None:
        self._lock.close()

    def find(self, path: str) -> Checkpoint:
        if (checkpoint := self._by_path.get(path)) and checkpoint.folder.exists():
            return checkpoint
        raise NotFoundError(
            f"there is no checkpoint {path!r:.300}: it has expired, was deleted or moved, or was never saved"
        )

    def of_run(self, run_id: str) -> list[Record]:
        return [record for record, _ in self._present() if record.run.id == run_id]

    def _present(self) -> list[Checkpoint]:
        """Return the checkpoints whose folders the user has not moved or deleted, the oldest first."""
        present = [each for each in list(self._by_path.values()) if each.folder.exists()]
        return sorted(present, key=lambda each: each.record.time)

    def save(self, record: Record, write: Callable[[Path], None], overwrite: bool = False) -> Checkpoint:
        """Call `write` with a new folder. The checkpoint appears whole or not at all."""
        if not _NAME.fullmatch(record.name):
            raise ValueError(f"a name has up to 200 letters, digits, dots, dashes and underscores: {record.name!r:.80}")
        if not self.folder.is_dir():
            raise ValueError(f"the server's folder {self.folder} was moved or deleted: put it back, and save again")
        self._remove_expired()
        if not overwrite and any(each.record.path == record.path for each in self._present()):
            raise ValueError(f"{record.path} exists already: choose another name")

        folder = self.folder / f"{record.time:%Y%m%d-%H%M%S}-{record.kind}-{secrets.token_hex(4)}"
        with staged(folder, ranks_of(None)) as stage:
            write(stage.folder)
            (stage.folder / _RECORD).write_bytes(msgspec.json.format(msgspec.json.encode(record)) + b"\n")
        checkpoint = Checkpoint(record, folder)
        self._add(checkpoint)
        self._link_latest()
        logger.info("Saved %s in %s", record.path, folder)
        return checkpoint

    def _remove_expired(self) -> None:
        now = datetime.now(UTC)
        for record, _ in self._present():
            if record.expires_at and record.expires_at < now:
                logger.info("Deleting %s, whose ttl_seconds have passed", record.path)
                self.remove(record.path)

    def remove(self, path: str) -> None:
        _delete(self.find(path).folder)
        del self._by_path[path]
        self._link_latest()

    def _link_latest(self) -> None:
        link = self.folder / _LATEST
        link.unlink(missing_ok=True)
        if folders := [each.folder for each in self._present() if each.record.kind == "sampler_weights"]:
            link.symlink_to(folders[-1].name)

    def _add(self, checkpoint: Checkpoint) -> None:
        overwritten = self._by_path.get(checkpoint.record.path)
        self._by_path[checkpoint.record.path] = checkpoint
        if overwritten:
            _delete(overwritten.folder)


def _delete(folder: Path) -> None:
    """Rename the folder and then delete it, so that a kill leaves no half of a checkpoint."""
    if folder.exists():
        shutil.rmtree(folder.rename(folder.with_name(f"{folder.name}.partial-deleted")))


def _read_record(path: Path) -> Record:
    file = ConfigFile.read(path)
    file.check_version(VERSION)
    try:
        return msgspec.convert(file.values, Record)
    except msgspec.ValidationError as error:
        file.refuse(str(error))
