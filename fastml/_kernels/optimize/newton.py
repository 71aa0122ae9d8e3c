"""The Newton equations of a few coefficients, where each NumPy call costs more than the solve."""

import math

import numpy as np

from ..aliases import FloatArray
from ..compile import kernel
from ..lasso.level1 import add_scaled, compute_dot, get_row
from ..lasso.triangular import solve_lower, solve_upper

_MIN_PIVOT, _ERROR_MARGIN = 1e-6, 1e12  # ratios of squares


@kernel
def factor_hessian(
    gram: FloatArray, penalty: FloatArray, errors: FloatArray, weight: float, upper: FloatArray
) -> bool:
    """Write the Cholesky factor of ``gram + diag(penalty)`` to `upper`.

    Returns False if a pivot is small, or if the rounding `errors` of a column's values could
    explain a pivot that is not. The rows have the total `weight`, and predictors share `errors`.
    """
    order = len(penalty)
    for i in range(order):
        row, diagonal = get_row(upper, i, i), gram[i, i] + penalty[i]
        for j in range(i, order):
            upper[i, j] = gram[i, j]
        row[0] = diagonal
        for k in range(i):
            add_scaled(row, get_row(upper, k, i), -upper[k, i], order - i)
        min_variance = _ERROR_MARGIN * weight * errors[i % len(errors)] ** 2
        if not (row[0] > _MIN_PIVOT * diagonal and gram[i, i] > min_variance):
            return False
        scale = 1 / math.sqrt(row[0])
        for j in range(order - i):
            row[j] *= scale
    return True


@kernel
def solve_hessian(
    upper: FloatArray,
    means: FloatArray,
    intercept_inverse: FloatArray,
    gradient: FloatArray,
    step: FloatArray,
) -> None:
    """Write the (m, d + 1) Newton `step`, given the factor and attributes of a `ReducedHessian`."""
    m, order, d = len(gradient), len(upper), gradient.shape[1] - 1
    coef_step = np.empty((1, order))
    x = get_row(coef_step, 0, 0)
    for k in range(m):
        for j in range(d):
            x[k * d + j] = -gradient[k, j]
    for k in range(m):
        add_scaled(x, get_row(means, k, 0), gradient[k, d], order)
    solve_lower(upper, order, x)
    solve_upper(upper, order, x)
    for k in range(m):
        step[k, d] = -compute_dot(get_row(means, k, 0), x, order)
        for i in range(m):
            step[k, d] -= intercept_inverse[k, i] * gradient[i, d]
        for j in range(d):
            step[k, j] = coef_step[0, k * d + j]
