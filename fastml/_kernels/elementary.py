"""Vectorized elementary functions, accurate to a few units in the last place.

Numba's own versions are scalar calls. Each function reduces its argument to a short interval and
evaluates a polynomial there. NaN, infinity and subnormal numbers behave as in NumPy.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np
from llvmlite import ir

from .aliases import IRValue, NumbaType, Vector
from .compile import inline_helper
from .vector import Emitter, multiply_add, primitive, select_if_less

LARGEST_ANGLE = 1e7  # `sin` and `cos` lose accuracy above this magnitude


def _split_constant(digits: str, bit_count: int, term_count: int) -> list[float]:
    """Split the decimal constant `digits` into a sum of `term_count` floats.

    All but the last have `bit_count` significant bits, so their small multiples are exact.
    """
    remainder, terms = Fraction(digits), []
    for _ in range(term_count - 1):
        unit = Fraction(2) ** (math.frexp(remainder)[1] - bit_count)
        terms.append(float(round(remainder / unit) * unit))
        remainder -= Fraction(terms[-1])
    return [*terms, float(remainder)]


def _get_first_type(vector: NumbaType, *_: NumbaType) -> NumbaType:
    return vector


def _make_polynomial(
    float64_coef: Sequence[float], float32_coef: Sequence[float]
) -> Callable[[Vector], Vector]:
    """Return a polynomial primitive, given coefficients by increasing degree per dtype."""

    @primitive(_get_first_type)
    def evaluate_polynomial(emitter: Emitter, x: IRValue) -> IRValue:
        *lower_coef, result = (
            x.type([c] * x.type.count)
            for c in (float32_coef if _is_float32(emitter) else float64_coef)
        )
        for coefficient in reversed(lower_coef):
            result = emitter.call("fmuladd", result, x, coefficient)
        return result

    return evaluate_polynomial


def _make_constant(float64_value: float, float32_value: float) -> Callable[[Vector], Vector]:
    """Return a primitive that selects a constant by the dtype of its argument."""
    return _make_polynomial([float64_value], [float32_value])


def _is_float32(emitter: Emitter) -> bool:
    return emitter.result.dtype.bitwidth == 32


def _cast_to_bits(emitter: Emitter, x: IRValue) -> tuple[IRValue, IRValue]:
    """Return the bits of `x` as integers, and a vector of the fraction field's bit count."""
    value_type = ir.VectorType(ir.IntType(emitter.result.dtype.bitwidth), x.type.count)
    return emitter.builder.bitcast(x, value_type), value_type(
        [23 if _is_float32(emitter) else 52] * value_type.count
    )


@primitive(_get_first_type)
def _shift_into_exponent(emitter: Emitter, x: IRValue) -> IRValue:
    """Move the lowest bits of x into the exponent field."""
    return emitter.builder.bitcast(emitter.builder.shl(*_cast_to_bits(emitter, x)), x.type)


@primitive(_get_first_type)
def _get_exponent_field(emitter: Emitter, x: IRValue) -> IRValue:
    """Return the exponent field of a positive `x`, as a float."""
    magic_constant = x.type([2.0 ** (23 if _is_float32(emitter) else 52)] * x.type.count)
    field = emitter.builder.or_(
        emitter.builder.lshr(*_cast_to_bits(emitter, x)), _cast_to_bits(emitter, magic_constant)[0]
    )
    return emitter.builder.fsub(emitter.builder.bitcast(field, x.type), magic_constant)


@primitive(_get_first_type)
def sqrt(emitter: Emitter, x: IRValue) -> IRValue:
    return emitter.call("sqrt", x)


@primitive(_get_first_type)
def copy_sign(emitter: Emitter, magnitude: IRValue, sign: IRValue) -> IRValue:
    return emitter.call("copysign", magnitude, sign)


_LOG2_E, _SQRT_2 = 1 / math.log(2), math.sqrt(2)
_LN2 = "0.693147180559945309417232121458176568"
_PI_0, _PI_1, _PI_2, _PI_3 = _split_constant(
    "3.14159265358979323846264338327950288419716939937511", 30, 4
)
_ln2_high, _ln2_low = map(
    _make_constant, _split_constant(_LN2, 40, 2), _split_constant(_LN2, 14, 2)
)
# Adding this constant rounds to an integer, stored in the lowest bits.
_rounding_constant = _make_constant(1.5 * 2**52, 1.5 * 2**23)
_exponent_bias = _make_constant(1023, 127)
_exp_limit = _make_constant(750, 110)

