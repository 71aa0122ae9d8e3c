"""Factor analysis with scikit-learn's interface."""

from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin

from fastml._data import ArrayLike, MatrixLike, as_weights
from fastml._data.input_types import get_input_type
from fastml._data.sources import BatchStatistics
from fastml._errors import make_device_error
from fastml._matrix import FLOAT64, DesignMatrix
from fastml.decomposition.coordinates import validate_column_count
from fastml.decomposition.factor import (
    ROTATIONS,
    FactorResult,
    FactorSettings,
    fit_factors_from_matrix,
    fit_factors_from_moments,
)
from fastml.decomposition.factor.discrepancies import (
    compare_with_incomplete_rows,
    compare_with_moments,
    compare_with_rows,
)
from fastml.decomposition.factor.missing import (
    fit_factors_with_missing,
    score_with_missing,
    transform_with_missing,
)
from fastml.decomposition.factor.summary import FactorSummary, build_factor_summary
from fastml.estimators._base import (
    Constraints,
    accept_integers,
    accept_options,
    accept_value,
    check_flag,
    check_integer,
    check_number,
    check_optional_array,
)
from fastml.estimators._edits import is_edited
from fastml.estimators._methods import wrap_public_methods
from fastml.estimators._missing import MissingValuesMixin
from fastml.estimators._routing import UNWEIGHTED
from fastml.estimators._streaming import StreamingTransformer, filter_ignored_target
from fastml.moments.factored import MAX_STORED_ORDER


def _check_initial_noise(name: str, value: object) -> None:
    check_optional_array(name, value)
    if value is not None:
        noise = np.asarray(value, float)
        if not (np.isfinite(noise) & (noise >= 0)).all():
            raise ValueError(f"{name} must be finite and not negative. Got {noise}.")


