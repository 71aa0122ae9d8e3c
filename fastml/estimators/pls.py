"""Partial least squares regression with scikit-learn's interface."""

from typing import Any, ClassVar, Self

import numpy as np

from fastml._data import ArrayLike, MatrixLike
from fastml._data.sources import BatchReducer, BatchStatistics
from fastml._matrix import DesignMatrix
from fastml.decomposition.pls.factoring import center_rows, is_dual_cheaper
from fastml.decomposition.pls.regression import compute_y_scores, fit_pls
from fastml.decomposition.pls.result import check_component_count
from fastml.decomposition.pls.standardization import standardize_moments
from fastml.decomposition.pls.validation import (
    Splits,
    compute_error_path,
    select_component_count,
    summarize_splits,
)
from fastml.estimators._base import Constraints, check_flag, check_integer
from fastml.estimators._chain import TrainingRows
from fastml.estimators._cross_decomposition import CrossDecompositionEstimator, Scores
from fastml.estimators._methods import wrap_public_methods
from fastml.estimators._routing import UNWEIGHTED, route_metadata
from fastml.estimators._splits import CrossValidationMixin, as_folds
from fastml.estimators._state import LazyAttribute, delete_attributes
from fastml.estimators._steps import Projector, RegressionStep
from fastml.moments.factoring import compute_factored_moments, reduce_regression_batch

_ROW_RESULTS = ("x_scores_", "y_scores_", "_training_targets")


class _PartialLeastSquares(CrossDecompositionEstimator):
    """The fit for a known number of components, and the scores of the training rows."""

    _result_names: ClassVar[tuple[str, ...]] = (
        *CrossDecompositionEstimator._result_names,
        *_ROW_RESULTS,
    )

    def _fit_components(self, statistics: BatchStatistics, n_components: int) -> np.ndarray:
        """Set the fitted attributes, and return the scores of the rows of the Gram factor."""
        d = statistics.column_count
        blocks = standardize_moments(statistics.summary, d, scale=bool(self.scale))
        check_component_count(n_components, max(statistics.row_count, int(blocks.row_count)), d)
        components, scores = fit_pls(blocks, n_components)
        self._store_components(components, blocks, statistics)
        delete_attributes(self, *_ROW_RESULTS)
        return scores

    def _store_row_results(self, project: Projector, y: DesignMatrix) -> None:
        self.x_scores_ = project(self._state.x.compose_map(self.x_rotations_))
        self._training_targets = y.copy_matrix()

    def _compute_y_scores(self) -> np.ndarray | None:
        if (y := getattr(self, "_training_targets", None)) is not None:
            columns = self._state.y
            y = (y - columns.mean - columns.mean_remainder) / columns.scale
            self.y_scores_ = compute_y_scores(self.x_scores_, y, self.y_loadings_)
        return None

    y_scores_: Any = LazyAttribute(_compute_y_scores)


@wrap_public_methods
class PLSRegression(_PartialLeastSquares, RegressionStep):
    """Regression on the directions in X that have the largest covariance with y.

    Parameters
    ----------
    n_components : int, default=2
        At most ``min(n, d)``. Components beyond the rank of X are zero.
    scale : bool, default=True
        Whether to scale the columns of X and y to unit variance.
    max_iter, tol, copy
        Have no effect: each component is solved directly, and X is never changed.
    verbose : bool, default=False
        Whether to show a progress bar over a source of batches.

    Attributes
    ----------
    coef_ : (t, d) array
    x_mean_ : (d,) array
    intercept_ : (t,) array
        The mean of y. Predictions are ``(X - x_mean_) @ coef_.T + intercept_``.
    x_weights_, x_loadings_, x_rotations_ : (d, n_components) array
        The orthonormal directions in the deflated X, whose largest entries are positive; the map
        from the scores to the standardized X; and the map from the standardized X to the scores.
    y_weights_, y_loadings_, y_rotations_ : (t, n_components) array
    x_scores_, y_scores_ : (n, n_components) array
        The scores of the training rows. They are absent after a fit to batches.
    n_iter_ : list of int
        A one for each nonzero component.
    n_features_in_ : int
    feature_names_in_ : (d,) array
        Set if X has string column names.

    Examples
    --------
    >>> from fastml import PLSRegression
    >>> X, y = [[0, 0], [1, 1], [2, 2], [3, 3]], [1, 3, 4, 8]
    >>> PLSRegression(1).fit(X, y).coef_.round(6)
    array([[1.1, 1.1]])
    """

    __metadata_request__fit = UNWEIGHTED

    def _make_batch_reducer(self) -> BatchReducer:
        return reduce_regression_batch

    def _fit_statistics(self, statistics: BatchStatistics) -> None:
        self._fit_components(statistics, self.n_components)

    def _fit_rows(self, rows: TrainingRows) -> None:
        is_dual = is_dual_cheaper(rows.Xy, rows.target_count, self.n_components)
        centered = center_rows(rows.Xy, rows.weights) if is_dual else None
        summary = centered or compute_factored_moments(
            rows.Xy, rows.weights, n_targets=rows.target_count
        )
        scores = self._fit_components(rows.template._replace(summary=summary), self.n_components)
        self._keep_summary(rows, summary)
        are_row_scores = centered is not None and rows.weights is None
        self._store_row_results(
            (lambda _: scores) if are_row_scores else rows.project_features, rows.get_targets()
        )


