"""LinearRegression and Ridge."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import MultiOutputMixin

from fastml._data import ArrayLike, MatrixLike
from fastml._data.sources import BatchReducer, BatchStatistics, as_source
from fastml._linalg import interruptible
from fastml._matrix import DesignMatrix
from fastml.estimators._base import (
    Constraints,
    accept_options,
    check_flag,
    check_job_count,
    check_number,
    check_optional_integer,
)
from fastml.estimators._fixed_effects import FixedEffectsMixin, add_absorbed_methods
from fastml.estimators._methods import wrap_public_methods
from fastml.estimators._state import LazyAttribute, delete_attributes, make_atomic
from fastml.estimators._steps import LinearStep
from fastml.estimators._streaming import StreamingState
from fastml.moments.factoring import reduce_regression_batch
from fastml.regression.inference.covariance import CoefficientCovariance
from fastml.regression.inference.sandwich import DATA_MISMATCH_MESSAGE
from fastml.regression.linear import (
    LinearFit,
    check_penalties,
    fit_linear_from_matrix,
    fit_linear_from_statistics,
)
from fastml.solvers.categorical_gram import factor_count_moments
from fastml.solvers.selection import reports_rank, solve_by_normal_equations
from fastml.solvers.statistics import InferenceStatistics, is_same_solution, rebuild_moments


@dataclass(frozen=True)
class LeastSquaresState:
    """R such that R.T @ R is the Gram matrix of X, or whether its computation is deferred."""

    gram_factor: np.ndarray | None = None
    is_factorization_deferred: bool = False


class _LeastSquares(MultiOutputMixin, LinearStep):
    """The parameters and the fit that LinearRegression and Ridge share."""

    _result_names: ClassVar[tuple[str, ...]] = ("coef_", "intercept_")
    _state: LeastSquaresState = LeastSquaresState()
    _inference_statistics: InferenceStatistics | None = None
    _accepts_sparse = True
    _constraints: ClassVar[Constraints] = {
        "fit_intercept": check_flag,
        "positive": check_flag,
        "copy_X": check_flag,
        "tol": check_number,
    }
    copy_X: bool
    tol: float
    positive: bool

    def fit(
        self, X: MatrixLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : (n, d) array, table or sparse matrix, or a source of batches
        y : (n,) or (n, t) array or table
            A source may hold y itself; then this is None, or names the columns.
        sample_weight : (n,) array, optional
            The factor of each row's squared error. `summary` takes them as precisions.

        Returns
        -------
        self
        """
        if not self._fit_source(X, y, sample_weight):
            self._require_target(y)
            X = self._read_matrix(X)
            fit = fit_linear_from_matrix(
                X, y, self._get_alpha(), self.fit_intercept, sample_weight, self.positive
            )
            self._store_fit(fit, X)
            self._store_summary(fit.summary, X, fit.coef.ndim == 1, y)
            if not reports_rank(X, sample_weight is None and not self.positive):
                delete_attributes(self, "rank_")
        return self

    def _make_batch_reducer(self) -> BatchReducer:
        return reduce_regression_batch

    def _fit_statistics(self, statistics: BatchStatistics) -> None:
        fit = fit_linear_from_statistics(
            statistics, self._get_alpha(), self.fit_intercept, self.positive
        )
        self._store_fit(fit, statistics.make_empty_matrix())

    def _complete_factorization(self) -> None:
        """Solve pending batches, and compute the factor if `fit` deferred it."""
        self._solve_if_pending()
        if self._state.is_factorization_deferred:
            self._compute_deferred_factor()

    @make_atomic
    def _compute_deferred_factor(self) -> None:
        statistics = self._streaming_state.statistics
        assert statistics is not None
        summary = factor_count_moments(statistics.summary)
        statistics = statistics._replace(summary=summary)
        self._streaming_state = StreamingState(statistics)
        self._store_factors(fit_linear_from_statistics(statistics, 0.0, summary.centred, False))

    def _get_statistics(self) -> BatchStatistics | None:
        if self._state.is_factorization_deferred:
            self._compute_deferred_factor()
        statistics = self._streaming_state.statistics
        if statistics and statistics.summary is None and self._inference_statistics is not None:
            summary = rebuild_moments(self._inference_statistics, statistics.row_count)
            return statistics._replace(summary=summary)
        return super()._get_statistics()

    def _get_alpha(self) -> ArrayLike:
        return 0.0

    def _store_fit(self, fit: LinearFit, X: DesignMatrix) -> None:
        self._store_coefficients(X, fit.coef, fit.intercept, fit.origin, fit.level)
        self._store_factors(fit)

    def _store_factors(self, fit: LinearFit, gram_factor: np.ndarray | None = None) -> None:
        self._inference_statistics = fit.evidence
        self._state = LeastSquaresState(gram_factor, fit.rank is None and fit.summary is not None)


