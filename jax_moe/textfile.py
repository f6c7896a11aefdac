"""Reading text and JSON as people and their editors save them."""

import codecs
import json
from pathlib import Path
from typing import Any

JsonValue = Any  # Whoever reads one checks its type.
JsonObject = dict[str, JsonValue]

LFS_POINTER = b"version https://git-lfs"


def encoding_of(head: bytes) -> str:
    """UTF-8, unless a byte-order mark says UTF-16, as in files that PowerShell writes."""
    return "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise ValueError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")


def read_text(path: Path, limit: int) -> str:
    if path.stat().st_size > limit:
        raise ValueError(f"{path} is larger than the limit of {limit >> 20} MiB")
    refuse_lfs_pointer(path)

    data = path.read_bytes()
    try:
        return data.decode(encoding_of(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from None


def parse_object(text: str, where: object) -> JsonObject:
    """`where` names the text's file, or its line, in an error."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(f"{where}: the JSON is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{where}: not valid JSON: {error}") from None

    if not isinstance(value, dict):
        raise ValueError(f"{where}: expected a JSON object, not {type(value).__name__}")
    return value
