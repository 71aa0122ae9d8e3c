"""The limited-memory BFGS approximation of the inverse Hessian."""

from typing import Protocol

import numpy as np
from scipy.linalg.lapack import dtrtrs

_HISTORY_SIZE = 64


class Preconditioner(Protocol):
    """An approximate inverse Hessian, which makes steps independent of the parameters' units."""

    def __call__(self, gradient: np.ndarray, free_mask: np.ndarray | None, /) -> np.ndarray:
        """Return its product with `gradient`, restricted to the parameters in `free_mask`."""


class LBFGSHistory:
    """The last `history_size` steps and gradient changes, applied in compact matrix form.

    The initial inverse Hessian is `preconditioner`. If `rescale`, it is multiplied by the factor
    that matches the curvature along the last step.
    """

    def __init__(
        self,
        parameter_count: int,
        preconditioner: Preconditioner,
        history_size: int = _HISTORY_SIZE,
        *,
        rescale: bool = True,
    ) -> None:
        self._preconditioner, self._history_size = preconditioner, history_size
        self._rescale, self._scale = rescale, 1.0
        self._steps = self._gradient_changes = np.empty((0, parameter_count))

    def __len__(self) -> int:
        return len(self._steps)

    def clear(self) -> None:
        self._steps = self._gradient_changes = self._steps[:0]

    def add(
        self, step: np.ndarray, gradient_change: np.ndarray, free_mask: np.ndarray | None
    ) -> None:
        """Append a pair, unless the curvature along `step` is not positive."""
        curvature = expected = step.dot(gradient_change)
        if self._rescale:
            expected = gradient_change.dot(self._preconditioner(gradient_change, free_mask))
        if curvature > 0 and expected > 0:
            self._scale, first = curvature / expected, 1 - self._history_size
            self._steps = np.concatenate([self._steps[first:], step[None]])
            self._gradient_changes = np.concatenate(
                [self._gradient_changes[first:], gradient_change[None]]
            )

    def solve(self, gradient: np.ndarray, free_mask: np.ndarray | None) -> np.ndarray:
        """Return the inverse Hessian times `gradient`, for the parameters in `free_mask`."""
        steps, changes = self._steps, self._gradient_changes
        if free_mask is not None:
            steps = steps * free_mask
            is_convex = np.einsum("ij,ij->i", steps, changes) > 0
            steps, changes = steps[is_convex], changes[is_convex] * free_mask
        if not len(steps):
            return self._preconditioner(gradient, free_mask)
        products = steps @ changes.T
        multipliers = dtrtrs(products, steps @ gradient)[0]
        solution = self._scale * self._preconditioner(gradient - multipliers @ changes, free_mask)
        correction = products.diagonal() * multipliers - changes @ solution
        return solution + dtrtrs(products, correction, trans=1)[0] @ steps