@add_absorbed_methods
@wrap_public_methods
class LinearRegression(_LeastSquares, FixedEffectsMixin):
    """Ordinary least squares, accurate for any scales, offsets and collinearity of the columns.

    `summary` gives standard errors and tests, and `predict_interval` bounds the predictions.

    Parameters
    ----------
    fit_intercept : bool, default=True
    copy_X : bool, default=True
        Has no effect: X is never changed.
    tol : float, default=1e-6
        Has no effect: the rank is decided by the precision of the data.
    n_jobs : int, optional
        Has no effect: the kernels use all available cores.
    positive : bool, default=False
        Whether to constrain the coefficients to be nonnegative.
    verbose : bool, default=False
        Whether to show a progress bar over a source of batches.
    categorical_features : list of str or int, or boolean mask, optional
        Columns to treat as categorical, besides those of strings or categories.
    handle_unknown : {"error", "ignore"}, default="error"
        Whether a level that `fit` did not see raises ValueError or has no effect.
    missing : {"raise", "drop", "mean"}, default="raise"
        "drop" fits the complete rows and predicts NaN for the others. "mean" imputes the training
        mean, and makes a missing category a level.
    absorb : list of str or int, optional
        Columns of X, by name or index, with a fixed effect for each level. They may have millions
        of levels, and have no entries in `coef_`. A stream must then be repeatable.

    Attributes
    ----------
    coef_ : (d,) or (t, d) array
        The coefficients, of minimum norm if the columns are dependent.
    intercept_ : float or (t,) array
    fixed_effects_, fixed_effect_levels_ : dict of str to array
        With `absorb`, each absorbed column's effects, which average 0 over the rows if there is an
        intercept, and its sorted levels.
    rank_ : int
        The rank of the centered X. It and `singular_` are absent for a sparse X of over 256
        columns, until ``summary(X, y)`` is called.
        Unweighted one-hot input has them for up to 1,024 columns.
    singular_ : (min(n, d),) array
        The singular values of the centered, weighted X, computed when read.
    coef_names_ : (d,) array
        The name of each coefficient. A categorical column has one for each level: "cut[Ideal]".
    n_samples_dropped_ : int
        The number of rows that ``missing="drop"`` excluded.
    n_features_in_ : int
    feature_names_in_ : (d,) array
        Set if X has string column names.

    Examples
    --------
    >>> from fastml import LinearRegression
    >>> LinearRegression().fit([[0], [1], [1]], [0, 1, 2]).predict([[2]])
    array([3.])
    """

    _result_names = (*_LeastSquares._result_names, "rank_")
    _constraints: ClassVar[Constraints] = {**_LeastSquares._constraints, "n_jobs": check_job_count}

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        tol: float = 1e-6,
        n_jobs: int | None = None,
        positive: bool = False,
        verbose: bool = False,
        categorical_features: ArrayLike | None = None,
        handle_unknown: str = "error",
        missing: str = "raise",
        absorb: ArrayLike | None = None,
    ) -> None:
        self.absorb = absorb
        self.fit_intercept = fit_intercept
        self.copy_X = copy_X
        self.tol = tol
        self.n_jobs = n_jobs
        self.positive = positive
        self.verbose = verbose
        self.categorical_features = categorical_features
        self.handle_unknown = handle_unknown
        self.missing = missing

    def _store_factors(self, fit: LinearFit, gram_factor: np.ndarray | None = None) -> None:
        if fit.rank is None:
            delete_attributes(self, "rank_")
        else:
            self.rank_ = fit.rank
        super()._store_factors(fit, fit.root)

    def _is_penalized(self) -> bool:
        return False

    def _make_covariance(self, confidence: float, weight_type: str | None) -> CoefficientCovariance:
        self._complete_factorization()
        return super()._make_covariance(confidence, weight_type)

    def _compute_missing_statistics(
        self, X: MatrixLike | None, y: ArrayLike | None, sample_weight: ArrayLike | None
    ) -> bool:
        self._require_fitted()
        self._complete_factorization()
        fitted_statistics = self._streaming_state.statistics
        if fitted_statistics is None or self.positive or X is None:
            return False
        if self._inference_statistics is not None:
            self.rank_ = getattr(self, "rank_", len(self._inference_statistics["root"]))
            return False
        row_count, gram_factor = fitted_statistics.row_count, self._state.gram_factor
        factor_rank = 0 if gram_factor is None else len(gram_factor)
        if max(getattr(self, "rank_", 0) + self.fit_intercept, factor_rank) >= row_count:
            return False  # no residual degrees of freedom
        if source := as_source(X, y, sample_weight):
            statistics = source.reduce_batches(reduce_regression_batch)
            fit = fit_linear_from_statistics(statistics, 0.0, self.fit_intercept, False)
            actual_row_count = statistics.row_count
        else:
            X = self._read_query_matrix(X)
            fit = fit_linear_from_matrix(
                X,
                y,
                0.0,
                self.fit_intercept,
                sample_weight,
                False,
                solve=solve_by_normal_equations,
            )
            actual_row_count = X.row_count
        if fit.evidence is None:
            return False
        coef = np.atleast_2d(self._get_dense_coef()).T
        if actual_row_count != row_count or not is_same_solution(fit.evidence, coef):
            raise ValueError(DATA_MISMATCH_MESSAGE)
        self._store_factors(fit)
        return True

    rank_: Any = LazyAttribute(_LeastSquares._complete_factorization)

    @property
    def singular_(self) -> np.ndarray:
        """The singular values of the centered, weighted X; zero beyond its rank."""
        self._require_fitted()
        self._complete_factorization()
        statistics, gram_factor = self._streaming_state.statistics, self._state.gram_factor
        if statistics is None or gram_factor is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute 'singular_'")
        values = np.zeros(min(statistics.row_count, self.coef_.shape[-1]), self.coef_.dtype)
        values[: self.rank_] = interruptible.svd(gram_factor, compute_uv=False)[: self.rank_]
        return values


