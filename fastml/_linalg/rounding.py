"""How much of a column, or of a combination of columns, is rounding error."""

import math

import numpy as np

EPS = float(np.finfo(np.float64).eps)

# Error of the arithmetic that produced a column, in machine epsilons of its standard deviation.
ARITHMETIC_ERROR = 4.0
# Subtracting a common mode (an average reference, a centered log ratio) leaves the same error in
# every column, in proportion to a magnitude that the stored values no longer show. This factor on
# `compute_relative_rounding` covers a common mode of about 1,000 standard deviations.
_COMMON_MODE_GAIN = 128.0
# Bound on that error, relative to the largest singular value.
_MAX_COMMON_MODE_ERROR = 1e-3
# A unit vector is a sum of columns if its L1 norm implies 4 or more, and few have another sign.
_MIN_L1_NORM, _MIN_SIGN_AGREEMENT = 1.85, 0.9
# Fraction of a vector's squared norm that a subspace must hold to contain it.
_MIN_SUBSPACE_FRACTION = 0.999
# Standard deviation of a constant column, in ulps. Uniform errors of -1, 0 and 1 ulp give 0.82.
_MAX_CONSTANT_ULPS = 0.9


def compute_relative_rounding(eps: np.ndarray, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """Return each column's rounding error, relative to its standard deviation.

    `eps` is the machine epsilon of the column's dtype, and `std` must be positive. A column that
    `find_varying_columns` rejects has a result over 1.
    """
    return eps * np.hypot(ARITHMETIC_ERROR, mean / std)


def find_varying_columns(eps: np.ndarray | float, mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """Return a mask of the columns whose `std` exceeds the rounding error of their `mean`.

    An `eps` under that of float64 denotes integers, which are constant only if `std` is 0.
    """
    varying = std > eps * np.abs(mean)  # an upper bound on the ulp
    if np.count_nonzero(varying) == len(varying):
        return varying
    # Values on both sides of a power of two have the ulp of the upper side.
    fraction, exponent = np.frexp(np.abs(mean))
    ulp = np.ldexp(eps, exponent - (fraction < 1 - 2 * eps))
    return varying | (std > _MAX_CONSTANT_ULPS * ulp * (eps >= EPS))


def estimate_rounding(
    vectors: np.ndarray, rounding: np.ndarray, largest: float, eigenvalues: np.ndarray | None = None
) -> np.ndarray:
    """Return the singular value that rounding explains along each unit column of `vectors`.

    `rounding` is each column's error, and `largest` the largest singular value, in the same units.
    Given the `eigenvalues` of `vectors`, groups of columns may each have their own common mode.
    """
    magnitudes = np.abs(vectors)
    l1_norms = magnitudes.sum(axis=0)
    is_sum = np.abs(vectors.sum(axis=0)) >= np.maximum(_MIN_SIGN_AGREEMENT * l1_norms, _MIN_L1_NORM)
    common_mode = np.minimum(
        _COMMON_MODE_GAIN * (rounding @ magnitudes), _MAX_COMMON_MODE_ERROR * largest
    )
    if eigenvalues is not None:
        (candidates,) = ((eigenvalues <= common_mode**2) & (l1_norms >= _MIN_L1_NORM)).nonzero()
        # A larger subspace than that of disjoint sums could contain any vector.
        if 2 <= len(candidates) <= len(vectors) // 4:
            is_sum[candidates] |= _find_combinations_of_sums(vectors[:, candidates])
    return np.maximum(np.sqrt(rounding**2 @ vectors**2), common_mode * is_sum)


def _find_combinations_of_sums(vectors: np.ndarray) -> np.ndarray:
    """Return a mask of the orthonormal `vectors` that combine sums of disjoint groups of columns.

    An eigensolver mixes such sums with either sign, but the positive part of a mixture is then a
    sum in the span of `vectors`.
    """
    positive = np.maximum(vectors * np.sign((vectors**3).sum(axis=0)), 0)
    projected_squares = ((vectors.T @ positive) ** 2).sum(axis=0)
    return projected_squares > _MIN_SUBSPACE_FRACTION * (positive**2).sum(axis=0)


def bound_rounding(max_rounding: float, column_count: int) -> float:
    """Return an upper bound on `estimate_rounding` for columns of unit length."""
    common_mode = min(_COMMON_MODE_GAIN * max_rounding, _MAX_COMMON_MODE_ERROR)
    return max(max_rounding, common_mode * math.sqrt(column_count))
