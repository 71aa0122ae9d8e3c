"""The likelihood as a function of the noise alone, maximized over the loadings.

With R the correlation matrix and Ψ the noise fraction of each variance, the optimal loadings are
the leading eigenvectors of M = Ψ^-½ R Ψ^-½ whose eigenvalues exceed 1.
"""

import operator
from typing import NamedTuple

import numpy as np

from fastml._linalg.eigen import (
    Eigenpairs,
    compute_dense_eigenpairs,
    get_block_size,
    refine_eigenpairs,
)
from fastml._linalg.eigen_refinement import insert_zero_rows
from fastml._linalg.spectrum import EPS
from fastml._matrix import CenteredMatrix

_MAX_NEWTON_COST = 2e7  # multiply-adds up to which the exact Hessian is worthwhile


class ProfilePoint(NamedTuple):
    """The optimal model for `noise`. `loss` is log|Σ| + tr(Σ⁻¹R); `gradient` is in log Ψ."""

    noise: np.ndarray
    loss: float
    gradient: np.ndarray
    values: np.ndarray  # leading eigenvalues of M, more of them than there are factors
    vectors: np.ndarray  # of M, or of its dual
    axes: np.ndarray  # unit eigenvectors of M, for the active factors (eigenvalue above 1)

    @property
    def rounding(self) -> float:
        """Bound on the rounding error of `loss`."""
        return 4 * EPS * float((1 / self.noise).sum())

    def compute_loadings(self) -> np.ndarray:
        """Return the standardized loadings, one column per active factor."""
        signal_variances = np.sqrt(self.values[: self.axes.shape[1]] - 1)
        return np.sqrt(self.noise)[:, None] * self.axes * signal_variances


class ProfileLikelihood:
    """The profile likelihood of `factor_count` factors, from the correlation matrix."""

    def __init__(self, correlation: np.ndarray, factor_count: int) -> None:
        self.correlation, self.factor_count = correlation, factor_count
        self.column_count = len(correlation)
        # Newton's steps need all eigenpairs, which cost far more than a few out of many.
        self._use_partial_solver = self.column_count >= max(10 * get_block_size(factor_count), 65)
        is_affordable = (
            factor_count * self.column_count**3 <= _MAX_NEWTON_COST and self.column_count <= 128
        )
        self.use_newton = is_affordable and not self._use_partial_solver

    def __call__(
        self, noise: np.ndarray, previous_point: ProfilePoint | None, accuracy: float
    ) -> ProfilePoint:
        """Evaluate the loss to about `accuracy`, warm-started from `previous_point`."""
        scales = noise[:, None] ** -0.5
        if not self._use_partial_solver:
            pairs = compute_dense_eigenpairs(self.correlation * scales * scales.T)
            return _make_point(
                noise, pairs, pairs.vectors[:, : _count_active_factors(pairs, self.factor_count)]
            )
        initial_vectors = (
            None
            if previous_point is None
            else previous_point.vectors * scales * np.sqrt(previous_point.noise)[:, None]
        )
        pairs, images = refine_eigenpairs(
            lambda block: scales * (self.correlation @ (scales * block)),
            self.column_count,
            self.factor_count,
            initial_vectors,
            accuracy,
        )
        active_count = _count_active_factors(pairs, self.factor_count)
        # The gradient magnifies a vector's error by its eigenvalue; that of its image is smaller.
        return _make_point(noise, pairs, images[:, :active_count] / pairs.values[:active_count])

    def compute_correlations(self, left: np.ndarray, right: np.ndarray | None = None) -> np.ndarray:
        """Return the correlations of the columns `left` with the columns `right`, or with all."""
        return self.correlation[left] if right is None else self.correlation[np.ix_(left, right)]


