"""GradientDescentRegressor."""

from typing import Self

import numpy as np

from fastml._data import ArrayLike, MatrixLike
from fastml._data.input_types import get_input_type
from fastml._errors import make_parameter_error
from fastml.estimators._base import check_number, check_optional_integer
from fastml.estimators._descent_model import DescentModel, check_divergence, check_step_size
from fastml.estimators._methods import wrap_public_methods
from fastml.solvers import select_solvers, solve_linear_problem
from fastml.solvers.descent import DescentOptions, FixedStepSolver


@wrap_public_methods
class GradientDescentRegressor(DescentModel):
    """A linear model that minimizes ``E = sum(weight * loss) + alpha * sum(coef**2)`` by descent.

    Parameters
    ----------
    learning_rate : float or "auto", default="auto"
        A number is the η of ``w ← w - η dE/dw``, from ``w = 0``. E is a sum, so η must shrink as
        rows are added. "auto" uses a line search, and converges regardless of the units of X.
    loss : str, default="squared_error"
        One of the losses of `loss_gradient`; the squared loss has no factor of one half.
    epsilon : float, default=0.1
        The residual threshold of the other losses.
    alpha : float, default=0.0
        The ridge penalty, as in `Ridge`.
    fit_intercept : bool, default=True
    momentum : float, default=0.0
        With a fixed η, the fraction of the last step that is added to the next; below 1.
    batch_size : int, optional
        With a fixed η, the rows in each step; by default all.
    max_iter : int, default=1000
        The maximum number of iterations. Each visits every row once.
    tol : float or None, default=1e-6
        With a fixed η, stop when the gradient's norm is `tol`. With "auto", the gradient is
        preconditioned and divided by sqrt(E). None disables the test and the warning.
    shuffle : bool, default=True
        Whether each iteration draws new batches.
    random_state : int or RandomState, optional
    warm_start : bool, default=False
        Whether `fit` starts from the last result.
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
    intercept_ : float
    n_iter_ : int
    loss_history_ : (n_iter_,) array
        E after each iteration.
    coef_names_ : (d,) array
        The name of each coefficient. A categorical column has one for each level: "cut[Ideal]".
    n_samples_dropped_ : int
        The number of rows that ``missing="drop"`` excluded.
    n_features_in_ : int
    feature_names_in_ : (d,) array
        Set if X has string column names.

    Examples
    --------
    >>> from fastml import GradientDescentRegressor
    >>> model = GradientDescentRegressor(0.1, max_iter=2, tol=None).fit([[0], [1], [1]], [0, 1, 2])
    >>> model.coef_, model.loss_history_
    (array([0.72]), array([1.04  , 0.9248]))
    """

    def __init__(
        self,
        learning_rate: float | str = "auto",
        *,
        loss: str = "squared_error",
        epsilon: float = 0.1,
        alpha: float = 0.0,
        fit_intercept: bool = True,
        momentum: float = 0.0,
        batch_size: int | None = None,
        max_iter: int = 1000,
        tol: float | None = 1e-6,
        shuffle: bool = True,
        random_state: int | np.random.RandomState | None = None,
        warm_start: bool = False,
        categorical_features: ArrayLike | None = None,
        handle_unknown: str = "error",
        missing: str = "raise",
    ) -> None:
        self.learning_rate = learning_rate
        self.loss = loss
        self.epsilon = epsilon
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.momentum = momentum
        self.batch_size = batch_size
        self.max_iter = max_iter
        self.tol = tol
        self.shuffle = shuffle
        self.random_state = random_state
        self.warm_start = warm_start
        self.categorical_features = categorical_features
        self.handle_unknown = handle_unknown
        self.missing = missing

    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        coef_init: ArrayLike | None = None,
        intercept_init: ArrayLike | None = None,
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : (n, d) array or table, lazy table, Dask collection or re-iterable of batches
        y : (n,) array or column name
        sample_weight : (n,) array, optional
            The factor of each row's loss.
        coef_init : (d,) array, optional
        intercept_init : float, optional
            The initial coefficients and intercept.

        Returns
        -------
        self
        """
        step_size = check_step_size("learning_rate", self.learning_rate)
        if (momentum := check_number("momentum", self.momentum, 0, 1)) == 1:
            raise make_parameter_error("momentum", "at least 0 and below 1", self.momentum)
        batch_size = check_optional_integer("batch_size", self.batch_size)
        if step_size and batch_size and (input_type := get_input_type(X)):
            raise ValueError(
                f"batch_size must be None if X is {input_type}, got {batch_size}. "
                "Each step then uses all the rows."
            )
        problem = self._read_problem(X, y, sample_weight, check_number("alpha", self.alpha))
        matrix = problem.X
        initial_coef = self._get_initial_coef(
            matrix, coef_init, intercept_init, resume=self.warm_start
        )
        options, remedy = DescentOptions(self.max_iter, self.tol), "Raise max_iter or tol."
        if step_size is None:
            solvers = select_solvers(problem, options)
        else:
            rng = self._make_rng_factory()() if batch_size and self.shuffle else None
            solvers = [FixedStepSolver(options, step_size, momentum, batch_size, rng)]
            remedy = 'Raise max_iter, or leave learning_rate at "auto".'
        result = solve_linear_problem(problem, initial_coef, solvers)
        optimization = check_divergence(result, 'lower learning_rate, or leave it at "auto"')
        if self.tol is not None:
            optimization.warn_if_unconverged("GradientDescentRegressor", remedy)
        self._store_result(matrix, result)
        self.loss_history_ = optimization.history
        return self
