"""Fused passes over the stored entries of a sparse matrix, and any dense columns after it.

Centering after summation loses few digits unless a column is nearly full and far from zero. Only
such columns get a nonzero origin, so the shifted matrix stays sparse.
"""

import operator
from typing import TYPE_CHECKING

import numpy as np

from fastml._kernels.linear.residuals import merge_sums
from fastml._kernels.sparse import indicators
from fastml._kernels.sparse import sums as kernels
from fastml._kernels.sparse.entries import FRACTIONAL, NOT_ONE, SMALLEST, TINY
from fastml._matrix.parts import FLOAT64, CSRArrays, make_readonly
from fastml._matrix.statistics import MAX_CANCELLATION, MIN_MEAN_SQUARE, ClassMoments
from fastml._matrix.weights import check_weights, count_positive_weights, select_optional
from fastml.objectives import ResidualLoss

from . import moments, residuals
from .gradient import GradientFunction

if TYPE_CHECKING:
    from fastml._matrix.base import DesignMatrix
    from fastml._matrix.sparse import SparseMatrix

_MAX_CLASSES = 256  # each adds a column to the products
_NEARLY_FULL_DENSITY = 1 - 3 / MAX_CANCELLATION


def copy_trailing_columns(X: "DesignMatrix", span: slice) -> np.ndarray:
    """Return the rows `span` of the parts after the first, as a C-contiguous float64 array."""
    first, *others = X.parts
    out = np.empty((span.stop - span.start, X.column_count - first.shape[1]))
    if out.size:
        np.concatenate([part[span] for part in others], axis=1, out=out)
    return out


@np.errstate(all="ignore")  # each thread has its own setting
def add_ignoring_overflow(total: np.ndarray, term: np.ndarray) -> np.ndarray:
    """Add `term` to `total` in place. The caller checks that the result is finite."""
    return operator.iadd(total, term)


def estimate_moments_row_ns(sparse: "SparseMatrix", column_count: int) -> float:
    """Return the nanoseconds per row of the products, with `column_count` columns in all."""
    entry_count = sparse.entries_per_row + column_count - sparse.column_count + 1
    return entry_count * (3 + 0.6 * entry_count)


def compute_moments(
    X: "DesignMatrix",
    sparse: "SparseMatrix | None",
    weights: np.ndarray | None,
    codes: np.ndarray | None,
    class_count: int,
    center: bool,
    allow_float32: bool,
    allow_underflow: bool,
) -> ClassMoments:
    """Implement `DesignMatrix.compute_moments` for an X that starts with `sparse`.

    Dense blocks are used if they are faster, or if the classes or magnitudes require them.
    """
    d = X.column_count
    moments.require_scatter_memory(d)
    if sparse and class_count <= _MAX_CLASSES:
        sparse = sparse.canonicalize_indices()
        if estimate_moments_row_ns(sparse, d) <= d * (1 + 0.024 * d) and (
            result := _compute_sparse_moments(X, sparse, weights, codes, class_count, center)
        ):
            return result
    return moments.compute_moments(
        X, weights, codes, class_count, center, allow_float32, allow_underflow
    )


