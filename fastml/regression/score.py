"""The coefficient of determination."""

import math
import operator

import numpy as np
from scipy.linalg.blas import dnrm2

from fastml import _threading
from fastml._data import ArrayLike, as_targets, as_weights
from fastml._data.inputs import require_weight
from fastml._errors import warn_caller
from fastml._matrix import DesignMatrix
from fastml._matrix.weights import find_max_weight_row
from fastml.moments import Moments, compute_moments

_MAX_BLAS_LENGTH = 2**31 - 1  # SciPy's BLAS takes a 32-bit length
# A task transposes few targets, which stay in cache, but at least a cache line of each row.
_TASK_VALUES, _MIN_TASK_TARGETS = 2**16, 8


def _compute_norm(vector: np.ndarray) -> float:
    """Return the Euclidean norm of a vector of any length, without overflow or underflow."""
    if len(vector) <= _MAX_BLAS_LENGTH:
        return dnrm2(vector)
    return math.hypot(*map(_compute_norm, np.array_split(vector, 2)))


def compute_r_squared(
    y: ArrayLike | None, predicted: np.ndarray, sample_weight: ArrayLike | None = None
) -> float:
    """Return R², averaged over the targets, overwriting the (n, t) float64 `predicted`.

    A constant target scores 1 if it is predicted exactly, and 0 otherwise.
    """
    n, t = predicted.shape
    targets, weights = as_targets(y, n), as_weights(sample_weight, n)
    _check_target_count(targets, t)
    if n < 2:
        targets.require_finite()
        return _warn_undefined()

    def compute_norms(start: int, stop: int) -> list[tuple[float, float]]:
        columns = targets if stop - start == t else targets.slice_columns(start, stop)
        y_true = targets.diagnose_nonfinite(columns.copy_transposed())
        residual = np.ascontiguousarray(predicted[:, start:stop].T)
        residual -= y_true
        # Shifting by a row first leaves a constant target exactly zero.
        y_true -= y_true[:, find_max_weight_row(weights), None].copy()
        y_true -= np.average(y_true, axis=1, weights=weights, keepdims=True)
        if weights is not None:
            sqrt_weights = np.sqrt(weights)
            residual *= sqrt_weights
            y_true *= sqrt_weights
        return [*zip(map(_compute_norm, residual), map(_compute_norm, y_true), strict=True)]

    task_size = max(_TASK_VALUES // n, _MIN_TASK_TARGETS)
    norms = _threading.run_tasks(compute_norms, t, task_size, operator.iadd)
    return _compute_mean_score(*map(list, zip(*norms, strict=True)))


def compute_residual_moments(
    targets: DesignMatrix, predicted: np.ndarray, weights: np.ndarray | None
) -> Moments:
    """Return the moments of ``[y, residuals]``, which can be merged across batches."""
    columns = predicted if predicted.ndim == 2 else predicted[:, None]
    _check_target_count(targets, columns.shape[1])
    residuals = targets.wrap_values(targets.read_values() - columns)
    return compute_moments(targets.concatenate_columns(residuals), weights, allow_underflow=True)


def compute_r_squared_from_moments(moments: Moments) -> float:
    """Return R² from merged `compute_residual_moments`."""
    require_weight(moments.count)
    if moments.count < 2:
        return _warn_undefined()
    deviation_norms, centered_residual_norms = np.split(np.sqrt(moments.scatter.diagonal()), 2)
    biases = np.sqrt(moments.weight) * moments.mean[len(deviation_norms) :]
    return _compute_mean_score(
        np.hypot(centered_residual_norms, biases).tolist(), deviation_norms.tolist()
    )


def _check_target_count(targets: DesignMatrix, t: int) -> None:
    if targets.column_count != t:
        raise ValueError(f"y has {targets.column_count} targets, but the model predicts {t}.")


def _warn_undefined() -> float:
    warn_caller("R^2 is not defined for fewer than two samples.")
    return float("nan")


def _compute_mean_score(residual_norms: list[float], deviation_norms: list[float]) -> float:
    """Return the mean R², given each target's residual norm and centered norm."""
    norms = zip(residual_norms, deviation_norms, strict=True)
    scores = [
        1 - (residual / deviation) ** 2 if deviation else residual == 0
        for residual, deviation in norms
    ]
    return sum(scores) / len(scores)
