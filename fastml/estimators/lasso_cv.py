"""LassoCV and ElasticNetCV."""

from typing import ClassVar, Self

import numpy as np
from sklearn.exceptions import DataConversionWarning

from fastml._data import ArrayLike, MatrixLike
from fastml._data.sources import BatchReducer, BatchStatistics
from fastml._errors import make_parameter_error, warn_caller
from fastml._matrix import DesignMatrix
from fastml.estimators._base import Constraints, check_job_count, check_number
from fastml.estimators._methods import wrap_public_methods
from fastml.estimators._routing import route_metadata
from fastml.estimators._splits import CrossValidationMixin, as_folds
from fastml.estimators.lasso import ElasticNetModel
from fastml.estimators.lasso_paths import SOLVER_CONSTRAINTS, as_alpha_grid, enet_path, lasso_path
from fastml.moments.splits import FoldMoments
from fastml.regression.lasso_cv import (
    PenaltyGrid,
    PenaltySelection,
    select_penalty_by_folds,
    select_penalty_from_moments,
)
from fastml.regression.linear import make_problem


class ElasticNetModelCV(ElasticNetModel, CrossValidationMixin):
    """The fit that LassoCV and ElasticNetCV share."""

    _result_names = (*ElasticNetModel._result_names, "alpha_", "alphas_", "mse_path_")
    _constraints: ClassVar[Constraints] = {**SOLVER_CONSTRAINTS, "n_jobs": check_job_count}

    def __init__(
        self,
        *,
        eps: float = 1e-3,
        alphas: int | ArrayLike = 100,
        fit_intercept: bool = True,
        precompute: bool | str | ArrayLike = "auto",
        max_iter: int = 1000,
        tol: float = 1e-4,
        copy_X: bool = True,
        cv: object = None,
        verbose: int = False,
        n_jobs: int | None = None,
        positive: bool = False,
        random_state: int | np.random.RandomState | None = None,
        selection: str = "cyclic",
        categorical_features: ArrayLike | None = None,
        handle_unknown: str = "error",
        missing: str = "raise",
    ) -> None:
        self.eps = eps
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.precompute = precompute
        self.max_iter = max_iter
        self.tol = tol
        self.copy_X = copy_X
        self.cv = cv
        self.verbose = verbose
        self.n_jobs = n_jobs
        self.positive = positive
        self.random_state = random_state
        self.selection = selection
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
        """Choose the penalty, and fit all rows with it.

        Parameters
        ----------
        X : (n, d) array, table or sparse matrix, or a source of batches
        y : (n,) array
        sample_weight : (n,) array, optional
            Weights of the fits and of the validation errors.
        groups : (n,) array, optional
            For a splitter that takes groups.
        **params
            With metadata routing enabled, the metadata that the splitter requests.

        Returns
        -------
        self
        """
        split_params = route_metadata(self, sample_weight, groups, params).split
        if not self._fit_source(X, y, sample_weight, split_params.get("groups")):
            grid = self._make_grid()
            self._require_target(y)
            matrix = self._read_matrix(X)
            problem = make_problem(matrix, y, sample_weight, self.fit_intercept)
            self._check_target_shape(problem.y.column_count, problem.y.ndim == 1)
            folds = as_folds(self.cv, X, y, matrix.row_count, **split_params)
            selection = select_penalty_by_folds(problem, grid, folds)
            self._store_selection(selection, grid, matrix)
            summary = None if self._get_streaming_error() else selection.summary
            self._store_summary(summary, matrix, problem.y.ndim == 1)
        return self

    def _get_l1_ratios(self) -> list[float]:
        return [1.0]

    def _make_grid(self) -> PenaltyGrid:
        alpha_grid = as_alpha_grid(self.alphas, self.eps)
        return PenaltyGrid(self._get_l1_ratios(), alpha_grid, bool(self.positive))

    def _check_target_shape(self, target_count: int, flat_y: bool) -> None:
        if target_count > 1:
            raise ValueError(
                f"y has {target_count} columns, but one is expected. For multi-task outputs, use "
                f"MultiTask{type(self).__name__} of scikit-learn, or fit each column."
            )
        if not flat_y:
            message = "A column-vector y was passed when a 1d array was expected; use y.ravel()."
            warn_caller(message, DataConversionWarning)

    def _make_batch_reducer(self) -> BatchReducer:
        self._make_grid()  # which raises before a stream is consumed
        return super()._make_batch_reducer()

    def _fit_statistics(self, statistics: BatchStatistics) -> None:
        folds, grid = self._get_fold_summaries(statistics), self._make_grid()
        moments = FoldMoments.from_summaries(folds)
        self._check_target_shape(len(moments.total.eps) - statistics.column_count, True)
        selection = select_penalty_from_moments(moments, grid, bool(self.fit_intercept))
        self._store_selection(selection, grid, statistics.make_empty_matrix())

    def _store_selection(
        self, selection: PenaltySelection, grid: PenaltyGrid, X: DesignMatrix
    ) -> None:
        self._store_fit(selection.fit, X, flat_y=True)
        self.alpha_, self.mse_path_ = selection.alpha, selection.errors.squeeze()
        has_several_grids = len(grid.l1_ratios) > 1 and isinstance(grid.alpha_grid.alphas, int)
        self.alphas_ = selection.alphas if has_several_grids else selection.alphas[0]


