"""The interface between the normal-equation solver and its data."""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np


class NormalEquations(NamedTuple):
    """Weighted sums of products of d features and t targets, about their means.

    A mean is ``origin + offset``, stored separately for precision, and zero without an intercept.
    """

    xx: np.ndarray  # (d, d), exactly zero in a constant column
    xy: np.ndarray  # (d, t)
    yy: np.ndarray  # (t,)
    x_origin: np.ndarray
    x_offset: np.ndarray
    y_origin: np.ndarray
    y_offset: np.ndarray
    weight: float
    precision: float  # relative error of the sums
    weight_statistics: Any = None  # this and the next are as in `Moments`, for inference
    column_sums: np.ndarray | None = None

    def select_targets(self, targets: slice) -> "NormalEquations":
        """Return the equations of some of the targets."""
        if len(self.yy[targets]) == len(self.yy):
            return self
        return self._replace(
            xy=self.xy[:, targets],
            yy=self.yy[targets],
            y_origin=self.y_origin[targets],
            y_offset=self.y_offset[targets],
        )


class FactorableProblem(Protocol):
    """The part of a `RefinableProblem` that factoring its matrix needs."""

    equations: NormalEquations
    tolerance: float  # relative error of the coefficients at which refinement stops
    eps: np.ndarray  # (d,) machine epsilon of each feature's dtype
    column_scales: np.ndarray | None = None  # divisors of X, before which the norm is minimized
    row_count: float = math.inf  # the rows that `compute_projected_gram` reads, if known

    def promote_precision(self) -> bool:
        """Recompute `equations` in float64 if they are less precise. Return True if they were."""
        return False

    def compute_projected_gram(self, basis: np.ndarray) -> np.ndarray:
        """Return ``basis.T @ xx @ basis``, computed from the rows of X."""


class RefinableProblem(FactorableProblem, Protocol):
    """A least-squares problem whose rows can be read again."""

    fit_intercept: bool

    def compute_residual_sums(
        self, coef: np.ndarray, centered_intercept: np.ndarray, targets: slice
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return (X - x_origin)'Wr, the sum of wr and the sum of wr², in extended precision.

        The residual is ``r = (y - y_origin) - (X - x_origin) @ coef - centered_intercept``.
        """
