"""RidgeCV."""

from functools import partial
from typing import ClassVar, Self

import numpy as np
from sklearn.base import MultiOutputMixin

from fastml._data import ArrayLike, MatrixLike
from fastml._data.sources import BatchReducer, BatchStatistics
from fastml._matrix import DesignMatrix
from fastml.estimators._base import Constraints, accept_options, check_flag
from fastml.estimators._linear_model import LinearModel
from fastml.estimators._methods import wrap_public_methods
from fastml.estimators._routing import FitMetadata, route_metadata
from fastml.estimators._scoring import Scoring, as_metric, as_scorer, compute_cv_score
from fastml.estimators._splits import CrossValidationMixin, as_folds
from fastml.estimators._state import delete_attributes
from fastml.estimators.linear import Ridge
from fastml.moments.fold_scores import METRICS
from fastml.moments.folds import Folds
from fastml.regression.leave_one_out import refit_all_rows
from fastml.regression.linear import make_problem
from fastml.regression.ridge_cv import (
    AlphaSelection,
    as_alphas,
    select_alpha,
    select_alpha_by_folds,
    select_alpha_from_moments,
    select_alpha_leave_one_out,
)
from fastml.solvers import LinearProblem

_MAX_SPARSE_PATH_ORDER = 300  # above this, sparse refits cost less than an eigendecomposition


