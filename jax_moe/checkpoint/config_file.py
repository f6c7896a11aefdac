"""A checkpoint's JSON settings, read with their types checked."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, TypeVar, cast

from jax_moe.textfile import JsonObject, parse_object, read_text

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
MAX_BYTES = 16 << 20
MAX_LAYERS = 1024
_MAX_COUNT = 2**31 - 1

T = TypeVar("T")


@dataclass(frozen=True)
class ConfigFile:
    """A JSON object from a file.

    Each getter takes all the spellings of one setting, and treats null as absent. Without a default, it is required.
    """

    path: Path
    values: JsonObject

    @classmethod
    def read(cls, path: Path) -> ConfigFile:
        text = read_text(path, MAX_BYTES)
        return cls(path, parse_object(text, path))

    def refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"{self.path}: {reason}")

    def has(self, name: str) -> bool:
        return self.values.get(name) is not None

    def get(self, *names: str, kind: type[T], default: T | None = None) -> T:
        for name in names:
            if self.has(name):
                value = self.values[name]
                # Compared exactly, since `isinstance` takes True for an integer. JSON may write 7.0 as 7.
                if type(value) is not kind and not (kind is float and type(value) is int):
                    self.refuse(f"{name} cannot be {value!r:.80}")
                return cast(T, value)

        if default is None:
            self.refuse(f"{' or '.join(names)} is missing")
        return default

    def count(self, *names: str, default: int | None = None, most: int = _MAX_COUNT) -> int:
        value = self.get(*names, kind=int, default=default)
        if not 0 < value <= most:
            self.refuse(f"{names[0]} must be from 1 to {most}, not {value}")
        return value

    def number(self, name: str, default: float | None = None, above: float = 0) -> float:
        value = self.get(name, kind=float, default=default)
        if not above < value <= sys.float_info.max:
            self.refuse(f"{name} must be a number above {above}, not {value!r:.80}")
        return float(value)

    def check_version(self, newest: int) -> None:
        """Refuse a file of one of our own formats that a later release wrote."""
        if (version := self.count("version")) > newest:
            self.refuse(f"format version {version} is newer than this release reads ({newest}): upgrade jax-moe")

    def section(self, *names: str) -> ConfigFile:
        """Return the object under one of these names, or an empty one."""
        return ConfigFile(self.path, self.get(*names, kind=dict, default={}))

    def token_ids(self, name: str) -> set[int]:
        """Read a setting that is one token id, or a list of them."""
        if not self.has(name):
            return set()

        value = self.values[name]
        ids = value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in ids):
            self.refuse(f"{name} must be token ids, not {value!r:.80}")
        return set(ids)
