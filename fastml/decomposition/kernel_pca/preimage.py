"""Pre-images of kernel PCA coordinates, by kernel ridge regression."""

import numpy as np
import scipy.linalg

from fastml._data import require_memory
from fastml._linalg import interruptible
from fastml._matrix import (
    DesignMatrix,
)
from fastml._threading import SMALL_CHOLESKY, configure_blas_threads
from fastml.decomposition.coordinates import compute_coordinates
from fastml.pairwise import Kernel, as_points, compute_pairwise_matrix, make_lazy_pairwise_matrix


def fit_preimage_weights(
    kernel: Kernel, embedding: np.ndarray, points: np.ndarray, alpha: float
) -> np.ndarray:
    """Return W that solves ``(K + alpha I) W = points``, for the kernel matrix K of `embedding`."""
    n = len(points)
    if not embedding.size:
        raise ValueError("No component has a positive eigenvalue, so there is nothing to invert.")

    def build_system(*, lower: bool) -> np.ndarray:
        matrix = compute_pairwise_matrix(
            kernel, as_points(embedding), lower=lower, remedy="set n_landmarks"
        )
        matrix.flat[:: n + 1] += alpha
        if not np.isfinite(matrix.diagonal()).all():
            raise ValueError("The kernel of the coordinates is not finite; rescale X.")
        return matrix

    with configure_blas_threads(n, SMALL_CHOLESKY):
        # The transpose is in Fortran order, so it is not copied.
        upper, failed = interruptible.cholesky(build_system(lower=True).T, clean=False)
        if not failed:
            return scipy.linalg.lapack.dpotrs(upper, points)[0]
        del upper
        require_memory(40 * n * n, f"inverting a {n:,} x {n:,} matrix", "raise alpha")
        return np.linalg.pinv(build_system(lower=False), hermitian=True) @ points


def predict_preimages(
    kernel: Kernel, embedding: np.ndarray, weights: np.ndarray, X: DesignMatrix
) -> np.ndarray:
    """Return the points that `weights` predicts from the coordinates X."""
    zeros = np.zeros(len(embedding))
    kernel_values = make_lazy_pairwise_matrix(kernel, as_points(embedding), X)
    result = compute_coordinates(kernel_values, np.asarray(weights, float), zeros, zeros)
    return result.astype(X.dtype, copy=False)
