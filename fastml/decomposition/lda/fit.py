"""Linear discriminant analysis: validate the input, pool the classes and solve."""

from collections.abc import Callable
from contextlib import nullcontext
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np

from fastml._data import ArrayLike, MatrixLike, as_matrix, as_weights, encode_labels
from fastml._data.sources import BatchStatistics, as_source
from fastml._errors import make_parameter_error, make_too_few_error, warn_caller
from fastml._matrix import ClassMoments, DesignMatrix
from fastml._threading import configure_blas_threads, limit_blas_threads
from fastml.decomposition.lda.pooling import (
    PooledClasses,
    Shrinkage,
    pool_class_moments,
    pool_classes,
)
from fastml.decomposition.lda.result import LDAResult
from fastml.decomposition.lda.solve import solve_discriminants
from fastml.decomposition.lda.within import require_covariance_memory
from fastml.moments.factored import MAX_STORED_ORDER, MIN_STORED_EIGENVALUE, FactoredMoments
from fastml.moments.factoring import compute_factored_moments, reduce_labeled_batch

STREAMING_ERROR = (
    "only the pooled covariance is accumulated, which excludes shrinkage='auto', a covariance "
    "estimator, and shrinkage together with priors."
)


def lda(
    X: MatrixLike,
    labels: ArrayLike | None = None,
    n_components: int | None = None,
    *,
    priors: ArrayLike | None = None,
    shrinkage: float | str | None = None,
    estimate_covariance: Callable[[np.ndarray], np.ndarray] | None = None,
    store_covariance: bool = False,
    tol: float = 1e-4,
    sample_weight: ArrayLike | None = None,
) -> LDAResult:
    """Find the axes that best separate the classes, and the classifier that goes with them.

    Parameters
    ----------
    X : array-like or table of shape (n, d), or a source of batches
    labels : array-like of shape (n,)
    n_components : int, optional
        Axes that `transform` returns; at most, and by default, ``min(K - 1, d)``.
    priors : array-like of shape (K,), optional
        Class probabilities; by default the weighted class frequencies.
    shrinkage : float or "auto", optional
        Shrinkage of the covariance towards a multiple of the identity, from 0 to 1, or ``"auto"``
        for the Ledoit-Wolf estimate on each class's standardized columns.
    estimate_covariance : callable, optional
        Maps the rows of one class to their covariance, in place of `shrinkage`.
    store_covariance : bool
        Form the covariance even for wide data, which does not need it.
    tol : float
        Standard deviation, in standardized columns, assigned to a direction that has
        between-class variance but no within-class variance.
    sample_weight : array-like of shape (n,), optional
        Interpreted as in `covariance`. A class of total weight 0 is dropped.

    Returns
    -------
    LDAResult

    Examples
    --------
    >>> import fastml
    >>> result = fastml.lda([[0], [2], [4], [6]], ["low", "low", "high", "high"])
    >>> result.predict([[2.9], [3.1]]).tolist(), result.eigenvalues.round(6)
    (['low', 'high'], array([4.]))
    """
    options = LDAOptions(
        n_components, priors, shrinkage, estimate_covariance, store_covariance, tol
    )
    if source := as_source(X, labels, sample_weight):
        options.require_streamable()
        return fit_lda_from_statistics(source.reduce_batches(reduce_labeled_batch), options)
    return fit_lda_from_matrix(as_matrix(X, sparse=True), labels, sample_weight, options)[0]


class LDAOptions(NamedTuple):
    """The arguments of `lda` that are not data."""

    n_components: int | None
    priors: ArrayLike | None
    shrinkage: float | str | None
    estimate_covariance: Callable[[np.ndarray], np.ndarray] | None
    store_covariance: bool
    tol: float

    @property
    def needs_class_covariances(self) -> bool:
        """True if the model needs per-class covariances, not only the pooled one."""
        is_prior_weighted = bool(self.shrinkage) and self.priors is not None
        return (
            is_prior_weighted
            or isinstance(self.shrinkage, str)
            or self.estimate_covariance is not None
        )

    def require_streamable(self) -> None:
        _validate_shrinkage(self.shrinkage, self.estimate_covariance is not None, False)
        if self.needs_class_covariances:
            raise ValueError(f"Cannot fit batches: {STREAMING_ERROR}")

    def validate_for_shape(self, row_count: int, column_count: int, K: int) -> "LDAOptions":
        if row_count < 2:
            raise make_too_few_error("sample", (row_count, column_count), 2)
        if K < 2:
            raise ValueError("LDA needs at least 2 classes, but the labels contain only 1 class.")
        if row_count == K:
            raise ValueError(
                "The number of samples must be more than the number of classes. "
                f"Got {row_count} samples and {K} classes."
            )
        max_count = min(K - 1, column_count)
        component_count = max_count if self.n_components is None else self.n_components
        if not (isinstance(component_count, Integral) and component_count >= 1):
            raise make_parameter_error(
                "n_components", "an integer of at least 1 or None", component_count
            )
        if component_count > max_count:
            raise ValueError(
                "n_components cannot be larger than min(n_features, n_classes - 1). "
                f"Got {component_count}, and that limit is {max_count}."
            )
        if not (isinstance(self.tol, Real) and 0 <= self.tol < np.inf):
            raise make_parameter_error("tol", "a finite number of at least 0", self.tol)
        priors = None if self.priors is None else _validate_priors(self.priors, K)
        return self._replace(
            n_components=int(component_count), priors=priors, tol=max(float(self.tol), 1e-7)
        )


