"""Elementary functions of vectors, each within a few units in the last place of float32."""

import math

from lanista.fusion.compiled.kernel import inline
from lanista.fusion.compiled.vectors import (
    Vector,
    at_least,
    at_most,
    bits_of,
    from_bits,
    magnitude,
    to_floats,
    where,
)

LOG_2 = math.log(2)
_LOG_2_HEAD = 0.693359375  # short enough that its product with an exponent is exact
_LOG_2_TAIL = LOG_2 - _LOG_2_HEAD
_QUARTER_HEAD, _QUARTER_MIDDLE = 201 / 2**7, 2029 / 2**22  # likewise, of a quarter turn
_QUARTER_TAIL = math.pi / 2 - _QUARTER_HEAD - _QUARTER_MIDDLE
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_ROOT_HALF_BITS = 0x3F3504F3


@inline
def _exp_parts(x: Vector) -> tuple[Vector, Vector]:
    """`half` and `rest` such that exp(x) = 2 * half * (1 + rest). Halved, so that 2**128 need not exist."""
    x = at_most(at_least(x, -87.5), 89.0)
    shifted = x * (1 / LOG_2) + _ROUNDER
    exponent = shifted - _ROUNDER
    r = x - exponent * _LOG_2_HEAD - exponent * _LOG_2_TAIL
    rest = r + r * r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040))))))
    return from_bits((bits_of(shifted) + 126) << 23), rest


@inline
def exp(x: Vector) -> Vector:
    half, rest = _exp_parts(x)
    return half * (2.0 + 2.0 * rest)


@inline
def expm1(x: Vector) -> Vector:
    half, rest = _exp_parts(x)
    return 2.0 * (half * rest + (half - 0.5))


@inline
def log(x: Vector) -> Vector:
    tiny = x < 1e-30
    bits = bits_of(where(tiny, x * 2.0**64, x)) - _ROOT_HALF_BITS
    exponent = to_floats(bits >> 23) - where(tiny, 64.0, 0.0)
    mantissa = from_bits((bits & 0x7FFFFF) + _ROOT_HALF_BITS)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    z = s * s
    result = exponent * LOG_2 + s * (2.0 + z * (2 / 3 + z * (2 / 5 + z * (2 / 7 + z * (2 / 9)))))
    special = where(x == 0.0, -math.inf, where(x > 0.0, x, math.nan))
    return where((x > 0.0) & (x < math.inf), result, special)


@inline
def log1p(x: Vector) -> Vector:
    rounded = 1.0 + x
    lost = (x - (rounded - 1.0)) / rounded
    return log(rounded) + where(magnitude(x) < 1.0, lost, 0.0)


@inline
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp(0.0 - x))


@inline
def tanh(x: Vector) -> Vector:
    grown = expm1(2.0 * at_most(x, 20.0))
    return grown / (grown + 2.0)


@inline
def softplus(x: Vector) -> Vector:
    return at_least(x, 0.0) + log1p(exp(0.0 - magnitude(x)))


@inline
def sin_and_cos(x: Vector) -> tuple[Vector, Vector]:
    """Within 1e-6 up to a million. Past four million, where float32 has no phase left, they are merely bounded."""
    shifted = x * (2 / math.pi) + _ROUNDER
    quarters, bits = shifted - _ROUNDER, bits_of(shifted)
    r = at_most(
        at_least(x - quarters * _QUARTER_HEAD - quarters * _QUARTER_MIDDLE - quarters * _QUARTER_TAIL, -1.0), 1.0
    )
    z = r * r
    sine = r + r * z * (-1 / 6 + z * (1 / 120 + z * (-1 / 5040 + z * (1 / 362880))))
    cosine = 1.0 + z * (-1 / 2 + z * (1 / 24 + z * (-1 / 720 + z * (1 / 40320 + z * (-1 / 3628800)))))
    is_odd, sign = (bits & 1) == 1, where((bits & 2) == 2, -1.0, 1.0)
    return sign * where(is_odd, cosine, sine), sign * where(is_odd, 0.0 - sine, cosine)


@inline
def normal(x: Vector) -> tuple[Vector, Vector]:
    """The standard normal's distribution and density, the first within 1e-7 (Abramowitz, Stegun 26.2.17)."""
    density = exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    t = 1.0 / (1.0 + 0.2316419 * magnitude(x))
    series = 0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429)))
    tail = density * t * series
    return where(x > 0.0, 1.0 - tail, tail), density