@wrap_public_methods
class Ridge(_LeastSquares):
    """Least squares with the penalty ``alpha * sum(coef**2)``, solved directly.

    Parameters
    ----------
    alpha : float or (t,) array, default=1.0
        The penalty, or one for each target.
    fit_intercept : bool, default=True
    copy_X : bool, default=True
        Has no effect: X is never changed.
    max_iter, tol, solver, random_state
        Accepted as in scikit-learn, with no effect: every setting gives the exact solution.
    positive : bool, default=False
        Whether to constrain the coefficients to be nonnegative.
    verbose : bool, default=False
        Whether to show a progress bar over a source of batches.
    categorical_features : list of str or int, or boolean mask, optional
        Columns to treat as categorical, besides those of strings or categories.
    handle_unknown : {"error", "ignore"}, default="error"
        Whether a level that `fit` did not see raises ValueError or has no effect.
    missing : {"raise", "drop", "mean"}, default="raise"
        "drop" fits the complete rows and predicts NaN for the others. "mean" imputes the training
        mean, and makes a missing category a level.

    Attributes
    ----------
    coef_ : (d,) or (t, d) array
    intercept_ : float or (t,) array
    n_iter_ : (t,) array
        Ones, as the solve is direct.
    solver_ : str
        `solver`, or scikit-learn's name for what "auto" stands for.
    coef_names_ : (d,) array
        The name of each coefficient. A categorical column has one for each level: "cut[Ideal]".
    n_samples_dropped_ : int
        The number of rows that ``missing="drop"`` excluded.
    n_features_in_ : int
    feature_names_in_ : (d,) array
        Set if X has string column names.

    Examples
    --------
    >>> from fastml import Ridge
    >>> Ridge(alpha=2.0).fit([[-1], [1]], [0, 4]).coef_
    array([1.])
    """

    _result_names = (*_LeastSquares._result_names, "n_iter_", "solver_")
    _constraints: ClassVar[Constraints] = {
        **_LeastSquares._constraints,
        "solver": accept_options(
            "auto", "svd", "cholesky", "lsqr", "sparse_cg", "sag", "saga", "lbfgs"
        ),
        "max_iter": check_optional_integer,
        "alpha": lambda _, alpha: check_penalties(alpha),
    }

    def __init__(
        self,
        alpha: ArrayLike = 1.0,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        max_iter: int | None = None,
        tol: float = 1e-4,
        solver: str = "auto",
        positive: bool = False,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
        categorical_features: ArrayLike | None = None,
        handle_unknown: str = "error",
        missing: str = "raise",
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.copy_X = copy_X
        self.max_iter = max_iter
        self.tol = tol
        self.solver = solver
        self.positive = positive
        self.random_state = random_state
        self.verbose = verbose
        self.categorical_features = categorical_features
        self.handle_unknown = handle_unknown
        self.missing = missing

    def _get_alpha(self) -> ArrayLike:
        return self.alpha

    def _store_fit(self, fit: LinearFit, X: DesignMatrix) -> None:
        super()._store_fit(fit, X)
        if self.coef_.shape[:-1] == (1,):  # scikit-learn's Ridge flattens a single target
            self.coef_ = self.coef_[0]
        default_solver = (
            "lbfgs" if self.positive else "sparse_cg" if fit.rank is None else "cholesky"
        )
        self.solver_ = default_solver if self.solver == "auto" else self.solver
        self.n_iter_ = np.ones(self.coef_.size // X.column_count, dtype=np.int32)
