"""The base of every model that predicts from `coef_` and `intercept_`."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import DTypeLike
from scipy.sparse import csr_array, issparse
from sklearn.base import RegressorMixin

from fastml._data import ArrayLike, MatrixLike
from fastml._linalg.solve import LinearSolution
from fastml._matrix import DesignMatrix
from fastml.estimators._base import Constraints, check_flag
from fastml.estimators._edits import is_edited
from fastml.estimators._tables import TableMixin
from fastml.regression.score import compute_r_squared

# Predictions are centered if the absolute terms at the origin exceed their sum by this factor.
_MAX_CANCELLATION = 64


@dataclass(frozen=True)
class CenteredModel:
    """The model as ``(X - origin) @ coef + prediction_at_origin``.

    `coef` and `intercept` are flat float64 copies, against which in-place edits are detected.
    """

    origin: np.ndarray
    prediction_at_origin: np.ndarray | float
    coef: np.ndarray
    intercept: np.ndarray


class LinearPredictor(TableMixin):
    """Computes ``X @ coef_.T + intercept_``. A subclass's `fit` calls `_store_coefficients`."""

    fit_intercept: bool
    _centered_model: CenteredModel | None = None
    _accepts_device = True
    _constraints: ClassVar[Constraints] = {"fit_intercept": check_flag}

    def _store_coefficients(
        self,
        X: DesignMatrix,
        coef: np.ndarray,
        intercept: np.ndarray | float,
        origin: np.ndarray,
        prediction_at_origin: np.ndarray | float,
    ) -> None:
        """Store a float64 result in the dtype of X, and the features of X.

        `origin` is a point near the rows of X. If it is far from zero, `prediction_at_origin`
        has significant digits that `intercept` has lost.
        """
        dtype = X.dtype
        self.coef_ = coef.astype(dtype, copy=False)
        self.intercept_ = np.asarray(intercept, dtype)[()] if self.fit_intercept else 0.0
        self._centered_model = None
        is_cancelling = abs(coef).dot(abs(origin)) > _MAX_CANCELLATION * np.abs(
            prediction_at_origin
        )
        if np.count_nonzero(is_cancelling) if is_cancelling.ndim else is_cancelling:
            self._centered_model = CenteredModel(
                origin, prediction_at_origin, coef.flatten(), np.array(intercept, ndmin=1)
            )
        self._store_features(X)

    def _store_solution(
        self, X: DesignMatrix, solution: LinearSolution, flat_y: bool = True
    ) -> None:
        """Call `_store_coefficients`, with a 1-D `coef_` for one target."""
        coef, intercept, _, origin, prediction_at_origin = solution
        coef = np.ascontiguousarray(coef[:, 0] if len(intercept) == 1 else coef.T)
        intercept = intercept[0] if flat_y else intercept
        self._store_coefficients(X, coef, intercept, origin, prediction_at_origin)

    def _get_dense_coef(self) -> np.ndarray:
        """Return `coef_` as an array, also after `sparsify`."""
        coef: Any = self.coef_
        if type(coef) is np.ndarray:
            return coef
        return coef.toarray() if issparse(coef) else np.asarray(coef)

    def _predict_targets(self, X: DesignMatrix, coef: np.ndarray, dtype: DTypeLike) -> np.ndarray:
        """Return (n, t) predictions, from the centered model unless the user has edited it."""
        origin, offset = None, self.intercept_
        if (centered := self._centered_model) and not (
            is_edited(coef.ravel(), centered.coef)
            or is_edited(np.ravel(offset), centered.intercept)
        ):
            origin, offset = centered.origin, centered.prediction_at_origin
        coef = np.array(coef, np.float64, copy=None, ndmin=2).T
        offset = np.full(coef.shape[1], offset, np.float64)
        return X.compute_product(coef, shift=origin, offset=offset, dtype=dtype)


class LinearModel(RegressorMixin, LinearPredictor):
    """A regressor whose prediction is its linear predictor."""

    def predict(self, X: MatrixLike) -> np.ndarray:
        """Predict the targets.

        Parameters
        ----------
        X : (n, d) array or table

        Returns
        -------
        (n,) or (n, t) array
        """
        X = self._read_query_matrix(X)
        coef = self._get_dense_coef()
        predictions = self._predict_targets(X, coef, np.promote_types(X.dtype, coef.dtype))
        return predictions[:, 0] if coef.ndim == 1 else predictions

    def score(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the R² of the predictions, averaged over the targets.

        Parameters
        ----------
        X : (n, d) array or table
        y : (n,) or (n, t) array or table
        sample_weight : (n,) array, optional

        Returns
        -------
        float
        """
        self._check_target_order(y)
        X = self._read_query_matrix(X)
        predictions = self._predict_targets(X, self._get_dense_coef(), np.float64)
        return compute_r_squared(y, predictions, sample_weight)


class SparseCoefMixin(LinearPredictor):
    """Converts `coef_` between dense and sparse storage."""

    def sparsify(self) -> Self:
        """Store `coef_` as a sparse array, until `densify` or the next fit."""
        self._require_fitted()
        self.coef_ = csr_array(self._get_dense_coef())
        return self

    def densify(self) -> Self:
        """Store `coef_` as an array again."""
        self._require_fitted()
        self.coef_ = self._get_dense_coef()
        return self
