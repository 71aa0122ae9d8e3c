"""PolynomialRegression."""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Self

import numpy as np

from fastml._data import ArrayLike, MatrixLike
from fastml._data.sources import BatchReducer, BatchStatistics
from fastml._matrix import DesignMatrix
from fastml.estimators._base import check_integer
from fastml.estimators._expansion import ExpansionModel
from fastml.estimators._inference import InferenceMixin
from fastml.estimators._methods import wrap_public_methods
from fastml.estimators._routing import route_metadata
from fastml.estimators._splits import CrossValidationMixin, as_folds
from fastml.estimators._state import delete_attributes
from fastml.moments.folds import Folds
from fastml.regression.inference.report import Reparameterization
from fastml.regression.polynomial.batches import (
    fit_polynomial_from_moments,
    reduce_polynomial_batch,
)
from fastml.regression.polynomial.fit import PolynomialFit, fit_polynomial
from fastml.regression.polynomial.terms import NewtonBasis, count_terms, list_monomials


@wrap_public_methods
class PolynomialRegression(ExpansionModel, CrossValidationMixin):
    """Least squares on all products of the columns up to a degree.

    The fit and the predictions use a well-conditioned basis, expanded a block of rows at a time.

    Parameters
    ----------
    degree : int or sequence of int, default=2
        From a sequence, cross-validation picks one.
    alpha : float, default=0.0
        The ridge penalty ``alpha * sum(coef_**2)``.
    fit_intercept : bool, default=True
    cv : int, splitter or iterable of splits, default=5
        Used with a sequence of degrees. With a number k, row i is in fold i mod k.
    verbose : bool, default=False
        Whether to show a progress bar over a source of batches.

    Attributes
    ----------
    coef_ : (p,) or (t, p) float64 array
        The coefficients of the monomials, in the order of `powers_`.
    intercept_ : float or (t,) array
    powers_ : (p, d) array
        The exponents of each term, as in ``PolynomialFeatures(include_bias=False)``.
    degree_ : int
    train_errors_, validation_errors_ : (len(degree),) array
        Mean squared errors, averaged over splits and targets. Set for a sequence of degrees.
    rank_ : int
        The number of independent terms.
    n_features_in_ : int
    feature_names_in_ : (d,) array
        Set if X has string column names.

    Examples
    --------
    >>> from fastml import PolynomialRegression
    >>> model = PolynomialRegression(2).fit([[0], [1], [2], [3]], [1, 6, 17, 34])
    >>> print(model.intercept_.round(9), model.coef_)
    1.0 [2. 3.]
    """

    _result_names = (
        *ExpansionModel._result_names,
        "degree_",
        "train_errors_",
        "validation_errors_",
    )
    _state: NewtonBasis

    def __init__(
        self,
        degree: int | Sequence[int] | np.ndarray = 2,
        *,
        alpha: float = 0.0,
        fit_intercept: bool = True,
        cv: object = 5,
        verbose: bool = False,
    ) -> None:
        self.degree = degree
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.cv = cv
        self.verbose = verbose

    def fit(
        self,
        X: MatrixLike,
        y: MatrixLike | None = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        **params: object,
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : (n, d) array or table, or a source of batches
        y : (n,) or (n, t) array or table
        sample_weight : (n,) array, optional
            The factor of each squared error, in validation too. `summary` takes them as precisions.
        groups : (n,) array, optional
            For a splitter such as `GroupKFold`.
        **params
            With metadata routing enabled, the metadata that the splitter requests.

        Returns
        -------
        self
        """
        split = route_metadata(self, sample_weight, groups, params).split
        if not self._fit_source(X, y, sample_weight, split.get("groups")):
            problem = self._make_problem(X, y, sample_weight)
            matrix, flat_y = problem.X, problem.y.ndim == 1
            degrees = self._check_degrees(matrix.column_count)
            folds = None
            if self._has_degree_sequence() and self._interleaves_folds():
                folds = Folds.make_interleaved(matrix.row_count, self._count_folds())
            elif self._has_degree_sequence():
                folds = as_folds(self.cv, X, y, matrix.row_count, **split)
            result = fit_polynomial(problem, degrees, folds)
            self._store_polynomial(result, matrix, flat_y)
            self._store_summary(result.summary, matrix, flat_y, y)
        return self

    def _has_degree_sequence(self) -> bool:
        return isinstance(self.degree, Sequence) or np.ndim(self.degree) == 1

    def _check_degrees(self, column_count: int = 1) -> list[int]:
        degrees = []
        for degree in self.degree if self._has_degree_sequence() else [self.degree]:  # type: ignore[union-attr]
            degrees.append(check_integer("degree", degree, 0))
            count_terms(column_count, degrees[-1])  # raises before a huge range is expanded
        if not degrees:
            raise ValueError("degree is an empty sequence; give at least one degree.")
        return degrees

    def _get_streaming_error(self) -> str | None:
        return super()._get_streaming_error() if self._has_degree_sequence() else None

    def _count_folds(self) -> int:
        return super()._count_folds() if self._has_degree_sequence() else 1

    def _interleaves_folds(self) -> bool:
        return isinstance(self.cv, Integral | None)  # consecutive folds extrapolate on sorted rows

    def _make_batch_reducer(self) -> BatchReducer:
        return partial(reduce_polynomial_batch, max(*self._check_degrees(), 1), self._count_folds())

    def _fit_statistics(self, statistics: BatchStatistics) -> None:
        degrees = self._check_degrees()
        statistics.summary.require(max(*degrees, 1), self._count_folds())
        template = statistics.make_empty_matrix()
        fit = fit_polynomial_from_moments(
            statistics.summary, degrees, float(self.alpha), bool(self.fit_intercept), template.eps
        )
        self._store_polynomial(PolynomialFit.from_solution(*fit), template, statistics.flat_y)

    def _store_polynomial(
        self, result: PolynomialFit, template: DesignMatrix, flat_y: bool
    ) -> None:
        self.degree_, self._state = result.degree, result.terms
        if result.errors is None:
            delete_attributes(self, "train_errors_", "validation_errors_")
        else:
            self.train_errors_, self.validation_errors_, _ = result.errors
        self._store_fit(template, flat_y, result.fit, result.coef, result.intercept)

    @property
    def powers_(self) -> np.ndarray:
        """The exponent of each column in each term."""
        self._require_fitted()
        d = self.n_features_in_
        powers = [np.bincount(m, minlength=d) for m in list_monomials(d, self.degree_)]
        return np.array(powers, np.int64).reshape(-1, d)

    def _apply_to_expansion[Result](
        self, X: MatrixLike, matrix: DesignMatrix, operation: Callable[[DesignMatrix], Result]
    ) -> Result:
        return operation(self._state.expand(matrix))

    def _apply_to_reported_expansion[Result](
        self, X: MatrixLike, matrix: DesignMatrix, operation: Callable[[DesignMatrix], Result]
    ) -> Result:
        return operation(self._state.make_monomial_basis().expand(matrix))

    def _build_design_matrix(self, X: MatrixLike) -> DesignMatrix:
        return self._state.expand(self._read_query_matrix(X))

    def _get_term_names(self) -> list[str]:
        names = InferenceMixin._get_term_names(self)
        return [
            " ".join(names[j] + f"^{m.count(j)}" * (m.count(j) > 1) for j in sorted(set(m)))
            for m in list_monomials(len(names), self.degree_)
        ]

    def _get_reparameterization(self) -> Reparameterization:
        powers, coef = (
            self._state.make_conversion_matrix(),
            np.atleast_2d(self._expansion_state.reported_coef),
        )
        if not self.degree_:  # the column of zeros that replaced the terms
            powers = np.zeros((1, 1))
        if not (self._inference_statistics and self._inference_statistics["centred"]):
            return Reparameterization(powers[1:], coef.copy())
        matrix = np.hstack([np.eye(len(powers), 1), powers])
        return Reparameterization(
            matrix, np.column_stack([np.atleast_1d(self._expansion_state.reported_intercept), coef])
        )
