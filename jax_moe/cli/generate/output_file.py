"""The `--output` file: results are appended as they finish, and put in input order at the end."""

import fcntl
import functools
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from jax_moe.cli.generate.inputs import Input
from jax_moe.cli.generate.result import Result, from_version_1, is_result
from jax_moe.text.tokenizer import Tokenizer
from jax_moe.textfile import JsonObject, Line, json_lines, parse_object
from jax_moe.tools.lossy import LOSSY_OPTIONS
from jax_moe.validation import flag_of, is_integer

logger = logging.getLogger(__name__)

VERSION = 2
_LINE_START = '{"version": '
_LONGEST_JSON_WORD = len(r"\u0000")  # If a cut falls inside such a word, the parser names the word's start.


class ResultFile:
    """A file that never loses a result. One that holds any is refused, unless this run resumes it and matches it."""

    def __init__(
        self,
        path: Path,
        inputs: Sequence[Input],
        resume: bool,
        settings: Callable[[], JsonObject],
        tokenizer: Tokenizer,
    ) -> None:
        """`settings` gives the flags that results depend on. It reads weights, so it is called as late as can be."""
        if path.exists() and not path.is_file():
            raise ValueError(f"--output {path} is not a regular file; --json writes to standard output")

        self.saved: dict[int, Result] = {}  # By earlier runs, under the index of its input.
        self._path = path
        self._inputs = inputs
        self._settings = functools.cache(settings)
        self._tokenizer = tokenizer
        self._lines: dict[int, bytes] = {}  # In the order of the file.
        self._open_files = ExitStack()  # A file that was replaced stays locked, since another run may have opened it.
        try:
            self._file = self._open_locked(path)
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
        indices = sorted(self._lines)
        if indices != list(self._lines):
            with self._failing_to("sort the complete results in"):
                self._replace_with(self._lines[index] for index in indices)

    def close(self) -> None:
        with self._failing_to("write"):  # Closing tries a failed write again.
            self._open_files.close()

    def _replace_with(self, lines: Iterable[bytes]) -> None:
        """Put a finished copy in the file's place, so that a kill leaves one or the other."""
        target = self._path.resolve()
        descriptor, name = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
        try:
            with os.fdopen(descriptor, "wb") as copy:
                copy.writelines(lines)
                copy.flush()
                os.fsync(descriptor)
            shutil.copymode(target, name)
            self._file = self._open_locked(Path(name))
            Path(name).replace(target)
        finally:
            Path(name).unlink(missing_ok=True)

    @contextmanager
    def _failing_to(self, action: str) -> Iterator[None]:
        """Add the file's name to an `OSError`, since a failed write names no file."""
        try:
            yield
        except OSError as error:
            raise OSError(f"cannot {action} {self._path}: {error.strerror}; --resume goes on from here") from error

    def _open_locked(self, path: Path) -> BinaryIO:
        file = self._open_files.enter_context(path.open("ab"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another run is writing {self._path}") from None
        return file

    def _read_saved(self) -> None:
        """Keep every finished result, and only then leave the file as this release would have written them."""
        unchecked = 0
        for line in json_lines(self._path):
            if _is_cut_short(line):
                continue
            record = parse_object(line.text, line.name)
            index = self._checked_index(record, line.name)
            if record["finish_reason"] == "error":
                continue

            text = line.text
            if record["version"] == 1:
                record = from_version_1(record, self._inputs[index], self._tokenizer)
                text = json.dumps(record)

            encoded = text.encode() + b"\n"
            if self._lines.setdefault(index, encoded) != encoded:
                raise ValueError(f"{line.name}: an earlier line has another result for the same input; remove one")
            self.saved[index] = Result.from_json(record)
            unchecked += "settings" not in record

        if self._path.read_bytes() != b"".join(self._lines.values()):
            with self._failing_to("rewrite"):
                self._replace_with(self._lines.values())
        if unchecked:
            logger.warning("%s has %d older results, whose model and flags cannot be checked", self._path, unchecked)

    def _checked_index(self, record: JsonObject, where: str) -> int:
        version = record.get("version")
        if is_integer(version) and version > VERSION:
            raise ValueError(f"{where}: format version {version} is newer than this release reads ({VERSION})")

        index = record.get("index")
        if version not in (1, VERSION) or not is_integer(index) or not is_result(record):
            raise ValueError(f"{where}: not a result of jax-moe generate")
        self._check_settings(record, where)
        if not 0 <= index < len(self._inputs) or record.get("input_digest") != self._inputs[index].digest:
            raise ValueError(f"{where}: this result is for another input; resume with the same one")
        return index

    def _check_settings(self, record: JsonObject, where: str) -> None:
        saved = record.get("settings", {})
        if not isinstance(saved, dict):
            raise ValueError(f"{where}: not a result of jax-moe generate")

        # A lossy option is stored only when it is on. The oldest lines have no settings, and are all exact.
        exact = dict.fromkeys(LOSSY_OPTIONS, "auto")
        before, now = exact | saved, exact | self._settings()
        differences = [
            f"{flag_of(name)} was {before.get(name)} and is now {now[name]}"
            for name in (now if "settings" in record else exact)
            if before.get(name) != now[name]
        ]
        if differences:
            raise ValueError(f"{where}: {'; '.join(differences)}: resume with the same, or choose another --output")


def _is_cut_short(line: Line) -> bool:
    """Tell whether this is the beginning of one line of ours and no more, as a kill or a full disk leaves it."""
    text = line.text
    if line.is_ended or not _LINE_START.startswith(text[: len(_LINE_START)]) or text.count(_LINE_START) > 1:
        return False
    try:
        json.JSONDecoder().raw_decode(text)
    except json.JSONDecodeError as error:
        return error.msg.startswith("Unterminated string") or len(text) - error.pos <= _LONGEST_JSON_WORD
    except RecursionError:
        pass
    return False
