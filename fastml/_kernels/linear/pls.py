"""The steps of partial least squares between its two products with X."""

import math

import numpy as np

from ..aliases import FloatArray
from ..compile import inline_helper, kernel
from ..lasso.level1 import add_scaled, compute_dot, get_row


@kernel
def center_columns(
    values: FloatArray, weights: FloatArray, origin_index: int, out: FloatArray
) -> None:
    """Replace `values` by ``sqrt(W) (values - mean)``. `weights` must have a positive sum.

    The rows of `out`, which must be zero, receive the row at `origin_index`, the mean's difference
    from it, and the squared norms of the result's columns.
    """
    n, d = values.shape
    origin, offset, squares, total = out[0], out[1], out[2], 0.0
    for j in range(d):
        origin[j] = values[origin_index, j]
    for i in range(n):
        total += weights[i]
    for i in range(n):
        row, fraction = values[i], weights[i] / total
        for j in range(d):
            offset[j] += fraction * (row[j] - origin[j])
    for i in range(n):
        row, root_weight = values[i], math.sqrt(weights[i])
        for j in range(d):
            row[j] = value = ((row[j] - origin[j]) - offset[j]) * root_weight
            squares[j] += value * value


@inline_helper
def _orthonormalize_row(basis: FloatArray, k: int, coefficients: FloatArray) -> float:
    """Orthonormalize row `k` against the earlier rows, and return its norm before the scaling."""
    row, length = get_row(basis, k, 0), basis.shape[1]
    for _ in range(2):
        for i in range(k):
            coefficient = compute_dot(get_row(basis, i, 0), row, length)
            add_scaled(row, get_row(basis, i, 0), -coefficient, length)
            coefficients[i] += coefficient
    norm = math.sqrt(compute_dot(row, row, length))
    factor = 1 / norm if norm > 0 else 0.0
    for j in range(length):
        row[j] *= factor
    return norm


@kernel
def add_weight(direction: FloatArray, multipliers: FloatArray, weights: FloatArray, k: int) -> None:
    """Store the orthonormalized `direction` in ``weights[k]``, and then apply `multipliers`."""
    for j in range(len(direction)):
        weights[k, j] = direction[j]
    _orthonormalize_row(weights, k, np.zeros(k))
    for j in range(len(direction)):
        direction[j] = weights[k, j] * multipliers[j]


@kernel
def add_score(
    weights: FloatArray,
    rotations: FloatArray,
    scores: FloatArray,
    y_loadings: FloatArray,
    residuals: FloatArray,
    errors: FloatArray,
    k: int,
) -> tuple[float, float, float]:
    """Orthonormalize ``scores[k]``, store its rotation and loadings, and deflate the `residuals`.

    Returns the norm of the score, or 0 if the column errors ``errors[0]`` explain it; the
    covariance with the residuals, less the part that ``errors[1]`` explains; and the norm of the
    new residuals.
    """
    d, m = weights.shape[1], scores.shape[1]
    coefficients = np.zeros(k)
    norm = _orthonormalize_row(scores, k, coefficients)
    rotation, score = get_row(rotations, k, 0), get_row(scores, k, 0)
    add_scaled(rotation, get_row(weights, k, 0), 1.0, d)
    for i in range(k):
        add_scaled(rotation, get_row(rotations, i, 0), -coefficients[i], d)
    score_error = covariance_error = explained = remaining = 0.0
    for j in range(d):
        score_error += (errors[0, j] * rotation[j]) ** 2
        covariance_error += (errors[1, j] * weights[k, j]) ** 2
    if not norm > math.sqrt(score_error):
        return 0.0, 0.0, 0.0
    for j in range(d):
        rotation[j] /= norm
    for i in range(len(residuals)):
        residual = get_row(residuals, i, 0)
        y_loadings[k, i] = loading = compute_dot(residual, score, m)
        add_scaled(residual, score, -loading, m)
        explained += loading * loading
        remaining += compute_dot(residual, residual, m)
    noise = math.sqrt(covariance_error * (explained + remaining))
    return norm, norm * math.sqrt(explained) - noise, math.sqrt(remaining)
