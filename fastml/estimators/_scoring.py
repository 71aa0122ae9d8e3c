"""A `scoring` parameter, and cross-validation by refitting, for scores that need the rows."""

import inspect
import warnings
from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array
from sklearn.base import BaseEstimator, RegressorMixin, clone

from fastml._data import ArrayLike, MatrixLike
from fastml._errors import make_parameter_error
from fastml._matrix.weights import select_optional
from fastml.estimators._routing import FitMetadata, Params, select_param_rows
from fastml.moments.folds import Folds

type Scoring = str | Callable[..., float] | None


class _IdentityRegressor(RegressorMixin, BaseEstimator):
    """Returns X, so that a scorer can evaluate precomputed predictions."""

    def predict(self, X: np.ndarray) -> np.ndarray:
        return X


def as_scorer(estimator: BaseEstimator, scoring: Scoring) -> Callable[..., float]:
    """Return ``score(estimator, X, y, **params)``."""
    from sklearn.metrics import check_scoring, get_scorer_names  # slow to import

    is_name = isinstance(scoring, str) and scoring in get_scorer_names()
    if not (is_name or scoring is None or callable(scoring)):
        raise make_parameter_error("scoring", "the name of a scorer, a callable or None", scoring)
    scorer = check_scoring(estimator if scoring is None else None, scoring)
    function = estimator.score if scoring is None else getattr(scorer, "_score_func", scorer)

    def compute_score(
        model: BaseEstimator, X: MatrixLike, y: ArrayLike | None, **params: object
    ) -> float:
        if "sample_weight" in params:
            parameters = inspect.signature(function).parameters.values()
            if any(p.name == "sample_weight" or p.kind == p.VAR_KEYWORD for p in parameters):
                return scorer(model, X, y, **params)
            warnings.warn("scoring takes no sample_weight, so it is not weighted.", stacklevel=2)
            del params["sample_weight"]
        return scorer(model, X, y, **params)

    return compute_score


def as_metric(
    scoring: Scoring, params: Params | None = None
) -> Callable[[np.ndarray, np.ndarray, np.ndarray | None], float]:
    """Return ``metric(y, predictions, weights)`` of (n, t) arrays; a single target is flattened.

    If `params` is given, the scorer receives it instead of `weights`.
    """
    score = as_scorer(_IdentityRegressor(), scoring)

    def compute_metric(y: np.ndarray, predictions: np.ndarray, weights: np.ndarray | None) -> float:
        if y.shape[1] == 1:
            y, predictions = y[:, 0], predictions[:, 0]
        weight_params = {} if weights is None else {"sample_weight": weights}
        return score(
            _IdentityRegressor(), predictions, y, **(weight_params if params is None else params)
        )

    return compute_metric


def compute_cv_score(
    estimator: BaseEstimator,
    X: np.ndarray | csr_array,
    y: np.ndarray | None,
    metadata: FitMetadata,
    folds: Folds,
    score: Callable[..., float],
) -> float:
    """Return the mean validation score of clones, which are fitted and scored with `metadata`."""
    scores = []
    for split in folds:
        # Index arrays give copies, which the estimator may modify.
        train, test = (np.arange(folds.row_count)[indices] for indices in split)
        params = select_param_rows(metadata.fit, train, folds.row_count)
        model = clone(estimator).fit(X[train], select_optional(y, train), **params)
        params = select_param_rows(metadata.score, test, folds.row_count)
        scores.append(score(model, X[test], select_optional(y, test), **params))
    return float(np.mean(scores))
