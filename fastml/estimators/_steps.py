"""The protocol by which a `Pipeline` fits its steps from moments and composes their maps."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np

from fastml._data.sources import BatchStatistics
from fastml._matrix import DenseMatrix, DesignMatrix
from fastml.estimators._linear_model import LinearModel
from fastml.estimators._streaming import StreamingMixin
from fastml.moments.affine import AffineMap

type Projector = Callable[[AffineMap], np.ndarray]  # applies a map to a step's training rows


class AffineStep(StreamingMixin):
    """An estimator that `FactoredMoments` determine, and whose `transform` or `predict` is affine.

    A transformer opts in by defining `_get_affine_map`, and a regressor by deriving from
    `RegressionStep`. The moments cover X, followed by y if `_uses_targets`.
    """

    _uses_targets: ClassVar[bool] = False

    def _supports_moments(self) -> bool:
        """Return False if the parameters or the fitted state need the rows of X."""
        return self._get_streaming_error() is None

    def _fit_moments(self, statistics: BatchStatistics) -> None:
        """Fit as `fit` would, to `statistics` whose summary is a `FactoredMoments`."""
        self._solve_statistics(statistics)

    def _get_affine_map(self) -> AffineMap:
        """Return the map of the fitted model, with any attributes that the user has modified."""
        raise NotImplementedError


class RegressionStep(AffineStep):
    """A last step that is fitted from the moments of X and y, and scored by R²."""

    _uses_targets = True

    def _is_prediction_flat(self) -> bool:
        raise NotImplementedError

    def _get_prediction_dtype(self, X: DesignMatrix) -> np.dtype:
        return np.dtype(np.float64)

    def _store_row_results(self, project: Projector, y: DesignMatrix) -> None:
        """Set any attributes that have a value for each training row."""


class LinearStep(LinearModel, RegressionStep):
    """A `RegressionStep` that predicts from `coef_` and `intercept_`."""

    def _is_prediction_flat(self) -> bool:
        return np.ndim(self.coef_) == 1

    def _get_prediction_dtype(self, X: DesignMatrix) -> np.dtype:
        return np.promote_types(X.dtype, self._get_dense_coef().dtype)

    def _supports_moments(self) -> bool:
        is_numeric = not (self._schema or self._get_table_options().needs_schema(None))
        return is_numeric and super()._supports_moments()

    def _get_affine_map(self) -> AffineMap:
        coef = self._get_dense_coef()
        matrix = np.array(coef, np.float64, ndmin=2).T
        origin = self._centered_model.origin if self._centered_model else np.zeros(len(matrix))
        prediction = self._predict_targets(DenseMatrix([origin[None]]), coef, np.float64)
        return AffineMap(origin, matrix, prediction[0])
