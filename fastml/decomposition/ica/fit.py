"""FastICA: whiten X, find the rotation, and express the result in the units of X."""

from functools import partial
from typing import NamedTuple

import numpy as np

from fastml._data import MatrixLike, as_matrix, require_memory
from fastml._data.sources import Batch, RepeatableSource
from fastml._errors import make_too_few_error, warn_caller
from fastml._matrix import DesignMatrix
from fastml._threading import configure_blas_threads, limit_blas_threads
from fastml.decomposition.coordinates import compute_coordinates
from fastml.decomposition.ica.rotation import (
    MIN_FLOAT32_CHANGE,
    find_deflation_rotation,
    find_parallel_rotation,
)
from fastml.decomposition.ica.sums import Contrast, compute_contrast_sums
from fastml.decomposition.ica.whitening import WhiteningTransform, fit_whitening
from fastml.optimize.result import warn_unconverged

# Multiplications per pass from which float32 is faster, including the repeated final pass.
_MIN_FLOAT32_PRODUCTS = 2**19
_WORKSPACE_MATRIX_COUNT = 70  # Peak number of k x k arrays, mostly the L-BFGS history.


class ICAResult(NamedTuple):
    """Sources are ``(X - mean - mean_remainder) @ components.T``, and `mixing` maps them back."""

    components: np.ndarray
    mixing: np.ndarray
    whitening: np.ndarray
    mean: np.ndarray
    mean_remainder: np.ndarray
    n_iter: int


def fit_ica(
    X: DesignMatrix,
    n_components: int | None,
    contrast: Contrast,
    *,
    whiten: str | bool,
    deflation: bool,
    w_init: MatrixLike | None,
    random: np.random.RandomState,
    max_iter: int,
    tol: float,
    source: RepeatableSource | None = None,
) -> ICAResult:
    """Find independent components. The arguments are those of `fastml.FastICA`.

    With a `source`, `X` holds its example rows, and each pass whitens every partition again.
    """
    n, d = source.count_rows() if source else X.row_count, X.column_count
    if n < 2:
        raise make_too_few_error("sample", (n, d), 2)
    requested_count = min(n_components or d, n, d) if whiten else d
    required_bytes = (
        8 * _WORKSPACE_MATRIX_COUNT * requested_count**2
        + bool(whiten) * X.row_count * requested_count * X.dtype.itemsize
    )
    require_memory(
        required_bytes, f"unmixing {requested_count:,} signals of {n:,} rows", "reduce n_components"
    )
    if whiten:
        transform = fit_whitening(source.select_features() if source else X, requested_count)
        X_white = _apply_whitening(X, transform)
    else:
        transform, X_white = WhiteningTransform(np.eye(d), np.eye(d), np.zeros(d), np.zeros(d)), X
    k = X_white.column_count
    if n_components and not whiten:
        warn_caller("Ignoring n_components with whiten=False.")
    elif n_components and n_components > k:
        message = f"n_components is too large: it will be set to {k}, the rank of the centered X."
        warn_caller(message)
    initial_unmixing = (
        random.normal(size=(k, k))
        if w_init is None
        else _validate_w_init(w_init, requested_count, k)
    )

    # Float64 arithmetic gains no accuracy on float32 input.
    is_float32_only = bool(whiten) and X.dtype == np.float32 and tol >= MIN_FLOAT32_CHANGE

    def compute_means(unmixing: np.ndarray, use_float32: bool) -> np.ndarray:
        use_float32 |= is_float32_only
        if source:
            sums = partial(
                _compute_batch_sums, transform if whiten else None, unmixing, contrast, use_float32
            )
            return source.reduce_batches(sums).summary / n
        return compute_contrast_sums(X_white, unmixing, contrast, use_float32) / n

    with configure_blas_threads(k) if isinstance(contrast.function, str) else limit_blas_threads():
        if deflation:
            rotation = find_deflation_rotation(compute_means, initial_unmixing, max_iter, tol)
        else:
            # Only whitened values are guaranteed to be within the range of float32.
            use_float32 = (
                bool(whiten) and not is_float32_only and n * k * max(k, 16) >= _MIN_FLOAT32_PRODUCTS
            )
            rotation = find_parallel_rotation(
                compute_means, initial_unmixing, max_iter, tol, use_float32=use_float32
            )
        scale = n**-0.5 if whiten == "arbitrary-variance" else 1.0
        components = scale * rotation.unmixing @ transform.whitener
        mixing = transform.dewhitener @ rotation.unmixing.T / scale
    if not rotation.change < tol:
        warn_unconverged("FastICA", rotation.n_iter, rotation.change, measure="change")
    whitening = transform.whitener * n**-0.5
    return ICAResult(
        components, mixing, whitening, transform.mean, transform.mean_remainder, rotation.n_iter
    )


def _apply_whitening(X: DesignMatrix, transform: WhiteningTransform) -> DesignMatrix:
    return as_matrix(
        compute_coordinates(X, transform.whitener.T, transform.mean, transform.mean_remainder)
    )


def _compute_batch_sums(
    transform: WhiteningTransform | None,
    unmixing: np.ndarray,
    contrast: Contrast,
    use_float32: bool,
    batch: Batch,
) -> np.ndarray:
    X_white = _apply_whitening(batch.X, transform) if transform else batch.X
    return compute_contrast_sums(X_white, unmixing, contrast, use_float32)


def _validate_w_init(w_init: MatrixLike | None, requested_count: int, rank: int) -> np.ndarray:
    """Validate `w_init`, and return its leading `rank` x `rank` block, rescaled."""
    matrix = as_matrix(w_init, "w_init")
    shape = matrix.row_count, matrix.column_count
    if shape not in ((requested_count, requested_count), (rank, rank)):
        expected = requested_count, requested_count
        raise ValueError(f"w_init has invalid shape -- should be {expected}, got {shape}.")
    matrix.require_finite()
    initial_unmixing = matrix.copy_rows(slice(0, rank))[:, :rank]
    if not initial_unmixing.any(axis=1).all():
        raise ValueError(f"w_init has a row of zeros within its first {rank} rows and columns.")
    return initial_unmixing / abs(initial_unmixing).max()
