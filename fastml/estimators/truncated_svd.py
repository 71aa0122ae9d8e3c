"""Truncated singular value decomposition with scikit-learn's interface."""

from typing import ClassVar, Self

import numpy as np

from fastml._data import ArrayLike, MatrixLike, as_weights
from fastml._data.sources import BatchReducer, BatchStatistics
from fastml._matrix import DesignMatrix
from fastml.decomposition.coordinates import compute_coordinates
from fastml.decomposition.truncated_svd import (
    TruncatedSVDResult,
    fit_svd_from_matrix,
    fit_svd_from_summary,
)
from fastml.estimators._base import (
    Constraints,
    accept_integers,
    accept_options,
    check_integer,
    check_number,
)
from fastml.estimators._methods import wrap_public_methods
from fastml.estimators._routing import UNWEIGHTED
from fastml.estimators._streaming import StreamingTransformer, filter_ignored_target
from fastml.estimators._svd_options import make_stopping_rule
from fastml.estimators._transformers import ComponentsMixin
from fastml.moments.factoring import reduce_unlabeled_batch


@wrap_public_methods
class TruncatedSVD(ComponentsMixin, StreamingTransformer):
    """The best approximation of X of a given rank, without centering: latent semantic analysis.

    Parameters
    ----------
    n_components : int
        At most the number of columns.
    algorithm : {"auto", "arpack", "randomized"}
        "auto" and "arpack" converge, by the cheapest solver. "randomized" lets an iterative
        solver stop early, at about the accuracy of `n_iter` power iterations or better.
    n_iter : int
        Used by "randomized" only.
    tol : float
        With "arpack", the relative accuracy of the singular values at which to stop, if positive.
    n_oversamples, power_iteration_normalizer, random_state
        Ignored; accepted for scikit-learn compatibility. Every solver is deterministic.
    verbose : bool
        Whether to show a progress bar over a source of batches.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features_in_)
        Right singular vectors, by decreasing singular value. The largest entry of each is positive.
    singular_values_ : ndarray of shape (n_components,)
    explained_variance_, explained_variance_ratio_ : ndarray of shape (n_components,)
        The variance of X along each component, and its fraction of the total.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Present if X had named columns.

    Examples
    --------
    >>> from fastml import TruncatedSVD
    >>> model = TruncatedSVD(1).fit([[3, 4], [6, 8], [6, 8]])
    >>> model.components_.round(6), model.singular_values_.round(6)
    (array([[0.6, 0.8]]), array([15.]))
    """

    _result_names = (
        "components_",
        "singular_values_",
        "explained_variance_",
        "explained_variance_ratio_",
    )
    __metadata_request__fit = UNWEIGHTED
    _accepts_sparse = True
    _accepts_device = True
    _constraints: ClassVar[Constraints] = {
        "n_components": check_integer,
        "algorithm": accept_options("auto", "arpack", "randomized"),
        "n_iter": accept_integers(0),
        "n_oversamples": check_integer,
        "power_iteration_normalizer": accept_options("auto", "QR", "LU", "none"),
        "tol": check_number,
    }

    def __init__(
        self,
        n_components: int = 2,
        *,
        algorithm: str = "auto",
        n_iter: int = 5,
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: int | np.random.RandomState | None = None,
        tol: float = 0.0,
        verbose: bool = False,
    ) -> None:
        self.n_components = n_components
        self.algorithm = algorithm
        self.n_iter = n_iter
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state
        self.tol = tol
        self.verbose = verbose

    def fit(
        self, X: MatrixLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Find the components of X. A weight counts as that many copies of a row; y is ignored."""
        if not self._fit_source(X, filter_ignored_target(y), sample_weight):
            matrix = self._read_matrix(X)
            rule = make_stopping_rule(self.algorithm, self.tol, self.n_iter)
            weights = as_weights(sample_weight, matrix.row_count)
            result, summary = fit_svd_from_matrix(matrix, weights, int(self.n_components), rule)
            self._store_result(result, matrix)
            self._store_summary(summary, matrix)
        return self

    def transform(self, X: MatrixLike) -> np.ndarray:
        """Return ``X @ components_.T``."""
        matrix = self._read_query_matrix(X)
        zeros = np.zeros(matrix.column_count)
        return compute_coordinates(matrix, self.components_.T, zeros, zeros)

    def _make_batch_reducer(self) -> BatchReducer:
        return reduce_unlabeled_batch

    def _fit_statistics(self, statistics: BatchStatistics) -> None:
        result = fit_svd_from_summary(statistics.summary, int(self.n_components))
        self._store_result(result, statistics.make_empty_matrix())

    def _store_result(self, result: TruncatedSVDResult, template: DesignMatrix) -> None:
        dtype = template.dtype
        self.components_ = result.components.astype(dtype, copy=False)
        self.singular_values_ = result.singular_values.astype(dtype, copy=False)
        self.explained_variance_ = result.explained_variance.astype(dtype, copy=False)
        self.explained_variance_ratio_ = result.explained_variance_ratio.astype(dtype, copy=False)
        self._store_features(template)