_EXP_COEFFICIENTS = [1 / math.factorial(k) for k in range(2, 14)]
_exp_tail = _make_polynomial(_EXP_COEFFICIENTS, _EXP_COEFFICIENTS[:6])
_LOG_COEFFICIENTS = [2 / k for k in range(3, 23, 2)]
_log_tail = _make_polynomial(_LOG_COEFFICIENTS, _LOG_COEFFICIENTS[:4])
_SIN_COEFFICIENTS = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 11)]
_sin_tail = _make_polynomial(_SIN_COEFFICIENTS, _SIN_COEFFICIENTS)


@inline_helper
def _round_to_integer(x: Vector) -> Vector:
    return (x + _rounding_constant(x)) - _rounding_constant(x)


@inline_helper
def _compute_exp2(n: Vector) -> Vector:
    """Return ``2**n`` for integer `n` in the exponent range of normal numbers."""
    return _shift_into_exponent(n + (_rounding_constant(n) + _exponent_bias(n)))


@inline_helper
def _reduce_exp_argument(x: Vector) -> tuple[Vector, Vector]:
    """Return n and q such that ``exp(x) = 2**n * (1 + q)``."""
    n = _round_to_integer(x * _LOG2_E)
    r = multiply_add(-n, _ln2_low(x), multiply_add(-n, _ln2_high(x), x))
    return n, multiply_add(r * r, _exp_tail(r), r)


@inline_helper
def exp(x: Vector) -> Vector:
    limit = _exp_limit(x)
    # Lanes whose result is zero bypass the underflow, which is slow on some CPUs.
    n, q = _reduce_exp_argument(select_if_less(limit, x, limit, select_if_less(x, -limit, 0, x)))
    half = _round_to_integer(n * 0.5)  # 2**n itself may be out of range
    return select_if_less(x, -limit, 0, (q + 1) * _compute_exp2(half) * _compute_exp2(n - half))


@inline_helper
def bounded_expm1(x: Vector) -> Vector:
    """Return ``exp(x) - 1`` without cancellation near 0. `x` must be well below overflow."""
    n, q = _reduce_exp_argument(select_if_less(x, -40, -40, x))
    scale = _compute_exp2(n)
    return multiply_add(q, scale, scale - 1)


@inline_helper
def tanh(x: Vector) -> Vector:
    expm1 = bounded_expm1(abs(x) * -2)
    return copy_sign(expm1 / (expm1 + 2), x)


@inline_helper
def log(x: Vector) -> Vector:
    # Scaling x toward 1 avoids special cases at both ends of the floating-point range.
    exponent_shift = select_if_less(x, 2.0**-64, -64, select_if_less(2.0**64, x, 64, x * 0))
    scaled = x * _compute_exp2(-exponent_shift)
    n = _get_exponent_field(scaled * _SQRT_2) - _exponent_bias(x)
    f = scaled * _compute_exp2(-n) - 1
    s = f / (f + 2)  # log(1 + f) = 2 atanh(s)
    n += exponent_shift
    low_part = multiply_add(s, multiply_add(s * s, _log_tail(s * s), -f), n * _ln2_low(x))
    result = multiply_add(n, _ln2_high(x), f + low_part)
    return select_if_less(
        0, x, select_if_less(x, np.inf, result, x), select_if_less(x, 0, np.nan, x - np.inf)
    )


@inline_helper
def _compute_reduced_sine(x: Vector, n: Vector, pi_multiple: Vector) -> Vector:
    """Return ``(-1)**n * sin(x - pi_multiple * pi)``, for an angle in [-pi/2, pi/2]."""
    r = multiply_add(-pi_multiple, _PI_1, multiply_add(-pi_multiple, _PI_0, x))
    r = multiply_add(-pi_multiple, _PI_3, multiply_add(-pi_multiple, _PI_2, r))
    sine = multiply_add(r * r * r, _sin_tail(r * r), r)
    return select_if_less(0.25, abs(n * 0.5 - _round_to_integer(n * 0.5)), -sine, sine)


@inline_helper
def sin(x: Vector) -> Vector:
    """Return the sine of a float64 vector."""
    n = _round_to_integer(x * (1 / math.pi))
    return _compute_reduced_sine(x, n, n)


@inline_helper
def cos(x: Vector) -> Vector:
    """Return the cosine of a float64 vector."""
    n = _round_to_integer(multiply_add(x, 1 / math.pi, 0.5))
    return _compute_reduced_sine(x, n, n - 0.5)
