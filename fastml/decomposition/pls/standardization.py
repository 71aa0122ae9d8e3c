"""The centered and scaled columns of X and y, as a Gram factor."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastml._linalg.eigen_refinement import add_compensated
from fastml._linalg.rounding import ARITHMETIC_ERROR, find_varying_columns
from fastml._matrix.weight_statistics import compute_effective_row_count, compute_variance_divisor
from fastml.moments import FactoredMoments
from fastml.moments.affine import AffineMap
from fastml.moments.limits import MIN_MAGNITUDE


@dataclass(frozen=True, eq=False)
class Standardization:
    """The map ``(values - mean - mean_remainder) / scale`` of each column."""

    mean: np.ndarray
    mean_remainder: np.ndarray
    scale: np.ndarray

    def compose_map(self, matrix: np.ndarray) -> AffineMap:
        """Return the map that standardizes rows and multiplies them by `matrix`."""
        matrix = matrix / self.scale[:, None]
        return AffineMap(self.mean, matrix, -self.mean_remainder @ matrix)


class Block(NamedTuple):
    """The columns of X, or of y, in a Gram factor of both.

    ``factor * multipliers`` is standardized, and zero in the columns that are constant up to
    rounding. `norms` are its column norms, and `errors` the norms of their rounding errors.
    """

    factor: np.ndarray
    multipliers: np.ndarray
    norms: np.ndarray
    errors: np.ndarray
    standardization: Standardization


class Blocks(NamedTuple):
    """X and y, and their effective row count."""

    x: Block
    y: Block
    row_count: float


def standardize_moments(moments: FactoredMoments, n_features: int, *, scale: bool) -> Blocks:
    """Split the `moments` of X followed by y. With `scale`, the columns get unit variance."""
    weight, statistics = moments.weights.item(), moments.weight_statistics
    is_factored = moments.scatter is None and len(moments.roots) == 1
    factor = moments.roots[0] if is_factored else moments.stack_roots()
    if not (divisor := compute_variance_divisor(statistics, weight)) > 0:
        raise ValueError(
            f"Found array with {moments.count} sample(s) of positive weight, while a minimum of 2 "
            "is required."
        )
    mean, remainder = add_compensated(moments.origins[0], moments.offsets[0])
    norms = np.sqrt(np.einsum("ij,ij->j", factor, factor))
    if norms.min() < MIN_MAGNITUDE * len(factor):
        moments.root()  # raises if a column underflows
    is_varying = find_varying_columns(moments.eps, mean, norms / weight**0.5)
    scales = np.where(is_varying & scale, norms / divisor**0.5, 1.0)
    multipliers = is_varying / scales
    errors = moments.eps * (ARITHMETIC_ERROR * norms + weight**0.5 * abs(mean)) * multipliers
    norms *= multipliers
    x, y = (
        Block(
            factor[:, columns],
            multipliers[columns],
            norms[columns],
            errors[columns],
            Standardization(mean[columns], remainder[columns], scales[columns]),
        )
        for columns in (slice(n_features), slice(n_features, None))
    )
    return Blocks(x, y, compute_effective_row_count(statistics, weight))
