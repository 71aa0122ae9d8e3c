"""Linear discriminant analysis with scikit-learn's interface."""

from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, ClassNamePrefixFeaturesOutMixin, clone
from sklearn.exceptions import NotFittedError

from fastml._data import ArrayLike, MatrixLike, as_matrix
from fastml._data.sources import Batch, BatchReducer, BatchStatistics
from fastml._errors import make_parameter_error
from fastml._matrix import DesignMatrix
from fastml.decomposition.lda import LDAResult
from fastml.decomposition.lda.fit import (
    STREAMING_ERROR,
    LDAOptions,
    fit_lda_from_matrix,
    fit_lda_from_statistics,
)
from fastml.estimators._base import Constraints, accept_options, check_flag
from fastml.estimators._edits import is_edited
from fastml.estimators._labels import compute_accuracy, read_batch_labels, validate_labels
from fastml.estimators._methods import wrap_public_methods
from fastml.estimators._routing import UNWEIGHTED
from fastml.estimators._state import delete_attributes
from fastml.estimators._streaming import StreamingTransformer
from fastml.estimators._transformers import DtypePreservingMixin
from fastml.moments.factored import FactoredMoments
from fastml.moments.factoring import compute_factored_moments


@wrap_public_methods
class LinearDiscriminantAnalysis(
    DtypePreservingMixin, ClassNamePrefixFeaturesOutMixin, ClassifierMixin, StreamingTransformer
):
    """Linear discriminant analysis: a classifier, and the projection that best separates classes.

    Parameters
    ----------
    solver : {"svd", "lsqr", "eigen"}
        All give the same model and support every option. As in scikit-learn, the last two
        imply `store_covariance`, unless there are more columns than rows.
    shrinkage : float or "auto", optional
        Shrinkage of the covariance towards a multiple of the identity, from 0 to 1, or ``"auto"``
        for the Ledoit-Wolf estimate.
    priors : array-like of shape (n_classes,), optional
        Class probabilities; by default the class frequencies.
    n_components : int, optional
        Axes that `transform` returns; at most, and by default, ``min(n_classes - 1, n_features)``.
    store_covariance : bool
        Keep `covariance_`.
    tol : float
        Standard deviation, in standardized columns, assigned to a direction that has
        between-class variance but no within-class variance.
    covariance_estimator : estimator, optional
        A clone is fitted to each class, and its ``covariance_`` used in place of `shrinkage`.
    verbose : bool
        Whether to show a progress bar over a source of batches.

    Attributes
    ----------
    classes_, priors_ : ndarray of shape (n_classes,)
    means_ : ndarray of shape (n_classes, n_features_in_)
    xbar_ : ndarray of shape (n_features_in_,)
        Prior-weighted mean of `means_`.
    coef_, intercept_ : ndarray
        The decision function: one row per class, or a single row for two classes.
    scalings_ : ndarray of shape (n_features_in_, min(n_classes - 1, n_features_in_))
        Discriminant axes, of unit within-class variance.
    explained_variance_ratio_ : ndarray of shape (n_components,)
    covariance_ : ndarray of shape (n_features_in_, n_features_in_)
        Within-class covariance of the model.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Present if X had named columns.

    Examples
    --------
    >>> from fastml import LinearDiscriminantAnalysis
    >>> model = LinearDiscriminantAnalysis().fit([[0], [2], [4], [6]], [0, 0, 1, 1])
    >>> model.predict_proba([[3], [4]]).round(3)
    array([[0.5  , 0.5  ],
           [0.018, 0.982]])
    """

    _result_names = (
        "classes_",
        "priors_",
        "means_",
        "xbar_",
        "coef_",
        "intercept_",
        "scalings_",
        "explained_variance_ratio_",
        "covariance_",
        "_n_features_out",
    )
    _result: LDAResult | None = None
    _accepts_device = True
    _constraints: ClassVar[Constraints] = {
        "solver": accept_options("svd", "lsqr", "eigen"),
        "store_covariance": check_flag,
    }
    __metadata_request__fit = UNWEIGHTED

    def __init__(
        self,
        solver: str = "svd",
        shrinkage: float | str | None = None,
        priors: ArrayLike | None = None,
        n_components: int | None = None,
        store_covariance: bool = False,
        tol: float = 1e-4,
        covariance_estimator: BaseEstimator | None = None,
        verbose: bool = False,
    ) -> None:
        self.solver = solver
        self.shrinkage = shrinkage
        self.priors = priors
        self.n_components = n_components
        self.store_covariance = store_covariance
        self.tol = tol
        self.covariance_estimator = covariance_estimator
        self.verbose = verbose

    def fit(
        self, X: MatrixLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit the model to the classes y. Weights are interpreted as in `covariance`."""
        if not self._fit_source(X, y, sample_weight):
            options = self._get_options()
            self._require_target(y)
            matrix = as_matrix(X)
            result, summary = fit_lda_from_matrix(
                matrix, validate_labels(y), sample_weight, options, "y"
            )
            self._store_result(result, matrix)
            self._store_summary(summary, matrix)
        return self

    def _get_streaming_error(self) -> str | None:
        return STREAMING_ERROR if self._get_options().needs_class_covariances else None

    def partial_fit(
        self,
        X: MatrixLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        classes: ArrayLike | None = None,
    ) -> Self:
        """Add rows to those seen so far. Any batching gives the model that one `fit` would.

        `classes` is accepted and not needed: a class may first appear in any batch. The method
        is absent with ``shrinkage="auto"``, a covariance estimator, or shrinkage with priors.
        """
        return super().partial_fit(X, y, sample_weight)

    def _get_options(self) -> LDAOptions:
        estimate = None if self.covariance_estimator is None else self._estimate_covariance
        return LDAOptions(
            self.n_components,
            self.priors,
            self.shrinkage,
            estimate,
            self.store_covariance,
            self.tol,
        )

    def _make_batch_reducer(self) -> BatchReducer:
        self._get_options().require_streamable()
        return _reduce_batch

    def _fit_statistics(self, statistics: BatchStatistics) -> None:
        self._store_result(
            fit_lda_from_statistics(statistics, self._get_options()), statistics.make_empty_matrix()
        )

    def _store_result(self, result: LDAResult, template: DesignMatrix) -> None:
        dtype = template.dtype
        self.classes_ = result.classes
        self.priors_ = result.priors.astype(dtype, copy=False)
        self.means_ = result.means.astype(dtype, copy=False)
        self.xbar_ = result.centre.astype(dtype, copy=False)
        self.coef_ = result.coef.astype(dtype)  # copy, to detect in-place edits
        self.intercept_ = result.intercept.astype(dtype)
        self.scalings_ = result.scalings.astype(dtype, copy=False)
        self.explained_variance_ratio_ = result.explained_variance_ratio.astype(dtype, copy=False)
        delete_attributes(self, "covariance_")
        if result.covariance is not None and (self.store_covariance or self.solver != "svd"):
            self.covariance_ = result.covariance.astype(dtype, copy=False)
        self._result = replace(result, covariance=None)
        self._n_features_out = result.n_components
        self._store_features(template)

    def transform(self, X: MatrixLike) -> np.ndarray:
        """Return the coordinates of X on the discriminant axes."""
        matrix = self._read_query_matrix(X)
        return self._get_projection().transform(matrix)

    def decision_function(self, X: MatrixLike) -> np.ndarray:
        """Return log-posteriors up to a constant per row; for two classes, the log-odds."""
        matrix = self._read_query_matrix(X)
        return self._get_classifier().decision_function(matrix)

    def predict(self, X: MatrixLike) -> np.ndarray:
        """Return the most probable class of each row."""
        matrix = self._read_query_matrix(X)
        return self._get_classifier().predict(matrix)

    def predict_proba(self, X: MatrixLike) -> np.ndarray:
        """Return the posterior probability of each class."""
        matrix = self._read_query_matrix(X)
        return self._get_classifier().predict_proba(matrix)

    def predict_log_proba(self, X: MatrixLike) -> np.ndarray:
        """Return the logarithm of `predict_proba`, also where that underflows."""
        matrix = self._read_query_matrix(X)
        return self._get_classifier().predict_proba(matrix, log=True)

    def score(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the weighted accuracy of `predict` on X."""
        self._require_target(y)
        return compute_accuracy(y, self.predict(X), sample_weight)

    def _get_projection(self) -> LDAResult:
        """Return the float64 result, updated with `scalings_` and `xbar_` if they were modified."""
        if (result := self._result) is None:
            raise NotFittedError(
                "transform requires a call to fit; assigned attributes are not sufficient."
            )
        if is_edited(self.scalings_, result.scalings):
            result = replace(result, scalings=np.asarray(self.scalings_, float))
        if is_edited(self.xbar_, result.centre):
            center = np.asarray(self.xbar_, float)
            result = replace(result, centre=center, centre_remainder=np.zeros_like(center))
        return result

    def _get_classifier(self) -> LDAResult:
        """Return the float64 result, updated with the decision rule if the user modified it."""
        result = self._result or _make_empty_result(np.shape(self.coef_)[1])
        if self.classes_ is not result.classes:
            result = replace(result, classes=np.asarray(self.classes_))
        if is_edited(self.coef_, result.coef) or is_edited(self.intercept_, result.intercept):
            coef = np.asarray(self.coef_, float)
            intercept = np.full(len(coef), self.intercept_, float)
            result = replace(
                result, coef=coef, level=intercept, centre=np.zeros_like(result.centre)
            )
        return result

    def _estimate_covariance(self, X_class: np.ndarray) -> np.ndarray:
        estimator = clone(self.covariance_estimator, safe=False)
        if hasattr(estimator, "fit"):
            estimator.fit(X_class)
        if not hasattr(estimator, "covariance_"):
            raise make_parameter_error(
                "covariance_estimator", "an estimator whose fit sets covariance_", estimator
            )
        return estimator.covariance_


def _make_empty_result(d: int) -> LDAResult:
    """Return a model without classes, the base for attributes assigned without `fit`."""
    empty, empty_matrix, zeros = np.empty(0), np.empty((0, d)), np.zeros(d)
    return LDAResult(
        empty,
        empty,
        empty_matrix,
        zeros,
        zeros,
        empty_matrix.T,
        empty,
        0,
        empty_matrix,
        empty,
        empty,
        None,
    )


def _reduce_batch(batch: Batch) -> FactoredMoments:
    return compute_factored_moments(batch.X, batch.read_weights(), *read_batch_labels(batch))
