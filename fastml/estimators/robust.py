"""HuberRegressor and QuantileRegressor."""

from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from fastml._data import ArrayLike, MatrixLike
from fastml._errors import make_parameter_error
from fastml._matrix.weights import sum_weights
from fastml.estimators._base import (
    Constraints,
    accept_options,
    check_flag,
    check_integer,
    check_number,
    check_optional_dict,
)
from fastml.estimators._iterative_model import IterativeModel
from fastml.estimators._methods import wrap_public_methods
from fastml.objectives import Penalty, QuantileLoss, ScaledHuberLoss
from fastml.regression.robust import fit_robust
from fastml.solvers.descent import DescentOptions
from fastml.solvers.descent.distributed import compute_source_weight
from fastml.solvers.newton import NewtonOptions


@wrap_public_methods
class HuberRegressor(IterativeModel):
    """A linear model of the mean that outliers in y barely move.

    It minimizes ``sum(weights * scale * (1 + H(residuals / scale))) + alpha * sum(coef**2)`` over
    the coefficients and `scale`. H(z) is ``z**2`` up to `epsilon`, and linear beyond it.

    Parameters
    ----------
    epsilon : float, default=1.35
        A residual above this multiple of `scale_` is an outlier. It is at least 1.
    max_iter : int, default=100
        The maximum number of Newton steps.
    alpha : float, default=1e-4
        The strength of the L2 penalty.
    warm_start : bool, default=False
        Whether `fit` starts from the last result.
    fit_intercept : bool, default=True
    tol : float, default=1e-5
        Stop after a step that changes the predictions by about ``tol * scale_``.
    categorical_features, handle_unknown, missing
        As in `LinearRegression`.

    Attributes
    ----------
    coef_ : (d,) array
    intercept_ : float
    scale_ : float
        The scale of the residuals. It is nearly 0 if about half of the rows are fitted exactly.
    outliers_ : (n,) bool array
        The training rows whose absolute residual is above ``epsilon * scale_``.
    n_iter_ : int

    Examples
    --------
    >>> import numpy as np
    >>> from fastml import HuberRegressor
    >>> X = np.arange(10.0)[:, None]
    >>> y = 2 * X[:, 0] + [0.1, -0.1, 0.1, -0.1, 1e9, 0.1, -0.1, 0.1, -0.1, 0.1]
    >>> model = HuberRegressor().fit(X, y)
    >>> model.coef_.round(2), np.flatnonzero(model.outliers_)
    (array([2.]), array([4]))
    """

    _accepts_sparse = True

    def __init__(
        self,
        *,
        epsilon: float = 1.35,
        max_iter: int = 100,
        alpha: float = 1e-4,
        warm_start: bool = False,
        fit_intercept: bool = True,
        tol: float = 1e-5,
        categorical_features: ArrayLike | None = None,
        handle_unknown: str = "error",
        missing: str = "raise",
    ) -> None:
        self.epsilon = epsilon
        self.max_iter = max_iter
        self.alpha = alpha
        self.warm_start = warm_start
        self.fit_intercept = fit_intercept
        self.tol = tol
        self.categorical_features = categorical_features
        self.handle_unknown = handle_unknown
        self.missing = missing

    def fit(
        self, X: MatrixLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : (n, d) array, table or sparse matrix, or a source that can be read several times
        y : (n,) array or column name
        sample_weight : (n,) array or column name, optional

        Returns
        -------
        self
        """
        loss = ScaledHuberLoss(check_number("epsilon", self.epsilon, 1))
        max_iter, tol = check_integer("max_iter", self.max_iter, 0), check_number("tol", self.tol)
        problem = self._read_problem(X, y, sample_weight, check_number("alpha", self.alpha))
        initial_coef, is_warm = None, check_flag("warm_start", self.warm_start)
        if is_warm and len(getattr(self, "coef_", ())) == problem.X.column_count:
            initial_coef = np.append(self.coef_, self.intercept_).astype(np.float64)[:, None]
            loss = replace(loss, scale=self.scale_)
        result = fit_robust(problem._replace(loss=loss), NewtonOptions(max_iter, tol), initial_coef)
        result.optimization.warn_if_unconverged("HuberRegressor")
        self._store_solution(problem.X, result.solution)
        self.scale_: float = np.float64(result.scale)
        self.outliers_, self.n_iter_ = result.outlier_mask, result.optimization.n_iter
        return self


@wrap_public_methods
class QuantileRegressor(IterativeModel):
    """A linear model of a quantile of y, by default the median.

    It minimizes the weighted mean of the pinball loss, plus ``alpha * sum(abs(coef))``.

    Parameters
    ----------
    quantile : float, default=0.5
        Above 0 and below 1.
    alpha : float, default=1.0
        The strength of the L1 penalty. The default is strong; 0 gives the classical estimator.
    fit_intercept : bool, default=True
    solver : str, default="highs"
        Accepts scikit-learn's names. An interior-point method is used for all of them.
    solver_options : dict, optional
        "maxiter" limits the iterations. SciPy's other options are accepted, and have no effect.
    categorical_features, handle_unknown, missing
        As in `LinearRegression`.

    Attributes
    ----------
    coef_ : (d,) array
    intercept_ : float
    n_iter_ : int

    Examples
    --------
    >>> from fastml import QuantileRegressor
    >>> X, y = [[0], [1], [2], [3], [4]], [1, 3, 500, 7, 9]
    >>> QuantileRegressor(alpha=0).fit(X, y).predict([[2]]).round(9)
    array([5.])
    """

    _accepts_sparse = True
    _constraints: ClassVar[Constraints] = {
        **IterativeModel._constraints,
        "solver": accept_options("highs", "highs-ds", "highs-ipm", "revised simplex"),
        "solver_options": check_optional_dict,
    }

    def __init__(
        self,
        *,
        quantile: float = 0.5,
        alpha: float = 1.0,
        fit_intercept: bool = True,
        solver: str = "highs",
        solver_options: dict[str, Any] | None = None,
        categorical_features: ArrayLike | None = None,
        handle_unknown: str = "error",
        missing: str = "raise",
    ) -> None:
        self.quantile = quantile
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.solver = solver
        self.solver_options = solver_options
        self.categorical_features = categorical_features
        self.handle_unknown = handle_unknown
        self.missing = missing

    def _check_options(self) -> DescentOptions:
        if (max_iter := (self.solver_options or {}).get("maxiter")) is None:
            return DescentOptions()
        return DescentOptions(check_integer('solver_options["maxiter"]', max_iter))

    def fit(
        self, X: MatrixLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : (n, d) array, table or sparse matrix, or a source that can be read several times
        y : (n,) array or column name
        sample_weight : (n,) array or column name, optional

        Returns
        -------
        self
        """
        if (quantile := check_number("quantile", self.quantile, 0, 1)) in (0, 1):
            raise make_parameter_error("quantile", "above 0 and below 1", self.quantile)
        alpha, options = check_number("alpha", self.alpha), self._check_options()
        problem = self._read_problem(X, y, sample_weight, alpha)
        total_weight = sum_weights(problem.weights, problem.X.row_count)
        if problem.source and alpha:
            total_weight = compute_source_weight(problem.source)
        problem = problem._replace(loss=QuantileLoss(quantile), penalty=Penalty(l1=total_weight))
        result = fit_robust(problem, options)
        remedy = 'Raise solver_options["maxiter"] or alpha.'
        result.optimization.warn_if_unconverged("QuantileRegressor", remedy)
        self._store_solution(problem.X, result.solution)
        self.n_iter_ = result.optimization.n_iter
        return self
