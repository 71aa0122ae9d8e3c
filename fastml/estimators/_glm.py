"""The base class of the generalized linear models."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fastml._data import ArrayLike, MatrixLike, as_weights
from fastml._data.sources import Batch, RepeatableSource, as_repeatable_source
from fastml._data.sources.stream import get_column_names
from fastml._errors import warn_caller
from fastml._matrix import DenseMatrix, DesignMatrix
from fastml.estimators._base import (
    Constraints,
    accept_integers,
    accept_numbers,
    accept_options,
    check_boolean_or_count,
    check_flag,
    check_number,
)
from fastml.estimators._callbacks import FitCallbackMixin
from fastml.estimators._glm_inference import GLMInferenceMixin
from fastml.estimators._glm_rows import TargetEncoder, encode_batch, map_source, read_offset
from fastml.estimators._linear_model import LinearPredictor
from fastml.objectives import ElasticNetPenalty, Loss, MultinomialLoss
from fastml.regression.glm import GLMResult, GLMStatistics, fit_glm
from fastml.solvers import LinearProblem
from fastml.solvers.newton import NewtonOptions

SOLVER_NAMES = ("auto", "lbfgs", "newton-cd", "newton-cd-gram", "newton-cg", "newton-cholesky")
_MAX_NAMED_COLUMNS = 10
_DIVERGING_MEAN_MESSAGE = (
    "The fitted mean of some training rows is over 1e15 times the sum of y, or infinite. For "
    "power > 2 the deviance of such rows is bounded, and it can have several minima. Set "
    "fit_intercept=True, transform heavy-tailed columns of X, or use power <= 2."
)


def _count_predictors(loss: Loss) -> int:
    return loss.class_count if isinstance(loss, MultinomialLoss) else 1


class GeneralizedLinearModel(LinearPredictor, GLMInferenceMixin, FitCallbackMixin):
    """Minimizes a deviance plus an elastic-net penalty by Newton's method.

    `_statistics` is set by an unpenalized fit whose likelihood has a maximum.
    """

    alpha: float
    l1_ratio: float
    solver: str
    max_iter: int
    tol: float
    warm_start: bool
    verbose: int
    _accepts_sparse = True
    _constraints: ClassVar[Constraints] = {
        **LinearPredictor._constraints,
        "solver": accept_options(*SOLVER_NAMES),
        "verbose": check_boolean_or_count,
        "alpha": check_number,
        "l1_ratio": accept_numbers(0, 1),
        "max_iter": accept_integers(0),
        "tol": check_number,
        "warm_start": check_flag,
    }
    _statistics: GLMStatistics | None = None

    def _read_targets(
        self, batch: Batch, weights: np.ndarray | None
    ) -> tuple[Loss, np.ndarray, np.ndarray | None, float]:
        """Return the loss, its targets and weights, and the factor of `alpha`."""
        raise NotImplementedError

    def _learn_source_targets(self, source: RepeatableSource) -> tuple[Loss, TargetEncoder, float]:
        """Like `_read_targets`, but return a function for each batch's targets and weights."""
        raise NotImplementedError

    def _store_argument_columns(self, arguments: dict[str, Any]) -> None:
        super()._store_argument_columns(arguments)
        offset = arguments.get("offset")
        self._offset_column = offset if get_column_names(offset) else None

    def _store_result(self, X: DesignMatrix, result: GLMResult) -> None:
        raise NotImplementedError

    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        offset: ArrayLike | None = None,
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : (n, d) array, table or sparse matrix, or a source that can be read several times
        y : (n,) array or column name
        sample_weight : (n,) array or column name, optional
        offset : (n,) array, number or column name, optional
            A known term of the linear predictor, such as the logarithm of the exposure. With
            k > 2 classes, it is an (n, k) array or k column names, in the order of `classes_`.

        Returns
        -------
        self
        """
        return self._run_with_callbacks(partial(self._fit_rows, offset=offset), X, y, sample_weight)

    def _fit_rows(
        self,
        X: MatrixLike,
        y: ArrayLike | None,
        sample_weight: ArrayLike | None,
        offset: ArrayLike | None,
    ) -> Self:
        alpha, penalty = float(self.alpha), ElasticNetPenalty(1.0, float(self.l1_ratio))
        options = NewtonOptions(int(self.max_iter), float(self.tol))
        source = as_repeatable_source(
            X, y, sample_weight, offset=offset, verbose=bool(self.verbose), device=True
        )
        self._require_target(y, X)
        if source:
            matrix, weights = source.prepare_passes().make_example_matrix(), None
            loss, encode_targets, scale = self._learn_source_targets(source)
            source = map_source(
                source, partial(encode_batch, encode_targets, _count_predictors(loss))
            )
            targets, offset = np.zeros(1), None if offset is None else 0.0
        else:
            matrix = self._read_matrix(X)
            weights = as_weights(sample_weight, matrix.row_count)
            loss, targets, weights, scale = self._read_targets(Batch(matrix, y), weights)
        offset = read_offset(offset, matrix, _count_predictors(loss))
        problem = LinearProblem(
            *(matrix, DenseMatrix([targets[:, None]], "y"), weights, np.array([alpha * scale])),
            *(bool(self.fit_intercept), penalty, loss, offset),
            source=source,
        )
        result = fit_glm(problem, options, self._get_initial_coef(problem))
        self._store_result(matrix, result)
        self.solver_ = "newton-cholesky" if self.solver == "auto" else self.solver
        self._statistics = result.statistics
        if type(X) is np.ndarray:  # for which `_store_argument_columns` is not called
            self._offset_column = None
        if result.separating_columns is not None:
            warn_caller(self._describe_separation(result), ConvergenceWarning)
        if result.has_diverging_mean:
            warn_caller(_DIVERGING_MEAN_MESSAGE, ConvergenceWarning)
        result.optimization.warn_if_unconverged(type(self).__name__)
        return self

    def _get_initial_coef(self, problem: LinearProblem) -> np.ndarray | None:
        """Return the fitted coefficients and intercepts, if a warm start can use them."""
        if not (self.warm_start and hasattr(self, "coef_")):
            return None
        coef = np.array(self._get_dense_coef(), np.float64, ndmin=2)
        if coef.shape != (_count_predictors(problem.loss), problem.X.column_count):
            return None
        return np.vstack([coef.T, np.broadcast_to(self.intercept_, len(coef))])

    def _describe_separation(self, result: GLMResult) -> str:
        assert result.separating_columns is not None
        all_names = self._list_column_names()
        names = [repr(all_names[j]) for j in result.separating_columns]
        subject = "the intercept"
        if names:
            subject = f"the column{'s' * (len(names) > 1)} {', '.join(names[:_MAX_NAMED_COLUMNS])}"
        if len(names) > _MAX_NAMED_COLUMNS:
            subject += f" and {len(names) - _MAX_NAMED_COLUMNS} more"
        kind, rows = ("Perfect", "all") if result.is_completely_separated else ("Quasi-", "some")
        remedy = "Set alpha above 0, or drop or merge those columns."
        return (
            f"{kind}{' ' * (rows == 'all')}separation: y is predicted exactly in {rows} rows by "
            f"{subject} of X. The likelihood has no maximum, so the size of the diverging "
            f"coefficients is arbitrary. {remedy if names else 'Check y and its weights.'}"
        )

    def _map_predictor(
        self,
        function: Callable[[np.ndarray, np.dtype], np.ndarray],
        X: MatrixLike,
        offset: ArrayLike | None,
    ) -> np.ndarray:
        """Return `function` of the float64 (n, k) linear predictor and the dtype for results."""
        matrix, coef = self._read_query_matrix(X), self._get_dense_coef()
        if offset is None and self._offset_column:
            offset = self._offset_column  # an error, since a table's column has been extracted
        predictor_count = coef.size // matrix.column_count
        offsets = read_offset(offset, matrix, predictor_count)
        dtype = np.promote_types(matrix.dtype, coef.dtype)

        def convert_block(block: DesignMatrix, rows: slice) -> np.ndarray:
            predictor = self._predict_targets(block, coef, np.float64)
            if offsets is not None:
                predictor += offsets[rows, None] if offsets.ndim == 1 else offsets[rows, :]
            return function(predictor, dtype)

        return matrix.map_rows(convert_block, predictor_count + 1)
