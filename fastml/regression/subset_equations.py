"""The least-squares problem of the training rows of a split."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from fastml._linalg.equations import RefinableProblem
from fastml.moments.splits import Subset
from fastml.solvers.equations import MomentEquations, make_normal_equations


class SubsetEquations(RefinableProblem):
    """The normal equations of a `subset` with d features. Its Gram factor replaces its rows."""

    tolerance = 1e-12

    def __init__(self, subset: Subset, d: int, fit_intercept: bool) -> None:
        self.subset, self.fit_intercept = subset.set_centering(fit_intercept), fit_intercept
        self.equations, self.eps = make_normal_equations(self.subset.moments, d), subset.eps[:d]

    @cached_property
    def _factored(self) -> MomentEquations:
        moments, factored = self.subset.moments, self.subset.compute_factor()
        factored = replace(factored, origins=moments.origin[None], offsets=moments.offset[None])
        return MomentEquations(factored, len(self.eps))

    def compute_projected_gram(self, basis: np.ndarray) -> np.ndarray:
        return self._factored.compute_projected_gram(basis)

    def compute_residual_sums(
        self, coef: np.ndarray, centered_intercept: np.ndarray, targets: slice
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self._factored.compute_residual_sums(coef, centered_intercept, targets)
