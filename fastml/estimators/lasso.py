"""Lasso and ElasticNet."""

from typing import ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.base import MultiOutputMixin
from sklearn.utils.metadata_routing import UNUSED

from fastml._data import ArrayLike, MatrixLike
from fastml._data.sources import BatchReducer, BatchStatistics
from fastml._matrix import DesignMatrix
from fastml.estimators._base import Constraints, accept_numbers, check_flag, check_number
from fastml.estimators._linear_model import LinearModel
from fastml.estimators._methods import wrap_public_methods
from fastml.estimators._state import get_assigned_attributes
from fastml.estimators._steps import LinearStep
from fastml.estimators._streaming import StreamingMixin
from fastml.estimators.lasso_paths import SOLVER_CONSTRAINTS, as_initial_coef, enet_path
from fastml.moments.factoring import reduce_regression_batch
from fastml.regression.lasso import ElasticNetFit, fit_elastic_net
from fastml.regression.linear import make_problem
from fastml.solvers import LinearProblem


class ElasticNetModel(LinearModel, StreamingMixin):
    """The parameters and results that the elastic net shares with its cross-validated forms."""

    _result_names: ClassVar[tuple[str, ...]] = ("coef_", "intercept_", "dual_gap_", "n_iter_")
    _accepts_sparse = True
    positive: bool
    precompute: bool | str | ArrayLike
    copy_X: bool
    max_iter: int | None
    tol: float
    selection: str

    def _store_fit(self, fit: ElasticNetFit, X: DesignMatrix, flat_y: bool) -> None:
        self._store_solution(X, fit.solution, flat_y)
        t = len(fit.dual_gaps)
        self.dual_gap_ = fit.dual_gaps[0] if t == 1 else fit.dual_gaps
        self.n_iter_ = fit.iteration_count if t == 1 else [fit.iteration_count] * t


@wrap_public_methods
class ElasticNet(MultiOutputMixin, ElasticNetModel, LinearStep):
    """Least squares with L1 and L2 penalties, solved to optimality on columns in any units.

    Minimizes ``mean(residual**2) / 2 + alpha * (l1_ratio * sum(abs(coef)) + (1 - l1_ratio) *
    sum(coef**2) / 2)`` for each target.

    Parameters
    ----------
    alpha : float, default=1.0
    l1_ratio : float, default=0.5
        From 0, for ridge regression, to 1, for the lasso.
    fit_intercept : bool, default=True
    precompute, max_iter, copy_X, tol, random_state, selection
        Accepted as in scikit-learn, with no effect: every setting gives the optimum.
    warm_start : bool, default=False
        Whether `fit` starts from the current `coef_`.
    positive : bool, default=False
        Whether to constrain the coefficients to be nonnegative.
    verbose : bool, default=False
        Whether to show a progress bar over a source of batches.
    categorical_features, handle_unknown, missing
        How to read a table, as in `Ridge`.

    Attributes
    ----------
    coef_ : (d,) or (t, d) array
    sparse_coef_ : (t, d) sparse matrix
    intercept_ : float or (t,) array
    dual_gap_ : float or (t,) array
        An upper bound on the objective's excess over its minimum.
    n_iter_ : int or list of int
        The number of coordinate-descent sweeps; the maximum over the targets.
    coef_names_, n_samples_dropped_
        As in `Ridge`.
    n_features_in_ : int
    feature_names_in_ : (d,) array
        Set if X has string column names.

    Examples
    --------
    >>> from fastml import ElasticNet
    >>> ElasticNet(alpha=1.0).fit([[-1, 0], [1, 0]], [0, 4]).coef_
    array([1., 0.])
    """

    __metadata_request__fit: ClassVar = {"check_input": UNUSED}
    path = staticmethod(enet_path)
    _constraints: ClassVar[Constraints] = {
        **SOLVER_CONSTRAINTS,
        "alpha": check_number,
        "l1_ratio": accept_numbers(0, 1),
        "warm_start": check_flag,
    }

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        l1_ratio: float = 0.5,
        fit_intercept: bool = True,
        precompute: bool | ArrayLike = False,
        max_iter: int | None = 1000,
        copy_X: bool = True,
        tol: float = 1e-4,
        warm_start: bool = False,
        positive: bool = False,
        random_state: int | np.random.RandomState | None = None,
        selection: str = "cyclic",
        verbose: bool = False,
        categorical_features: ArrayLike | None = None,
        handle_unknown: str = "error",
        missing: str = "raise",
    ) -> None:
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.precompute = precompute
        self.max_iter = max_iter
        self.copy_X = copy_X
        self.tol = tol
        self.warm_start = warm_start
        self.positive = positive
        self.random_state = random_state
        self.selection = selection
        self.verbose = verbose
        self.categorical_features = categorical_features
        self.handle_unknown = handle_unknown
        self.missing = missing

    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        check_input: bool = True,
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : (n, d) array, table or sparse matrix, or a source of batches
        y : (n,) or (n, t) array or table
            A source may hold y itself; then this is None, or names the columns.
        sample_weight : (n,) array, optional
            The weights of the mean squared residual. Their scale does not matter.
        check_input : bool, default=True
            Has no effect: the input is always checked.

        Returns
        -------
        self
        """
        if not self._fit_source(X, y, sample_weight):
            self._require_target(y)
            matrix = self._read_matrix(X)
            problem = make_problem(matrix, y, sample_weight, self.fit_intercept)
            flat_y = problem.y.ndim == 1
            self._store_summary(self._solve(problem, matrix, flat_y).moments, matrix, flat_y, y)
        return self

    def _make_batch_reducer(self) -> BatchReducer:
        return reduce_regression_batch

    def _fit_statistics(self, statistics: BatchStatistics) -> None:
        alpha = np.zeros(len(statistics.summary.eps) - statistics.column_count)
        problem = LinearProblem.from_moments(statistics.summary, alpha, bool(self.fit_intercept))
        self._solve(problem, statistics.make_empty_matrix(), statistics.flat_y)

    def _solve(self, problem: LinearProblem, X: DesignMatrix, flat_y: bool) -> ElasticNetFit:
        initial_coef = None
        if self.warm_start and get_assigned_attributes(self, "coef_"):
            shape = len(problem.alpha), X.column_count
            initial_coef = as_initial_coef("coef_", self._get_dense_coef(), shape).T
        alpha, l1_ratio = float(self.alpha), float(self.l1_ratio)
        fit = fit_elastic_net(problem, alpha, l1_ratio, bool(self.positive), initial_coef)
        self._store_fit(fit, X, flat_y)
        return fit

    @property
    def sparse_coef_(self) -> sparse.csr_array | sparse.csr_matrix:
        """`coef_` with a row for each target, in scikit-learn's configured sparse type."""
        is_array = get_config()["sparse_interface"] == "sparray"
        return (sparse.csr_array if is_array else sparse.csr_matrix)(np.atleast_2d(self.coef_))


