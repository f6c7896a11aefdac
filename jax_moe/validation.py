"""Checks of the numbers that users pass, and integer arithmetic."""

import numbers
from typing import Any, TypeGuard


def is_integer(value: Any) -> TypeGuard[int]:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def check_integer(name: str, value: Any, least: int, most: int = 2**31 - 1) -> None:
    if not is_integer(value) or not least <= value <= most:
        raise ValueError(f"{name} must be an integer from {least} to {most}, not {value!r:.80}")


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
