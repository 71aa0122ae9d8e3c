"""Column statistics from the stored entries of a sparse matrix."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from fastml._kernels.sparse import sums as kernels
from fastml._kernels.sparse.classes import compute_class_sums_of_squares
from fastml._kernels.sparse.entries import TINY
from fastml._matrix.parts import CSRArrays, make_readonly
from fastml._matrix.statistics import MAX_CANCELLATION, MAX_SUM_OF_SQUARES, ColumnMoments
from fastml._matrix.weights import find_max_weight_row, select_optional

from .scores import compute_between_squares, divide_squares, mask_constant
from .sparse import add_ignoring_overflow, has_underflow

if TYPE_CHECKING:
    from fastml._matrix.base import DesignMatrix
    from fastml._matrix.sparse import SparseMatrix


def compute_column_moments(
    X: "SparseMatrix", weights: np.ndarray | None, origins: np.ndarray, codes: np.ndarray | None
) -> ColumnMoments:
    """Do `DesignMatrix.compute_column_moments`, for the (k, d) `origins` of any classes."""
    shifts = make_readonly(origins)

    def run_task(entries: CSRArrays, span: slice) -> list[np.ndarray]:
        sums = np.zeros((*origins.shape, 3))
        block_codes = make_readonly(select_optional(codes, span), np.int32)
        block_weights = make_readonly(select_optional(weights, span))
        return [kernels.add_column_sums(entries, block_weights, block_codes, shifts, sums), sums]

    def merge_results(first: list[np.ndarray], second: list[np.ndarray]) -> list[np.ndarray]:
        return list(map(add_ignoring_overflow, first, second))

    counts, sums = X.sum_duplicates().map_entries(
        run_task, 3 + 2 * X.entries_per_row, merge_results, setup_ns=200 * origins.size
    )
    return ColumnMoments(counts, origins, sums[..., kernels.DEVIATIONS], sums[..., kernels.SQUARES])


def compute_centered_moments(
    X: "SparseMatrix",
    weights: np.ndarray | None,
    codes: np.ndarray | None = None,
    class_count: int = 1,
    *,
    center: bool = True,
) -> ColumnMoments:
    """Return the column moments about origins that are zero unless centering would cancel."""
    origins = np.zeros((class_count, X.column_count))
    for attempt in range(4):
        moments = compute_column_moments(X, weights, origins, codes)
        sums_of_squares = moments.sums_of_squares.sum(axis=0)
        is_overflow = not sums_of_squares.max() < MAX_SUM_OF_SQUARES
        if is_overflow or has_underflow(X, X, sums_of_squares):
            raise X.make_magnitude_error(is_overflow=is_overflow, is_weighted=weights is not None)
        if not center:
            return replace(moments, sums=origins)
        if not (is_canceled := sums_of_squares > MAX_CANCELLATION * moments.within).any():
            break
        if attempt:
            origins = origins + is_canceled * moments.offsets
        elif codes is None:  # a row of X, so that a constant column gives exact zeros
            origins = is_canceled * X[np.array([find_max_weight_row(weights)])]
        else:
            origins = is_canceled * X[np.unique(codes, return_index=True)[1]]
    return moments


@np.errstate(all="ignore")
def compute_column_scores(
    X: "SparseMatrix",
    target: "DesignMatrix | None",
    codes: np.ndarray | None,
    class_count: int,
    center: bool,
) -> np.ndarray:
    """Implement `DesignMatrix.compute_column_scores`."""
    eps, n = X.eps, X.row_count
    if codes is not None and 4 * class_count * X.column_count > X.stored_count:
        between, within = _compute_class_squares(X, codes, class_count).T
        if not X.flags & TINY and np.maximum(between, within).max() < MAX_SUM_OF_SQUARES:
            return divide_squares(between, within, eps, X[0:1][0], n)
    moments = compute_centered_moments(X, None, codes, class_count, center=center)
    if target is None:
        between = compute_between_squares(moments.counts, moments.origins, moments.offsets)
        return divide_squares(between, moments.within, eps, moments.origins[0], n)
    y = target.copy_transposed(target.copy_rows(slice(0, 1))[0] * center)[0]
    if not (max_abs := abs(y).max()) < np.inf:
        target.require_finite()
    y /= max_abs
    y -= y.mean() * center
    y_weighted = X.compute_column_moments(y, moments.origins[0])
    products = y_weighted.sums[0] - y_weighted.counts * moments.offsets[0]
    within = mask_constant(moments.within, eps, moments.origins[0], n)
    return (products / np.sqrt(within) / np.sqrt(np.einsum("i,i", y, y))).clip(-1, 1)


def _compute_class_squares(X: "SparseMatrix", codes: np.ndarray, class_count: int) -> np.ndarray:
    """Return each column's between-class and within-class sum of squares, in O(k + d) memory."""
    transposed, out = X.canonicalize_indices().transpose(), np.empty((X.column_count, 2))
    counts = make_readonly(np.bincount(codes, minlength=class_count))
    codes = make_readonly(codes, np.int32)
    transposed.map_entries(
        lambda entries, span: compute_class_sums_of_squares(entries, codes, counts, out[span]),
        5 + 8 * transposed.entries_per_row,
    )
    return out
