"""The Newton systems of the interior-point method.

Each solver minimizes ``|factor @ x + b|² / 2 + regularization @ x² / 2 + c @ x`` for given b and c.
`factor` is A with its rows multiplied by `row_scale`, and its last column is the intercept's. A
solver returns x and the residual ``factor @ x + b``, computed so that the gradient is zero up to
rounding even if x is inexact.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import numpy as np
from scipy.linalg.lapack import dpotrs

from fastml._linalg.conjugate_gradient import solve_conjugate_gradient
from fastml._linalg.interruptible import cholesky
from fastml._linalg.quasidefinite import QuasidefinitePattern
from fastml._linalg.spectrum import EPS
from fastml._matrix import DenseMatrix
from fastml._matrix.explicit import Matrix, to_dense

from .preconditioners import HessianPreconditioner, LinearMap

type NewtonSolver = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

_MAX_CG_ITERATIONS, _CG_TOLERANCE = 2000, 1e-10
_MIN_KERNEL_ENTRIES = 2**15  # with fewer, NumPy forms a Gram matrix faster
_MAX_SMALL_ORDER = 128  # up to which the Gram matrix of a sparse matrix is formed
_AUGMENTED_REGULARIZATION = 2e-14  # relative to a column's squared norm; it bounds element growth
# That regularization can exceed the curvature of a weak penalty, which then takes many refinements.
_MAX_REFINEMENTS, _MAX_UNPENALIZED_REFINEMENTS, _REFINEMENT_TOLERANCE = 100, 3, 1e-9
_PROJECTION_COUNT = 4
_PROJECTION_RIDGE = 1e-7  # relative to the smallest squared norm of a column
_DOMINANCE_RATIO = 1e6  # a column whose squared norm is this much larger is eliminated separately
_MAX_ITERATIVE_BORDER_COLUMNS = 8
_MIN_REGULARIZATION = 1e-15  # relative to a column's squared norm; used if there is no penalty


def _make_iterative_inverse(apply_matrix: LinearMap, diagonal: np.ndarray) -> LinearMap:
    inverse_diagonal = 1 / np.where(diagonal == 0, 1, diagonal)

    def solve_system(rhs: np.ndarray) -> np.ndarray:
        return solve_conjugate_gradient(
            apply_matrix,
            rhs,
            max_iterations=_MAX_CG_ITERATIONS,
            relative_tolerance=_CG_TOLERANCE,
            inverse_diagonal=inverse_diagonal,
        ).x

    return solve_system


def _compute_gram(A: Matrix, weights: np.ndarray) -> np.ndarray:
    """Return ``A.T @ diag(weights) @ A``."""
    if isinstance(A, np.ndarray) and A.size >= _MIN_KERNEL_ENTRIES:
        with suppress(ValueError):  # a diverged iterate has nonfinite weights
            return DenseMatrix([A]).compute_gram(weights)
    factor = A * np.sqrt(weights)[:, None]
    return to_dense(factor.T @ factor)


class NewtonSystems:
    """The systems of one matrix `A`.

    A sparse `A` is factored unless that needs a dense matrix of over `max_order` rows.
    """

    def __init__(self, A: Matrix, max_order: int) -> None:
        self._A, self._transposed, self._pattern, self._max_order = A, A.T, None, max_order
        self._is_gram_direct = isinstance(A, np.ndarray) or min(A.shape) <= _MAX_SMALL_ORDER
        if not self._is_gram_direct:
            pattern = QuasidefinitePattern(A)
            if pattern.dense_order <= max_order:
                pattern.analyze_fill()
                self._pattern = pattern

    @cached_property
    def _transposed_squares(self) -> Matrix:
        return (self._A * self._A).T

    def make_solver(self, row_scale: np.ndarray, regularization: np.ndarray) -> NewtonSolver:
        n, d = self._A.shape
        if self._pattern:
            return self._make_augmented_solver(self._pattern, row_scale, regularization)
        is_dual = d > 2 * n if self._is_gram_direct else regularization.any() and n <= 2 * d
        make_solver = self._make_dual_solver if is_dual else self._make_primal_solver
        return make_solver(row_scale, regularization)

    def solve_on_columns(
        self, row_scale: np.ndarray, regularization: np.ndarray, b: np.ndarray, mask: np.ndarray
    ) -> np.ndarray:
        """Return the entries `mask` of the solution for c = 0, if the other entries are 0."""
        if self._pattern:  # whose elimination order takes longer than a factorization
            solve_system = self._make_augmented_solver(
                self._pattern, row_scale, regularization, mask
            )
            return solve_system(b, np.zeros(len(mask)))[0][mask]
        systems = self if mask.all() else NewtonSystems(self._A[:, mask], self._max_order)
        regularization = regularization[mask]
        return systems.make_solver(row_scale, regularization)(b, np.zeros(len(regularization)))[0]

    def remove_null_component(self, x: np.ndarray) -> np.ndarray:
        """Return the coefficients of least norm that predict like `x`, by iterated ridge solves.

        Only the steps of the sparse factor move along the null space of `A`.
        """
        if not self._pattern:
            return x
        ones, result = np.ones(self._A.shape[0]), np.zeros(len(x))
        squared_norms = self._transposed_squares @ ones
        ridge = _PROJECTION_RIDGE * squared_norms[squared_norms > 0].min(initial=len(ones))
        regularization = np.append(np.full(len(x) - 1, ridge), 0)
        solve_system = self._make_augmented_solver(
            self._pattern, ones, regularization, max_refinements=_MAX_UNPENALIZED_REFINEMENTS
        )
        for _ in range(_PROJECTION_COUNT):
            result += solve_system(self._A @ (result - x), np.zeros(len(x)))[0]
        return result

    def _make_primal_solver(
        self, row_scale: np.ndarray, regularization: np.ndarray
    ) -> NewtonSolver:
        A, transposed, weights = self._A, self._transposed, row_scale**2
        solve_hessian: LinearMap
        if self._is_gram_direct:
            solve_hessian = HessianPreconditioner(_compute_gram(A, weights), regularization)
        else:
            solve_hessian = _make_iterative_inverse(
                lambda v: transposed @ (weights * (A @ v)) + regularization * v,
                self._transposed_squares @ weights + regularization,
            )

        def solve_system(b: np.ndarray, c: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            x = -solve_hessian(transposed @ (row_scale * b) + c)
            return x, row_scale * (A @ x) + b

        return solve_system

    def _make_dual_solver(self, row_scale: np.ndarray, regularization: np.ndarray) -> NewtonSolver:
        """Use the Woodbury identity, with a Schur complement for the intercept and dominant
        columns."""
        A, transposed, squares = self._A, self._transposed, self._transposed_squares
        (n, d), squared_norms = A.shape, squares @ row_scale**2
        diagonal = regularization if regularization.any() else _MIN_REGULARIZATION * squared_norms
        inverse_diagonal = 1 / np.where(diagonal > 0, diagonal, np.inf)
        magnitudes, rank = squared_norms * inverse_diagonal, min(n, d // 2)
        typical_magnitude = max(-np.partition(-magnitudes, rank)[rank], 1)
        dominant = np.flatnonzero(magnitudes > _DOMINANCE_RATIO * typical_magnitude)
        max_count = rank if self._is_gram_direct else _MAX_ITERATIVE_BORDER_COLUMNS
        indices = np.union1d(dominant[np.argsort(-magnitudes[dominant])[:max_count]], [d - 1])
        inverse_diagonal[indices] = 0
        border = to_dense(A[:, indices]) * row_scale[:, None]

        def multiply_columns(values: np.ndarray) -> np.ndarray:
            return row_scale * (A @ (inverse_diagonal * values))

        solve_gram: LinearMap
        if self._is_gram_direct:
            gram = _compute_gram(transposed, inverse_diagonal) * row_scale * row_scale[:, None]
            gram.flat[:: n + 1] = 1 + gram.diagonal() * (1 + n * EPS)
            gram_factor = cholesky(gram.T, clean=False)[0]
            solve_gram = lambda rhs: dpotrs(gram_factor, rhs)[0]  # noqa: E731
            solved_border = solve_gram(border)
        else:
            solve_gram = _make_iterative_inverse(
                lambda v: v + multiply_columns(transposed @ (row_scale * v)),
                1 + row_scale**2 * (inverse_diagonal @ squares),
            )
            solved_border = np.transpose([solve_gram(column) for column in border.T])
        solve_schur = HessianPreconditioner(border.T @ solved_border, regularization[indices])

        def solve_system(b: np.ndarray, c: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            residual = solve_gram(b - multiply_columns(c))
            border_x = -solve_schur(c[indices] + residual @ border)
            residual += solved_border @ border_x
            x = -inverse_diagonal * (c + transposed @ (row_scale * residual))
            x[indices] = border_x
            return x, residual

        return solve_system

    def _make_augmented_solver(
        self,
        pattern: QuasidefinitePattern,
        row_scale: np.ndarray,
        regularization: np.ndarray,
        column_mask: np.ndarray | bool = True,
        max_refinements: int = _MAX_REFINEMENTS,
    ) -> NewtonSolver:
        """Solve for the residual and x together, by a sparse factor and iterative refinement."""
        A, (n, d), squared_norms = self._A, self._A.shape, self._transposed_squares @ row_scale**2
        diagonal = regularization + _AUGMENTED_REGULARIZATION * squared_norms
        scale = np.where((diagonal > 0) & column_mask, diagonal, np.inf) ** -0.5
        solve_scaled = pattern.factor_matrix(np.concatenate([row_scale, scale]))
        error_scale = np.append(np.ones(n), np.sqrt(1 + squared_norms * scale**2))
        gradient_scale = scale / error_scale[n:]
        if not regularization.any():  # a singular system may never reach the tolerance
            max_refinements = _MAX_UNPENALIZED_REFINEMENTS

        def compute_correction(errors: np.ndarray) -> np.ndarray:
            correction = -solve_scaled(errors * error_scale)
            correction[n:] *= scale
            return correction

        def multiply_matrix(unknowns: np.ndarray) -> np.ndarray:
            residual, x = unknowns[:n], unknowns[n:]
            gradient = self._transposed @ (row_scale * residual) + regularization * x
            return np.concatenate([row_scale * (A @ x) - residual, gradient_scale * gradient])

        def solve_system(b: np.ndarray, c: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            errors = np.concatenate([b, gradient_scale * c])
            unknowns = compute_correction(errors)
            errors += multiply_matrix(unknowns)
            # Generalized conjugate residuals: the changes of the errors are orthonormal.
            corrections, changes = np.empty((2, max_refinements, n + d))
            for k in range(max_refinements):
                if not abs(errors).max() > _REFINEMENT_TOLERANCE * abs(unknowns[:n]).max():
                    break
                change = multiply_matrix(correction := compute_correction(errors))
                for _ in range(2):  # one pass loses orthogonality
                    overlaps = changes[:k] @ change
                    change -= overlaps @ changes[:k]
                    correction -= overlaps @ corrections[:k]
                if not (norm := np.linalg.norm(change)) > 0:
                    break
                corrections[k], changes[k] = correction / norm, change / norm
                step_size = changes[k] @ errors
                unknowns -= step_size * corrections[k]
                errors -= step_size * changes[k]
            return unknowns[n:], unknowns[:n]

        return solve_system
