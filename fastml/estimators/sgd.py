"""SGDRegressor."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from fastml._data import ArrayLike, MatrixLike
from fastml._data.input_types import get_input_type
from fastml._data.schema import ColumnMap
from fastml.estimators._base import (
    Constraints,
    accept_options,
    check_boolean_or_count,
    check_flag,
    check_integer,
    check_number,
)
from fastml.estimators._descent_model import DescentModel, check_divergence, check_step_size
from fastml.estimators._linear_model import SparseCoefMixin
from fastml.estimators._methods import wrap_public_methods
from fastml.regression.sgd import StoppingCriteria, fit_sgd, partial_fit_sgd
from fastml.solvers import LinearProblem, SolverResult
from fastml.solvers.descent import SCHEDULES, OptimizerState, SGDSchedule
from fastml.solvers.descent.new_columns import insert_zero_coefficients, map_state_columns

_DEFAULT_ETA0 = 0.01  # scikit-learn's
_DIVERGENCE_REMEDY = "scale X, lower eta0, or leave both eta0 and learning_rate at their defaults"


@dataclass(frozen=True)
class SGDState:
    """The optimizer's `memory`, which is valid only for these `settings` and `coefficients`."""

    settings: dict[str, object]
    coefficients: np.ndarray  # `coef_`, followed by `intercept_`
    memory: OptimizerState | None


