"""A check returns what it found, or raises an error that says what to do. This turns either into a finding."""

from collections.abc import Callable
from typing import Literal, NamedTuple

INSTALL = 'in the checkout, run: make gpu (or pip install ".[cuda]")'
NOT_NEEDED = "not needed on a CPU"

_LONGEST_MESSAGE = 600


class Finding(NamedTuple):
    name: str
    verdict: Literal["ok", "warning", "FAILED"]
    text: str


class CheckWarning(Exception):
    """The checked part works, but not as well as it could, or not as it was tested."""


def finding(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, "ok", check())
    except CheckWarning as warning:
        return Finding(name, "warning", str(warning))
    except Exception as error:  # A broken install can raise anything.
        return Finding(name, "FAILED", _with_advice(error))


def _with_advice(error: Exception) -> str:
    text = " ".join(str(error).split())[-_LONGEST_MESSAGE:]
    has_advice = isinstance(error, ValueError | OSError | RuntimeError) or "install" in text
    return text if has_advice else f"{type(error).__name__}: {text}; {INSTALL}"
