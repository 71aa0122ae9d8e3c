"""The rows' contributions to the gradient of a fit, from which robust covariances are summed."""

import operator
from collections.abc import Iterable
from functools import reduce
from itertools import starmap
from typing import NamedTuple, Protocol, Self

import numpy as np

from fastml._matrix import DesignMatrix, Selection
from fastml._matrix.passes.groups import compute_group_sums

_MAX_SMALL_SIZE = 2**13  # this many values are copied faster than a pass is set up


class Whitening(Protocol):
    """Coordinates of a fit's `n_parameters` in which its Hessian is the identity."""

    @property
    def origin(self) -> np.ndarray: ...
    @property
    def n_parameters(self) -> int: ...
    @property
    def row_count(self) -> float: ...
    @property
    def has_precision_weights(self) -> bool: ...

    @property
    def whitening_map(self) -> tuple[np.ndarray, np.ndarray]:
        """The matrix and offset that map ``x - origin`` to the derivatives of its predictor.

        With several linear predictors, both have a first axis for those.
        """

    @property
    def can_whiten_products(self) -> bool:
        """Whether products of the raw columns stay in range, and accurate once whitened."""

    def compute_leverages(self, X: DesignMatrix) -> np.ndarray:
        """Return the squared norm of each whitened row."""


class Scores(NamedTuple):
    """Row i has the score ``multipliers[k, i] * u[k]``, summed over its linear predictors k, where
    u is the row of X under the `whitening_map` of `fit`.

    Attributes
    ----------
    multipliers : (k, n) array
        The weighted residuals of least squares. In general, the negative derivatives of each row's
        weighted loss in its k linear predictors.
    weights : (n,) array or None
        The sample weights.
    curvatures : (n,) array or None
        The weights of the Gram matrix that `fit` factored.
    """

    fit: Whitening
    X: DesignMatrix
    multipliers: np.ndarray
    weights: np.ndarray | None = None
    curvatures: np.ndarray | None = None

    @property
    def size(self) -> int:
        """The length of a score."""
        return self.fit.whitening_map[1].shape[-1]

    @property
    def _is_small(self) -> bool:
        return self.X.row_count * self.X.column_count <= _MAX_SMALL_SIZE

    def _list_predictors(self) -> Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Return the multipliers, matrix and offset of each linear predictor."""
        matrix, offset = self.fit.whitening_map
        if matrix.ndim == 2:
            return [(self.multipliers[0], matrix, offset)]
        return zip(self.multipliers, matrix, offset, strict=True)

    def select_rows(self, selection: Selection) -> Self:
        """Return the scores of some rows, without their weights."""
        multipliers = np.ascontiguousarray(self.multipliers[:, selection])
        return type(self)(self.fit, self.X.select_rows(selection), multipliers)

    def compute_leverages(self) -> np.ndarray:
        """Return the diagonal of the hat matrix; with frequency weights, for one repetition."""
        leverages = self.fit.compute_leverages(self.X)
        if self.curvatures is not None:
            leverages *= self.curvatures
            leverages[self.curvatures == 0] = 0.0  # such a row may be outside the row space
        if self.weights is not None and not self.fit.has_precision_weights:
            np.divide(leverages, self.weights, out=leverages, where=self.weights > 0)
        return leverages

    def compute_rows(self, start: int, stop: int) -> np.ndarray:
        """Return the scores of rows `start` to `stop`, one in each row."""
        X, origin, terms = self.X, self.fit.origin, []
        for multipliers, matrix, offset in self._list_predictors():
            if self._is_small:
                terms.append((X.copy_rows(slice(start, stop)) - origin).dot(matrix) + offset)
            else:
                terms.append(X.slice_rows(start, stop).compute_product(matrix, origin, offset))
            terms[-1] *= multipliers[start:stop, None]
        return reduce(operator.iadd, terms)

    def sum_by_group(self, codes: np.ndarray, group_count: int) -> np.ndarray:
        """Return the sum of the scores in each group, one in each row."""

        def sum_term(multipliers: np.ndarray, matrix: np.ndarray, offset: np.ndarray) -> np.ndarray:
            sums, totals = compute_group_sums(
                self.X, multipliers, self.fit.origin, codes, group_count
            )
            return sums @ matrix + totals[:, None] * offset

        return reduce(operator.iadd, starmap(sum_term, self._list_predictors()))

    def sum_outer_products(self) -> np.ndarray:
        """Return the sum of ``outer(score, score)`` over the rows."""
        if len(self.multipliers) > 1 or self._is_small:
            total = np.zeros((self.size, self.size))
            for block in list_score_blocks(self.X.row_count, self.size):
                rows = self.compute_rows(*block)
                total += rows.T @ rows
            return total
        fit, weights = self.fit, np.square(self.multipliers[0])
        (matrix, offset), origin = fit.whitening_map, fit.origin
        if fit.can_whiten_products:
            moments = self.X.compute_moments(weights, allow_underflow=True)
            scatter = matrix.T @ moments.within @ matrix
            mean = (moments.origins[0] - origin + moments.offsets[0]) @ matrix + offset
        else:
            whitened = self.X.make_lazy_product(matrix, origin)
            moments = whitened.compute_moments(weights, allow_underflow=True)
            scatter, mean = moments.within, moments.means[0] + offset
        return scatter + moments.counts[0] * mean[:, None] * mean


def list_score_blocks(row_count: int, size: int, min_rows: int = 1) -> list[tuple[int, int]]:
    """Return the bounds of blocks of rows whose scores, of length `size`, fit in the cache."""
    step = max(2**16 // max(size, 1), min_rows, size, 1)
    return [(start, min(start + step, row_count)) for start in range(0, row_count, step)]
