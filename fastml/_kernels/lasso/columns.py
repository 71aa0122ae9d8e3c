"""Coordinate descent on the columns of X."""

from ..aliases import FloatArray, IntArray
from ..compile import kernel
from ..vector import offset_pointer
from .level1 import (
    add_scaled,
    compute_dot,
    compute_violation,
    get_row,
    minimize_coordinate,
    update_and_multiply,
)

# The rows of `constants`. A sparse column is centered by subtracting MEAN times a unit vector.
# LINEAR is a constant term of the correlation.
SQUARED_NORM, MEAN, L1, L2, TOLERANCE, LINEAR = range(6)


@kernel
def sweep_columns(
    entries: tuple[IntArray, IntArray, FloatArray],
    constants: FloatArray,
    positive: bool,
    iterates: FloatArray,
) -> float:
    """Fill each later row of `iterates` by a sweep from the previous one.

    A row holds the coefficients, the residual, and the multiple of the unit vector that centers
    that residual. `entries` are CSC arrays, without indices if the columns are dense. Return the
    largest violation in the last sweep, as a multiple of its tolerance.
    """
    indptr, indices, data = entries
    d, max_violation = constants.shape[1], 0.0
    for sweep in range(1, len(iterates)):
        coefs, residual = get_row(iterates, sweep, 0), get_row(iterates, sweep, d)
        for k in range(iterates.shape[1]):
            coefs[k] = iterates[sweep - 1, k]
        centering, max_violation = iterates[sweep, -1], 0.0
        # A dense update is deferred, so that it overlaps with loading the next column.
        pending, pending_factor = offset_pointer(data, 0), 0.0
        for j in range(d):
            start, stop, coef = indptr[j], indptr[j + 1], coefs[j]
            if not constants[SQUARED_NORM, j] or (coef == 0 and 1 < sweep < len(iterates) - 1):
                continue  # zeros rarely change, so only the first and last sweeps visit them
            values, length = offset_pointer(data, start), stop - start
            correlation = centering * constants[MEAN, j] - constants[L2, j] * coef
            correlation += constants[LINEAR, j]
            if len(indices):
                rows, even, odd = offset_pointer(indices, start), 0.0, 0.0
                for k in range(1, length, 2):
                    even += values[k - 1] * residual[rows[k - 1]]
                    odd += values[k] * residual[rows[k]]
                if length & 1:
                    even += values[length - 1] * residual[rows[length - 1]]
                correlation += even + odd
            elif pending_factor:
                correlation += update_and_multiply(
                    residual, pending, pending_factor, values, length
                )
                pending_factor = 0.0
            else:
                correlation += compute_dot(values, residual, length)
            violation = compute_violation(coef, correlation, constants[L1, j], positive)
            if not violation > 0:
                continue
            max_violation = max(max_violation, violation / constants[TOLERANCE, j])
            curvature = constants[SQUARED_NORM, j] + constants[L2, j]
            coefs[j] = minimize_coordinate(coef, correlation, curvature, constants[L1, j], positive)
            decrease = coef - coefs[j]
            centering -= decrease * constants[MEAN, j]
            if len(indices):
                rows = offset_pointer(indices, start)
                for k in range(length):
                    residual[rows[k]] += decrease * values[k]
            else:
                pending, pending_factor = values, decrease
        if pending_factor:
            add_scaled(residual, pending, pending_factor, indptr[1])
        iterates[sweep, -1] = centering
    return max_violation
