"""Preconditioners for L-BFGS and Newton steps, from an approximate Hessian."""

from collections.abc import Callable

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotrs

from fastml._linalg.rounding import bound_rounding, estimate_rounding
from fastml._linalg.spectrum import EPS, SMALL_EIGENVALUE_RATIO, compute_descending_eigh

type LinearMap = Callable[[np.ndarray], np.ndarray]

_MIN_PIVOT = 1e-5  # a smaller Cholesky pivot triggers an eigendecomposition
_MAX_ROUNDING_PIVOT = 0.03  # a larger pivot is never attributed to rounding
_NULL_EIGENVALUE_RATIO = 32 * EPS  # relative to the largest eigenvalue
_MIN_NULL_VECTOR_ENTRY = 1e-9  # smaller entries are rounding error
_DUAL_REGULARIZATION = 1e-12


def get_diagonal(hessian: np.ndarray) -> np.ndarray:
    """Return the diagonal of `hessian`, which is a matrix or already a diagonal."""
    return hessian.diagonal() if hessian.ndim == 2 else hessian


class HessianPreconditioner:
    """The pseudoinverse of ``hessian + diag(regularization)``; `hessian` may be a diagonal.

    It only determines directions, so it needs no iterative refinement. Steps are orthogonal to the
    null space, so a descent from 0 ends at the minimum-norm solution. `rounding` is each column's
    rounding error, in the units of the square root of the diagonal.

    `null_basis` is None until a call finds the matrix ill-conditioned. It then holds an orthonormal
    basis, possibly with no columns, of the directions that are null up to rounding.
    """

    def __init__(
        self, hessian: np.ndarray, regularization: np.ndarray, rounding: np.ndarray | float = 0.0
    ) -> None:
        diagonal = get_diagonal(hessian) + regularization
        self._hessian, self._scale = hessian, np.where(diagonal > 0, diagonal, np.inf) ** -0.5
        self._rounding = rounding
        self._cache: dict[bytes, LinearMap] = {}
        self.null_basis: np.ndarray | None = None

    def _make_inverse(self, free_mask: np.ndarray | None) -> LinearMap:
        scale = self._scale if free_mask is None else self._scale * free_mask
        if self._hessian.ndim == 1:
            return lambda gradient: scale * (scale * gradient)
        order, scaled = len(scale), self._hessian * scale[:, None] * scale
        # `free_mask` implies an L1 penalty, which varies along null directions, so keep them.
        scaled.flat[:: order + 1] = 1 if free_mask is None else 1 + _MIN_PIVOT**2 * 10
        factor, failed = dpotrf(scaled.T)
        min_pivot = 0.0 if failed else factor.diagonal().min()

        def solve_cholesky(gradient: np.ndarray) -> np.ndarray:
            return scale * dpotrs(factor, scale * gradient)[0]

        if min_pivot > _MAX_ROUNDING_PIVOT:
            return solve_cholesky
        rounding = self._rounding * scale * (free_mask is None)
        # A pivot exceeds the smallest singular value by a factor of up to sqrt(order).
        if min_pivot > max(_MIN_PIVOT, bound_rounding(float(rounding.max()), order) * order**0.5):
            return solve_cholesky
        values, vectors = compute_descending_eigh(scaled)
        errors = estimate_rounding(vectors, rounding, values[0] ** 0.5, values)
        bounds = _NULL_EIGENVALUE_RATIO * values[0], SMALL_EIGENVALUE_RATIO * values[0]
        range_mask = values > np.clip(errors**2, *bounds)
        inverse_factor = scale[:, None] * vectors[:, range_mask] / np.sqrt(values[range_mask])
        null_vectors = vectors[:, ~range_mask]
        null_vectors *= scale[:, None] * (abs(null_vectors) > _MIN_NULL_VECTOR_ENTRY)
        self.null_basis = np.linalg.qr(null_vectors)[0] * (scale > 0)[:, None]
        inverse_factor -= self.null_basis @ (self.null_basis.T @ inverse_factor)
        return lambda gradient: inverse_factor @ (gradient @ inverse_factor)

    def __call__(self, gradient: np.ndarray, free_mask: np.ndarray | None = None, /) -> np.ndarray:
        key = b"" if free_mask is None else free_mask.tobytes()
        if key not in self._cache:
            self._cache = {key: self._make_inverse(free_mask)}
        return self._cache[key](gradient)


class DualPreconditioner(HessianPreconditioner):
    """The inverse of ``factor.T @ factor + diag(regularization)``, by the Woodbury identity."""

    def __init__(self, factor: np.ndarray, regularization: np.ndarray) -> None:
        super().__init__(np.einsum("ij,ij->j", factor, factor), regularization)
        minimum = _DUAL_REGULARIZATION * len(regularization)  # bounds the identity's cancellation
        self._scale *= (regularization * self._scale**2 + minimum) ** -0.5
        self._columns = np.multiply(factor.T, self._scale[:, None], order="C")

    def _make_inverse(self, free_mask: np.ndarray | None) -> LinearMap:
        indices = slice(None) if free_mask is None else np.flatnonzero(free_mask)
        columns, scale = self._columns[indices], self._scale[indices]
        gram = columns.T @ columns
        gram.flat[:: len(gram) + 1] += 1
        factor = dpotrf(gram.T)[0]

        def solve_woodbury(gradient: np.ndarray) -> np.ndarray:
            scaled, step = scale * gradient[indices], np.zeros_like(gradient)
            step[indices] = scale * (scaled - columns @ dpotrs(factor, scaled @ columns)[0])
            return step

        return solve_woodbury
