"""Reading text and JSON as people and their editors save them."""

import codecs
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

JsonValue = Any  # Whoever reads one checks its type.
JsonObject = dict[str, JsonValue]

_LFS_POINTER = b"version https://git-lfs"
_MAX_LINE = 64 << 20


class Line(NamedTuple):
    name: str  # Its file and number, for error messages.
    text: str
    is_ended: bool  # Only a file's last line can lack its line end.


def _encoding_of(head: bytes) -> str:
    """Return UTF-8, unless a byte-order mark says UTF-16, as in files that PowerShell writes."""
    return "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")


def read_text(path: Path, limit: int) -> str:
    if path.stat().st_size > limit:
        raise ValueError(f"{path} is larger than the limit of {limit >> 20} MiB")
    refuse_lfs_pointer(path)

    data = path.read_bytes()
    try:
        return data.decode(_encoding_of(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from None


def json_lines(path: Path) -> Iterator[Line]:
    """Yield the lines of a JSON Lines file that are not blank, whichever line ends it has."""
    try:
        with path.open("rb") as raw:
            # Bytes that are not text become surrogates, so that the error can name their line.
            file = io.TextIOWrapper(raw, _encoding_of(raw.peek(2)), errors="surrogateescape")
            for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE + 1), ""), start=1):
                name = f"{path}, line {number}"
                if len(line) > _MAX_LINE:
                    raise ValueError(f"{name}: longer than the limit of {_MAX_LINE >> 20} MiB")
                try:
                    line.encode()
                except UnicodeEncodeError:
                    raise ValueError(f"{name}: not UTF-8 text") from None

                text = line.lstrip("\ufeff").strip()  # Joined files each bring a byte-order mark.
                if text in ("[", "{") and line.endswith("\n"):
                    raise ValueError(f"{name}: not valid JSON Lines: each record must be one JSON object on one line")
                if text:
                    yield Line(name, text, line.endswith("\n"))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: not text: {error}") from None


def parse_object(text: str, where: object) -> JsonObject:
    """Parse a JSON object. `where` names the text's file, or its line, in an error."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(f"{where}: the JSON is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{where}: not valid JSON: {error}") from None

    if not isinstance(value, dict):
        raise ValueError(f"{where}: expected a JSON object, not {type(value).__name__}")
    return value