@wrap_public_methods
class LassoCV(ElasticNetModelCV):
    """`Lasso` with its alpha chosen by cross-validation. Tall data is read once.

    Parameters
    ----------
    eps : float, default=1e-3
        The ratio of the smallest alpha to the largest, at which all coefficients are zero.
    alphas : int or array, default=100
        The number of alphas, evenly spaced on a log scale, or their values.
    fit_intercept : bool, default=True
    precompute, max_iter, tol, copy_X, n_jobs, random_state, selection
        Accepted as in scikit-learn, with no effect: every setting gives the optimum.
    cv : int, splitter or iterable of splits, optional
        By default, 5 consecutive folds.
    verbose : bool, default=False
        Whether to show a progress bar over a source of batches.
    positive : bool, default=False
        Whether to constrain the coefficients to be nonnegative.
    categorical_features, handle_unknown, missing
        How to read a table, as in `Ridge`.

    Attributes
    ----------
    alpha_ : float
        The alpha of least mean squared validation error.
    alphas_ : (n_alphas,) array
        In decreasing order.
    mse_path_ : (n_alphas, n_splits) array
    coef_, coef_names_, intercept_, dual_gap_, n_iter_, n_features_in_, feature_names_in_
        As in `ElasticNet`, for the fit to all rows.

    Examples
    --------
    >>> from fastml import LassoCV
    >>> LassoCV(alphas=[0.01, 0.1, 1], cv=2).fit([[0], [1], [2], [3]], [0, 1, 2, 3]).alpha_
    0.01
    """

    path = staticmethod(lasso_path)


@wrap_public_methods
class ElasticNetCV(ElasticNetModelCV):
    """`ElasticNet` with its alpha and l1_ratio chosen by cross-validation.

    Parameters
    ----------
    l1_ratio : float or sequence of float, default=0.5
        The values to try. Zero needs an array as `alphas`.
    eps, alphas, fit_intercept, cv, verbose, positive
        As in `LassoCV`.
    precompute, max_iter, tol, copy_X, n_jobs, random_state, selection
        Accepted as in scikit-learn, with no effect: every setting gives the optimum.
    categorical_features, handle_unknown, missing
        How to read a table, as in `Ridge`.

    Attributes
    ----------
    alpha_, l1_ratio_ : float
        The pair of least mean squared validation error.
    alphas_ : (n_alphas,) or (n_l1_ratios, n_alphas) array
    mse_path_ : (n_alphas, n_splits) or (n_l1_ratios, n_alphas, n_splits) array
    coef_, coef_names_, intercept_, dual_gap_, n_iter_, n_features_in_, feature_names_in_
        As in `ElasticNet`, for the fit to all rows.

    Examples
    --------
    >>> from fastml import ElasticNetCV
    >>> ElasticNetCV(l1_ratio=[0.1, 1], cv=2).fit([[0], [1], [2], [3]], [0, 1, 2, 3]).l1_ratio_
    1.0
    """

    _result_names = (*ElasticNetModelCV._result_names, "l1_ratio_")
    path = staticmethod(enet_path)

    def __init__(
        self,
        *,
        l1_ratio: float | ArrayLike = 0.5,
        eps: float = 1e-3,
        alphas: int | ArrayLike = 100,
        fit_intercept: bool = True,
        precompute: bool | str | ArrayLike = "auto",
        max_iter: int = 1000,
        tol: float = 1e-4,
        cv: object = None,
        copy_X: bool = True,
        verbose: int = 0,
        n_jobs: int | None = None,
        positive: bool = False,
        random_state: int | np.random.RandomState | None = None,
        selection: str = "cyclic",
        categorical_features: ArrayLike | None = None,
        handle_unknown: str = "error",
        missing: str = "raise",
    ) -> None:
        self.l1_ratio = l1_ratio
        super().__init__(
            eps=eps,
            alphas=alphas,
            fit_intercept=fit_intercept,
            precompute=precompute,
            max_iter=max_iter,
            tol=tol,
            copy_X=copy_X,
            cv=cv,
            verbose=verbose,
            n_jobs=n_jobs,
            positive=positive,
            random_state=random_state,
            selection=selection,
            categorical_features=categorical_features,
            handle_unknown=handle_unknown,
            missing=missing,
        )

    def _get_l1_ratios(self) -> list[float]:
        if not (values := np.asarray(self.l1_ratio).ravel().tolist()):
            raise make_parameter_error("l1_ratio", "one or more numbers", self.l1_ratio)
        return [check_number("l1_ratio", value, 0, 1) for value in values]

    def _store_selection(
        self, selection: PenaltySelection, grid: PenaltyGrid, X: DesignMatrix
    ) -> None:
        super()._store_selection(selection, grid, X)
        self.l1_ratio_ = selection.l1_ratio
