"""Principal component analysis with scikit-learn's interface."""

from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin

from fastml._data import ArrayLike, MatrixLike
from fastml._data.sources import BatchStatistics
from fastml._matrix import DesignMatrix
from fastml.decomposition.pca import PCAResult
from fastml.decomposition.pca.fit import fit_pca_from_matrix, fit_pca_from_statistics
from fastml.decomposition.pca.missing import (
    fit_pca_with_missing,
    score_with_missing,
    transform_with_missing,
)
from fastml.estimators._base import (
    Constraints,
    accept_integers,
    accept_options,
    accept_value,
    check_flag,
    check_integer,
    check_number,
)
from fastml.estimators._edits import is_edited
from fastml.estimators._methods import wrap_public_methods
from fastml.estimators._missing import MissingValuesMixin
from fastml.estimators._routing import UNWEIGHTED
from fastml.estimators._steps import AffineStep
from fastml.estimators._streaming import StreamingTransformer, filter_ignored_target
from fastml.estimators._svd_options import make_stopping_rule
from fastml.estimators._transformers import DtypePreservingMixin
from fastml.moments.affine import AffineMap


@wrap_public_methods
class PCA(
    DtypePreservingMixin,
    ClassNamePrefixFeaturesOutMixin,
    StreamingTransformer,
    MissingValuesMixin,
    AffineStep,
):
    """Principal component analysis.

    Parameters
    ----------
    n_components : int, float, "mle" or None
        A count; a fraction of the variance to exceed, between 0 and 1; ``"mle"`` for Minka's
        estimate of the dimension; or None for all.
    whiten : bool
        Scale the output to unit variance. A component of no variance gives 0.
    svd_solver : {"auto", "full", "covariance_eigh", "arpack", "randomized"}
        The solver is selected by cost, and converges. "randomized" lets an iterative solver stop
        early, at about the accuracy of `iterated_power` power iterations or better.
    tol : float
        With "arpack", the relative accuracy of the singular values at which to stop, if positive.
    iterated_power : int or "auto"
        Used by "randomized" only; "auto" is 7.
    copy, n_oversamples, power_iteration_normalizer, random_state
        Ignored; accepted for scikit-learn compatibility. X is never modified, and every solver is
        deterministic.
    missing : {"raise", "em"}
        With "em", NaN and nulls are missing values, and the fit maximizes the likelihood of the
        observed ones. X must then be dense and in memory.
    verbose : bool
        Whether to show a progress bar over a source of batches.

    Attributes
    ----------
    components_ : ndarray of shape (n_components_, n_features_in_)
        Orthonormal axes, by decreasing variance. The largest entry of each is positive.
    explained_variance_, explained_variance_ratio_, singular_values_ : ndarray
        For each axis: its variance, its fraction of the total, and its singular value.
    mean_ : ndarray of shape (n_features_in_,)
    noise_variance_ : float
        Mean variance of the discarded components.
    n_components_, n_samples_, n_features_in_ : int
    feature_names_in_ : ndarray of str
        Present if X had named columns.

    Examples
    --------
    >>> from fastml import PCA
    >>> PCA(1).fit_transform([[0, 0], [3, 4], [6, 8]]).round(6) + 0
    array([[-5.],
           [ 0.],
           [ 5.]])
    """

    _result_names = (
        "components_",
        "explained_variance_",
        "explained_variance_ratio_",
        "singular_values_",
        "mean_",
        "noise_variance_",
        "n_components_",
        "n_samples_",
        "_n_features_out",
    )
    _result: PCAResult | None = None
    _accepts_sparse = True
    _accepts_device = True
    _constraints: ClassVar[Constraints] = {
        **MissingValuesMixin._constraints,
        "copy": check_flag,
        "whiten": check_flag,
        "svd_solver": accept_options("auto", "full", "covariance_eigh", "arpack", "randomized"),
        "tol": check_number,
        "iterated_power": accept_value("auto", accept_integers(0)),
        "n_oversamples": check_integer,
        "power_iteration_normalizer": accept_options("auto", "QR", "LU", "none"),
    }

    __metadata_request__fit = UNWEIGHTED

    def __init__(
        self,
        n_components: int | float | str | None = None,
        *,
        copy: bool = True,
        whiten: bool = False,
        svd_solver: str = "auto",
        tol: float = 0.0,
        iterated_power: int | str = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: int | np.random.RandomState | None = None,
        missing: str = "raise",
        verbose: bool = False,
    ) -> None:
        self.n_components = n_components
        self.copy = copy
        self.whiten = whiten
        self.svd_solver = svd_solver
        self.tol = tol
        self.iterated_power = iterated_power
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state
        self.missing = missing
        self.verbose = verbose

    def fit(
        self, X: MatrixLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Find the components of X. Weights are interpreted as in `covariance`; y is ignored."""
        if not self._fit_source(X, filter_ignored_target(y), sample_weight):
            matrix = self._read_matrix(X)
            rule = make_stopping_rule(self.svd_solver, self.tol, self.iterated_power)
            arguments = matrix, self.n_components, sample_weight, rule
            result, summary = self._dispatch_missing(
                X, fit_pca_from_matrix, fit_pca_with_missing, *arguments
            )
            self._store_result(result, matrix, matrix.row_count)
            self._store_summary(summary, matrix)
        return self

    def _fit_statistics(self, statistics: BatchStatistics) -> None:
        self._store_result(
            fit_pca_from_statistics(statistics, self.n_components),
            statistics.make_empty_matrix(),
            statistics.row_count,
        )

    def _store_result(self, result: PCAResult, template: DesignMatrix, row_count: int) -> None:
        self._result, dtype = result, template.dtype
        self.components_ = result.components.astype(dtype, copy=False)
        self.explained_variance_ = result.explained_variance.astype(dtype, copy=False)
        self.explained_variance_ratio_ = result.explained_variance_ratio.astype(dtype, copy=False)
        self.singular_values_ = result.singular_values.astype(dtype, copy=False)
        self.mean_ = result.mean.astype(dtype, copy=False)
        self.noise_variance_ = dtype.type(result.noise_variance)
        self.n_components_ = self._n_features_out = len(result.components)
        self.n_samples_ = row_count
        self._store_features(template)

    def transform(self, X: MatrixLike) -> np.ndarray:
        """Return the coordinates of X on the components; for an incomplete row, their mean."""
        matrix, model = self._read_query_matrix(X), self._get_model()
        return self._dispatch_missing(
            X, PCAResult.transform, transform_with_missing, model, matrix, whiten=self.whiten
        )

    def inverse_transform(self, X: MatrixLike) -> np.ndarray:
        """Return the points that have the coordinates X."""
        return self._get_model().inverse_transform(X, whiten=self.whiten)

    def score_samples(self, X: MatrixLike) -> np.ndarray:
        """Return the log-likelihood of each row under probabilistic PCA."""
        matrix, model = self._read_query_matrix(X), self._get_model()
        return self._dispatch_missing(
            X, PCAResult.log_likelihood, score_with_missing, model, matrix
        )

    def get_covariance(self) -> np.ndarray:
        """Return the covariance of the probabilistic model."""
        return self._get_model().covariance().astype(self.components_.dtype, copy=False)

    def get_precision(self) -> np.ndarray:
        """Return the inverse of `get_covariance`."""
        return self._get_model().precision().astype(self.components_.dtype, copy=False)

    def _get_affine_map(self) -> AffineMap:
        model = self._get_model()
        axes = model._compute_axes(self.whiten)
        return AffineMap(model.mean, axes, -model.mean_remainder @ axes, model.singular_values == 0)

    def _get_model(self) -> PCAResult:
        """Return the float64 result, updated with any attributes that the user has modified."""
        self._require_fitted()
        if (result := self._result) is None:
            return self._build_from_attributes()
        if is_edited(self.mean_, result.mean):
            mean = np.asarray(self.mean_, float)
            result = replace(result, mean=mean, mean_remainder=np.zeros_like(mean))
        if is_edited(self.explained_variance_, result.explained_variance):
            sum_of_squares = np.asarray(self.explained_variance_, float) * result.divisor
            result = replace(result, singular_values=np.sqrt(sum_of_squares))
        if is_edited(self.components_, result.components):
            result = replace(result, components=np.asarray(self.components_, float))
        if is_edited(self.noise_variance_, result.noise_variance):
            result = replace(result, noise_variance=float(self.noise_variance_))
        return result

    def _build_from_attributes(self) -> PCAResult:
        """Return the result for attributes that were assigned without calling `fit`."""
        mean, variances = np.asarray(self.mean_, float), np.asarray(self.explained_variance_, float)
        return PCAResult(
            components=np.asarray(self.components_, float),
            singular_values=np.sqrt(variances),
            explained_variance_ratio=np.full_like(variances, np.nan),
            noise_variance=float(getattr(self, "noise_variance_", 0.0)),
            mean=mean,
            mean_remainder=np.zeros_like(mean),
            weight=2.0,
            divisor=1.0,  # so that the variances are the squared singular values
        )
