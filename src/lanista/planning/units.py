"""Sizes, rates and times as people write them."""

import math
import numbers
import re
from typing import Any

from lanista.errors import UsageError

_BYTES = {"": 1.0, "b": 1.0}
_BYTES |= {f"{prefix}b": 1e3**power for power, prefix in enumerate("kmgt", 1)}
_BYTES |= {f"{prefix}ib": 1024.0**power for power, prefix in enumerate("kmgt", 1)}
_BITS = {f"{prefix}bit": 1e3**power / 8 for power, prefix in enumerate("kmgt", 1)}
_RATES = {"": 1.0} | {f"{unit}/s": size for unit, size in (_BYTES | _BITS).items() if unit}
_MILLISECONDS = {"": 1.0, "s": 1e3, "ms": 1.0, "us": 1e-3}


def amount(name: str, value: Any, positive: bool = False) -> float:
    """`value` as a finite float that is not negative, or a UsageError that names it."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and 0 <= value < 1e300) or (positive and not value):
        raise UsageError(f"{name} must be a finite number {'above 0' if positive else 'of 0 or more'}, not {value!r}.")
    return float(value)


def size(name: str, value: Any) -> float:
    """In bytes."""
    return amount(name, _converted(name, value, _BYTES, "16e9, 16GB or 16GiB"), positive=True)


def rate(name: str, value: Any) -> float:
    """In bytes a second."""
    return amount(name, _converted(name, value, _RATES, "1e10, 10GB/s or 100Gbit/s"), positive=True)


def milliseconds(name: str, value: Any) -> float:
    return amount(name, _converted(name, value, _MILLISECONDS, "0.05, 0.05ms or 50us"))


def _converted(name: str, value: Any, units: dict[str, float], examples: str) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"((?:\d++\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*([A-Za-z/]*)", value.strip())
    # "Gb" is a gigabit to some and a gigabyte to others.
    if not match or match[2].lower() not in units or re.match(r"[KMGT]b(?!it)", match[2]):
        raise UsageError(f"{name} must be written like {examples}, not {value!r}.")
    return float(match[1]) * units[match[2].lower()]


def in_bytes(count: float) -> str:
    power = min(4, int(math.log10(max(count, 1.0) * 1.0005) // 3))
    return f"{count / 1e3**power:.3g} {' kMGT'[power].strip()}B"