@wrap_public_methods
class SGDRegressor(SparseCoefMixin, DescentModel):
    """A linear model that minimizes scikit-learn's objective, ``mean(loss) + alpha * penalty``.

    By default it uses a line search, and reaches the optimum regardless of the units of X. Given
    `eta0` or another `learning_rate`, it takes scikit-learn's steps, one row at a time.

    Parameters
    ----------
    loss : str, default="squared_error"
        One of the losses of `loss_gradient`, except that the squared loss is halved.
    penalty : {"l2", "l1", "elasticnet", None}, default="l2"
    alpha : float, default=0.0001
    l1_ratio : float, default=0.15
        The fraction of "l1" in "elasticnet".
    fit_intercept : bool, default=True
    max_iter : int, default=1000
        The maximum number of epochs.
    tol : float or None, default=1e-3
        A schedule stops after `n_iter_no_change` epochs that lower the objective by less.
        Automatic steps stop within about ``tol**2`` of the objective's minimum, relatively.
    shuffle : bool, default=True
    verbose : int, default=0
        Whether to print the objective after each epoch.
    epsilon : float, default=0.1
        The residual threshold of the losses other than "squared_error", in the units of y. For
        "huber", use about 1.35 standard deviations of the noise; with a much smaller value the
        penalty dominates the loss.
    random_state : int or RandomState, optional
    learning_rate : str, default="invscaling"
        "constant", "optimal", "invscaling", "adaptive", "pa1" or "pa2", as in scikit-learn.
    eta0 : float or "auto", default="auto"
        The first rate. "auto" means automatic steps with "invscaling", and 0.01 otherwise.
    power_t : float, default=0.25
        "invscaling" divides a given `eta0` by ``t**power_t``.
    early_stopping : bool, default=False
        Whether to stop on the R² of a `validation_fraction` of the rows, held out.
    validation_fraction : float, default=0.1
    n_iter_no_change : int, default=5
    warm_start : bool, default=False
    average : bool or int, default=False
        Whether to report the mean of a schedule's iterates, or the step from which to take it.
    categorical_features : list of str or int, or boolean mask, optional
        Columns to treat as categorical, besides those of strings or categories.
    handle_unknown : {"error", "ignore"}, default="error"
        Whether a level that `fit` did not see raises ValueError or has no effect.
    missing : {"raise", "drop", "mean"}, default="raise"
        "drop" fits the complete rows and predicts NaN for the others. "mean" imputes the training
        mean, and makes a missing category a level.

    Attributes
    ----------
    coef_ : (d,) array
    intercept_ : (1,) array
    n_iter_ : int
    t_ : float
        One more than the number of rows seen, over all epochs.
    coef_names_ : (d,) array
        The name of each coefficient. A categorical column has one for each level: "cut[Ideal]".
    n_samples_dropped_ : int
        The number of rows that ``missing="drop"`` excluded.
    n_features_in_ : int
    feature_names_in_ : (d,) array
        Set if X has string column names.

    Examples
    --------
    >>> from fastml import SGDRegressor
    >>> SGDRegressor().fit([[1000], [2000], [3000]], [1, 3, 5]).coef_
    array([0.002])
    """

    _state: SGDState | None = None
    _accepts_sparse = True
    _constraints: ClassVar[Constraints] = {
        **DescentModel._constraints,
        "learning_rate": accept_options(*SCHEDULES),
        "penalty": accept_options("l2", "l1", "elasticnet", None),
    }

    def __init__(
        self,
        loss: str = "squared_error",
        *,
        penalty: str | None = "l2",
        alpha: float = 0.0001,
        l1_ratio: float | None = 0.15,
        fit_intercept: bool = True,
        max_iter: int = 1000,
        tol: float | None = 1e-3,
        shuffle: bool = True,
        verbose: int = 0,
        epsilon: float = 0.1,
        random_state: int | np.random.RandomState | None = None,
        learning_rate: str = "invscaling",
        eta0: float | str = "auto",
        power_t: float = 0.25,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 5,
        warm_start: bool = False,
        average: bool | int = False,
        categorical_features: ArrayLike | None = None,
        handle_unknown: str = "error",
        missing: str = "raise",
    ) -> None:
        self.loss = loss
        self.penalty = penalty
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.max_iter = max_iter
        self.tol = tol
        self.shuffle = shuffle
        self.verbose = verbose
        self.epsilon = epsilon
        self.random_state = random_state
        self.learning_rate = learning_rate
        self.eta0 = eta0
        self.power_t = power_t
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.n_iter_no_change = n_iter_no_change
        self.warm_start = warm_start
        self.average = average
        self.categorical_features = categorical_features
        self.handle_unknown = handle_unknown
        self.missing = missing

    def _is_penalized(self) -> bool:
        return bool(self.penalty and self.alpha)

    def _map_optimizer_state(self, column_map: ColumnMap) -> None:
        if state := self._state:
            coefficients = insert_zero_coefficients(state.coefficients, column_map)
            memory = state.memory and map_state_columns(state.memory, column_map)
            self._state = SGDState(state.settings, coefficients, memory)

    def _make_schedule(self) -> SGDSchedule:
        name, eta0 = self.learning_rate, check_step_size("eta0", self.eta0)
        alpha = check_number("alpha", self.alpha)
        if name == "optimal" and not alpha:
            raise ValueError("alpha must be > 0 since learning_rate is 'optimal', got 0.")
        if name in ("pa1", "pa2") and self.loss != "epsilon_insensitive":
            raise ValueError(
                f"learning_rate={name!r} only works with loss='epsilon_insensitive', "
                f"got loss={self.loss!r}."
            )
        l1_ratio = float(self.penalty == "l1")
        if self.penalty == "elasticnet":
            l1_ratio = check_number("l1_ratio", self.l1_ratio, 0, 1)
        strength = alpha if self.penalty else 0.0
        return SGDSchedule(
            "auto" if eta0 is None and name == "invscaling" else name,
            eta0=eta0 or _DEFAULT_ETA0,
            power_t=check_number("power_t", self.power_t),
            alpha=alpha,
            l2=strength * (1 - l1_ratio),
            l1=strength * l1_ratio,
            average_from=check_boolean_or_count("average", self.average),
            shuffle=self.shuffle,
        )

    def _store_fit(self, problem: LinearProblem, result: SolverResult, t: float) -> Self:
        self._store_result(problem.X, result)
        row_count = problem.source.count_rows() if problem.source else problem.X.row_count
        self.intercept_ = np.array(self.intercept_, self.coef_.dtype, ndmin=1)
        self.t_ = t + self.n_iter_ * row_count
        coefficients = np.concatenate((self.coef_, self.intercept_))
        self._state = SGDState(self._get_state_settings(), coefficients, result.state)
        return self

    def _get_state_settings(self) -> dict[str, object]:
        """Return the parameters whose change invalidates the optimizer's state."""
        is_automatic = self.eta0 == "auto" and self.learning_rate == "invscaling"
        return {
            "is_automatic": is_automatic,
            "loss": self.loss,
            "fit_intercept": self.fit_intercept,
            "average": self.average,
        }

    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike | None = None,
        coef_init: ArrayLike | None = None,
        intercept_init: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : (n, d) array or table, lazy table, Dask collection or re-iterable of batches
        y : (n,) array or column name
        coef_init : (d,) array, optional
        intercept_init : float or (1,) array, optional
            The initial coefficients and intercept.
        sample_weight : (n,) array, optional

        Returns
        -------
        self
        """
        schedule = self._make_schedule()
        if (input_type := get_input_type(X)) and (schedule.name != "auto" or self.early_stopping):
            raise TypeError(
                f"X is {input_type}, but steps on single rows and early_stopping need X in memory. "
                "Leave eta0, learning_rate and early_stopping at their defaults, or call "
                "partial_fit on each batch."
            )
        problem = self._read_problem(X, y, sample_weight)
        matrix = problem.X
        fraction = check_number("validation_fraction", self.validation_fraction, 0, 1)
        stopping = StoppingCriteria(
            self.max_iter,
            self.tol,
            check_integer("n_iter_no_change", self.n_iter_no_change),
            fraction if check_flag("early_stopping", self.early_stopping) else None,
            bool(check_integer("verbose", self.verbose, 0)),
        )
        initial_coef = self._get_initial_coef(
            matrix, coef_init, intercept_init, resume=self.warm_start
        )
        result = fit_sgd(problem, initial_coef, schedule, stopping, self._make_rng_factory())
        optimization = check_divergence(result, _DIVERGENCE_REMEDY)
        if self.tol is not None:
            optimization.warn_if_unconverged("SGDRegressor")
        return self._store_fit(problem, result, 1.0)

    def partial_fit(
        self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Learn from one more batch of rows.

        Parameters
        ----------
        X : (n, d) array or table
        y : (n,) array
        sample_weight : (n,) array, optional

        Returns
        -------
        self
        """
        if self.early_stopping:
            raise ValueError("early_stopping should be False with partial_fit, got True.")
        is_fitted = hasattr(self, "n_features_in_")
        matrix = self._read_query_matrix(X) if is_fitted else self._read_matrix(X)
        problem, schedule = self._make_problem(matrix, y, sample_weight), self._make_schedule()
        initial_coef = self._get_initial_coef(matrix, None, None, resume=True)
        state, memory, t = self._state, None, getattr(self, "t_", 1.0)
        if state and state.settings == self._get_state_settings() and initial_coef is not None:
            is_edited = not np.array_equal(initial_coef[:, 0], state.coefficients)
            memory = None if is_edited else state.memory
        result = partial_fit_sgd(
            problem, initial_coef, schedule, memory, int(t), self._make_rng_factory()
        )
        check_divergence(result, _DIVERGENCE_REMEDY)
        names = getattr(self, "feature_names_in_", None)
        self._store_fit(problem, result, t)
        if names is not None:  # a batch without names keeps the earlier ones
            self.feature_names_in_ = names
        return self