@wrap_public_methods
class RidgeCV(MultiOutputMixin, LinearModel, CrossValidationMixin):
    """Ridge regression with its penalty chosen by cross-validation.

    Parameters
    ----------
    alphas : sequence of float, default=(0.1, 1.0, 10.0)
        The penalties to try. Zero is allowed only with `cv`.
    fit_intercept : bool, default=True
    scoring : str or callable, optional
        By default, the negative mean squared error for leave-one-out, and R² with `cv`.
    cv : int, splitter or iterable of splits, optional
        By default, exact leave-one-out.
    gcv_mode : {"auto", "svd", "eigen"}, optional
        Has no effect: the solver depends on the shape and conditioning of X.
    store_cv_results : bool, default=False
        Whether to keep `cv_results_`. Only for leave-one-out.
    alpha_per_target : bool, default=False
        Whether each target gets its own alpha. Only for leave-one-out.
    verbose : bool, default=False
        Whether to show a progress bar over a source of batches.
    categorical_features : list of str or int, or boolean mask, optional
        Columns to treat as categorical, besides those of strings or categories.
    handle_unknown : {"error", "ignore"}, default="error"
        Whether a level that `fit` did not see raises ValueError or has no effect.
    missing : {"raise", "drop", "mean"}, default="raise"
        "drop" fits the complete rows and predicts NaN for the others. "mean" imputes the training
        mean, and makes a missing category a level.

    Attributes
    ----------
    alpha_, best_score_ : float or (t,) array
    coef_ : (d,) or (t, d) array
    intercept_ : float or (t,) array
    cv_results_ : (n, n_alphas) or (n, t, n_alphas) array
        The weighted squared leave-one-out errors, or with `scoring` the predictions.
    coef_names_ : (d,) array
        The name of each coefficient. A categorical column has one for each level: "cut[Ideal]".
    n_samples_dropped_ : int
        The number of rows that ``missing="drop"`` excluded.
    n_features_in_ : int
    feature_names_in_ : (d,) array
        Set if X has string column names.

    Examples
    --------
    >>> from fastml import RidgeCV
    >>> RidgeCV(alphas=[0.1, 1, 10]).fit([[0], [1], [2], [3]], [0, 2, 1, 3]).alpha_
    0.1
    """

    _result_names = ("coef_", "intercept_", "alpha_", "best_score_", "cv_results_")
    _accepts_sparse = True
    _constraints: ClassVar[Constraints] = {
        "fit_intercept": check_flag,
        "store_cv_results": check_flag,
        "alpha_per_target": check_flag,
        "gcv_mode": accept_options(None, "auto", "svd", "eigen"),
    }

    def __init__(
        self,
        alphas: ArrayLike = (0.1, 1.0, 10.0),
        *,
        fit_intercept: bool = True,
        scoring: Scoring = None,
        cv: object = None,
        gcv_mode: str | None = None,
        store_cv_results: bool = False,
        alpha_per_target: bool = False,
        verbose: bool = False,
        categorical_features: ArrayLike | None = None,
        handle_unknown: str = "error",
        missing: str = "raise",
    ) -> None:
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.scoring = scoring
        self.cv = cv
        self.gcv_mode = gcv_mode
        self.store_cv_results = store_cv_results
        self.alpha_per_target = alpha_per_target
        self.verbose = verbose
        self.categorical_features = categorical_features
        self.handle_unknown = handle_unknown
        self.missing = missing

    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        **params: object,
    ) -> Self:
        """Choose alpha, and fit all rows with it.

        Parameters
        ----------
        X : (n, d) array or table, or a source of batches
        y : (n,) or (n, t) array or table
        sample_weight : (n,) array, optional
            Weights of the fits and of the scores.
        groups : (n,) array, optional
            For a splitter that takes groups.
        **params
            With metadata routing enabled, all metadata goes to `scoring` and the splitter as each
            requests it.

        Returns
        -------
        self
        """
        metadata = route_metadata(self, sample_weight, groups, params)
        metadata.require_streamable(X)
        if self._fit_source(X, y, sample_weight, metadata.split.get("groups")):
            return self
        alphas = self._read_alphas()
        if self.cv is None and metadata.split:
            raise ValueError("groups needs a splitter that uses them, such as cv=GroupKFold().")
        self._require_target(y)
        matrix = self._read_matrix(X)
        problem = make_problem(matrix, y, sample_weight, self.fit_intercept)
        flat_y = problem.y.ndim == 1
        if self.cv is None:
            score_params = (
                None if metadata.is_uniform else metadata.check_weights(matrix.row_count).score
            )
            metric = None if self.scoring is None else as_metric(self.scoring, score_params)
            selection = select_alpha_leave_one_out(
                problem,
                alphas,
                metric,
                self.alpha_per_target and len(problem.alpha) > 1,
                bool(self.store_cv_results),
            )
        else:
            folds = as_folds(self.cv, X, y, matrix.row_count, **metadata.split)
            selection = self._select_alpha_by_folds(problem, alphas, folds, metadata)
        self._store_fit(selection, matrix, flat_y)
        self._store_summary(
            None if self._get_streaming_error() else selection.summary, matrix, flat_y, y
        )
        return self

    def _read_alphas(self) -> np.ndarray:
        """Return the validated `alphas`. Raise ValueError for an option that `cv` excludes."""
        if self.cv is not None and (self.store_cv_results or self.alpha_per_target):
            option = "store_cv_results" if self.store_cv_results else "alpha_per_target"
            raise ValueError(
                f"cv!=None and {option}=True are incompatible, got cv={self.cv!r:.60}."
            )
        return as_alphas(self.alphas, allow_zero=self.cv is not None)

    def _get_streaming_error(self) -> str | None:
        if self.cv is None:
            return "leave-one-out needs all the rows in memory; give a number of folds as cv."
        return super()._get_streaming_error()

    def _make_batch_reducer(self) -> BatchReducer:
        self._read_alphas()  # which raises before a stream is consumed
        return super()._make_batch_reducer()

    def _fit_statistics(self, statistics: BatchStatistics) -> None:
        scoring = self.scoring if isinstance(self.scoring, str) else "r2"
        settings = self._read_alphas(), bool(self.fit_intercept), scoring
        selection = select_alpha_from_moments(
            self._get_fold_summaries(statistics), statistics.column_count, *settings
        )
        self._store_fit(selection, statistics.make_empty_matrix(), statistics.flat_y)

    def _store_fit(self, selection: AlphaSelection, X: DesignMatrix, flat_y: bool) -> None:
        self._store_solution(X, selection.solution, flat_y)
        self.alpha_, self.best_score_ = (
            value if np.ndim(value) else float(value) for value in selection[:2]
        )
        delete_attributes(self, "cv_results_")
        if selection.results is not None:
            results = selection.results.T.astype(X.dtype, copy=False)
            self.cv_results_ = results[:, 0] if flat_y else results

    def _select_alpha_by_folds(
        self, problem: LinearProblem, alphas: np.ndarray, folds: Folds, metadata: FitMetadata
    ) -> AlphaSelection:
        scoring = "r2" if self.scoring is None else self.scoring
        features, targets = problem[:2]
        is_large_sparse = (
            not features.is_cheap_to_densify and min(features.shape) > _MAX_SPARSE_PATH_ORDER
        )
        if metadata.is_uniform and not (callable(scoring) or is_large_sparse):
            metric = scoring if scoring in METRICS else as_metric(scoring)
            return select_alpha_by_folds(problem, alphas, folds, metric)
        # A callable may inspect the fitted model and X, so each fold is refitted.
        features.concatenate_columns(targets).require_finite()
        X, y = features.copy_matrix(), targets.copy_matrix()
        metadata = metadata.check_weights(features.row_count)
        arguments = (
            X,
            y[:, 0] if targets.ndim == 1 else y,
            metadata,
            folds,
            as_scorer(self, scoring),
        )
        models = [Ridge(alpha, fit_intercept=problem.fit_intercept) for alpha in alphas]
        scores = np.array([compute_cv_score(model, *arguments) for model in models])
        return select_alpha(
            alphas, scores, targets.column_count, partial(refit_all_rows, problem, None)
        )

    def _get_consumers(self) -> dict[str, object]:
        from sklearn.metrics import check_scoring  # slow to import

        consumers = {"splitter": self.cv}
        if self.scoring is not None:
            consumers["scorer"] = check_scoring(scoring=self.scoring)
        return consumers
