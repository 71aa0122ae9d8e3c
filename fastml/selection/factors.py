"""Gram factors of each fold: small matrices with the same least-squares solutions as its rows.

Unlike the scatter matrix, a factor does not square the condition number, so collinear columns and
near-perfect fits keep their precision.
"""

from typing import NamedTuple

import numpy as np

from fastml._data import require_memory
from fastml._linalg.gram_factor import is_well_conditioned
from fastml._linalg.rounding import ARITHMETIC_ERROR, find_varying_columns
from fastml._linalg.spectrum import EPS, NULL_SINGULAR_RATIO
from fastml._matrix import DesignMatrix
from fastml.moments import FactoredMoments, Moments
from fastml.moments.factored import MAX_STORED_ORDER, split_targets
from fastml.moments.factoring import compute_factored_moments
from fastml.moments.folds import EMPTY_SPLIT_MESSAGE, Folds, select_weighted_rows
from fastml.moments.limits import MIN_MAGNITUDE
from fastml.moments.splits import FoldMoments, Subset
from fastml.moments.summaries import Summaries

_MIN_EIGENVALUE = 1e9 * EPS  # of a correlation matrix whose factor needs no second pass


class FoldFactors(NamedTuple):
    """Factors of [X, y] for one split. A fit to `train` scored on `test` equals one on the rows."""

    train: np.ndarray
    test: np.ndarray
    tolerances: np.ndarray  # each feature's norm in `train` due to rounding alone
    test_moments: Moments  # of the targets


def factor_folds(
    features: DesignMatrix,
    targets: DesignMatrix,
    weights: np.ndarray | None,
    folds: Folds,
    centered: bool,
) -> tuple[list[FoldFactors], Summaries | None]:
    """Factor every split, for each group of targets in turn, so that the cost is linear in t.

    Also return any statistics from which `partial_fit` can continue.
    """
    d, t = features.column_count, targets.column_count
    if d + t <= MAX_STORED_ORDER:
        return _factor_group(features.concatenate_columns(targets), d, weights, folds, centered)
    targets.require_finite()  # a group would report the wrong column index
    groups = (
        features.concatenate_columns(targets.slice_columns(group.start, group.stop))
        for group in split_targets(t, d)
    )
    return [
        fold for Xy in groups for fold in _factor_group(Xy, d, weights, folds, centered)[0]
    ], None


def _factor_group(
    Xy: DesignMatrix, d: int, weights: np.ndarray | None, folds: Folds, centered: bool
) -> tuple[list[FoldFactors], Summaries | None]:
    """For wide data, the centered rows are the smallest factor, and no moments are formed."""
    if Xy.row_count > Xy.column_count:
        moments = FoldMoments.from_rows(Xy, weights, folds)
        splits = [(_factor_subset(train), _factor_subset(test)) for train, test in moments.splits]
        return [
            _make_fold_factors(*split, d, centered) for split in splits
        ], moments.make_summaries()
    byte_count = 32 * len(folds) * Xy.row_count * Xy.column_count
    require_memory(byte_count, "a copy of X for each fold", "use fewer folds")
    Xy.require_finite()
    ranges = np.ptp(Xy.copy_rows(slice(0, Xy.row_count)), axis=0)
    if ranges.max() > 1 / MIN_MAGNITUDE or ranges[ranges < MIN_MAGNITUDE].any():
        raise Xy.make_magnitude_error(is_overflow=ranges.max() > 1 / MIN_MAGNITUDE)
    splits = folds.summarize_splits(
        lambda rows: compute_factored_moments(
            *select_weighted_rows(Xy, weights, rows)
        ).drop_underflow(ranges)
    )
    if not all(train.count and test.count for train, test in splits):
        raise ValueError(EMPTY_SPLIT_MESSAGE)
    return [_make_fold_factors(*split, d, centered) for split in splits], None


def _factor_subset(subset: Subset) -> FactoredMoments:
    if is_well_conditioned(subset.moments.scatter, _MIN_EIGENVALUE):
        return FactoredMoments.of_moments(subset.moments, subset.eps)
    return subset.compute_factor()


def factor_summaries(
    splits: list[tuple[FactoredMoments, FactoredMoments]], d: int, centered: bool
) -> list[FoldFactors]:
    """Return the result of `factor_folds` from each split's training and validation moments."""
    return [
        _make_fold_factors(
            train.select_targets(d, group), test.select_targets(d, group), d, centered
        )
        for group in split_targets(len(splits[0][0].eps) - d, d)
        for train, test in splits
    ]


def _make_fold_factors(
    train: FactoredMoments, test: FactoredMoments, d: int, centered: bool
) -> FoldFactors:
    eps, weight, origin = train.eps[:d], train.weights.item(), train.origins[0, :d]
    train, test_root = train if centered else train.about_zero(), test.root()
    difference = (test.origins - train.origins) + (test.offsets - train.offsets)
    train_factor, test_factor = (
        train.root(),
        np.vstack([test_root, np.sqrt(test.weights) * difference]),
    )
    column_norms = np.linalg.norm(train_factor[:, :d], axis=0)
    if centered:
        is_constant = ~find_varying_columns(eps, origin, column_norms / np.sqrt(weight))
        train_factor[:, :d][:, is_constant] = column_norms[is_constant] = 0.0
    stored_norms = np.hypot(ARITHMETIC_ERROR * column_norms, np.sqrt(weight) * origin)
    tolerances = np.minimum(
        np.maximum(10 * NULL_SINGULAR_RATIO * column_norms, eps * stored_norms), 0.01 * column_norms
    )
    y_mean, y_scatter = (
        (test.origins[0, d:], test.offsets[0, d:]),
        test_root[:, d:].T @ test_root[:, d:],
    )
    y_moments = Moments(
        test.weights.item(), test.count, *y_mean, y_scatter, EPS, test.weight_statistics
    )
    return FoldFactors(train_factor, test_factor, tolerances, y_moments)
