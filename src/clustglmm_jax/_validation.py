"""Validation of plain arguments."""

import math
import time
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from typing import Any

MAX_BYTES = 4 * 2**30


def validate_integer(name: str, value: Any, min_value: int, max_value: int | None = None) -> int:
    """Return `value` as an int, or raise if it is no integer within the inclusive bounds."""
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_integer or value < min_value or (max_value is not None and value > max_value):
        bounds = (
            f"of at least {min_value}" if max_value is None else f"from {min_value} to {max_value}"
        )
        raise ValueError(f"{name} must be an integer {bounds}, not {value!r}.")
    return int(value)


def compute_deadline(max_seconds: Any) -> float:
    """Validate `max_seconds`, and return the `time.monotonic` value at which it expires."""
    if max_seconds is None:
        return math.inf
    if isinstance(max_seconds, bool) or not (
        isinstance(max_seconds, Real) and float(max_seconds) > 0
    ):
        raise ValueError(f"max_seconds must be a positive number or None, not {max_seconds!r}.")
    return time.monotonic() + float(max_seconds)


def validate_choice(name: str, value: Any, allowed: Collection[Any]) -> Any:
    """Return `value`, or raise if it is not in `allowed`."""
    if (isinstance(value, Iterable) and not isinstance(value, str)) or value not in allowed:
        raise ValueError(f"{name} must be one of {list(allowed)}, not {value!r}.")
    return value


def validate_choices(name: str, values: Any, allowed: Collection[Any]) -> tuple[Any, ...]:
    """Validate one value or a list of them, and return the distinct ones in order."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        values = [values]
    return tuple(dict.fromkeys(validate_choice(name, value, allowed) for value in values))


def check_memory(size_bytes: float, description: str, hint: str) -> None:
    """Raise if `size_bytes` exceeds `MAX_BYTES`, before the result is computed."""
    if size_bytes > MAX_BYTES:
        raise ValueError(
            f"{description} would need {size_bytes / 2**30:.1f} GiB, and the limit is "
            f"{MAX_BYTES >> 30}. {hint}"
        )
