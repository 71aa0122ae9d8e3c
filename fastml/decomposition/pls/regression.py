"""Partial least squares regression.

The components are those of NIPALS. Instead of deflating X, each weight vector and score vector is
reorthogonalized against the earlier ones, which is as accurate and only reads the factor.
"""

import math

import numpy as np

from fastml._kernels.linear.pls import add_score, add_weight
from fastml._linalg import interruptible
from fastml._linalg.eigen import compute_signs
from fastml._linalg.spectrum import EPS, NULL_SINGULAR_RATIO
from fastml._threading import configure_blas_threads

from .result import Components, CrossDecomposition
from .standardization import Blocks

# The error of the factor in a score and in a covariance, relative to the norm of a column.
_MIN_ERRORS = np.array([[NULL_SINGULAR_RATIO], [4 * EPS]])
_SERIAL_SIZES = range(2**12, 2**19)  # products too small to repay starting BLAS threads


def fit_pls(blocks: Blocks, n_components: int) -> tuple[CrossDecomposition, np.ndarray]:
    """Return the components that successively maximize the covariance of X with the residual of y,
    and the scores of the rows of the factor."""
    with configure_blas_threads(blocks.x.factor.size * len(blocks.y.norms), _SERIAL_SIZES):
        return _extract_components(blocks, n_components)


def _extract_components(blocks: Blocks, n_components: int) -> tuple[CrossDecomposition, np.ndarray]:
    x, y = blocks.x, blocks.y
    (m, d), t = x.factor.shape, len(y.norms)
    # Scalars that bring both blocks to unit size, so that no product overflows.
    x_unit, y_unit = float(x.norms.max()) or 1.0, math.hypot(*y.norms.tolist()) or 1.0
    multipliers = x.multipliers / x_unit
    residuals = np.multiply(y.factor.T, (y.multipliers / y_unit)[:, None], order="C")
    # Rounding errors are independent of y, so they average out of a covariance.
    averaging = min(3 * math.sqrt(d / blocks.row_count), 1.0)
    errors = np.maximum(np.array([[1.0], [averaging]]) * x.errors, _MIN_ERRORS * x.norms)
    errors /= x_unit
    weights, rotations = np.zeros((n_components, d)), np.zeros((n_components, d))
    scores, y_loadings = np.zeros((n_components, m)), np.zeros((n_components, t))
    score_norms, is_converged, count = np.ones(n_components), False, 0
    min_residual_norm = math.hypot(*y.errors.tolist()) / y_unit
    for k in range(n_components):
        direction = _compute_leading_direction(residuals @ x.factor * multipliers)
        add_weight(direction, multipliers, weights, k)
        np.matmul(x.factor, direction, out=scores[k])
        norm, covariance, residual_norm = add_score(
            weights, rotations, scores, y_loadings, residuals, errors, k
        )
        if not norm:  # X has rank k, or no covariance with the residual
            weights[k] = rotations[k] = scores[k] = 0.0
            break
        # At the least-squares solution, further loadings would fit the rounding errors of X.
        if is_converged := is_converged or covariance <= 0:
            y_loadings[k] = 0.0
        score_norms[k], count = norm, k + 1
        if residual_norm <= min_residual_norm:
            break
    signs = compute_signs(weights.T)
    score_norms *= signs
    x_loadings = (scores @ x.factor * multipliers).T / score_norms
    y_loadings, ratio = y_loadings.T / score_norms, y_unit / x_unit
    decomposition = CrossDecomposition(
        Components(weights.T * signs, x_loadings, rotations.T * score_norms),
        Components(y_loadings * ratio, y_loadings * ratio, _invert_loadings(y_loadings) / ratio),
        count,
    )
    return decomposition, scores.T * (score_norms * x_unit)


def _compute_leading_direction(covariances: np.ndarray) -> np.ndarray:
    """Return a multiple of the first right singular vector of `covariances`."""
    t, d = covariances.shape
    if t == 1:
        return covariances[0]
    if t > d:
        return _compute_leading_direction(covariances.T) @ covariances
    return interruptible.eigh(covariances @ covariances.T)[1][:, -1] @ covariances


def _invert_loadings(loadings: np.ndarray) -> np.ndarray:
    """Return ``loadings @ pinv(loadings.T @ loadings)``."""
    if len(loadings) == 1:
        return loadings / (loadings[0].dot(loadings[0]) or 1.0)
    left, values, right = interruptible.svd(loadings, full_matrices=False)
    rank = np.count_nonzero(values > math.sqrt(loadings.shape[1] * EPS) * values[0])
    return left[:, :rank] / values[:rank] @ right[:rank]


def compute_y_scores(x_scores: np.ndarray, y: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """Return each component's scores of the standardized `y`, deflated by the earlier ones."""
    scales = np.maximum(abs(loadings).max(axis=0), 1e-300)  # squares may underflow
    directions = loadings / scales
    directions /= np.maximum((directions**2).sum(axis=0), 1.0) * scales
    return y @ directions - x_scores @ np.triu(loadings.T @ directions, 1)
