"""The `--output` file: results are appended as they finish, and put in input order at the end."""

import dataclasses
import fcntl
import functools
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from jax_moe.cli.inputs import Input
from jax_moe.outputs import CompletionOutput
from jax_moe.textfile import JsonObject, JsonValue, parse_object
from jax_moe.validation import is_integer

logger = logging.getLogger(__name__)

VERSION = 1
_LINE_START = b'{"version": '
_RESULT_FIELDS = ("id", "text", "token_ids", "finish_reason")
_MESSAGE_FIELDS = ("content", "reasoning", "tool_calls")


class Result(NamedTuple):
    id: str | int | None
    text: str
    token_ids: list[int]
    finish_reason: str | None
    message: JsonObject  # The `_MESSAGE_FIELDS` of a reply to a conversation. Older files lack them.

    @classmethod
    def of(cls, given: Input, output: CompletionOutput) -> "Result":
        message: JsonObject = {}
        if "messages" in given.fields:
            calls = [dataclasses.asdict(call) for call in output.tool_calls]
            message = {"content": output.content, "reasoning": output.reasoning, "tool_calls": calls}
        return cls(given.fields.get("id"), output.text, output.token_ids, output.finish_reason, message)

    @classmethod
    def from_json(cls, record: JsonObject) -> "Result":
        message = {name: record[name] for name in _MESSAGE_FIELDS if name in record}
        return cls(**{name: record[name] for name in _RESULT_FIELDS}, message=message)

    def to_json(self) -> JsonObject:
        return {name: getattr(self, name) for name in _RESULT_FIELDS} | self.message


class ResultFile:
    """Never drops a result: it refuses a file that holds any, unless told to resume and they match this run."""

    def __init__(self, path: Path, inputs: Sequence[Input], resume: bool, settings: Callable[[], JsonObject]) -> None:
        """`settings` gives the flags that results depend on. It reads weights, so it is called as late as can be."""
        if path.exists() and not path.is_file():
            raise ValueError(f"--output {path} is not a regular file; --json writes to standard output")

        self.saved: dict[int, Result] = {}  # By earlier runs, under the index of its input.
        self._path = path
        self._inputs = inputs
        self._settings = functools.cache(settings)
        self._lines: dict[int, bytes] = {}  # In the order of the file.
        self._file = path.open("a+b")
        try:
            self._lock()
            if self._file.tell() > 0 and not resume:
                raise ValueError(f"{path} exists: pass --resume to go on with it, or remove it")
            self._read_saved()
        except BaseException:
            self.close()
            raise

    def append(self, index: int, result: Result) -> None:
        origin = {"version": VERSION, "index": index, "input_digest": self._inputs[index].digest}
        record = origin | result.to_json() | {"settings": self._settings()}
        self._lines[index] = json.dumps(record).encode() + b"\n"

        with self._failing_to("write"):
            self._file.write(self._lines[index])
            self._file.flush()

    def sort(self) -> None:
        """A sorted copy replaces the file, so that a kill leaves one or the other."""
        indices = sorted(self._lines)
        if indices == list(self._lines):
            return

        target = self._path.resolve()
        with self._failing_to("sort the complete results in"):
            descriptor, name = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
            try:
                with os.fdopen(descriptor, "wb") as copy:
                    copy.writelines(self._lines[index] for index in indices)
                    copy.flush()
                    os.fsync(descriptor)
                shutil.copymode(target, name)
                Path(name).replace(target)
            finally:
                Path(name).unlink(missing_ok=True)

    def close(self) -> None:
        with self._failing_to("write"):  # Closing tries a failed write again.
            self._file.close()

    @contextmanager
    def _failing_to(self, action: str) -> Iterator[None]:
        """A failed write names no file."""
        try:
            yield
        except OSError as error:
            raise OSError(f"cannot {action} {self._path}: {error.strerror}; --resume goes on from here") from error

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another run is writing {self._path}") from None

    def _read_saved(self) -> None:
        unchecked = 0
        self._file.seek(0)
        for number, line in enumerate(self._file, start=1):
            where = f"{self._path}, line {number}"
            text = line.decode("utf-8-sig", "replace").strip()
            if text:
                try:
                    record = parse_object(text, where)
                except ValueError:
                    if not _is_cut_short(line):
                        raise
                    self._file.truncate(self._file.tell() - len(line))
                    break

                index = self._checked_index(record, where)
                unchecked += "settings" not in record
                self.saved[index] = Result.from_json(record)
                self._lines[index] = text.encode() + b"\n"

            if not line.endswith(b"\n"):
                self._file.write(b"\n")

        if unchecked:
            logger.warning("%s has %d older results, whose model and flags cannot be checked", self._path, unchecked)

    def _checked_index(self, record: JsonObject, where: str) -> int:
        version = record.get("version")
        if is_integer(version) and version > VERSION:
            raise ValueError(f"{where}: format version {version} is newer than this release reads ({VERSION})")

        index = record.get("index")
        if version != VERSION or not is_integer(index) or not record.keys() >= set(_RESULT_FIELDS):
            raise ValueError(f"{where}: not a result of jax-moe generate")
        if "settings" in record:
            self._check_settings(record["settings"], where)
        if not 0 <= index < len(self._inputs) or record.get("input_digest") != self._inputs[index].digest:
            raise ValueError(f"{where}: this result is for another input; resume with the same one")
        return index

    def _check_settings(self, saved: JsonValue, where: str) -> None:
        if not isinstance(saved, dict):
            raise ValueError(f"{where}: not a result of jax-moe generate")

        differences = [
            f"--{name.replace('_', '-')} was {saved.get(name)} and is now {value}"
            for name, value in self._settings().items()
            if saved.get(name) != value
        ]
        if differences:
            raise ValueError(f"{where}: {'; '.join(differences)}: resume with the same, or choose another --output")


def _is_cut_short(line: bytes) -> bool:
    """Whether it is the beginning of a line of ours, as a kill leaves it."""
    return not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)])
