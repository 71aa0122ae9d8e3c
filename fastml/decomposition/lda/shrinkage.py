"""Ledoit-Wolf shrinkage of each class's covariance towards its own diagonal."""

from collections.abc import Iterator

import numpy as np

from fastml._linalg.rounding import find_varying_columns
from fastml._matrix import DesignMatrix
from fastml._matrix.weights import fill_weights, select_optional

_BLOCK_VALUES = 2**18


def estimate_ledoit_wolf(
    X: DesignMatrix, row_indices: np.ndarray, weights: np.ndarray | None, is_frequency: bool
) -> tuple[float, np.ndarray]:
    """Return the intensity s and the column variances of one class.

    The estimate is made on standardized columns. A column that is constant up to rounding has
    variance 0. Raises `MagnitudeError` if a variance leaves the range of float64.
    Unless `is_frequency`, the weights are reliability weights.
    """
    n, d = len(row_indices), X.column_count
    normalized_weights = fill_weights(select_optional(weights, row_indices), n)
    total_weight = normalized_weights.sum()
    normalized_weights = normalized_weights / total_weight
    row_count = total_weight if is_frequency else 1 / (normalized_weights @ normalized_weights)
    origin = X.copy_rows(row_indices[[normalized_weights.argmax()]])
    block_row_count = n if n <= d else max(d, _BLOCK_VALUES // d)

    def iterate_blocks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, n, block_row_count):
            block = X.copy_rows(row_indices[start : start + block_row_count])
            block -= origin
            yield block, normalized_weights[start : start + block_row_count]

    # The origin is a row of the class, so cancellation loses at most a factor of n.
    offset, mean_squares = np.zeros((2, d))
    for block, block_weights in iterate_blocks():
        offset += block_weights @ block
        mean_squares += block_weights @ np.square(block, out=block)
    if not mean_squares.max() < 1e290 or offset[mean_squares < 1e-280].any():
        X.require_finite()
        raise X.make_magnitude_error(is_overflow=not mean_squares.max() < 1e290)
    variances = np.maximum(mean_squares - offset**2, 0)
    is_varying = find_varying_columns(X.eps, origin[0], np.sqrt(variances))
    variances *= is_varying
    inverse_std = np.where(is_varying, variances, np.inf) ** -0.5

    gram = np.zeros((min(n, d),) * 2)  # either Gram matrix has the same Frobenius norm
    fourth_moment = 0.0
    for block, block_weights in iterate_blocks():
        block -= offset
        block *= inverse_std
        fourth_moment += block_weights @ np.einsum("ij,ij->i", block, block) ** 2
        block *= np.sqrt(block_weights)[:, None]
        gram += block @ block.T if n <= d else block.T @ block
    mean_variance = np.count_nonzero(variances) / d
    squared_norm = float(np.vdot(gram, gram))
    error, distance = (
        (fourth_moment - squared_norm) / row_count,
        squared_norm - d * mean_variance**2,
    )
    if d == 1 or error <= 1e-13 * squared_norm / row_count:
        return 0.0, variances
    return (float(error / distance) if error < distance else 1.0), variances
