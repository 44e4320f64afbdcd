"""`exp` and `log` of a vector, to float32's precision. LLVM would call libm once for each lane."""

import math

from srforge.ops.cpu import simd
from srforge.ops.cpu.compiling import inline
from srforge.ops.cpu.simd import Vector, full

_LOG_2 = math.log(2)
_LOG_2_HEAD = 355 / 512  # So few bits that its product with an exponent is exact.
_EXP_SERIES = tuple(1 / math.factorial(n) for n in range(7, -1, -1))
_ATANH_SERIES = tuple(2 / n for n in range(13, 0, -2))


@inline
def _polynomial(coefficients: tuple[float, ...], x: Vector) -> Vector:
    result = full(coefficients[0])
    for k in range(1, len(coefficients)):
        result = result * x + coefficients[k]
    return result


@inline
def exp(x: Vector) -> Vector:
    """For `x ≤ 0`. It stops falling at 1e-38."""
    x = simd.maximum(x, -87)
    exponent = simd.rounded(x * (1 / _LOG_2))
    rest = x - exponent * _LOG_2_HEAD - exponent * (_LOG_2 - _LOG_2_HEAD)
    return _polynomial(_EXP_SERIES, rest) * simd.power_of_two(exponent)


@inline
def log1p(x: Vector) -> Vector:
    """For `x` from −0.5 to 1, as `2·atanh(x / (2 + x))`."""
    ratio = x / (x + 2)
    return ratio * _polynomial(_ATANH_SERIES, ratio * ratio)


@inline
def log(x: Vector) -> Vector:
    """For `x` from 1e-38 to 1e38."""
    exponent = simd.exponent(x * math.sqrt(2))
    return log1p(x * simd.power_of_two(0 - exponent) - 1) + exponent * _LOG_2
