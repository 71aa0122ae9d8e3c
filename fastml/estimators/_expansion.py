"""The base of the models that are linear in a basis expansion of X."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import DTypeLike
from sklearn.base import MultiOutputMixin, RegressorMixin

from fastml._data import ArrayLike, MatrixLike, as_matrix
from fastml._matrix import DesignMatrix
from fastml.estimators._base import Constraints, check_flag, check_number
from fastml.estimators._inference import InferenceMixin
from fastml.estimators._streaming import StreamingMixin
from fastml.regression.linear import make_problem
from fastml.regression.score import compute_r_squared
from fastml.solvers import LinearProblem, SolverResult


@dataclass(frozen=True)
class ExpansionState:
    """The model in the fitted basis, and copies of `coef_` and `intercept_` to detect edits."""

    coef: np.ndarray
    origin: np.ndarray
    prediction_at_origin: np.ndarray
    reported_coef: np.ndarray
    reported_intercept: np.ndarray


class ExpansionModel(MultiOutputMixin, RegressorMixin, InferenceMixin, StreamingMixin):
    """A regressor that fits, and predicts from, the columns that `_apply_to_expansion` computes."""

    _result_names: ClassVar[tuple[str, ...]] = ("coef_", "intercept_", "rank_")
    _expansion_state: ExpansionState
    _constraints: ClassVar[Constraints] = {"alpha": check_number, "fit_intercept": check_flag}
    alpha: float
    fit_intercept: bool

    def _apply_to_expansion[Result](
        self, X: MatrixLike, matrix: DesignMatrix, consumer: Callable[[DesignMatrix], Result], /
    ) -> Result:
        """Return `consumer` applied to the fitted basis of `matrix`, which was read from X."""
        raise NotImplementedError

    def _apply_to_reported_expansion[Result](
        self, X: MatrixLike, matrix: DesignMatrix, consumer: Callable[[DesignMatrix], Result], /
    ) -> Result:
        """Like `_apply_to_expansion`, for the columns that `coef_` multiplies."""
        return self._apply_to_expansion(X, matrix, consumer)

    def _make_problem(
        self, X: MatrixLike, y: ArrayLike | None, sample_weight: ArrayLike | None
    ) -> LinearProblem:
        """Validate the arguments of `fit`. The problem's matrix is X, not yet expanded."""
        self._require_target(y)
        return make_problem(as_matrix(X), y, sample_weight, self.fit_intercept, self.alpha)

    def _store_fit(
        self,
        X: DesignMatrix,
        flat_y: bool,
        fit: SolverResult,
        coef: np.ndarray,
        intercept: np.ndarray,
    ) -> None:
        """Store the fit, and report the (p, t) `coef` and the (t,) `intercept`."""
        self.coef_ = (coef[:, 0] if flat_y else coef.T).copy()
        intercept = intercept[0] if flat_y else intercept.copy()
        self.intercept_ = intercept if self.fit_intercept else 0.0
        self.rank_, self._inference_statistics = fit.rank, fit.statistics
        solution = fit.solution
        self._expansion_state = ExpansionState(
            solution.coef,
            solution.origin,
            solution.prediction_at_origin,
            self.coef_.copy(),
            np.array(self.intercept_),
        )
        self._store_features(X)

    def _predict_targets(self, X: MatrixLike, matrix: DesignMatrix, dtype: DTypeLike) -> np.ndarray:
        """Predict in the fitted basis, which is more accurate, unless `coef_` has been edited."""
        state, apply_to_expansion = self._expansion_state, self._apply_to_expansion
        coef, origin, offset = state.coef, state.origin, state.prediction_at_origin
        edited_coef = np.asarray(self.coef_, np.float64)
        intercept = np.asarray(self.intercept_, np.float64)
        if edited_coef.tobytes() != state.reported_coef.tobytes():  # unlike !=, safe for NaN
            if edited_coef.shape != state.reported_coef.shape:
                expected = state.reported_coef.shape
                raise ValueError(f"coef_ must have the shape {expected}, got {edited_coef.shape}.")
            coef, origin = np.atleast_2d(edited_coef).T, np.zeros_like(origin)
            offset, apply_to_expansion = (
                np.full(len(offset), intercept),
                self._apply_to_reported_expansion,
            )
        elif intercept.tobytes() != state.reported_intercept.tobytes():
            offset = offset + (intercept - state.reported_intercept)
        return apply_to_expansion(
            X,
            matrix,
            lambda expansion: expansion.compute_product(
                coef, shift=origin, offset=offset, dtype=dtype
            ),
        )

    def predict(self, X: MatrixLike) -> np.ndarray:
        """Predict the targets.

        Parameters
        ----------
        X : (n, d) array or table

        Returns
        -------
        (n,) or (n, t) array
        """
        matrix = self._read_query_matrix(X)
        predictions = self._predict_targets(X, matrix, matrix.dtype)
        return predictions[:, 0] if self._expansion_state.reported_coef.ndim == 1 else predictions

    def score(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the R² of the predictions, averaged over the targets."""
        self._check_target_order(y)
        predictions = self._predict_targets(X, self._read_query_matrix(X), np.float64)
        return compute_r_squared(y, predictions, sample_weight)