@wrap_public_methods
class PLSRegressionCV(_PartialLeastSquares, CrossValidationMixin):
    """`PLSRegression` with the number of components that has the least validation error.

    Each fold is summarized once, and one fit for each split serves every number of components.

    Parameters
    ----------
    max_components : int, default=20
        The numbers from 1 to this, or to the column count if that is less, are compared.
    scale : bool, default=True
        Whether to scale the columns of X and y to unit variance, in the training rows.
    cv : int, splitter or iterable of splits, default=5
        Batches and `partial_fit` need a number of folds.
    verbose : bool, default=False
        Whether to show a progress bar over a source of batches.

    Attributes
    ----------
    n_components_ : int
    mse_path_ : (min(max_components, d), n_splits) array
        Row k has the mean squared error with k + 1 components, averaged over the targets.
    coef_, intercept_, x_mean_, x_weights_, x_loadings_, x_rotations_, x_scores_
        These and the other attributes of `PLSRegression`, fitted to all rows.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from fastml import PLSRegressionCV
    >>> model = PLSRegressionCV(4).fit(*load_diabetes(return_X_y=True))
    >>> model.n_components_, model.mse_path_.mean(axis=1).round()
    (3, array([3561., 3007., 2998., 3008.]))
    """

    _result_names = (*_PartialLeastSquares._result_names, "n_components_", "mse_path_")

    _constraints: ClassVar[Constraints] = {"max_components": check_integer, "scale": check_flag}

    def __init__(
        self, max_components: int = 20, *, scale: bool = True, cv: object = 5, verbose: bool = False
    ) -> None:
        self.max_components = max_components
        self.scale = scale
        self.cv = cv
        self.verbose = verbose

    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Choose the number of components, and fit all rows with it.

        Parameters
        ----------
        X : (n, d) array or table, or a source of batches
        y : (n,) or (n, t) array or table
        sample_weight : (n,) array, optional
            Weights of the fits and of the errors.
        groups : (n,) array, optional
            For a splitter that takes groups.

        Returns
        -------
        self
        """
        split_params = route_metadata(self, sample_weight, groups, {}).split
        if self._fit_source(X, y, sample_weight, split_params.get("groups")):
            return self
        self._require_target(y)
        rows = TrainingRows.from_arguments(self._read_matrix(X), y, sample_weight)
        folds = as_folds(self.cv, X, y, rows.Xy.row_count, **split_params)
        splits = summarize_splits(rows.Xy, rows.weights, folds, rows.target_count)
        self._fit_splits(splits, rows.template)
        self._keep_summary(rows, None if self._get_streaming_error() else splits.folds)
        self._store_row_results(rows.project_features, rows.get_targets())
        return self

    def fit_transform(
        self,
        X: MatrixLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
    ) -> Scores:
        """Fit, and return the scores of X alone, so that a pipeline can pass them on."""
        self._require_transformable(X)
        return self.fit(X, y, sample_weight, groups=groups).transform(X)

    def _fit_statistics(self, statistics: BatchStatistics) -> None:
        folds = self._get_fold_summaries(statistics)
        self._fit_splits(Splits(folds.splits(), folds.total(), folds), statistics)

    def _fit_splits(self, splits: Splits, template: BatchStatistics) -> None:
        d = template.column_count
        settings = d, min(self.max_components, d), bool(self.scale)
        self.mse_path_ = np.column_stack(
            [compute_error_path(train, test, *settings) for train, test in splits.pairs]
        )
        self.n_components_ = select_component_count(self.mse_path_)
        self._fit_components(template._replace(summary=splits.total), self.n_components_)
