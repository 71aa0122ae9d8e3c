"""The regression scores that follow from a fold's residual sums of squares."""

import numpy as np

from .summary import Moments

METRICS = ("r2", "neg_mean_squared_error", "neg_root_mean_squared_error")


def compute_fold_score(metric: str, rss: np.ndarray, test: Moments) -> np.ndarray:
    """Return the mean `metric` over the last t columns of `test`, for `rss` of shape (m, t)."""
    if metric == "r2":
        if test.count < 2:
            raise ValueError(
                f"R² needs at least two validation samples in each split, got {test.count}; use "
                "fewer folds, or scoring='neg_mean_squared_error'."
            )
        total_squares = test.scatter.diagonal()[-rss.shape[1] :]
        scores = np.where(
            total_squares > 0, 1 - rss / np.where(total_squares > 0, total_squares, 1), rss == 0
        )
    elif metric == "neg_mean_squared_error":
        scores = -rss / test.weight
    else:
        scores = -np.sqrt(rss / test.weight)
    return scores.sum(axis=1) / rss.shape[1]
