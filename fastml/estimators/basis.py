"""BasisRegression."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from fastml._data import ArrayLike, MatrixLike
from fastml._data.sources import BatchReducer, BatchStatistics
from fastml._matrix import DesignMatrix
from fastml.estimators._basis_functions import (
    NAMED_BASES,
    BasisItem,
    describe_layout,
    fit_basis_item,
    fit_without_data,
    get_item_name,
    is_data_dependent,
    make_basis_functions,
    reduce_expanded_batch,
)
from fastml.estimators._expansion import ExpansionModel
from fastml.estimators._methods import wrap_public_methods
from fastml.moments.summaries import Summaries
from fastml.regression.basis import apply_to_expansion, flatten_constant_columns
from fastml.solvers import LinearProblem, SolverResult, solve_linear_problem
from fastml.solvers.normal_equations import get_stored_moments


@dataclass(frozen=True)
class BasisState:
    """The number of output columns of each function in `basis_`."""

    column_counts: list[int]


@wrap_public_methods
class BasisRegression(ExpansionModel):
    """Least squares on basis functions, ``f(x) = w0 + sum(w[j] * h[j](x))``.

    Parameters
    ----------
    basis : callable, transformer, "fourier", "gaussian", or a list of these
        A callable takes a float64 (m, d) block of rows and returns (m,) or (m, k) values.
        A transformer, such as `FourierBasis`, `GaussianBasis` or scikit-learn's
        `SplineTransformer`, is cloned and fitted first. The strings select the default bases.
    alpha : float, default=0.0
        The ridge penalty ``alpha * sum(coef_**2)``.
    fit_intercept : bool, default=True
    verbose : bool, default=False
        Whether to show a progress bar over a source of batches.

    Attributes
    ----------
    basis_ : list
        The callables and the fitted transformers.
    coef_ : (p,) or (t, p) float64 array
        One coefficient per basis column; the minimum-norm solution if the columns are dependent.
    intercept_ : float or (t,) array
    rank_ : int
        The number of independent columns.
    n_features_in_ : int
    feature_names_in_ : (d,) array
        Set if X has string column names.

    Examples
    --------
    >>> import numpy as np
    >>> from fastml import BasisRegression
    >>> x = np.linspace(1, 5, 20)
    >>> BasisRegression([np.sin, np.log]).fit(x[:, None], 2 * np.sin(x) - np.log(x)).coef_
    array([ 2., -1.])
    """

    _result_names = (*ExpansionModel._result_names, "basis_")
    _state: BasisState

    def __init__(
        self,
        basis: BasisItem | list[BasisItem],
        *,
        alpha: float = 0.0,
        fit_intercept: bool = True,
        verbose: bool = False,
    ) -> None:
        self.basis = basis
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.verbose = verbose

    def fit(
        self, X: MatrixLike, y: MatrixLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : (n, d) array or table, or a source of batches
        y : (n,) or (n, t) array or table
        sample_weight : (n,) array, optional
            The factor of each squared error; `summary` takes them as precisions. Transformers
            that take weights get them too.

        Returns
        -------
        self
        """
        if self._fit_source(X, y, sample_weight):
            return self
        problem = self._make_problem(X, y, sample_weight)
        matrix, flat_y = problem.X, problem.y.ndim == 1
        basis = [
            fit_basis_item(item, X, y, matrix, problem.weights) for item in self._list_basis_items()
        ]

        def fit_columns(columns: DesignMatrix) -> tuple[SolverResult, list[int]]:
            column_counts = [part.shape[1] for part in columns.parts]
            return solve_linear_problem(problem._replace(X=columns)), column_counts

        fit, column_counts = apply_to_expansion(
            flatten_constant_columns(matrix, problem.weights),
            make_basis_functions(basis, X, matrix),
            fit_columns,
        )
        self.basis_, self._state = basis, BasisState(column_counts)
        self._store_fit(matrix, flat_y, fit, fit.solution.coef, fit.solution.intercept)
        moments = None if self._get_streaming_error() else get_stored_moments(fit, matrix.row_count)
        self._store_summary(
            moments and Summaries((moments,), describe_layout(basis, column_counts)),
            matrix,
            flat_y,
            y,
        )
        return self

    def _list_basis_items(self) -> list[BasisItem]:
        items = self.basis if isinstance(self.basis, list | tuple) else [self.basis]
        if not items:
            raise ValueError("basis is empty; give at least one function.")
        return [
            NAMED_BASES[item]() if isinstance(item, str) and item in NAMED_BASES else item
            for item in items
        ]

    def _get_streaming_error(self) -> str | None:
        for item in filter(is_data_dependent, self._list_basis_items()):
            return (
                f"{type(item).__name__} learns from all the rows. Fit it to a sample of them, "
                "and wrap it in sklearn.frozen.FrozenEstimator."
            )
        return None

    def _make_batch_reducer(self) -> BatchReducer:
        return partial(reduce_expanded_batch, self._list_basis_items())

    def _fit_statistics(self, statistics: BatchStatistics) -> None:
        column_counts = [pair[1] for pair in statistics.summary.layout]
        basis = fit_without_data(self._list_basis_items(), statistics.make_empty_matrix())
        statistics.summary.require(1, describe_layout(basis, column_counts))
        summary = statistics.summary.total()
        fit = solve_linear_problem(
            LinearProblem.from_moments(
                summary,
                np.full(len(summary.eps) - sum(column_counts), float(self.alpha)),
                bool(self.fit_intercept),
            )
        )
        self.basis_, self._state = basis, BasisState(column_counts)
        self._store_fit(
            statistics.make_empty_matrix(),
            statistics.flat_y,
            fit,
            fit.solution.coef,
            fit.solution.intercept,
        )

    def _apply_to_expansion[Result](
        self, X: MatrixLike, matrix: DesignMatrix, operation: Callable[[DesignMatrix], Result]
    ) -> Result:
        return apply_to_expansion(matrix, make_basis_functions(self.basis_, X, matrix), operation)

    def _make_example_model(self) -> Self:
        self._require_fitted()
        model = copy.copy(self)  # a synthetic row may lie outside the basis's domain
        model.basis_ = [lambda X: np.zeros((len(X), sum(self._state.column_counts)))]
        return model

    def _build_design_matrix(self, X: MatrixLike) -> DesignMatrix:
        def check_columns(columns: DesignMatrix) -> DesignMatrix:
            # The pass also detects functions that are not row-wise.
            columns.require_finite()
            return columns

        return self._apply_to_expansion(X, self._read_query_matrix(X), check_columns)

    def _get_term_names(self) -> list[str]:
        names = []
        for index, (item, column_count) in enumerate(
            zip(self.basis_, self._state.column_counts, strict=True)
        ):
            try:
                names += list(item.get_feature_names_out())
            except AttributeError:
                name = get_item_name(item, index)
                names += (
                    [name] if column_count == 1 else [f"{name}[{k}]" for k in range(column_count)]
                )
        return names
