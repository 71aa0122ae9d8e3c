"""Robust losses as a reweighting of [J, r], which the least-squares optimizers then minimize."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastml._data import require_memory
from fastml._linalg.spectrum import EPS
from fastml._matrix import DenseMatrix, DesignMatrix
from fastml._threading import run_tasks

from .residuals import NonlinearProblem, add_ignoring_overflow

# Maps squared residuals z to rho(z), rho'(z) and the curvature rho'(z) + 2 z rho''(z).
type LossTerms = tuple[np.ndarray, np.ndarray, np.ndarray]
type LossFunction = Callable[[np.ndarray], ArrayLike]  # SciPy's: returns rho, rho' and rho''

_BLOCK_SIZE = 2**15
_MIN_CURVATURE = 0.01  # relative to rho', so that outliers alone determine a step


def _compute_soft_l1(z: np.ndarray) -> LossTerms:
    root = np.sqrt(1 + z)
    derivative = 1 / root
    return 2 * z / (1 + root), derivative, derivative * derivative * derivative


def _compute_huber(z: np.ndarray) -> LossTerms:
    is_quadratic, root = z <= 1, np.sqrt(np.maximum(z, 1))
    return np.where(is_quadratic, z, 2 * root - 1), 1 / root, is_quadratic


def _compute_cauchy(z: np.ndarray) -> LossTerms:
    derivative = 1 / (1 + z)
    return np.log1p(z), derivative, derivative * (2 * derivative - 1)


def _compute_arctan(z: np.ndarray) -> LossTerms:
    derivative = 1 / (1 + z * z)
    return np.arctan(z), derivative, derivative * (4 * derivative - 3)


_LOSSES = {
    "soft_l1": _compute_soft_l1,
    "huber": _compute_huber,
    "cauchy": _compute_cauchy,
    "arctan": _compute_arctan,
}


class RobustLoss(NamedTuple):
    """The sum of ``scale² rho((r / scale)²)``."""

    compute_terms: Callable[[np.ndarray], LossTerms]
    scale: float

    @property
    def has_linear_tails(self) -> bool:
        return self.compute_terms in (_compute_soft_l1, _compute_huber)

    def clip_outliers(self, y: np.ndarray) -> np.ndarray:
        """Return ``abs(y)``, clipped so that outliers do not dominate its norm."""
        magnitudes = abs(y)
        median = np.partition(magnitudes, len(y) // 2)[len(y) // 2]
        return np.minimum(magnitudes, 100 * median + self.scale)

    def compute_value(self, residuals: np.ndarray) -> float:
        return self.scale**2 * float(self.compute_terms(np.square(residuals / self.scale))[0].sum())


def get_robust_loss(loss: str | LossFunction, scale: float) -> RobustLoss | None:
    """Return the loss for SciPy's `loss` and `f_scale`, or None for the sum of squares."""

    def compute_custom_terms(z: np.ndarray) -> LossTerms:
        assert callable(loss)
        rho = np.asarray(loss(z), float)
        if rho.shape != (3, len(z)):
            raise ValueError(f"loss must return shape {(3, len(z))}, got {rho.shape}.")
        if (rho[0] < 0).any():
            raise ValueError(f"loss must not be negative, got {rho[0].min():g}; subtract rho(0).")
        return rho[0], rho[1], rho[1] + 2 * z * rho[2]

    if not (callable(loss) or loss in ("linear", *_LOSSES)):
        raise ValueError(f"loss must be callable or one of {['linear', *_LOSSES]}, got {loss!r}.")
    if loss == "linear":
        return None
    if not (isinstance(scale, Real) and 0 < float(scale) < math.inf):
        raise ValueError(f"f_scale must be a positive number, got {scale!r}.")
    return RobustLoss(compute_custom_terms if callable(loss) else _LOSSES[loss], float(scale))


@dataclass
class RobustProblem:
    """A problem whose Gram matrix holds half the Gauss-Newton Hessian of `loss`, half its
    gradient, and its value."""

    unweighted: NonlinearProblem
    loss: RobustLoss
    min_curvature: float = _MIN_CURVATURE

    @property
    def is_precise(self) -> bool:
        return self.unweighted.is_precise

    @property
    def precision(self) -> float:
        return self.unweighted.precision

    def promote_precision(self) -> None:
        self.unweighted.promote_precision()

    def compute_gram(self, params: np.ndarray) -> np.ndarray:
        (block,), is_builtin = (
            self.unweighted.make_matrix(params).parts,
            self.loss.compute_terms in _LOSSES.values(),
        )

        def compute_block_gram(start: int, stop: int) -> np.ndarray:
            with np.errstate(all="ignore"):  # a trial step may overflow
                matrix, loss_value = self._apply_weights(block[start:stop].T)
                gram = matrix.dot(matrix.T)
            gram[-1, -1] = loss_value
            return gram

        n, column_count = block.shape  # a callable loss may depend on the row index
        return run_tasks(
            compute_block_gram,
            n,
            max(_BLOCK_SIZE // column_count, 256) if is_builtin else n,
            add_ignoring_overflow,
        )

    def make_matrix(self, params: np.ndarray) -> DesignMatrix:
        (block,) = self.unweighted.make_matrix(params).parts
        require_memory(24 * math.prod(block.shape), "the weighted Jacobian", "use fewer points")
        return DenseMatrix([self._apply_weights(block[0 : block.shape[0]].T)[0].T])

    def _apply_weights(self, unweighted: np.ndarray) -> tuple[np.ndarray, float]:
        compute_terms, scale = self.loss
        rho, derivative, curvature = compute_terms(np.square(unweighted[-1] / scale))
        min_curvature = self.min_curvature * abs(derivative) + 1e-300 if self.min_curvature else EPS
        row_scales = np.sqrt(np.maximum(curvature, min_curvature))
        matrix = unweighted * row_scales
        np.multiply(unweighted[-1], derivative / row_scales, out=matrix[-1])
        return matrix, scale * scale * float(rho.sum())
