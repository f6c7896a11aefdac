"""The `--output` file: results are appended as they finish, and put in input order at the end."""

import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jax_moe.cli.inputs import Input
from jax_moe.textfile import parse_object
from jax_moe.validation import is_integer

VERSION = 1
_LINE_START = b'{"version": '
_BOOKKEEPING = ("version", "index", "input_digest")


class ResultFile:
    """Never drops a result: it refuses a file that holds any, unless told to resume and they match the input."""

    def __init__(self, path: Path, inputs: Sequence[Input], resume: bool) -> None:
        if path.exists() and not path.is_file():
            raise ValueError(f"--output {path} is not a regular file; --json writes to standard output")
        self._path, self._inputs = path, inputs
        self._lines: dict[int, bytes] = {}
        self._file = path.open("a+b")
        try:
            self._claim(resume)
        except BaseException:
            self._file.close()
            raise

    def _claim(self, resume: bool) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another run is writing {self._path}") from None
        if self._file.tell() and not resume:
            raise ValueError(f"{self._path} exists: pass --resume to go on with it, or remove it")
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            if text := line.decode("utf-8-sig", "replace").strip():
                where = f"{self._path}, line {number}"
                try:
                    record = parse_object(text, where)
                except ValueError:
                    if line.endswith(b"\n") or not _LINE_START.startswith(line[: len(_LINE_START)]):
                        raise
                    self._file.truncate(self._file.tell() - len(line))  # The kill cut this line short.
                    return
                self._lines[self._index_of(record, where)] = text.encode() + b"\n"
            if not line.endswith(b"\n"):
                self._file.write(b"\n")

    def _index_of(self, record: dict[str, Any], where: str) -> int:
        version, index = record.get("version"), record.get("index")
        if is_integer(version) and version > VERSION:
            raise ValueError(f"{where}: format version {version} is newer than this release reads ({VERSION})")
        if version != VERSION or not is_integer(index) or "text" not in record:
            raise ValueError(f"{where}: not a result of jax-moe generate")
        if not 0 <= index < len(self._inputs) or record.get("input_digest") != self._inputs[index].digest:
            raise ValueError(f"{where}: this result is for another input; resume with the same one")
        return index

    def saved(self) -> dict[int, dict[str, Any]]:
        records = {index: json.loads(line) for index, line in self._lines.items()}
        return {index: {k: v for k, v in record.items() if k not in _BOOKKEEPING} for index, record in records.items()}

    def append(self, index: int, result: dict[str, Any]) -> None:
        record = {"version": VERSION, "index": index, "input_digest": self._inputs[index].digest, **result}
        self._lines[index] = json.dumps(record).encode() + b"\n"
        self._file.write(self._lines[index])
        self._file.flush()

    def sort(self) -> None:
        if list(self._lines) == sorted(self._lines):
            return
        target = self._path.resolve()
        with tempfile.NamedTemporaryFile(dir=target.parent, prefix=f".{target.name}.", delete=False) as file:
            file.writelines(self._lines[index] for index in sorted(self._lines))
            file.flush()
            os.fsync(file.fileno())
        shutil.copymode(target, file.name)
        Path(file.name).replace(target)

    def close(self) -> None:
        self._file.close()
