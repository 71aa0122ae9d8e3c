"""Out-of-sample MDS: minimize each new point's stress with the fitted points fixed."""

import numpy as np

from fastml import _threading
from fastml._kernels.embedding.stress import LANES, embed_new_points
from fastml._kernels.pairwise.pairs import allocate_aligned_zeros
from fastml._matrix import (
    FLOAT64,
    DesignMatrix,
)
from fastml.manifold.dissimilarities import Dissimilarities
from fastml.manifold.mds.fit import require_nonnegative
from fastml.manifold.mds.steps import pack_columns

_TOLERANCE = 1e-7  # step length, relative to the RMS radius of the embedding
_MAX_STEPS = 2000
_BLOCK_CELLS = 2**17


def transform_mds(
    dissimilarities: Dissimilarities,
    embedding: np.ndarray,
    curve: np.ndarray | None,
    X: DesignMatrix,
) -> np.ndarray:
    """Return the coordinates of the rows of X. A duplicate of a fitted row gets its coordinates."""
    (n, k), center = embedding.shape, embedding.mean(axis=0)
    points, query_distances = embedding - center, dissimilarities.make_query_matrix(X)
    columns, squared_norms = pack_columns(points), np.einsum("ij,ij->i", points, points)
    tolerance, out = _TOLERANCE * np.sqrt(squared_norms.mean()), np.empty((X.row_count, k))
    allows_missing = curve is not None and dissimilarities.precomputed

    def transform_block(start: int, stop: int) -> None:
        block = np.ascontiguousarray(query_distances.copy_rows(slice(start, stop)))
        if not np.isfinite(block).all():
            if not dissimilarities.metric.takes_missing:
                X.require_finite()
            raise ValueError("The metric gives NaN or infinity for some pair of rows.")
        require_nonnegative(block)
        zero_mask = block <= 0
        duplicate_indices = (
            _find_equal_rows(dissimilarities.points, block, zero_mask)
            if allows_missing
            else _find_first_true(zero_mask)
        )
        out[start:stop], new_mask = embedding[duplicate_indices], duplicate_indices < 0
        block, zero_mask = block[new_mask], zero_mask[new_mask]
        targets = block if curve is None else _interpolate_disparities(curve, block)
        nearest = points[np.where(zero_mask, np.inf, block).argmin(axis=1)]
        # Trilateration is exact if zero stress is attainable; otherwise the nearest point is more
        # robust. Both are tried.
        initial_points = np.array([nearest, (squared_norms - targets**2) @ pseudoinverse.T / 2])
        targets[zero_mask] = -1
        workspace = allocate_aligned_zeros((columns.size + k * LANES,), FLOAT64)
        coordinates = np.empty_like(nearest)
        embed_new_points(
            targets, columns, initial_points, tolerance, _MAX_STEPS, workspace, coordinates
        )
        out[start:stop][new_mask] = coordinates + center

    task_size = min(_threading.compute_task_size(X.row_count, 50 * n), max(_BLOCK_CELLS // n, 1))
    with _threading.limit_blas_threads():
        pseudoinverse = np.linalg.pinv(points, 1e-8)
        _threading.run_tasks(transform_block, X.row_count, task_size)
    return out


def _find_first_true(mask: np.ndarray) -> np.ndarray:
    """Return the index of the first True in each row of `mask`, or -1."""
    return np.where(mask.any(axis=1), mask.argmax(axis=1), -1)


def _find_equal_rows(matrix: np.ndarray, block: np.ndarray, zero_mask: np.ndarray) -> np.ndarray:
    """Return for each row of `block` the index of an equal row of the symmetric `matrix`, or -1.

    This distinguishes a fitted row from one in which 0 denotes a missing value.
    """
    candidate_mask = zero_mask & (matrix[block.argmax(axis=1)] == block.max(axis=1, keepdims=True))
    row_indices = np.full(len(block), -1)
    for i, j in np.argwhere(candidate_mask):
        if row_indices[i] < 0 and np.array_equal(block[i], matrix[j]):
            row_indices[i] = j
    return row_indices


def _interpolate_disparities(curve: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Interpolate `curve` at `values`, and extrapolate proportionally beyond its range."""
    clipped = values.clip(curve[0, 0], curve[0, -1])
    return np.interp(clipped, *curve) * (values / clipped)
