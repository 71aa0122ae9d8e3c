"""Find the rotation that makes whitened signals independent, from the means of the contrast.

The fixed-point step is a Newton step if the signals are an exact mixture of independent sources. On
other data it can stall or cycle; the optimizer then switches to Picard-O, which is L-BFGS over
rotations, preconditioned by the same Hessian approximation.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg.blas import dnrm2

from fastml._linalg import interruptible
from fastml._linalg.eigen import complete_basis
from fastml._linalg.spectrum import SMALL_EIGENVALUE_RATIO
from fastml.optimize.lbfgs import LBFGSHistory

# Maps (unmixing, use_float32) to `compute_contrast_sums` divided by the row count.
type ContrastMeansFunction = Callable[[np.ndarray, bool], np.ndarray]

_STALL_ITERATIONS = 10  # the fixed-point iteration has stalled if this many do not halve the change
MIN_FLOAT32_CHANGE = 1e-8  # float32 cannot resolve smaller changes
_MIN_RELATIVE_CURVATURE = 1e-3  # as a fraction of the mean of |E[g'(y)]|
_MAX_STEP_ANGLE = 0.5  # radians; the contrast has the period pi / 2
_HISTORY_SIZE, _MAX_LINE_SEARCH_STEPS, _MAX_SIGN_CHANGES = 10, 8, 2


class RotationResult(NamedTuple):
    """Orthonormal unmixing rows; `change` is 1 - cos of the largest angle in the last step."""

    unmixing: np.ndarray
    n_iter: int
    change: float


def find_parallel_rotation(
    compute_means: ContrastMeansFunction,
    initial_unmixing: np.ndarray,
    max_iter: int,
    tol: float,
    *,
    use_float32: bool,
) -> RotationResult:
    """Find all sources at once. With `use_float32`, only the final iterations use float64."""
    optimizer = _RotationOptimizer(compute_means, initial_unmixing[:0], max_iter, tol, use_float32)
    return optimizer.run_fixed_point(optimizer.orthonormalize(initial_unmixing))


def find_deflation_rotation(
    compute_means: ContrastMeansFunction, initial_unmixing: np.ndarray, max_iter: int, tol: float
) -> RotationResult:
    """Find the sources one at a time, each uncorrelated with the previous ones."""
    unmixing, n_iter, change = (
        initial_unmixing / np.linalg.norm(initial_unmixing, axis=1, keepdims=True),
        0,
        0.0,
    )
    for j in range(len(initial_unmixing)):
        result = _RotationOptimizer(
            compute_means, unmixing[:j], max_iter, tol, False
        ).run_fixed_point(unmixing[j : j + 1])
        unmixing[j] = result.unmixing[0]
        n_iter, change = max(n_iter, result.n_iter), max(change, result.change)
    return RotationResult(unmixing, n_iter, change)


class _Iterate(NamedTuple):
    """Unmixing rows W, the fixed-point target ``E[g(y) z'] - diag(E[g'(y)]) W``, and E[g'(y)]."""

    unmixing: np.ndarray
    target: np.ndarray
    mean_derivatives: np.ndarray

    @property
    def non_gaussianity(self) -> np.ndarray:
        """``E[y g(y) - g'(y)]``: 0 for a Gaussian source; the sign depends on the kurtosis."""
        return np.vecdot(self.target, self.unmixing)

    def compute_gradient(self, signs: np.ndarray) -> np.ndarray:
        """Return the signed contrast's gradient: on the sphere for one row, else per pair angle."""
        if len(signs) == 1:
            return signs * (self.target - self.non_gaussianity * self.unmixing)
        products = signs[:, None] * self.target @ self.unmixing.T
        return products - products.T

    def compute_curvature(self) -> np.ndarray:
        """Return the diagonal of the Hessian, assuming independent sources."""
        diagonal = np.maximum(
            abs(self.non_gaussianity),
            _MIN_RELATIVE_CURVATURE * (abs(self.mean_derivatives).mean() or 1.0),
        )
        return diagonal if len(diagonal) == 1 else diagonal + diagonal[:, None]


class _RotationOptimizer:
    """Optimizes either all unmixing rows, or one row orthogonal to `fixed_rows`."""

    def __init__(
        self,
        compute_means: ContrastMeansFunction,
        fixed_rows: np.ndarray,
        max_iter: int,
        tol: float,
        use_float32: bool,
    ) -> None:
        self._compute_means, self._fixed_rows, self._use_float32 = (
            compute_means,
            fixed_rows,
            use_float32,
        )
        self._max_iter, self._tol = max_iter, tol

    def run_fixed_point(self, unmixing: np.ndarray) -> RotationResult:
        """Iterate from `unmixing` until convergence; switch to Picard-O if the iteration stalls."""
        history: list[float] = []
        previous_changes = np.zeros(len(unmixing))
        while len(history) < self._max_iter:
            updated = self.orthonormalize(self._evaluate_iterate(unmixing).target)
            differences = (
                updated - np.copysign(1.0, np.vecdot(updated, unmixing))[:, None] * unmixing
            )
            changes = 0.5 * np.vecdot(differences, differences)  # 1 - |cos|, without cancellation
            change = max(changes.tolist())
            if self._promote_precision(change):
                continue
            history.append(change)
            # Small but growing changes indicate a saddle point, not convergence.
            if change < self._tol and (changes <= 2 * previous_changes + 1e-4 * self._tol).all():
                return RotationResult(updated, len(history), change)
            unmixing, previous_changes = updated, changes
            if min(history[-_STALL_ITERATIONS:]) >= 0.5 * min(
                history[:-_STALL_ITERATIONS], default=np.inf
            ):
                return self._run_picard(unmixing, len(history))
        return RotationResult(unmixing, len(history), change)

    def orthonormalize(self, vectors: np.ndarray) -> np.ndarray:
        """Return the orthonormal rows nearest to `vectors`."""
        if len(vectors) == 1:
            vectors = self._project_out_fixed(vectors)
            if norm := dnrm2(vectors[0]):
                return vectors / norm
            return complete_basis(self._fixed_rows, len(self._fixed_rows) + 1)[-1:]
        vectors = vectors / (dnrm2(vectors.ravel()) or 1.0)
        eigenvalues, eigenvectors = interruptible.eigh(vectors @ vectors.T)
        if eigenvalues[0] <= SMALL_EIGENVALUE_RATIO**2 * eigenvalues[-1]:
            left, _, right = interruptible.svd(vectors)
            return left @ right
        vectors = eigenvectors / np.sqrt(eigenvalues) @ (eigenvectors.T @ vectors)
        if eigenvalues[0] < SMALL_EIGENVALUE_RATIO * eigenvalues[-1]:
            # A Newton-Schulz step recovers the digits lost in the Gram matrix.
            return 1.5 * vectors - 0.5 * (vectors @ vectors.T) @ vectors
        return vectors

    def _run_picard(self, unmixing: np.ndarray, n_iter: int) -> RotationResult:
        """Run Picard-O until the first-order fixed-point change is below `tol`."""
        iterate = self._evaluate_iterate(unmixing)
        signs, sign_changes = np.copysign(1.0, iterate.non_gaussianity), np.zeros(len(unmixing))

        def precondition(vector: np.ndarray, _free: np.ndarray | None, /) -> np.ndarray:
            return (vector.reshape(gradient.shape) / curvature).ravel()

        lbfgs = None
        while True:
            # Limit sign changes: those of a nearly Gaussian source would prevent convergence.
            needs_flip = (signs * iterate.non_gaussianity < 0) & (sign_changes < _MAX_SIGN_CHANGES)
            signs[needs_flip] *= -1
            sign_changes += needs_flip
            gradient, curvature = iterate.compute_gradient(signs), iterate.compute_curvature()
            change = 0.5 * float(((gradient / curvature) ** 2).sum(axis=1).max())
            if self._promote_precision(change):
                iterate = self._evaluate_iterate(iterate.unmixing)
                continue
            if change < self._tol or n_iter == self._max_iter:
                return RotationResult(iterate.unmixing, n_iter, change)
            if lbfgs is None or needs_flip.any():
                lbfgs = LBFGSHistory(gradient.size, precondition, _HISTORY_SIZE)
            step = lbfgs.solve(gradient.ravel(), None).reshape(gradient.shape)
            iterate, step, new_gradient = self._search_line(iterate.unmixing, signs, gradient, step)
            lbfgs.add(step.ravel(), (gradient - new_gradient).ravel(), None)
            n_iter += 1

    def _search_line(
        self, unmixing: np.ndarray, signs: np.ndarray, gradient: np.ndarray, step: np.ndarray
    ) -> tuple[_Iterate, np.ndarray, np.ndarray]:
        """Backtrack until the contrast increases; return the iterate, the step and the gradient.

        The increase is estimated from the directional derivatives at both ends: a callable g has no
        known antiderivative, and contrast values cancel near the maximum.
        """
        step_scale = _MAX_STEP_ANGLE / max(
            float(np.linalg.norm(step, axis=1).max()), _MAX_STEP_ANGLE
        )
        for _ in range(_MAX_LINE_SEARCH_STEPS):
            step = step * step_scale
            iterate = self._evaluate_iterate(self._apply_rotation(unmixing, step))
            new_gradient = iterate.compute_gradient(signs)
            initial_slope, final_slope = np.vdot(gradient, step), np.vdot(new_gradient, step)
            if initial_slope <= 0 or final_slope >= -0.8 * initial_slope:
                break
            step_scale = max(initial_slope / (initial_slope - final_slope), 0.1)
        return iterate, step, new_gradient

    def _apply_rotation(self, unmixing: np.ndarray, step: np.ndarray) -> np.ndarray:
        if len(unmixing) == 1:
            return self.orthonormalize(unmixing + step)
        half_skew = 0.25 * (step - step.T)  # the Cayley transform of a skew matrix is a rotation
        return np.linalg.solve(np.eye(len(half_skew)) - half_skew, unmixing + half_skew @ unmixing)

    def _evaluate_iterate(self, unmixing: np.ndarray) -> _Iterate:
        means = self._compute_means(unmixing, self._use_float32)
        target = self._project_out_fixed(means[:, :-1] - means[:, -1:] * unmixing)
        return _Iterate(unmixing, target, means[:, -1])

    def _project_out_fixed(self, vectors: np.ndarray) -> np.ndarray:
        return (
            vectors - vectors.dot(self._fixed_rows.T).dot(self._fixed_rows)
            if len(self._fixed_rows)
            else vectors
        )

    def _promote_precision(self, change: float) -> bool:
        """Switch to float64 if `change` is at the limit of float32; return True on the switch."""
        should_promote = self._use_float32 and change < max(self._tol, MIN_FLOAT32_CHANGE)
        self._use_float32 &= not should_promote
        return should_promote