class Lasso(ElasticNet):
    """Least squares with an L1 penalty, solved to optimality on columns in any units.

    Minimizes ``mean(residual**2) / 2 + alpha * sum(abs(coef))`` for each target.

    Parameters
    ----------
    alpha : float, default=1.0
    fit_intercept : bool, default=True
    precompute, copy_X, max_iter, tol, random_state, selection
        Accepted as in scikit-learn, with no effect: every setting gives the optimum.
    warm_start, positive, verbose
        As in `ElasticNet`.
    categorical_features, handle_unknown, missing
        How to read a table, as in `Ridge`.

    Attributes
    ----------
    coef_, sparse_coef_, intercept_, dual_gap_, n_iter_
        As in `ElasticNet`, like the attributes that describe the features.

    Examples
    --------
    >>> from fastml import Lasso
    >>> Lasso(alpha=0.5).fit([[-1, 0.1], [1, 0.2]], [0, 4]).coef_
    array([1.5, 0. ])
    """

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        fit_intercept: bool = True,
        precompute: bool | ArrayLike = False,
        copy_X: bool = True,
        max_iter: int | None = 1000,
        tol: float = 1e-4,
        warm_start: bool = False,
        positive: bool = False,
        random_state: int | np.random.RandomState | None = None,
        selection: str = "cyclic",
        verbose: bool = False,
        categorical_features: ArrayLike | None = None,
        handle_unknown: str = "error",
        missing: str = "raise",
    ) -> None:
        super().__init__(
            alpha,
            l1_ratio=1.0,
            fit_intercept=fit_intercept,
            precompute=precompute,
            max_iter=max_iter,
            copy_X=copy_X,
            tol=tol,
            warm_start=warm_start,
            positive=positive,
            random_state=random_state,
            selection=selection,
            verbose=verbose,
            categorical_features=categorical_features,
            handle_unknown=handle_unknown,
            missing=missing,
        )
