"""Computing the `FactoredMoments` of a batch of rows."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce, singledispatch

import numpy as np

from fastml._data import require_memory
from fastml._data.sources import Batch
from fastml._errors import MagnitudeError
from fastml._linalg.eigen_refinement import FLOAT32_TOLERANCE
from fastml._linalg.gram_factor import compute_accurate_factor, is_well_conditioned
from fastml._linalg.spectrum import EPS
from fastml._matrix import ClassMoments, DesignMatrix, DeviceMatrix
from fastml._matrix.arrays import Array, copy_arrays_to_host
from fastml._matrix.passes.centering import center_rows
from fastml._matrix.weight_statistics import compute_weight_statistics
from fastml._matrix.weights import count_positive_weights, select_optional
from fastml._threading import SMALL_CHOLESKY, configure_blas_threads

from .factored import FEW_ROWS, MAX_JOINT_TARGETS, FactoredMoments, compress_roots, drop_zero_rows
from .limits import MIN_MAGNITUDE, require_summable

_TOLERANCE = 1e-10
_BLOCK_VALUES = 2**18


def compute_factored_moments(
    X: DesignMatrix,
    weights: np.ndarray | None = None,
    classes: np.ndarray | None = None,
    codes: np.ndarray | None = None,
    *,
    n_targets: int = 0,
) -> FactoredMoments:
    """Summarize X, with a second pass if it is ill-conditioned. `weights` must be validated."""
    d, k = X.column_count, 1 if classes is None else len(classes)
    if n_targets > max(d - n_targets, MAX_JOINT_TARGETS):
        return _factor_by_qr(X, weights, classes, codes, n_targets)
    if X.row_count <= max(d, FEW_ROWS):
        return _factor_by_qr(X, weights, classes, codes)
    try:
        moments = X.compute_moments(weights, codes, k, allow_float32=True)
    except MagnitudeError:  # only a whole column can be too small, which `root` checks
        return _factor_by_qr(X, weights, classes, codes)
    with configure_blas_threads(d, SMALL_CHOLESKY):
        if moments.precision > _TOLERANCE and not _is_float32_accurate(moments, d - n_targets):
            moments = X.compute_moments(weights, codes, k)
        is_accurate = moments.precision > _TOLERANCE or is_well_conditioned(
            moments.within, EPS / _TOLERANCE
        )
    result = FactoredMoments(
        moments.counts,
        moments.origins,
        moments.offsets,
        moments.positive_count,
        X.eps,
        moments.within if is_accurate else None,
        classes=classes,
        weight_statistics=compute_weight_statistics(weights),
    )
    if is_accurate:
        return result

    def compute_projected_gram(basis: np.ndarray) -> np.ndarray:
        return X.compute_projected_scatter(weights, basis, moments.means, codes)

    with configure_blas_threads(d):
        return replace(
            result, roots=(compute_accurate_factor(moments.within, compute_projected_gram),)
        )


def _factor_by_qr(
    X: DesignMatrix,
    weights: np.ndarray | None,
    classes: np.ndarray | None,
    codes: np.ndarray | None,
    n_separate_targets: int = 0,
) -> FactoredMoments:
    """Summarize X without squaring it: each block of centered rows is its own Gram factor."""
    if X.row_count <= max(X.column_count, FEW_ROWS):  # the rows are their own summary
        X, weights, codes = X.copy_to_host(weights, codes)
    block_row_count = max(
        _BLOCK_VALUES // X.column_count, X.column_count - n_separate_targets, FEW_ROWS
    )
    if X.row_count > block_row_count:

        def factor_block(start: int) -> FactoredMoments:
            block = slice(start, start + block_row_count)
            block_weights, block_codes = (
                select_optional(weights, block),
                select_optional(codes, block),
            )
            X_block = X.slice_rows(start, start + block_row_count)
            return _factor_by_qr(X_block, block_weights, classes, block_codes, n_separate_targets)

        X.require_finite()  # reports the row index within the batch
        return reduce(operator.add, map(factor_block, range(0, X.row_count, block_row_count)))
    positive_count = count_positive_weights(weights, X.row_count)
    *means, deviations = _center_block(X, weights, codes, 1 if classes is None else len(classes))
    return FactoredMoments(
        means[0],
        means[1],
        means[2],
        positive_count,
        X.eps,
        roots=compress_roots(drop_zero_rows(deviations), n_separate_targets),
        classes=classes,
        weight_statistics=compute_weight_statistics(weights),
        n_separate_targets=n_separate_targets,
    )


def _is_float32_accurate(moments: ClassMoments, n_features: int) -> bool:
    """Return True if float32 products suffice. The residual may be one digit less accurate."""
    min_eigenvalue, features = moments.precision / FLOAT32_TOLERANCE, slice(n_features)
    if n_features < len(moments.within) and not is_well_conditioned(
        moments.within, min_eigenvalue / 10
    ):
        return False
    return is_well_conditioned(moments.within[features, features], min_eigenvalue)


def reduce_unlabeled_batch(batch: Batch) -> FactoredMoments:
    return compute_factored_moments(batch.X, batch.read_weights())


def reduce_labeled_batch(batch: Batch) -> FactoredMoments:
    return compute_factored_moments(batch.X, batch.read_weights(), *batch.read_labels())


def reduce_regression_batch(batch: Batch) -> FactoredMoments:
    """Summarize X followed by y."""
    targets = batch.read_targets()
    return compute_factored_moments(
        batch.X.concatenate_columns(targets), batch.read_weights(), n_targets=targets.column_count
    )


@singledispatch
def _center_block(
    X: DesignMatrix, weights: np.ndarray | None, codes: np.ndarray | None, class_count: int
) -> Sequence[np.ndarray]:
    """Return the result of `center_rows` for a dense copy of X, after checking its magnitude."""
    if not X.is_cheap_to_densify:
        description = f"the dense summary of {X.row_count:,} rows of {X.column_count:,} columns"
        require_memory(
            32 * X.row_count * X.column_count, description, "fit the sparse matrix whole"
        )
    values = X.copy_rows(slice(0, X.row_count))
    max_weight = None if weights is None else float(weights[weights.argmax()])
    _check_magnitude(X, np.abs(values).max(), max_weight)
    if X.row_count == class_count == 1:
        weight = np.ones(1) if weights is None else weights.copy()
        return weight, values, np.zeros(values.shape), values[:0]
    return center_rows(np, values, weights, codes, class_count)


@_center_block.register
def _factor_device_block(
    X: DeviceMatrix, weights: Array, codes: Array, class_count: int
) -> Sequence[np.ndarray]:
    """Return the triangular factor in place of the centered rows, which stay on the device."""
    max_weight = None if weights is None else float(X.xp.max(weights))
    _check_magnitude(X, X.compute_max_abs().max(), max_weight)
    *means, deviations = center_rows(X.xp, X.read_values(), weights, codes, class_count)
    return copy_arrays_to_host([*means, X.xp.linalg.qr(deviations)[1]])


def _check_magnitude(X: DesignMatrix, max_abs: float, max_weight: float | None) -> None:
    if not max_abs < 1 / MIN_MAGNITUDE:
        X.require_finite()
        raise X.make_magnitude_error(is_overflow=True)
    if max_weight is not None:
        require_summable(max_weight * X.row_count, max_abs)
