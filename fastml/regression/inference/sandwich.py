"""Robust covariances of any model that provides `Scores`.

In whitened coordinates the inverse Hessian is the identity, so only the middle factor of the
sandwich remains. `reduce_scores` maps a batch to a value that adds, and `compute_sandwich` applies
the small-sample corrections to the total.
"""

from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import numpy as np

from fastml._data.groups import Grouping
from fastml.regression.inference.autocorrelation import WindowSums
from fastml.regression.inference.clusters import (
    ClusterProducts,
    ClusterSums,
    compute_cluster_products,
)
from fastml.regression.inference.scores import Scores

COV_TYPES = "nonrobust", "HC0", "HC1", "HC2", "HC3", "cluster", "HAC"
DATA_MISMATCH_MESSAGE = "summary needs the X, y and sample_weight that were given to fit."
FULL_LEVERAGE = 1 - 1e-10

type ScoreSums = np.ndarray | ClusterProducts | ClusterSums | WindowSums


@dataclass(frozen=True)
class CovarianceOptions:
    """The arguments of `summary` that choose the covariance."""

    cov_type: str = "nonrobust"
    maxlags: int | None = None
    has_groups: bool = False

    def __post_init__(self) -> None:
        if self.has_groups != (self.cov_type == "cluster"):
            raise ValueError(
                f"groups is given, so cov_type must be 'cluster', got {self.cov_type!r}."
                if self.has_groups
                else "cov_type='cluster' needs groups, with the cluster of each row."
            )
        if self.cov_type != "HAC":
            if self.maxlags is not None:
                raise ValueError(
                    f"maxlags is given, so cov_type must be 'HAC', got {self.cov_type!r}."
                )
        elif isinstance(self.maxlags, bool) or not (
            isinstance(self.maxlags, Integral) and self.maxlags >= 0
        ):
            raise ValueError(
                f"cov_type='HAC' needs maxlags, a nonnegative integer, got {self.maxlags!r}."
            )

    @property
    def needs_leverages(self) -> bool:
        return self.cov_type in ("HC2", "HC3")


class Sandwich(NamedTuple):
    """The covariance of the whitened parameters, and the degrees of freedom of its tests.

    `matrix` may be indefinite for two-way clusters.
    """

    matrix: np.ndarray
    df: float
    cluster_counts: tuple[int, ...] = ()


def reduce_scores(
    scores: Scores,
    options: CovarianceOptions,
    groupings: list[Grouping] | None = None,
    *,
    start: int | None = None,
) -> ScoreSums:
    """Return the sums for a robust `cov_type`. May overwrite the multipliers.

    `start` is the index of a batch's first row, whose result adds to those of later batches. It is
    None if `scores` has all rows.
    """
    if groupings:
        reduce = compute_cluster_products if start is None else ClusterSums.from_scores
        return reduce(scores, groupings)
    frequencies = None if scores.fit.has_precision_weights else scores.weights
    if options.maxlags is not None:
        if frequencies is not None:
            raise ValueError(
                "cov_type='HAC' needs weight_type='precision': a repeated row has no one position "
                "in time."
            )
        if options.maxlags >= scores.fit.row_count:
            raise ValueError(
                f"maxlags must be below the row count {scores.fit.row_count:g}, "
                f"got {options.maxlags}."
            )
        return WindowSums.from_scores(scores, int(options.maxlags))
    multipliers = scores.multipliers
    if frequencies is not None:  # each repetition of a row has its own score
        np.divide(multipliers, np.sqrt(frequencies), out=multipliers, where=frequencies > 0)
    if options.needs_leverages:
        leverages = scores.compute_leverages()
        if not leverages.max() < FULL_LEVERAGE:
            row = (start or 0) + np.argmin(leverages < FULL_LEVERAGE)
            raise ValueError(
                f"{options.cov_type} is not defined: without row {row}, the other rows do not "
                "determine its prediction. Use HC1, or drop that row."
            )
        complements = np.subtract(1, leverages, out=leverages)
        multipliers /= complements if options.cov_type == "HC3" else np.sqrt(complements)
    return scores.sum_outer_products()


def compute_sandwich(
    sums: ScoreSums, cov_type: str, row_count: float, parameter_count: float
) -> Sandwich:
    """Return the sandwich of the total of `reduce_scores`, with its small-sample correction."""
    df_resid = row_count - parameter_count
    if isinstance(sums, WindowSums):
        return Sandwich(sums.compute_products(), df_resid)
    if isinstance(sums, np.ndarray):
        return Sandwich(sums * (row_count / df_resid) if cov_type == "HC1" else sums, df_resid)
    products, cluster_counts = sums.compute_products() if isinstance(sums, ClusterSums) else sums
    if (cluster_count := min(cluster_counts)) < 2:
        raise ValueError(
            f"groups must have at least 2 clusters of positive weight, got {cluster_count}."
        )
    correction = cluster_count / (cluster_count - 1) * (row_count - 1) / df_resid
    return Sandwich(products * correction, float(cluster_count - 1), cluster_counts)
