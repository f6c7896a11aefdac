"""Checks of the values that users pass, and integer arithmetic."""

import math
import numbers
import sys
from typing import TYPE_CHECKING, NamedTuple, TypeGuard, TypeVar

if TYPE_CHECKING:
    import jax

Integers = TypeVar("Integers", int, "jax.Array")


class Lacking(NamedTuple):
    """An option of another engine, for which we have no feature."""

    neutral: object  # The value that asks for nothing.
    advice: str

    def check(self, name: str, value: object) -> None:
        """Refuse a value that asks for the feature. None counts as left out."""
        if value is not None and value != self.neutral:
            raise ValueError(f"{name} must be {self.neutral!r}, not {value!r:.80}: {self.advice}")


def flag_of(name: str) -> str:
    """Return an option's name as it is spelt on the command line."""
    return "--" + name.replace("_", "-")


def is_integer(value: object) -> TypeGuard[int]:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def check_integer(name: str, value: object, least: int, most: int = 2**31 - 1) -> None:
    if not is_integer(value) or not least <= value <= most:
        raise ValueError(f"{name} must be an integer from {least} to {most}, not {value!r:.80}")


def check_number(name: str, value: object, least: float, most: float) -> None:
    if not is_number(value) or not least <= value <= most:
        lower = "above 0" if least == math.ulp(0) else f"at least {least}"
        upper = "finite" if most == sys.float_info.max else f"at most {most}"
        raise ValueError(f"{name} must be a number, {lower} and {upper}, not {value!r:.80}")


def ceil_div(dividend: Integers, divisor: int) -> Integers:
    return -(-dividend // divisor)


def next_power_of_two(count: int) -> int:
    """Return the smallest power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()
