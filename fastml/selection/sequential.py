"""Forward selection and backward elimination."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from fastml._linalg.spectrum import NULL_SINGULAR_RATIO
from fastml._matrix.weight_statistics import fill_weight_statistics
from fastml.moments import Moments
from fastml.moments.fold_scores import compute_fold_score

from .factors import FoldFactors
from .steps import BackwardModel, ForwardModel

CRITERIA = ("aic", "bic")
_TIE_TOLERANCE = 1e-13  # relative; the feature with the lowest index wins a tie


class FeatureSearch(Protocol):
    """A feature subset that changes by one feature per step. Higher scores are better."""

    def score_all_features(self) -> float:
        """Return the score of all features, before the first step of a backward search."""

    def score_candidates(self, candidates: np.ndarray) -> np.ndarray:
        """Return the score of the subset after toggling each of `candidates`."""

    def toggle_feature(self, feature: int) -> None:
        """Add `feature` in a forward search, or remove it in a backward search."""


class RefitSearch:
    """A `FeatureSearch` for any estimator. `score` maps a list of feature masks to their scores."""

    def __init__(
        self, score: Callable[[list[np.ndarray]], np.ndarray], initial: np.ndarray
    ) -> None:
        self._compute_score, self._mask = score, initial.copy()

    def score_all_features(self) -> float:
        return self._compute_score([self._mask])[0]

    def score_candidates(self, candidates: np.ndarray) -> np.ndarray:
        return self._compute_score(
            [self._mask ^ (np.arange(len(self._mask)) == j) for j in candidates]
        )

    def toggle_feature(self, feature: int) -> None:
        self._mask[feature] ^= True


class LinearSearch:
    """A `FeatureSearch` for ridge or least squares, by one of `METRICS` or minus one of `CRITERIA`.

    `folds` has one entry for each pair of a split and a group of targets.
    """

    def __init__(
        self, folds: list[FoldFactors], alpha: float, forward: bool, metric: str, centered: bool
    ) -> None:
        self._models = [(ForwardModel if forward else BackwardModel)(fold, alpha) for fold in folds]
        self._test_moments, self._metric = [fold.test_moments for fold in folds], metric
        feature_count = 0 if forward else len(folds[0].tolerances)
        self._parameter_count = centered + feature_count  # per target
        self._increment = 1 if forward else -1

    def score_all_features(self) -> float:
        rss = [model.compute_rss() for model in self._models if isinstance(model, BackwardModel)]
        return self._compute_score(rss, self._parameter_count)[0]

    def score_candidates(self, candidates: np.ndarray) -> np.ndarray:
        rss = [model.compute_candidate_rss(candidates) for model in self._models]
        return self._compute_score(rss, self._parameter_count + self._increment)

    def toggle_feature(self, feature: int) -> None:
        self._parameter_count += self._increment
        for model in self._models:
            model.toggle_feature(feature)

    def _compute_score(self, rss: list[np.ndarray], parameter_count: int) -> np.ndarray:
        pairs = zip(rss, self._test_moments, strict=True)
        column_count = sum(fold_rss.shape[1] for fold_rss in rss)  # folds times targets
        if self._metric in CRITERIA:
            deviances = [_compute_deviance(*pair) for pair in pairs]
            cost = 2 if self._metric == "aic" else np.log(_count_rows(self._test_moments[0])[0])
            return -np.add.reduce(deviances) - cost * parameter_count * column_count
        scores = [compute_fold_score(self._metric, r, test) * r.shape[1] for r, test in pairs]
        return np.add.reduce(scores) / column_count


def _count_rows(moments: Moments) -> tuple[float, float]:
    """Return the number of observations, and the sum of the logarithms of their precisions."""
    statistics = fill_weight_statistics(moments.weight_statistics, moments.weight)
    if statistics["kind"] == "frequency":
        return moments.weight, 0.0
    return statistics["count"], statistics["log_sum"]


def _compute_deviance(rss: np.ndarray, moments: Moments) -> np.ndarray:
    """Return -2 times the Gaussian log-likelihood for each row of the (m, t) `rss`."""
    n, log_precision_sum = _count_rows(moments)
    # Clamp the RSS, so that rounding errors do not rank perfect fits.
    total = moments.scatter.diagonal()[-rss.shape[1] :]
    rss = np.maximum(rss, NULL_SINGULAR_RATIO**2 * total + np.finfo(float).tiny)
    return (n * (np.log(2 * np.pi * rss / n) + 1) - log_precision_sum).sum(axis=1)


class SelectionPath(NamedTuple):
    """The features in the order that they were added or removed, and the score after each."""

    order: np.ndarray
    scores: np.ndarray


def select_features(
    search: FeatureSearch,
    n_features: int,
    step_count: int,
    forward: bool,
    tol: float | None = None,
    *,
    keep_best: bool = False,
) -> SelectionPath:
    """Take the best step `step_count` times, or until the score improves by less than `tol`.

    With `keep_best`, truncate the path at its highest score.
    """
    initial = -np.inf if forward or (tol is None and not keep_best) else search.score_all_features()
    candidates, order, path = np.arange(n_features), list[int](), [initial]
    for _ in range(step_count):
        if order:  # deferred, because the last step needs no update
            search.toggle_feature(order[-1])
        scores = search.score_candidates(candidates)
        if np.isnan(max_score := np.fmax.reduce(scores)):
            raise ValueError(f"All {len(scores)} candidates score NaN; check `scoring` and `cv`.")
        is_tied = (scores == max_score) | (scores >= max_score - _TIE_TOLERANCE * abs(max_score))
        best_index = is_tied.argmax()
        if tol is not None and scores[best_index] - path[-1] < tol:
            break
        order.append(candidates[best_index])
        path.append(scores[best_index])
        candidates = candidates[candidates != order[-1]]
    end = int(np.argmax(path)) if keep_best else len(order)
    return SelectionPath(np.array(order[:end], dtype=np.intp), np.array(path[1 : end + 1]))
