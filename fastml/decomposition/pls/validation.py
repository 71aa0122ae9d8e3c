"""The validation error of every number of components, from one fit for each split."""

import operator
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fastml._matrix import DesignMatrix, Selection
from fastml._threading import limit_blas_threads
from fastml.moments import FactoredMoments, compute_factored_moments
from fastml.moments.folds import EMPTY_SPLIT_MESSAGE, Folds, Split, select_weighted_rows
from fastml.moments.summaries import Summaries

from .factoring import center_rows, has_few_rows
from .regression import fit_pls
from .standardization import standardize_moments

_TIE_TOLERANCE = 1e-10  # relative to the least error


class Splits(NamedTuple):
    """The training and validation moments of each split, and the moments of all rows.

    `folds` is set if the splits are those of one partition.
    """

    pairs: Iterable[tuple[FactoredMoments, FactoredMoments]]
    total: FactoredMoments
    folds: Summaries | None


def summarize_splits(
    Xy: DesignMatrix, weights: np.ndarray | None, folds: Folds, target_count: int
) -> Splits:
    """Summarize each split. A partition of the rows takes one read of X."""
    is_dual = has_few_rows(Xy, target_count)

    def summarize_rows(selection: Selection) -> FactoredMoments:
        rows = select_weighted_rows(Xy, weights, selection)
        try:
            centered = center_rows(*rows) if is_dual else None
            return centered or compute_factored_moments(*rows, n_targets=target_count)
        except ValueError:
            Xy.require_finite()  # reports the row index within X
            raise

    if len(folds.rounds) == 1 and not isinstance(folds.rounds[0], Split):
        pairs = folds.summarize_splits(summarize_rows)
        return Splits(pairs, operator.add(*pairs[0]), Summaries(tuple(test for _, test in pairs)))
    rounds = (Folds(folds.row_count, [entry]) for entry in folds.rounds)  # one at a time in memory
    lazy_pairs = (pair for entry in rounds for pair in entry.summarize_splits(summarize_rows))
    return Splits(lazy_pairs, summarize_rows(slice(0, folds.row_count)), None)


def compute_error_path(
    train: FactoredMoments, test: FactoredMoments, n_features: int, max_components: int, scale: bool
) -> np.ndarray:
    """Return the mean squared error on `test` of the fits with 1 to `max_components` components."""
    if not (train.count and test.count):
        raise ValueError(EMPTY_SPLIT_MESSAGE)
    blocks = standardize_moments(train, n_features, scale=scale)
    components, _ = fit_pls(blocks, min(max_components, train.count))
    difference = (test.origins - train.origins) + (test.offsets - train.offsets)
    factor = np.concatenate([test.stack_roots(), np.sqrt(test.weights) * difference])
    with limit_blas_threads():
        scores = factor[:, :n_features] @ (components.x.rotations * blocks.x.multipliers[:, None])
    loadings = components.y.loadings * blocks.y.standardization.scale[:, None]
    residuals, errors = factor[:, n_features:].copy(), np.empty(max_components)
    for k in range(scores.shape[1]):
        residuals -= scores[:, k, None] * loadings[:, k]
        errors[k:] = np.einsum("ij,ij", residuals, residuals)
    return errors / (test.weights.item() * len(loadings))


def select_component_count(error_path: np.ndarray) -> int:
    """Return the fewest components that have the least mean error over the splits."""
    errors = error_path.mean(axis=1)
    return int(np.argmax(errors <= (1 + _TIE_TOLERANCE) * errors.min())) + 1