def fit_lda_from_matrix(
    X: DesignMatrix,
    labels: ArrayLike | None,
    sample_weight: ArrayLike | None,
    options: LDAOptions,
    labels_name: str = "labels",
) -> tuple[LDAResult, FactoredMoments | None]:
    """Return `lda` of `X`, and its moments if they were computed and are small enough to store."""
    n, d = X.row_count, X.column_count
    weights = as_weights(sample_weight, n)
    classes, codes = encode_labels(labels, n, labels_name)
    if weights is not None:
        is_present = np.bincount(codes, weights) > 0
        if not is_present.all():
            new_codes = np.maximum(np.cumsum(is_present, dtype=np.int32) - 1, 0)
            classes, codes = classes[is_present], new_codes[codes]
    _validate_shrinkage(
        options.shrinkage, options.estimate_covariance is not None, weights is not None
    )
    options = options.validate_for_shape(n, d, len(classes))
    # One limit for all steps of a small wide fit, since each change of the thread count takes time.
    is_small_wide = n < d and n * n * d < 1e7 and options.estimate_covariance is None
    with limit_blas_threads() if is_small_wide else nullcontext():
        pooled = pool_classes(
            X,
            codes,
            len(classes),
            weights,
            None if options.priors is None else np.asarray(options.priors),
            options.shrinkage,
            options.estimate_covariance,
            options.store_covariance,
        )
        result = _solve_pooled(pooled, classes, options, min(n, d))
    summary = None
    if (
        (class_moments := pooled.moments)
        and d <= MAX_STORED_ORDER
        and not options.needs_class_covariances
    ):
        means = class_moments.counts, class_moments.origins, class_moments.offsets
        summary = FactoredMoments(*means, n, X.eps, class_moments.within, classes=classes)
        if pooled.within.variances.min(initial=1.0) < MIN_STORED_EIGENVALUE:
            summary = compute_factored_moments(X, weights, classes, codes)
    return result, summary


def fit_lda_from_statistics(statistics: BatchStatistics, options: LDAOptions) -> LDAResult:
    """Return `lda` of the `statistics` from `reduce_labeled_batch`."""
    summary, d = statistics.summary, statistics.column_count
    require_covariance_memory(statistics.make_empty_matrix())
    (class_moments, compute_projected_gram), is_present = (
        summary.class_moments(),
        summary.weights > 0,
    )
    options = options.validate_for_shape(statistics.row_count, d, int(is_present.sum()))
    means = (
        class_moments.counts[is_present],
        class_moments.origins[is_present],
        class_moments.offsets[is_present],
    )
    intensity = float(options.shrinkage or 0)
    moments, shrinkage_terms = (
        ClassMoments(class_moments.within, *means, class_moments.precision),
        Shrinkage(1 - intensity, intensity),
    )
    pooled = pool_class_moments(
        moments, shrinkage_terms, compute_projected_gram, summary.eps, np.ones(d)
    )
    assert pooled is not None  # the products are float64
    if options.priors is not None:
        pooled = pooled._replace(priors=np.asarray(options.priors))
    return _solve_pooled(pooled, summary.classes[is_present], options, d)


def _solve_pooled(
    pooled: PooledClasses, classes: np.ndarray, options: LDAOptions, order: int
) -> LDAResult:
    assert options.n_components is not None
    with configure_blas_threads(max(len(classes), order)):
        return solve_discriminants(pooled, classes, options.n_components, options.tol)


def _validate_shrinkage(shrinkage: object, has_estimator: bool, has_weights: bool) -> None:
    is_fraction = isinstance(shrinkage, Real) and 0 <= float(shrinkage) <= 1
    is_auto = isinstance(shrinkage, str) and shrinkage == "auto"
    if not (shrinkage is None or is_fraction or is_auto):
        raise make_parameter_error("shrinkage", "None, 'auto' or from 0 to 1", shrinkage)
    if has_estimator and shrinkage:
        raise ValueError(
            f"Pass shrinkage or a covariance estimator, not both. Got shrinkage={shrinkage!r}."
        )
    if has_estimator and has_weights:
        raise ValueError("A covariance estimator takes no sample_weight; use shrinkage instead.")


def _validate_priors(priors: ArrayLike, class_count: int) -> np.ndarray:
    if not np.ndim(np.asarray(priors)):
        raise make_parameter_error("priors", "an array or None", priors)
    priors = np.asarray(priors, dtype=np.float64)
    if priors.shape != (class_count,):
        raise ValueError(
            f"priors must have one value for each of {class_count} classes, "
            f"got shape {priors.shape}."
        )
    total = priors.sum()
    if not ((priors >= 0).all() and 0 < total < np.inf):
        raise ValueError(f"priors must be non-negative and finite, and not all zero. Got {priors}.")
    if abs(total - 1) > 1e-5:
        warn_caller(f"The priors do not sum to 1 but to {total:.6g}, so they are rescaled.")
    return priors / total
