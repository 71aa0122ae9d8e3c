"""Affine maps of the columns, which apply to a summary as they do to the rows."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastml._kernels.linear.affine import map_epsilons
from fastml._linalg.gram_factor import compute_accurate_factor, is_well_conditioned
from fastml._linalg.rounding import ARITHMETIC_ERROR, EPS
from fastml._matrix import FLOAT32, DesignMatrix, get_epsilon
from fastml._threading import configure_blas_threads

from .factored import FactoredMoments
from .factoring import compute_factored_moments

# Above this eigenvalue of the correlation matrix, one pass gives coefficients to 12 digits.
_MIN_ONE_PASS_EIGENVALUE = 1e12 * EPS


class AffineMap(NamedTuple):
    """``(X - shift) @ matrix + offset``, in float64. A 1-D `matrix` is a diagonal.

    `is_null` marks the outputs that are zero on the training rows, up to rounding.
    """

    shift: np.ndarray
    matrix: np.ndarray
    offset: np.ndarray
    is_null: np.ndarray | None = None

    def multiply_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return ``rows @ matrix``."""
        return rows * self.matrix if self.matrix.ndim == 1 else rows @ self.matrix

    def prepend_map(self, first: "AffineMap") -> "AffineMap":
        """Return the map that applies `first` and then this one, whose `matrix` must be 2-D."""
        if len(first.offset) != len(self.shift):
            raise ValueError(f"Expected {len(self.shift)} columns, got {len(first.offset)}.")
        is_diagonal = first.matrix.ndim == 1
        matrix = first.matrix[:, None] * self.matrix if is_diagonal else first.matrix @ self.matrix
        offset = self.multiply_rows(first.offset - self.shift) + self.offset
        return AffineMap(first.shift, matrix, offset)

    def map_moments(self, moments: FactoredMoments, dtype: np.dtype) -> FactoredMoments:
        """Return `moments` with the first columns replaced by their image, stored as `dtype`.

        The Gram factor is mapped, not the scatter, so that small singular values are preserved.
        """
        d, root = len(self.shift), moments.root()
        rows = np.concatenate([root, moments.origins, moments.offsets])
        origins, offsets = (
            slice(len(root), -len(moments.offsets)),
            slice(-len(moments.offsets), None),
        )
        shifted = rows[:, :d].copy()
        shifted[origins] -= self.shift
        images = self.multiply_rows(shifted)
        images[offsets] += self.offset
        if self.is_null is not None and np.count_nonzero(self.is_null):
            images[:, self.is_null] = 0.0
        # Centering hides how coarsely X was rounded, so the new epsilons carry that error.
        eps, factor = np.empty(images.shape[1]), sum(moments.weights.tolist()) ** -0.5
        matrix = np.array(self.matrix, np.float64, order="C", ndmin=2)
        map_epsilons(
            np.ascontiguousarray(rows),
            moments.eps.copy(),
            matrix,
            self.matrix.ndim == 1,
            images,
            len(root),
            ARITHMETIC_ERROR * factor,
            eps,
        )
        eps = np.minimum(np.maximum(eps, get_epsilon(dtype)), 1 / ARITHMETIC_ERROR)
        rows = np.concatenate([images, rows[:, d:]], axis=1)
        return replace(
            moments,
            origins=rows[origins].copy(),
            offsets=rows[offsets].copy(),
            eps=np.concatenate([eps, moments.eps[d:]]),
            scatter=None,
            roots=(rows[: len(root)],),
        )


def compute_accurate_moments(
    Xy: DesignMatrix, weights: np.ndarray | None, target_count: int
) -> FactoredMoments:
    """Return `compute_factored_moments`, with the accuracy of a fit that can read X again."""
    moments = compute_factored_moments(Xy, weights, n_targets=target_count)
    if (scatter := moments.scatter) is None or Xy.dtype == FLOAT32:
        return moments
    d = Xy.column_count - target_count

    def compute_projected_gram(basis: np.ndarray) -> np.ndarray:
        return Xy.compute_projected_scatter(weights, basis, moments.origins + moments.offsets)

    with configure_blas_threads(d):
        if is_well_conditioned(scatter[:d, :d], _MIN_ONE_PASS_EIGENVALUE):
            return moments
        root = compute_accurate_factor(scatter, compute_projected_gram)
    return replace(moments, scatter=None, roots=(root,))


def compute_residual_squares(moments: FactoredMoments, model: AffineMap) -> np.ndarray:
    """Return each target's residual sum of squares under `model`, from the moments of [X, y]."""
    d, root = len(model.shift), moments.stack_roots()
    origin, offset = moments.origins[0], moments.offsets[0]
    mean_residual = (origin[d:] - model.offset) + offset[d:]
    mean_residual -= model.multiply_rows((origin[:d] - model.shift) + offset[:d])
    residuals = root[:, d:] - model.multiply_rows(root[:, :d])
    return np.einsum("ij,ij->j", residuals, residuals) + moments.weights * mean_residual**2
