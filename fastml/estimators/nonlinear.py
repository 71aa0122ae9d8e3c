"""`NonlinearRegression`."""

import inspect
import math
from typing import Self

import numpy as np
from sklearn.base import RegressorMixin

from fastml._data import ArrayLike, MatrixLike, as_matrix, as_targets, as_weights
from fastml._data.groups import read_groups
from fastml._matrix import DesignMatrix
from fastml.estimators._base import (
    Estimator,
    check_integer,
    check_option,
    check_optional_integer,
    check_optional_number,
    check_single_target,
)
from fastml.estimators._methods import wrap_public_methods
from fastml.estimators._summaries import (
    check_confidence,
    check_weight_type,
    has_data,
    read_covariance_options,
    require_data,
)
from fastml.optimize.residuals import Curve, ModelFunction, evaluate_model
from fastml.regression.inference.influence import Influence, compute_influence
from fastml.regression.inference.nonlinear import NonlinearInference, NonlinearStatistics
from fastml.regression.inference.sandwich import compute_sandwich, reduce_scores
from fastml.regression.inference.scores import Scores
from fastml.regression.inference.summary import NonlinearSummary
from fastml.regression.nonlinear import SearchSettings, fit_nonlinear
from fastml.regression.starts import ParameterBounds, RandomSeed, validate_starts_and_bounds


def _copy_finite_matrix(matrix: DesignMatrix) -> np.ndarray:
    """Return a column-major float64 copy of `matrix`. Raise ValueError for NaN or infinity."""
    return matrix.diagnose_nonfinite(matrix.copy_transposed().T)


