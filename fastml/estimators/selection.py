"""SequentialFeatureSelector."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import csr_array
from sklearn import linear_model
from sklearn.base import BaseEstimator, MetaEstimatorMixin, is_classifier
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import Tags, check_array, get_tags
from sklearn.utils.metadata_routing import UNUSED
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import validate_data

from fastml._data import ArrayLike, MatrixLike, as_matrix, as_targets, as_weights
from fastml._data.conversion import as_array
from fastml._data.input_types import get_input_type
from fastml._data.inputs import check_length
from fastml._data.sources import BatchStatistics
from fastml._data.tables import convert_record_batch
from fastml._errors import make_parameter_error, make_too_few_error
from fastml._matrix import DenseMatrix, DesignMatrix
from fastml._threading import configure_blas_threads
from fastml.estimators._base import (
    Constraints,
    accept_numbers,
    accept_options,
    accept_value,
    check_flag,
    check_integer,
    check_job_count,
    check_number,
    check_option,
)
from fastml.estimators._methods import wrap_public_methods
from fastml.estimators._routing import FitMetadata, route_metadata
from fastml.estimators._scoring import as_scorer, compute_cv_score
from fastml.estimators._splits import CrossValidationMixin, as_folds
from fastml.estimators._streaming import StreamingTransformer
from fastml.estimators.linear import LinearRegression, Ridge
from fastml.moments.fold_scores import METRICS
from fastml.moments.folds import Folds, Split
from fastml.selection.factors import FoldFactors, factor_folds, factor_summaries
from fastml.selection.sequential import (
    CRITERIA,
    FeatureSearch,
    LinearSearch,
    RefitSearch,
    select_features,
)

_LINEAR_TYPES = (LinearRegression, Ridge, linear_model.LinearRegression, linear_model.Ridge)


@wrap_public_methods
class SequentialFeatureSelector(
    SelectorMixin, MetaEstimatorMixin, StreamingTransformer, CrossValidationMixin
):
    """Forward selection or backward elimination, one feature at a time.

    `LinearRegression` and `Ridge`, from fastml or scikit-learn, are never refitted if they are
    scored by R² or the (root) mean squared error. Other estimators are refitted for each candidate.

    Parameters
    ----------
    estimator : estimator
    n_features_to_select : "auto", "aic", "bic", int or float, default="auto"
        A count or a fraction of the features. "auto" stops by `tol`, or else at half. "aic" and
        "bic" take each step, and choose the size, by that criterion of a least-squares fit to
        all rows; `cv`, `scoring` and `tol` are then ignored.
    tol : float, optional
        With "auto", the minimum increase in score per step. It may be negative for
        backward elimination.
    direction : {"forward", "backward"}, default="forward"
    scoring : str or callable, optional
        By default, the estimator's `score`.
    cv : int, splitter or iterable of splits, default=5
    n_jobs : int, optional
        The number of candidates refitted in parallel.
    verbose : bool, default=False
        Whether to show a progress bar over a source of batches.

    Attributes
    ----------
    support_ : (d,) bool array
    n_features_to_select_ : int
    order_ : (n_steps,) array
        The features in the order that they were added, or removed.
    scores_ : (n_steps,) array
        The mean validation score after each step, or the criterion.
    n_features_in_ : int
    feature_names_in_ : (d,) array
        Set if X has string column names.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from fastml import LinearRegression, SequentialFeatureSelector
    >>> selector = SequentialFeatureSelector(LinearRegression(), n_features_to_select=3)
    >>> selector.fit(*load_diabetes(return_X_y=True)).order_
    array([2, 8, 3])
    """

    _result_names = ("order_", "scores_", "support_", "n_features_to_select_")
    _constraints: ClassVar[Constraints] = {
        "direction": accept_options("forward", "backward"),
        "tol": accept_value(None, accept_numbers(-math.inf)),
        "n_jobs": check_job_count,
    }
    __metadata_request__fit = dict.fromkeys(("sample_weight", "groups"), UNUSED)  # only routed

    def __init__(
        self,
        estimator: BaseEstimator,
        *,
        n_features_to_select: str | float = "auto",
        tol: float | None = None,
        direction: str = "forward",
        scoring: str | Callable[..., float] | None = None,
        cv: object = 5,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.estimator = estimator
        self.n_features_to_select = n_features_to_select
        self.tol = tol
        self.direction = direction
        self.scoring = scoring
        self.cv = cv
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike | None = None,
        *,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        **params: object,
    ) -> Self:
        """Select the features.

        Parameters
        ----------
        X : (n, d) array or table, or a source of batches
        y : (n,) or (n, t) array, optional
        sample_weight : (n,) array, optional
            Weights of the fits and of the scores.
        groups : (n,) array, optional
            For a splitter that takes groups.
        **params
            With metadata routing enabled, all metadata goes to `estimator`, the scorer and the
            splitter as each requests it.

        Returns
        -------
        self
        """
        metadata = route_metadata(self, sample_weight, groups, params)
        metadata.require_streamable(X)
        if self._fit_source(X, y, metadata.weights, metadata.split.get("groups")):
            return self
        metric = self._get_metric()
        is_linear = self._get_alpha() is not None and metric in (*METRICS, *CRITERIA)
        matrix = as_matrix(X, sparse=True) if is_linear and metadata.is_uniform else None
        # The factors of the folds of a wide X are as large as a dense copy.
        uses_factors = matrix is not None and (
            matrix.is_cheap_to_densify or matrix.row_count > matrix.column_count + 1
        )
        data: Any = matrix if uses_factors else self._check_array(X)
        n, d = (data.row_count, data.column_count) if uses_factors else data.shape
        self._count_steps(d, n)
        if metric in CRITERIA:
            folds = Folds(n, [Split(slice(0, n), slice(0, n))])
        else:
            folds = as_folds(
                self.cv, X, y, n, classifier=is_classifier(self.estimator), **metadata.split
            )
        if not uses_factors:
            self._run_search(self._make_refit_search(data, y, metadata, folds), d, n)
            validate_data(self, convert_record_batch(X), skip_check_array=True)
            self._store_summary(None, DenseMatrix([np.empty((0, d))]))
            return self
        self._require_target(y)
        targets, weights = as_targets(y, n), as_weights(metadata.weights, n)
        with configure_blas_threads(d):
            factors, summary = factor_folds(data, targets, weights, folds, self._has_intercept())
            self._run_linear_search(factors, data, n)
        self._store_summary(summary, data, y=y)
        return self

    def transform(self, X: MatrixLike) -> MatrixLike:
        """Return the selected columns of X."""
        return super().transform(convert_record_batch(X))

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.tol is not None and self.tol < 0 and self.direction == "forward":
            raise ValueError(
                f"tol must be strictly positive when doing forward selection, got {self.tol}."
            )
        if not hasattr(self.estimator, "fit"):
            raise make_parameter_error("estimator", "an object with a fit method", self.estimator)
        if (target_size := self.n_features_to_select) in CRITERIA and self._get_alpha() != 0:
            raise ValueError(
                f"n_features_to_select={target_size!r} needs a plain LinearRegression."
            )

    def _get_metric(self) -> Any:
        """Return the criterion, or else the scoring."""
        if self.n_features_to_select in CRITERIA:
            return self.n_features_to_select
        return "r2" if self.scoring is None else self.scoring

    def _get_streaming_error(self) -> str | None:
        if self._get_alpha() is None:
            return "only a plain LinearRegression or Ridge can select features from a summary."
        uses_criterion = self.n_features_to_select in CRITERIA
        return None if uses_criterion else super()._get_streaming_error()

    def _count_folds(self) -> int:
        return 1 if self.n_features_to_select in CRITERIA else super()._count_folds()

    def _fit_statistics(self, statistics: BatchStatistics) -> None:
        folds, d = self._get_fold_summaries(statistics), statistics.column_count
        splits = [folds.parts * 2] if self._get_metric() in CRITERIA else folds.splits()
        with configure_blas_threads(d):
            factors = factor_summaries(splits, d, self._has_intercept())
            self._run_linear_search(factors, statistics.make_empty_matrix(), statistics.row_count)

    def _run_linear_search(self, factors: list[FoldFactors], layout: DesignMatrix, n: int) -> None:
        settings = self._get_alpha() or 0.0, self.direction == "forward", self._get_metric()
        self._run_search(
            LinearSearch(factors, *settings, self._has_intercept()), layout.column_count, n
        )
        self._store_features(layout)

    def _run_search(self, search: FeatureSearch, d: int, n: int) -> None:
        forward, target_size = self.direction == "forward", self.n_features_to_select
        tol, uses_criterion = self.tol if target_size == "auto" else None, target_size in CRITERIA
        path = select_features(
            search, d, self._count_steps(d, n), forward, tol, keep_best=uses_criterion
        )
        self.order_, self.scores_ = path.order, -path.scores if uses_criterion else path.scores
        self.support_ = np.full(d, not forward)
        self.support_[path.order] = forward
        self.n_features_to_select_ = int(self.support_.sum())

    def _has_intercept(self) -> bool:
        return check_flag("fit_intercept", self.estimator.fit_intercept)

    def _get_alpha(self) -> float | None:
        """Return the alpha of an unconstrained ridge or least-squares estimator, or else None."""
        if type(self.estimator) not in _LINEAR_TYPES or self.estimator.positive:
            return None
        if getattr(self.estimator, "categorical_features", None) is not None:
            return None
        alpha = getattr(self.estimator, "alpha", 0.0)
        return check_number("alpha", alpha) if isinstance(alpha, Real) else None

    def _count_steps(self, d: int, n: int) -> int:
        if d < 2:
            raise make_too_few_error("feature", (n, d), 2)
        forward, target_size = self.direction == "forward", self.n_features_to_select
        if target_size in CRITERIA and n <= d + 1:
            raise ValueError(f"{target_size!r} needs more than {d + 1} rows, got n_samples={n}.")
        if isinstance(target_size, str):
            check_option("n_features_to_select", target_size, ("auto", *CRITERIA))
            is_open_ended = target_size in CRITERIA or self.tol is not None
            return (d if forward else d - 1) if is_open_ended else d // 2
        if isinstance(target_size, Integral):
            selected_count = check_integer("n_features_to_select", target_size)
            if selected_count >= d:
                raise ValueError(
                    f"n_features_to_select must be < n_features. Got {selected_count} of {d}."
                )
        else:
            selected_count = int(d * check_number("n_features_to_select", target_size, 0, 1))
            if not selected_count:
                raise ValueError(
                    f"n_features_to_select={target_size} of {d} features selects none."
                )
        return selected_count if forward else d - selected_count

    def _check_array(self, X: MatrixLike) -> np.ndarray | csr_array:
        require_finite = not get_tags(self).input_tags.allow_nan
        if get_input_type(X):
            X = as_array(X, "X")  # raises for a batch source, without reading it
        return check_array(X, accept_sparse="csc", ensure_all_finite=require_finite, input_name="X")

    def _make_refit_search(
        self, X: np.ndarray | csr_array, y: ArrayLike | None, metadata: FitMetadata, folds: Folds
    ) -> FeatureSearch:
        if y is not None:
            y = as_array(y, "y")
            check_length(len(y), X.shape[0], "y")
        arguments = (
            y,
            metadata.check_weights(X.shape[0]),
            folds,
            as_scorer(self.estimator, self.scoring),
        )

        def score_masks(masks: list[np.ndarray]) -> np.ndarray:
            jobs = (
                delayed(compute_cv_score)(self.estimator, X[:, mask], *arguments) for mask in masks
            )
            return np.array(Parallel(self.n_jobs)(jobs))

        return RefitSearch(score_masks, np.full(X.shape[1], self.direction == "backward"))

    def _get_support_mask(self) -> np.ndarray:
        self._require_fitted()
        return self.support_

    def _get_consumers(self) -> dict[str, object]:
        from sklearn.metrics import check_scoring  # slow to import

        consumers = {"estimator": self.estimator, "splitter": self.cv}
        if self.n_features_to_select not in CRITERIA:
            consumers["scorer"] = check_scoring(self.estimator, self.scoring)
        return consumers

    def __sklearn_tags__(self) -> Tags:
        tags, inner = super().__sklearn_tags__(), get_tags(self.estimator).input_tags
        tags.input_tags.allow_nan, tags.input_tags.sparse = inner.allow_nan, inner.sparse
        return tags
