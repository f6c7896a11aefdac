"""A checkpoint's JSON settings, read with their types checked."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from jax_moe.textfile import parse_object, read_text

MAX_BYTES = 16 << 20
MAX_LAYERS = 1024
_REQUIRED: Any = object()


@dataclass(frozen=True)
class ConfigFile:
    """Each getter takes the spellings of one setting, and treats null as absent."""

    path: Path
    values: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> ConfigFile:
        return cls(path, parse_object(read_text(path, MAX_BYTES), path))

    def refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"{self.path}: {reason}")

    def get(self, *names: str, kind: type | tuple[type, ...], default: Any = _REQUIRED) -> Any:
        for name in names:
            if (value := self.values.get(name)) is not None:
                if not isinstance(value, kind) or isinstance(value, bool) != (kind is bool):
                    self.refuse(f"{name} cannot be {value!r:.80}")
                return value
        if default is _REQUIRED:
            self.refuse(f"{' or '.join(names)} is missing")
        return default

    def count(self, *names: str, default: Any = _REQUIRED, most: int = 2**31 - 1) -> Any:
        value = self.get(*names, kind=int, default=default)
        if value is not None and not 0 < value <= most:
            self.refuse(f"{names[0]} must be from 1 to {most}, not {value}")
        return value

    def number(self, *names: str, default: Any = _REQUIRED, above: float = 0) -> Any:
        value = self.get(*names, kind=(int, float), default=default)
        if value is not None and not above < value <= sys.float_info.max:
            self.refuse(f"{names[0]} must be a number above {above}, not {value!r:.80}")
        return None if value is None else float(value)

    def section(self, *names: str) -> ConfigFile:
        return ConfigFile(self.path, self.get(*names, kind=dict, default={}))

    def token_ids(self, name: str) -> set[int]:
        value = self.get(name, kind=(int, list), default=[])
        ids = value if isinstance(value, list) else [value]
        if not all(isinstance(token, int) for token in ids):
            self.refuse(f"{name} must be token ids, not {value!r:.80}")
        return set(ids)