@wrap_public_methods
class NonlinearRegression(RegressorMixin, Estimator):
    """Least squares for a model that is nonlinear in its parameters.

    Parameters
    ----------
    model : callable
        ``model(X, *params)`` in ordinary NumPy, where X is a float64 array of shape (n, d).
    p0 : array of shape (p,) or (k, p), optional
        The initial parameters, one row per start. By default ones, or a point within `bounds`.
    bounds : (lower, upper), default=(-inf, inf)
    solver : {"lm", "gd"}, default="lm"
        Levenberg-Marquardt or gradient descent, which takes no bounds.
    learning_rate : float, optional
        A fixed step for gradient descent on the sum of squares. By default, a line search.
    n_starts : int, default=1
        Random starts are added to `p0` up to this number, and the best fit is kept.
    max_iter : int, optional
        Steps from each start; by default 500 (p + 1).
    tol : float, optional
        Stop when the predicted relative decrease of the sum of squares is below `tol`; with a
        `learning_rate`, when the squared gradient norm is below `tol` times its initial value.
        By default, stop at a step of about 1e-7 standard errors.
    random_state : int, Generator, RandomState or None, default=0

    Attributes
    ----------
    params_ : ndarray of shape (p,)
    covariance_ : ndarray of shape (p, p)
        Of the parameters; infinite if the data does not determine them. Weights are precisions:
        the result is that of `curve_fit` with ``sigma=sample_weight**-0.5``.
    rss_ : float
        The weighted sum of squared residuals.
    n_iter_ : int
    loss_history_ : ndarray
        The sum of squares at each iteration from the best start.

    Examples
    --------
    >>> import numpy as np
    >>> from fastml import NonlinearRegression
    >>> def model(X, w0, w1, w2):
    ...     return w0 + np.exp(w1 * X[:, 0]) + np.sin(w2 * X[:, 1])
    >>> X = np.random.default_rng(0).uniform(-1, 1, (50, 2))
    >>> NonlinearRegression(model, [0, 1, 1]).fit(X, model(X, 3, 0.5, 2)).params_
    array([3. , 0.5, 2. ])
    """

    _statistics: NonlinearStatistics | None = None

    def __init__(
        self,
        model: ModelFunction,
        p0: ArrayLike | None = None,
        *,
        bounds: ParameterBounds = (-math.inf, math.inf),
        solver: str = "lm",
        learning_rate: float | None = None,
        n_starts: int = 1,
        max_iter: int | None = None,
        tol: float | None = None,
        random_state: RandomSeed = 0,
    ) -> None:
        self.model = model
        self.p0 = p0
        self.bounds = bounds
        self.solver = solver
        self.learning_rate = learning_rate
        self.n_starts = n_starts
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state

    def _make_settings(self, bounds: np.ndarray) -> SearchSettings:
        check_option("solver", self.solver, ("lm", "gd"))
        return SearchSettings(
            bounds,
            self.solver == "gd",
            check_optional_number("learning_rate", self.learning_rate, math.ulp(0)),
            check_optional_number("tol", self.tol),
            check_optional_integer("max_iter", self.max_iter),
        )

    def _read_curve(
        self, matrix: DesignMatrix, y: ArrayLike, sample_weight: ArrayLike | None
    ) -> tuple[Curve, np.ndarray | None]:
        """Return the unweighted curve, and the weights."""
        targets = as_targets(y, matrix.row_count)
        check_single_target(targets)
        curve = Curve(self.model, _copy_finite_matrix(matrix), _copy_finite_matrix(targets)[:, 0])
        return curve, as_weights(sample_weight, matrix.row_count)

    def fit(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Find the parameters that minimize the weighted sum of squared residuals."""
        n_starts = check_integer("n_starts", self.n_starts)
        starts, bounds = validate_starts_and_bounds(
            self.model, self.p0, self.bounds, n_starts, self.random_state
        )
        settings = self._make_settings(bounds)
        self._require_target(y)
        matrix = as_matrix(X)
        curve, weights = self._read_curve(matrix, y, sample_weight)
        row_count = total_weight = matrix.row_count
        if weights is not None:
            curve.whitener = np.sqrt(weights)
            row_count, total_weight = int(np.count_nonzero(weights)), weights.sum()

        fit = fit_nonlinear(curve, starts, settings)
        solution, point = fit.solution, fit.linearization
        solution.warn_if_unconverged("NonlinearRegression", "Raise max_iter or try another p0.")
        p = len(solution.x)
        if point.inverse is None or row_count <= p:
            self.covariance_ = np.full((p, p), np.inf)
        else:
            self.covariance_ = point.inverse * (solution.loss / (row_count - p))
        self.params_, self.rss_ = solution.x, solution.loss
        self.n_iter_, self.loss_history_ = solution.n_iter, solution.history
        self._statistics = NonlinearStatistics(
            solution.x.copy(),
            bounds,
            point.gram_factor[:, :p],
            solution.loss,
            row_count,
            total_weight,
        )
        self._store_features(matrix)
        return self

    def predict(self, X: MatrixLike) -> np.ndarray:
        """Return the model's value for each row of X, at the fitted parameters."""
        matrix = self._read_query_matrix(X)
        values = evaluate_model(
            self.model, _copy_finite_matrix(matrix), self.params_, matrix.row_count
        )
        return values.astype(np.float64, copy=False)

    def summary(
        self,
        X: MatrixLike | None = None,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        cov_type: str = "nonrobust",
        groups: ArrayLike | None = None,
        maxlags: int | None = None,
        confidence: float = 0.95,
        weight_type: str | None = None,
    ) -> NonlinearSummary:
        """Return standard errors and t tests, from the model's linearization at `params_`.

        The arguments are those of `LinearRegression.summary`, in memory.
        """
        options, sandwich = read_covariance_options(cov_type, groups, maxlags), None
        check_confidence(confidence)
        inference = self._make_inference(weight_type)
        if cov_type != "nonrobust" or has_data(X, y, sample_weight):
            X, y = require_data(options, X, y)
            scores, fit = self._compute_scores(inference, X, y, sample_weight), inference.fit
            if cov_type != "nonrobust":
                sums = reduce_scores(scores, options, read_groups(groups, scores.X.row_count))
                sandwich = compute_sandwich(sums, cov_type, fit.row_count, fit.n_parameters)
        return inference.build_summary(self._list_parameter_names(), confidence, cov_type, sandwich)

    def predict_interval(
        self,
        X: MatrixLike,
        *,
        kind: str = "prediction",
        confidence: float = 0.95,
        weight_type: str | None = None,
    ) -> np.ndarray:
        """Return the (n, 2) lower and upper bounds of the predictions, by the delta method.

        The arguments are those of `LinearRegression.predict_interval`.
        """
        check_option("kind", kind, ("prediction", "confidence"))
        check_confidence(confidence)
        inference, matrix = self._make_inference(weight_type), self._read_query_matrix(X)
        curve = Curve(self.model, _copy_finite_matrix(matrix), np.zeros(matrix.row_count))
        return inference.compute_intervals(curve, confidence, kind == "prediction")

    def compute_influence(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        weight_type: str | None = None,
    ) -> Influence:
        """Return each training row's influence on the linearized model. See `summary`."""
        scores = self._compute_scores(self._make_inference(weight_type), X, y, sample_weight)
        return compute_influence(scores, np.ones(1))

    def _make_inference(self, weight_type: str | None) -> NonlinearInference:
        self._require_fitted()
        check_weight_type(weight_type)
        if self._statistics is None:
            raise ValueError("This model was stored by fastml 0.1.0. Fit it again for inference.")
        return NonlinearInference(self._statistics, weight_type)

    def _compute_scores(
        self,
        inference: NonlinearInference,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
    ) -> Scores:
        curve, weights = self._read_curve(self._read_query_matrix(X), y, sample_weight)
        return inference.compute_scores(curve, weights)

    def _list_parameter_names(self) -> list[str]:
        """Return the names of the model's arguments after X, or "p0", "p1", ... for `*params`."""
        parameters = [*inspect.signature(self.model).parameters.values()][1:]
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        return [names[j] if j < len(names) else f"p{j}" for j in range(len(self.params_))]
