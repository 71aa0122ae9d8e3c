"""Univariate feature scores, for `SelectKBest` and similar selectors of scikit-learn."""

import numpy as np
from scipy.special import fdtrc

from fastml import _threading
from fastml._data import ArrayLike, MatrixLike, as_matrix, as_targets, encode_labels
from fastml._data.inputs import require_single_target
from fastml._data.sources import as_source
from fastml._linalg.rounding import find_varying_columns
from fastml._matrix import DenseMatrix, DesignMatrix
from fastml._matrix.passes.scores import divide_squares
from fastml.moments.factoring import reduce_labeled_batch, reduce_regression_batch

_MIN_UNEXPLAINED = 1e-6  # below this, 1 - r² has lost too many digits


def _read_regression_data(
    X: MatrixLike, y: ArrayLike | None, needs_centering: bool
) -> tuple[DesignMatrix, DesignMatrix, bool, float]:
    """Return X, y, whether they still need centering, and the effective number of rows."""
    if source := as_source(X, y):
        statistics = source.reduce_batches(reduce_regression_batch)
        summary = statistics.summary
        gram_factor = (summary if needs_centering else summary.about_zero()).root()
        if needs_centering:
            std = np.linalg.norm(gram_factor, axis=0) / np.sqrt(summary.weights)
            gram_factor = gram_factor * find_varying_columns(summary.eps, summary.origins[0], std)
        matrix: DesignMatrix = DenseMatrix([gram_factor[:, : statistics.column_count]])
        target = DenseMatrix([gram_factor[:, statistics.column_count :]])
        needs_centering, n = False, summary.weights.item()
    else:
        matrix = as_matrix(X, sparse=True)
        target, n = as_targets(y, matrix.row_count), matrix.row_count
    require_single_target(target)
    return matrix, target, needs_centering, n


def _compute_p_values(f: np.ndarray, *degrees_of_freedom: float) -> np.ndarray:
    """Return the upper tail of the F distribution, in parallel: on wide X it costs a pass."""
    p, task_size = np.empty(len(f)), _threading.compute_task_size(len(f), 150)
    _threading.run_tasks(
        lambda a, b: fdtrc(*degrees_of_freedom, f[a:b], out=p[a:b]), len(f), task_size
    )
    return p


def r_regression(
    X: MatrixLike, y: ArrayLike | None = None, *, center: bool = True, force_finite: bool = True
) -> np.ndarray:
    """Pearson's correlation of each feature with the target.

    Parameters
    ----------
    X : (n, d) array or table, or a source of batches
    y : (n,) array
    center : bool, default=True
        Whether to subtract the means.
    force_finite : bool, default=True
        Whether a constant feature or target gives 0 rather than NaN.

    Returns
    -------
    (d,) array

    Examples
    --------
    >>> from fastml import r_regression
    >>> r_regression([[1, 7], [3, 7], [2, 7]], [1, 2, 3]).round(3)
    array([0.5, 0. ])
    """
    matrix, target, needs_centering, _ = _read_regression_data(X, y, bool(center))
    r = matrix.compute_column_scores(target=target, center=needs_centering)
    return np.where(np.isnan(r), 0.0, r) if force_finite else r


def f_regression(
    X: MatrixLike, y: ArrayLike | None = None, *, center: bool = True, force_finite: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """The F test of a simple linear regression of the target on each feature.

    Parameters
    ----------
    X : (n, d) array or table, or a source of batches
    y : (n,) array
    center : bool, default=True
        Whether the regression has an intercept.
    force_finite : bool, default=True
        Whether a constant gives F = 0 and p = 1 rather than NaN, and a perfect fit the largest
        float rather than infinity.

    Returns
    -------
    f_statistic, p_values : (d,) arrays

    Examples
    --------
    >>> from fastml import f_regression
    >>> f, p = f_regression([[1], [3], [2]], [1, 2, 3])
    >>> f.round(3), p.round(3)
    (array([0.333]), array([0.667]))
    """
    matrix, target, needs_centering, n = _read_regression_data(X, y, bool(center))
    r = matrix.compute_column_scores(target=target, center=needs_centering)
    unexplained, degrees_of_freedom = 1 - r**2, n - 1 - bool(center)
    for j in np.flatnonzero(
        unexplained < _MIN_UNEXPLAINED if degrees_of_freedom > 0 else []
    ).tolist():
        unexplained[j] = _compute_unexplained_fraction(
            matrix.slice_columns(j, j + 1).concatenate_columns(target), needs_centering
        )
    with np.errstate(all="ignore"):
        f = r**2 / unexplained * degrees_of_freedom
    p = _compute_p_values(f, 1, degrees_of_freedom)
    if force_finite and not np.isfinite(f + p).all():
        return np.nan_to_num(f), np.nan_to_num(p, nan=1.0)
    return f, p


def _compute_unexplained_fraction(pair: DesignMatrix, needs_centering: bool) -> float:
    """Return 1 - r² of two columns from their residuals."""
    columns = pair.copy_transposed(pair.copy_rows(slice(0, 1))[0] if needs_centering else None)
    columns /= np.abs(columns).max(axis=1, keepdims=True)
    x, y = columns - columns.mean(axis=1, keepdims=True) if needs_centering else columns
    residual = y - (x @ y) / (x @ x) * x
    return residual @ residual / (y @ y)


def f_classif(X: MatrixLike, y: ArrayLike | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The one-way analysis of variance of each feature by class.

    Parameters
    ----------
    X : (n, d) array or table, or a source of batches
    y : (n,) array
        The classes: numbers or strings.

    Returns
    -------
    f_statistic, p_values : (d,) arrays
        NaN for a constant feature. F is infinite for one that varies only between classes.

    Examples
    --------
    >>> from fastml import f_classif
    >>> f_classif([[0], [2], [10], [12]], ["a", "a", "b", "b"])[0]
    array([50.])
    """
    if source := as_source(X, y):
        statistics = source.reduce_batches(reduce_labeled_batch)
        moments, dtype = statistics.summary.class_moments()[0], statistics.dtype
        k, n = int(np.count_nonzero(moments.counts)), moments.counts.sum()
        with np.errstate(all="ignore"):
            between, within = (
                (moments.compute_between_factor()[0] ** 2).sum(axis=0),
                moments.within.diagonal(),
            )
            ratio = divide_squares(between, within, statistics.summary.eps, moments.origins[0], n)
    else:
        matrix = as_matrix(X, sparse=True)
        classes, codes = encode_labels(y, matrix.row_count, "y")
        k, n, dtype = len(classes), matrix.row_count, matrix.dtype
        ratio = (
            matrix.compute_column_scores(codes=codes, class_count=k) if 2 <= k < n else np.empty(0)
        )
    if not 2 <= k < n:
        raise ValueError(
            f"y needs at least 2 classes and more rows than classes, got {k} class(es) in {n} rows."
        )
    f = ratio * ((n - k) / (k - 1))
    return f.astype(dtype, copy=False), _compute_p_values(f, k - 1, n - k)