def _compute_sparse_moments(
    X: "DesignMatrix",
    sparse: "SparseMatrix",
    weights: np.ndarray | None,
    codes: np.ndarray | None,
    class_count: int,
    center: bool,
) -> ClassMoments | None:
    (n, total_columns), d = X.shape, sparse.column_count
    origin = moments.choose_origins(X, weights, None, 1)[0] if center else np.zeros(total_columns)
    check_weights(weights)
    is_exact = weights is None and not sparse.flags & FRACTIONAL
    if is_exact and sparse.is_indicator and origin[:d].any():  # the count kernel takes no shift
        sample = sparse.select_rows(np.arange(0, n, n // 251 + 1)).to_csr_array()
        origin = np.append(origin[:d] * (sample.mean(axis=0) > _NEARLY_FULL_DENSITY), origin[d:])
    row_starts = np.arange(total_columns + class_count + 1).cumsum()  # of a packed triangle
    scatter = np.empty((total_columns, total_columns))

    def run_task(entries: CSRArrays, span: slice) -> np.ndarray:
        dense = copy_trailing_columns(X, span) - origin[d:]
        sums = np.zeros(row_starts[-1])
        errors = np.zeros(row_starts[-1] - row_starts[d * is_exact])
        block_codes = make_readonly(select_optional(codes, span), np.int32)
        is_countable = is_exact and sparse.is_indicator and not origin[:d].any()
        if is_countable and (length := _get_padded_length(entries[0])):
            workspace = indicators.allocate_workspace(d, length)
            indicators.count_products(
                entries, dense, block_codes, d, length, workspace, sums, errors
            )
        else:
            block_weights = make_readonly(select_optional(weights, span))
            kernels.add_products(
                entries, dense, block_weights, block_codes, d, is_exact, sums, errors
            )
        sums[-len(errors) :] += errors
        return sums

    row_ns, setup_ns = estimate_moments_row_ns(sparse, total_columns), 4.0 * total_columns**2
    for _ in range(3):
        with np.errstate(all="ignore"):  # checked below
            packed = sparse.map_entries(
                run_task, row_ns, add_ignoring_overflow, shift=origin[:d], setup_ns=setup_ns
            )
            diagonal = packed[row_starts[1:] - 1]
            sums_of_squares, counts = diagonal[:total_columns], diagonal[total_columns:]
            class_sums = packed[row_starts[total_columns:-1, None] + np.arange(total_columns)]
            sums = class_sums * center
            divisors = np.where(counts > 0, counts, 1)[:, None]
        if not np.isfinite(diagonal).all() or has_underflow(X, sparse, sums_of_squares):
            return None
        kernels.unpack_products(packed, np.ascontiguousarray((sums / np.sqrt(divisors)).T), scatter)
        is_canceled = sums_of_squares > MAX_CANCELLATION * scatter.diagonal()
        if not is_canceled.any():
            positive_count = count_positive_weights(weights, n)
            means = np.tile(origin, (class_count, 1)), sums / divisors
            column_sums = None if center else class_sums.sum(axis=0)
            return ClassMoments(scatter, counts, *means, 2.0**-52, positive_count, column_sums)
        origin, is_exact = origin + is_canceled * sums.sum(axis=0) / counts.sum(), False
    return None


def _get_padded_length(indptr: np.ndarray) -> int:
    """Return the length of the longest row, or 0 if padding all rows to it would be too slow."""
    max_length = int(np.diff(indptr).max())
    mean_length = int(indptr[-1] - indptr[0]) / (len(indptr) - 1)
    return max_length * (max_length <= min(1.4 * mean_length, 256))


def has_underflow(X: "DesignMatrix", sparse: "SparseMatrix", sums_of_squares: np.ndarray) -> bool:
    """Return True if a column with tiny `sums_of_squares` has tiny values, not a constant."""
    is_tiny = sums_of_squares < MIN_MEAN_SQUARE[FLOAT64] * X.row_count
    if not is_tiny.any():
        return False
    arrays = [copy_trailing_columns(X, slice(0, X.row_count))[:, is_tiny[sparse.column_count :]]]
    if sparse.flags & TINY:
        matrix = sparse.to_csr_array()
        arrays.append(matrix.data[is_tiny[matrix.indices]])
    return any(values[abs(values) < SMALLEST].any() for values in arrays)


def compute_residual_sums(
    Xy: "DesignMatrix",
    X: "SparseMatrix",
    weights: np.ndarray | None,
    origin: np.ndarray,
    coef: np.ndarray,
    prediction_at_origin: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Implement `DesignMatrix.compute_residual_sums` for a sparse X followed by a dense y."""
    model = residuals.pack_model(origin, coef, prediction_at_origin)

    def run_task(entries: CSRArrays, span: slice) -> np.ndarray:
        y, sums = copy_trailing_columns(Xy, span), residuals.allocate_sums(coef)
        if weights is None and not X.flags & (NOT_ONE | FRACTIONAL):
            indicators.add_residual_sums(entries, y, *model, sums)
        else:
            block_weights = make_readonly(select_optional(weights, span))
            kernels.add_residual_sums(entries, y, block_weights, *model, sums)
        return sums

    row_ns = 6 * (X.entries_per_row + 4) * coef.shape[1]
    sums = X.map_entries(run_task, row_ns, merge_sums, setup_ns=50 * coef.size)
    return residuals.round_sums(sums, model[0])


def make_gradient_function(
    Xy: "DesignMatrix",
    X: "SparseMatrix",
    weights: np.ndarray | None,
    loss: ResidualLoss,
    origin: np.ndarray | None,
) -> GradientFunction:
    """Implement `DesignMatrix.make_gradient_function` for a sparse X followed by a dense y."""
    late_shift, y = None, copy_trailing_columns(Xy, slice(0, X.row_count))[:, 0]
    if origin is not None:
        early_shift, late_shift = X.split_shift(origin[:-1])
        X, y = X.subtract_shift(early_shift), y - origin[-1]
    d, row_weights = X.column_count, make_readonly(weights)
    buffers: dict[int, np.ndarray] = {}  # page faults of a wide gradient cost as much as the pass

    def compute_gradient(coef: np.ndarray, intercept: float) -> np.ndarray:
        offset = intercept - (0.0 if late_shift is None else np.einsum("j,j", late_shift, coef))
        model = make_readonly(coef), float(offset)

        def run_task(entries: CSRArrays, span: slice) -> np.ndarray:
            if (out := buffers.get(span.start)) is None:
                out = buffers[span.start] = np.empty(d + 2)
            arguments = entries, y[span], row_weights[span], *model
            if loss.is_quadratic:
                kernels.add_squared_error_gradient(*arguments, out)
            else:
                kernels.add_gradient(*arguments, loss.kernel_code, loss.epsilon, out)
            return out

        out = X.map_entries(run_task, 4 + X.entries_per_row, operator.iadd, setup_ns=4 * d).copy()
        if late_shift is not None:
            out[:d] -= out[d] * late_shift
        return out

    return compute_gradient
