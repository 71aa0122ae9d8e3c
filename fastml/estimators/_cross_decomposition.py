"""The attributes and methods that `PLSRegression` and `CCA` share."""

import warnings
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from sklearn.base import (
    ClassNamePrefixFeaturesOutMixin,
    MultiOutputMixin,
    RegressorMixin,
    TransformerMixin,
)
from sklearn.utils import Tags

from fastml._data import ArrayLike, MatrixLike, as_matrix
from fastml._data.input_types import DEVICE, get_input_type
from fastml._data.inputs import as_columns, check_device
from fastml._data.sources import BatchStatistics
from fastml._matrix import DesignMatrix
from fastml.decomposition.pls.result import CrossDecomposition
from fastml.decomposition.pls.standardization import Blocks, Standardization
from fastml.estimators._base import Constraints, check_flag, check_integer, check_number
from fastml.estimators._chain import TrainingRows
from fastml.estimators._streaming import StreamingMixin, StreamingState
from fastml.moments.affine import AffineMap
from fastml.moments.factored import MAX_STORED_ORDER
from fastml.regression.score import compute_r_squared

type Scores = np.ndarray | tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class CrossDecompositionState:
    """The standardization of X and y, and whether y was 1-D."""

    x: Standardization
    y: Standardization
    flat_y: bool


class CrossDecompositionEstimator(
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
    RegressorMixin,
    MultiOutputMixin,
    StreamingMixin,
):
    """A subclass defines `_fit_rows`, `_make_batch_reducer` and `_fit_statistics`."""

    _result_names: ClassVar[tuple[str, ...]] = (
        *(f"{block}_{name}_" for block in "xy" for name in ("weights", "loadings", "rotations")),
        "x_mean_",
        "coef_",
        "intercept_",
        "n_iter_",
        "_n_features_out",
    )
    _state: CrossDecompositionState
    _accepts_device = True
    _constraints: ClassVar[Constraints] = {
        "n_components": check_integer,
        "scale": check_flag,
        "max_iter": check_integer,
        "tol": check_number,
        "copy": check_flag,
    }

    def __init__(
        self,
        n_components: int = 2,
        *,
        scale: bool = True,
        max_iter: int = 500,
        tol: float = 1e-6,
        copy: bool = True,
        verbose: bool = False,
    ) -> None:
        self.n_components = n_components
        self.scale = scale
        self.max_iter = max_iter
        self.tol = tol
        self.copy = copy
        self.verbose = verbose

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True
        return tags

    def fit(
        self, X: MatrixLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit the components.

        Parameters
        ----------
        X : (n, d) array or table, or a source of batches
        y : (n,) or (n, t) array or table
            A source may hold y itself; then this is None, or names the columns.
        sample_weight : (n,) array, optional
            Interpreted as in `covariance`.

        Returns
        -------
        self
        """
        if not self._fit_source(X, y, sample_weight):
            self._require_target(y)
            self._fit_rows(TrainingRows.from_arguments(self._read_matrix(X), y, sample_weight))
        return self

    def _fit_rows(self, rows: TrainingRows) -> None:
        raise NotImplementedError

    def _keep_summary(self, rows: TrainingRows, summary: object) -> None:
        """Store the `summary` that `partial_fit` continues from, unless it is large."""
        is_small = rows.Xy.column_count <= MAX_STORED_ORDER
        statistics = rows.template._replace(summary=summary if is_small else None)
        self._streaming_state = StreamingState(statistics)

    def _store_components(
        self, components: CrossDecomposition, blocks: Blocks, statistics: BatchStatistics
    ) -> None:
        x, y = blocks.x.standardization, blocks.y.standardization
        self._state = CrossDecompositionState(x, y, statistics.flat_y)
        self.x_weights_, self.x_loadings_, self.x_rotations_ = components.x
        self.y_weights_, self.y_loadings_, self.y_rotations_ = components.y
        self.coef_ = self.y_loadings_ @ self.x_rotations_.T * y.scale[:, None] / x.scale
        self.x_mean_, self.intercept_ = x.mean.copy(), y.mean.copy()
        self.n_iter_ = [1] * components.component_count
        self._n_features_out = self.x_weights_.shape[1]
        self._store_features(statistics.make_empty_matrix())
        if (count := components.component_count) < self._n_features_out:
            warnings.warn(
                f"X or y residual is constant at iteration {count}, so the last "
                f"{self._n_features_out - count} of {self._n_features_out} components are zero.",
                stacklevel=2,
            )

    def transform(self, X: MatrixLike, y: ArrayLike | None = None, copy: bool = True) -> Scores:
        """Return the scores of X, or given y, the scores of both. `copy` has no effect."""
        matrix = self._read_query_matrix(X)
        x_scores = _project_rows(matrix, self._state.x, self.x_rotations_)
        if y is None:
            return x_scores
        self._check_target_order(y)
        targets = as_columns(y, matrix, "y")
        return x_scores, _project_rows(targets, self._state.y, self.y_rotations_)

    def fit_transform(
        self, X: MatrixLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Scores:
        """Fit, and return the scores of X and of y."""
        self._require_transformable(X)
        return self.fit(X, y, sample_weight).transform(X, y)

    def inverse_transform(self, X: MatrixLike, y: ArrayLike | None = None) -> Scores:
        """Return the rows that have the scores X, and given the scores y, the targets too."""
        self._require_fitted()
        x_scores = as_matrix(X, device=True, is_whole=False)
        rows = _reconstruct_rows(x_scores, self._state.x, self.x_loadings_)
        if y is None:
            return rows
        if is_on_device := get_input_type(X) == DEVICE:
            check_device(y, X, "y")
        y_scores = as_matrix(y, "y", device=is_on_device, is_whole=False)
        return rows, _reconstruct_rows(y_scores, self._state.y, self.y_loadings_)

    def predict(self, X: MatrixLike, copy: bool = True) -> np.ndarray:
        """Return ``(X - x_mean_) @ coef_.T + intercept_``. `copy` has no effect."""
        matrix, model = self._read_query_matrix(X), self._get_affine_map()
        predictions = matrix.compute_product(model.matrix, model.shift, model.offset)
        return predictions[:, 0] if self._state.flat_y else predictions

    def score(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the R² of the predictions, averaged over the targets."""
        self._check_target_order(y)
        predictions = self.predict(X)
        return compute_r_squared(y, predictions.reshape(len(predictions), -1), sample_weight)

    def _is_prediction_flat(self) -> bool:
        return self._state.flat_y

    def _get_affine_map(self) -> AffineMap:
        matrix = np.array(self.coef_, np.float64, copy=None, ndmin=2).T
        offset = self.intercept_ - self._state.x.mean_remainder @ matrix
        return AffineMap(np.asarray(self.x_mean_, np.float64), matrix, offset)


def _project_rows(X: DesignMatrix, columns: Standardization, matrix: np.ndarray) -> np.ndarray:
    _check_column_count(X, len(matrix))
    model = columns.compose_map(matrix)
    return X.compute_product(model.matrix, model.shift, model.offset)


def _reconstruct_rows(
    scores: DesignMatrix, columns: Standardization, loadings: np.ndarray
) -> np.ndarray:
    _check_column_count(scores, loadings.shape[1])
    return scores.compute_product(loadings.T * columns.scale, offset=columns.mean)


def _check_column_count(X: DesignMatrix, expected_count: int) -> None:
    if X.column_count != expected_count:
        name = X.arguments[0][0]
        raise ValueError(f"{name} has {X.column_count} columns, but {expected_count} are expected.")
