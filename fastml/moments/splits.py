"""The moments of every split of a cross-validation, from rows in memory or from batches.

One pass gives `Moments`, which suffice unless the data is ill-conditioned or a fit is nearly
perfect. Each `Subset` can then supply a Gram factor, which rows in memory compute on demand.
"""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from fastml._data import require_memory
from fastml._errors import MagnitudeError
from fastml._matrix import DesignMatrix, Selection
from fastml.moments.factored import FactoredMoments
from fastml.moments.factoring import compute_factored_moments
from fastml.moments.folds import EMPTY_SPLIT_MESSAGE, Folds, Split, select_weighted_rows
from fastml.moments.limits import MIN_MAGNITUDE, NEGLIGIBLE_FRACTION
from fastml.moments.summaries import Summaries, make_fold_summaries
from fastml.moments.summary import Moments, compute_moments

# A validation RSS is recomputed if its relative cancellation error may exceed this.
_MAX_RELATIVE_ERROR = 1e-9

type RowSelector = Callable[[Selection], tuple[DesignMatrix, np.ndarray | None]]


class Subset(NamedTuple):
    """The `moments` of some rows of ``[X, y]``, and functions for their factor and any rows."""

    moments: Moments
    eps: np.ndarray
    compute_factor: Callable[[], FactoredMoments]
    select_rows: Callable[[], tuple[DesignMatrix, np.ndarray | None]] | None = None

    @staticmethod
    def from_factor(factored: FactoredMoments) -> "Subset":
        return Subset(factored.moments()[0], factored.eps, lambda: factored)

    def set_centering(self, fit_intercept: bool) -> "Subset":
        """Return this centered subset if `fit_intercept`, and else its moments about zero."""
        if fit_intercept:
            return self
        mean, zeros = self.moments.mean, np.zeros_like(self.eps)
        scatter = self.moments.scatter + np.outer(mean, mean * self.moments.weight)
        moments = replace(self.moments, origin=zeros, offset=zeros, scatter=scatter)
        return Subset(moments, self.eps, lambda: self.compute_factor().about_zero())

    def compute_rss(self, train: Moments, coef: np.ndarray) -> np.ndarray:
        """Return the (m, t) RSS of m models that pass through the mean of `train`.

        The columns of `coef` cycle through the t targets.
        """
        test, d = self.moments, len(coef)
        squares, t = test.scatter.diagonal(), len(self.eps) - d
        target = d + np.arange(coef.shape[1]) % t
        difference = (test.origin - train.origin) + (test.offset - train.offset)
        rss = np.einsum(
            "ij,ij->j", test.scatter[:d, :d] @ coef - 2 * test.scatter[:d, target], coef
        )
        bias_squares = test.weight * (difference[target] - difference[:d] @ coef) ** 2
        rss += squares[target] + bias_squares
        squares = squares + test.weight * difference**2
        magnitudes = squares[:d] @ coef**2 + squares[target]
        if (is_canceled := test.precision * magnitudes > _MAX_RELATIVE_ERROR * rss).any():
            basis = np.vstack([-coef, np.tile(np.eye(t), len(rss) // t)])[:, is_canceled]
            rss[is_canceled] = self._sum_projected_squares(basis) + bias_squares[is_canceled]
        return rss.reshape(-1, t)

    def _sum_projected_squares(self, basis: np.ndarray) -> np.ndarray:
        """Return the diagonal of ``basis.T @ scatter @ basis``, without cancellation."""
        if self.select_rows and basis.shape[1] <= len(basis):  # one pass, where a factor takes two
            Xy, weights = self.select_rows()
            return Xy.compute_projected_scatter(weights, basis, self.moments.origin).diagonal()
        return np.square(self.compute_factor().stack_roots() @ basis).sum(axis=0)


class FoldMoments(NamedTuple):
    """The training and the validation rows of each split, and all rows."""

    splits: list[tuple[Subset, Subset]]
    total: Subset

    @staticmethod
    def from_summaries(folds: Summaries) -> "FoldMoments":
        splits = [(Subset.from_factor(a), Subset.from_factor(b)) for a, b in folds.splits()]
        return FoldMoments(splits, Subset.from_factor(folds.total()))

    @staticmethod
    def from_rows(
        Xy: DesignMatrix,
        weights: np.ndarray | None,
        folds: Folds,
        select_rows: RowSelector | None = None,
    ) -> "FoldMoments":
        """`select_rows` may replace `select_weighted_rows` by a faster equivalent."""
        d, eps = Xy.column_count, Xy.eps
        select = select_rows or partial(select_weighted_rows, Xy, weights)
        description = f"summarizing {len(folds):,} folds of {d:,} columns"
        require_memory(32 * len(folds) * d**2, description, "use fewer folds or columns")
        summarize_all = cache(partial(compute_moments, Xy, weights))

        def summarize_rows(selection: Selection) -> Moments:
            try:
                return compute_moments(*select(selection))
            except MagnitudeError:
                Xy.require_finite()
                norms = np.sqrt(summarize_all().scatter.diagonal())  # raises for a whole column
                return _drop_underflow(
                    compute_moments(*select(selection), allow_underflow=True), norms
                )
            except ValueError:
                Xy.require_finite()  # reports the row index within X
                raise

        @cache
        def factor_splits() -> list[tuple[FactoredMoments, FactoredMoments]]:
            norms = np.sqrt(total.scatter.diagonal())
            return folds.summarize_splits(
                lambda rows: compute_factored_moments(*select(rows)).drop_underflow(norms)
            )

        def make_split(k: int) -> tuple[Subset, Subset]:
            train = Subset(pairs[k][0], eps, lambda: factor_splits()[k][0])
            select_test = partial(select, folds.get_test_rows(k))
            return train, Subset(pairs[k][1], eps, lambda: factor_splits()[k][1], select_test)

        pairs = folds.summarize_splits(summarize_rows)
        if not all(train.weight and test.weight for train, test in pairs):
            raise ValueError(EMPTY_SPLIT_MESSAGE)
        total = summarize_all() if isinstance(folds.rounds[0], Split) else operator.add(*pairs[0])
        splits = list(map(make_split, range(len(pairs))))
        return FoldMoments(
            splits, Subset(total, eps, partial(compute_factored_moments, Xy, weights))
        )

    def make_summaries(self) -> Summaries | None:
        """Return the statistics for `partial_fit`, or None if the folds cannot be stored."""
        return make_fold_summaries([test.moments for _, test in self.splits], self.total.eps)


def _drop_underflow(fold: Moments, norms: np.ndarray) -> Moments:
    """Return `fold` with zeros for the columns that underflow and are negligible in `norms`."""
    limits = np.minimum(MIN_MAGNITUDE, NEGLIGIBLE_FRACTION * norms)
    is_varying = np.sqrt(np.abs(fold.scatter.diagonal())) >= limits
    is_nonzero = is_varying | (np.abs(fold.mean) >= limits)
    scatter = fold.scatter * is_varying * is_varying[:, None]
    return replace(
        fold, origin=fold.origin * is_nonzero, offset=fold.offset * is_nonzero, scatter=scatter
    )