class DualProfileLikelihood:
    """The profile likelihood for wide data, from the Gram matrix of the rows."""

    use_newton = False

    def __init__(self, X_centered: CenteredMatrix, factor_count: int) -> None:
        self.X_centered, self.factor_count = X_centered, factor_count
        self.varying_indices = np.flatnonzero(X_centered.column_norms)
        self.column_count = len(self.varying_indices)
        self._norms = X_centered.column_norms[self.varying_indices]

    def __call__(
        self, noise: np.ndarray, previous_point: ProfilePoint | None, accuracy: float
    ) -> ProfilePoint:
        """Evaluate the loss to about `accuracy`, warm-started from `previous_point`."""
        X_centered, (n, d) = self.X_centered, self.X_centered.shape
        scales = insert_zero_rows((noise**-0.5 / self._norms)[:, None], self.varying_indices, d)

        def apply_operator(vectors: np.ndarray) -> np.ndarray:
            """With Z = scales * X_centered.T, return Z' Z vectors stacked on Z vectors."""
            stacked = np.empty((n + d, vectors.shape[1]))

            def multiply_block(span: slice, block: np.ndarray) -> np.ndarray:
                products = np.matmul(block, vectors, out=stacked[n:][span])
                products *= scales[span]
                return (products * scales[span]).T @ block

            stacked[:n] = X_centered.map_column_blocks(multiply_block, operator.iadd).T
            return stacked

        def compute_block_gram(span: slice, block: np.ndarray) -> np.ndarray:
            scaled = block * scales[span]
            return scaled.T @ scaled

        if n < 10 * get_block_size(self.factor_count):
            gram = X_centered.map_column_blocks(compute_block_gram, operator.iadd)
            pairs = compute_dense_eigenpairs(gram)
            active_count = _count_active_factors(pairs, self.factor_count)
            axes = X_centered.compute_transpose_product(pairs.vectors[:, :active_count]) * scales
        else:
            pairs, stacked = refine_eigenpairs(
                apply_operator,
                n,
                self.factor_count,
                previous_point.vectors if previous_point else None,
                accuracy,
            )
            active_count = _count_active_factors(pairs, self.factor_count)
            axes = stacked[n:, :active_count]
        if self.column_count < d:
            axes = axes[self.varying_indices]
        return _make_point(noise, pairs, axes / np.sqrt(pairs.values[:active_count]))

    def compute_correlations(self, left: np.ndarray, right: np.ndarray | None = None) -> np.ndarray:
        """Return the correlations of the columns `left` with the columns `right`, or with all."""
        unit_columns = self._gather_unit_columns(left)
        if right is not None:
            return unit_columns @ self._gather_unit_columns(right).T
        products = self.X_centered.compute_transpose_product(unit_columns.T)
        return products[self.varying_indices].T / self._norms

    def _gather_unit_columns(self, indices: np.ndarray) -> np.ndarray:
        columns = self.varying_indices[indices]
        gathered = np.empty((len(columns), self.X_centered.row_count))

        def gather_block(span: slice, block: np.ndarray) -> None:
            in_block = (span.start <= columns) & (columns < span.stop)
            gathered[in_block] = block[columns[in_block] - span.start]

        self.X_centered.map_column_blocks(gather_block)
        return gathered / self._norms[indices, None]


type Profile = ProfileLikelihood | DualProfileLikelihood


def _count_active_factors(pairs: Eigenpairs, factor_count: int) -> int:
    return int(np.count_nonzero(pairs.values[:factor_count] > 1))


def _make_point(noise: np.ndarray, pairs: Eigenpairs, axes: np.ndarray) -> ProfilePoint:
    signal_variances, diagonal = pairs.values[: axes.shape[1]] - 1, 1 / noise
    loss = (np.log(noise) + diagonal).sum() + (np.log1p(signal_variances) - signal_variances).sum()
    gradient = (axes * axes) @ signal_variances + (1 - diagonal)
    gradient[np.abs(gradient) < 16 * EPS * diagonal] = 0  # within rounding error
    return ProfilePoint(noise, float(loss), gradient, *pairs, axes)