@wrap_public_methods
class FactorAnalysis(ClassNamePrefixFeaturesOutMixin, StreamingTransformer, MissingValuesMixin):
    """Maximum-likelihood factor analysis.

    Parameters
    ----------
    n_components : int or None
        Number of factors, of which at most ``min(n, d)`` are kept; None for that many.
    tol : float
        The fit stops when the predicted increase of the log-likelihood is well below this.
    max_iter : int
        Maximum number of iterations from each start.
    noise_variance_init : array-like of shape (d,), optional
        The only start. By default several are tried, unless there is a large eigenvalue gap.
    rotation : {"varimax", "quartimax", "promax", "oblimin"} or None
        The last two let the factors correlate. None of them changes the likelihood.
    kaiser_normalization : bool
        Whether the rotation scales the loadings of each column to unit norm while it runs.
    copy, svd_method, iterated_power, random_state
        Ignored; accepted for scikit-learn compatibility. X is never modified, and the fit is
        deterministic.
    missing : {"raise", "em"}
        With "em", NaN and nulls are missing values, and the fit maximizes the likelihood of the
        observed ones. X must then be dense and in memory.
    verbose : bool, default=False
        Whether to show a progress bar over a source of batches.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features_in_)
        The loadings. A factor that the data does not support is a row of zeros.
    factor_correlation_ : ndarray of shape (n_components, n_components)
        The identity, unless the rotation is oblique.
    noise_variance_, mean_ : ndarray of shape (n_features_in_,)
    loglike_ : list of float
        The log-likelihood after each iteration from the best start.
    n_iter_, n_features_in_ : int
    feature_names_in_ : ndarray of str
        Present if X had named columns.

    Examples
    --------
    >>> import numpy as np
    >>> from fastml import FactorAnalysis
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(100_000, 1)) * [3, 2, 1] + rng.normal(size=(100_000, 3))
    >>> FactorAnalysis(1).fit(X).components_.round(1)
    array([[3., 2., 1.]])
    """

    _result_names = (
        "components_",
        "noise_variance_",
        "mean_",
        "factor_correlation_",
        "loglike_",
        "n_iter_",
        "_n_features_out",
    )
    _result: FactorResult | None = None
    _accepts_device = True
    _constraints: ClassVar[Constraints] = {
        **MissingValuesMixin._constraints,
        "n_components": accept_value(None, accept_integers(0)),
        "tol": check_number,
        "copy": check_flag,
        "max_iter": check_integer,
        "noise_variance_init": _check_initial_noise,
        "svd_method": accept_options("randomized", "lapack"),
        "iterated_power": accept_integers(0),
        "rotation": accept_options(*ROTATIONS, None),
        "kaiser_normalization": check_flag,
    }
    __metadata_request__fit = UNWEIGHTED

    def __init__(
        self,
        n_components: int | None = None,
        *,
        tol: float = 1e-2,
        copy: bool = True,
        max_iter: int = 1000,
        noise_variance_init: ArrayLike | None = None,
        svd_method: str = "randomized",
        iterated_power: int = 3,
        rotation: str | None = None,
        random_state: int | np.random.RandomState | None = 0,
        kaiser_normalization: bool = False,
        missing: str = "raise",
        verbose: bool = False,
    ) -> None:
        self.n_components = n_components
        self.tol = tol
        self.copy = copy
        self.max_iter = max_iter
        self.noise_variance_init = noise_variance_init
        self.svd_method = svd_method
        self.iterated_power = iterated_power
        self.rotation = rotation
        self.random_state = random_state
        self.kaiser_normalization = kaiser_normalization
        self.missing = missing
        self.verbose = verbose

    def fit(
        self, X: MatrixLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Find the factors of X. Weights are interpreted as in `covariance`; y is ignored."""
        if not self._fit_source(X, filter_ignored_target(y), sample_weight):
            settings, matrix = self._make_settings(), self._read_matrix(X)
            result, summary = self._dispatch_missing(
                X,
                fit_factors_from_matrix,
                fit_factors_with_missing,
                matrix,
                settings,
                sample_weight,
            )
            self._store_result(result, matrix)
            self._store_summary(summary, matrix)
        return self

    def _fit_statistics(self, statistics: BatchStatistics) -> None:
        self._store_result(
            fit_factors_from_moments(
                statistics.summary.moments()[0], self._make_settings(), statistics.summary.eps
            ),
            statistics.make_empty_matrix(),
        )

    def _store_result(self, result: FactorResult, template: DesignMatrix) -> None:
        self._result = result
        # Copy, so that in-place edits can be detected.
        self.components_ = result.components.copy()
        self.noise_variance_ = result.noise_variance.copy()
        self.mean_ = result.mean.copy()
        self.factor_correlation_ = result.rotation.T @ result.rotation
        self.loglike_ = result.history.tolist()
        self.n_iter_ = len(self.loglike_)
        self._n_features_out = len(result.components)
        self._store_features(template)

    def transform(self, X: MatrixLike) -> np.ndarray:
        """Return the posterior mean of the factors for each row."""
        matrix, model = self._read_query_matrix(X), self._get_model()
        return self._dispatch_missing(
            X, FactorResult.transform, transform_with_missing, model, matrix
        )

    def inverse_transform(self, X: MatrixLike) -> np.ndarray:
        """Return ``mean_ + X @ components_``, the expected rows for the factor scores X."""
        model = self._get_model()
        scores = validate_column_count(X, len(model.components))
        return scores.compute_product(model.components, offset=model.mean, dtype=FLOAT64)

    def score_samples(self, X: MatrixLike) -> np.ndarray:
        """Return the log-likelihood of each row."""
        matrix, model = self._read_query_matrix(X), self._get_model()
        return self._dispatch_missing(
            X, FactorResult.log_likelihood, score_with_missing, model, matrix
        )

    def summary(
        self, X: MatrixLike | None = None, sample_weight: ArrayLike | None = None
    ) -> FactorSummary:
        """Return the standardized loadings, communalities, KMO measures and tests.

        Parameters
        ----------
        X : (n, d) array or table, optional
            The training data. It is needed if it had missing values, or over 512 columns, or over
            64 columns and fewer rows.
        sample_weight : (n,) array, optional
            The weights of X.

        Returns
        -------
        FactorSummary
        """
        model, statistics = self._get_model(), self._streaming_state.statistics
        if X is not None:
            matrix = self._read_matching_matrix(X)
            if get_input_type(X):
                raise make_device_error()
            weights = as_weights(sample_weight, matrix.row_count)
            discrepancies = self._dispatch_missing(
                X, compare_with_rows, compare_with_incomplete_rows, model, matrix, weights
            )
        elif sample_weight is not None:
            raise ValueError("summary got sample_weight without X. Pass both, or neither.")
        elif statistics and (stored := statistics.summary):
            discrepancies = compare_with_moments(model, stored.moments()[0], stored.eps)
        else:
            raise ValueError(
                "This fit stored no correlation matrix, as with missing values, wide data or over "
                f"{MAX_STORED_ORDER} columns. Pass the training data: summary(X)."
            )
        return build_factor_summary(model, discrepancies, self._list_column_names())

    def get_covariance(self) -> np.ndarray:
        """Return ``components_.T @ factor_correlation_ @ components_ + diag(noise_variance_)``."""
        return self._get_model().covariance()

    def get_precision(self) -> np.ndarray:
        """Return the inverse of `get_covariance`."""
        return self._get_model().precision()

    def _get_model(self) -> FactorResult:
        """Return the result, updated with any attributes that the user has modified."""
        self._require_fitted()
        result = self._result or _make_empty_result(len(self.mean_))
        d = len(result.mean)
        if is_edited(self.mean_, result.mean):
            result = replace(result, mean=np.full(d, self.mean_, float), mean_remainder=np.zeros(d))
        if is_edited(self.noise_variance_, result.noise_variance):
            result = replace(result, noise_variance=np.full(d, self.noise_variance_, float))
        if is_edited(self.components_, result.components):
            components = np.asarray(self.components_, float)
            if components.shape[1:] != (d,):
                raise ValueError(f"components_ must have {d} columns, got {components.shape}.")
            rotation = (
                result.rotation
                if len(components) == len(result.rotation)
                else np.eye(len(components))
            )
            result = replace(
                result, components=components, unrotated=rotation @ components, rotation=rotation
            )
        return result

    def _make_settings(self) -> FactorSettings:
        noise = self.noise_variance_init
        return FactorSettings(
            None if self.n_components is None else int(self.n_components),
            self.rotation,
            float(self.tol),
            int(self.max_iter),
            None if noise is None else np.asarray(noise, float),
            bool(self.kaiser_normalization),
        )


def _make_empty_result(d: int) -> FactorResult:
    """Return a model without factors, the base for attributes assigned without `fit`."""
    empty_matrix, zeros = np.empty((0, d)), np.zeros(d)
    return FactorResult(
        empty_matrix, np.ones(d), zeros, zeros, empty_matrix, np.eye(0), np.empty(0)
    )
