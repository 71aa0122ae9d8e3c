"""The Newton equations at one point: factored, with an L1 penalty, or Hessian-free."""

from abc import ABC, abstractmethod
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.linalg import helmert, lapack

from fastml._data import require_memory
from fastml._kernels.optimize import newton as kernels
from fastml._linalg.conjugate_gradient import solve_conjugate_gradient
from fastml._linalg.equations import NormalEquations
from fastml._linalg.rounding import find_varying_columns
from fastml._linalg.solve import FactoredSystem
from fastml._linalg.spectrum import EPS
from fastml._matrix.column_store import make_column_store
from fastml.moments import Moments
from fastml.objectives import Penalty
from fastml.solvers.lasso.column_descent import descend_columns
from fastml.solvers.lasso.quadratic import QuadraticPath

from .objective import RowObjective

_EMPTY = np.empty(0)
_MAX_SMALL_ORDER = 128
_MAX_HALVINGS, _MAX_ORTHANT_SOLVES = 10, 8
_MAX_DIAGONAL_AGE = 25
_MAX_DIAGONAL_OVER_RIDGE, _MAX_DIAGONAL_RESIDUAL = 1e6, 0.4
_MAX_CYCLES = 30  # of coordinate descent, in one Newton step
_MAX_PRODUCTS = 1000  # of conjugate gradient, in one Newton step


class Penalties(NamedTuple):
    """``sum(l2 * coef**2 / 2 + l1 * abs(coef))``, with (d,) arrays."""

    l2: np.ndarray
    l1: np.ndarray | None = None

    def select_columns(self, indices: np.ndarray) -> "Penalties":
        return Penalties(self.l2[indices], None if self.l1 is None else self.l1[indices])

    def scale_strength(self, factor: float) -> "Penalties":
        return Penalties(self.l2 * factor, None if self.l1 is None else self.l1 * factor)

    def find_best_shift(self, coef: np.ndarray) -> np.ndarray:
        """Return the (d,) c that minimizes the penalty of ``coef - c``, for a (k, d) `coef`.

        It is the median of the k kinks and of the minima of the k + 1 quadratic pieces.
        """
        assert self.l1 is not None
        slopes = np.linspace(-1, 1, len(coef) + 1)[:, None] * self.l1
        minima = coef.mean(axis=0) + np.where(abs(slopes) > 0, slopes / self.l2, 0)
        return np.median(np.vstack([coef, minima]), axis=0)

    def compute_l1_change(self, parameters: np.ndarray, step: np.ndarray) -> float:
        if self.l1 is None:
            return 0.0
        return float(((abs(parameters + step) - abs(parameters))[:, :-1] @ self.l1).sum())


@cache
def get_class_basis(class_count: int) -> np.ndarray:
    """Return orthonormal rows that span the class scores whose sum is zero."""
    return helmert(class_count)


class ReducedHessian:
    """The Hessian of the loss in the coefficients, once the intercepts are optimized out.

    It is the `FactorableProblem` of `objective` at its last point. The predictors are combined by
    the rows of `class_basis`, which removes the multinomial loss's invariance to a common shift.

    Attributes
    ----------
    means : (m, m * d) array
        A step in the coefficients changes the optimal intercepts by ``-means @ step``.
    """

    column_scales: np.ndarray | None = None

    def __init__(
        self,
        objective: RowObjective,
        eps: np.ndarray,
        class_basis: np.ndarray | None = None,
        tolerance: float = 1e-5,
    ) -> None:
        self._objective, self.class_basis, self.tolerance = objective, class_basis, tolerance
        self.eps, self.row_count, origin = eps, objective.row_count, objective.origin
        if len(objective.contrasts) == 1:
            (term,) = objective.compute_hessian_terms()
            self.gram, self.weight = term.scatter, term.weight
            self.means = ((term.origin - origin) + term.offset)[None]
            self.intercept_inverse = np.array([[self.weight and 1 / self.weight]])
        else:
            self.gram = self._combine_terms()
            self.eps, origin = (np.concatenate([v] * len(self.means)) for v in (eps, origin))
        if not objective.fit_intercept:
            self.intercept_inverse[:] = 0
        self.equations = NormalEquations(
            self.gram, _EMPTY, _EMPTY, origin, _EMPTY, _EMPTY, _EMPTY, self.weight or 1.0, EPS
        )

    def _combine_terms(self) -> np.ndarray:
        objective, d = self._objective, self._objective.X.column_count
        contrasts = objective.contrasts
        if self.class_basis is not None:
            contrasts = contrasts @ self.class_basis.T
        term_count, m = contrasts.shape
        require_memory(32 * (m * d) ** 2, f"a {m * d} x {m * d} Hessian", "use fewer columns")
        terms: list[Moments] = objective.compute_hessian_terms()
        weights = np.array([term.weight for term in terms])
        means = np.array([(term.origin - objective.origin) + term.offset for term in terms])
        # The scatter between the terms' means is the residual of a regression on the intercepts.
        intercept_rows = contrasts * np.sqrt(weights)[:, None]
        coef_rows = (intercept_rows[:, :, None] * means[:, None, :]).reshape(term_count, -1)
        values, vectors = lapack.dsyevd(intercept_rows.T @ intercept_rows)[:2]
        inverses = np.where(values > 64 * EPS * values[-1], 1 / values, 0)
        self.intercept_inverse = (vectors * inverses) @ vectors.T
        self.means = self.intercept_inverse @ (intercept_rows.T @ coef_rows)
        coef_rows -= intercept_rows @ self.means
        products = (contrasts[:, :, None] * contrasts[:, None, :]).reshape(term_count, -1)
        within = products.T @ np.array([term.scatter.ravel() for term in terms])
        gram = within.reshape(m, m, d, d).transpose(0, 2, 1, 3).reshape(m * d, m * d)
        gram += coef_rows.T @ coef_rows
        self.weight = sum(values.tolist()) / m
        return gram

    def promote_precision(self) -> bool:
        return False

    def compute_projected_gram(self, basis: np.ndarray) -> np.ndarray:
        return self._objective.compute_projected_hessian(self.expand_basis(basis))

    def expand_basis(self, basis: np.ndarray, intercepts: np.ndarray | float = 0.0) -> np.ndarray:
        """Apply `expand_step` to each column of `basis`, which gives the last axis."""
        coef = basis.reshape(len(self.means), self._objective.X.column_count, basis.shape[1])
        full = np.concatenate([coef, (intercepts - self.means @ basis)[:, None]], axis=1)
        return full if self.class_basis is None else np.tensordot(self.class_basis.T, full, 1)

    def reduce_gradient(self, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the flat gradient in the coefficients, and the step of the intercepts alone."""
        if self.class_basis is not None:
            gradient = self.class_basis @ gradient
        totals = gradient[:, -1]
        return gradient[:, :-1].ravel() - totals.dot(self.means), -self.intercept_inverse.dot(
            totals
        )

    def expand_step(self, coef_step: np.ndarray, intercept_step: np.ndarray) -> np.ndarray:
        """Return the step in the shape of the parameters; see `reduce_gradient`."""
        step = np.empty((len(self.means), len(coef_step) // len(self.means) + 1))
        step[:, :-1] = coef_step.reshape(len(step), -1)
        step[:, -1] = intercept_step - self.means.dot(coef_step)
        return step if self.class_basis is None else self.class_basis.T @ step


class NewtonSystem(ABC):
    """A quadratic model of the objective. `weight` is the curvature in an intercept."""

    weight: float
    has_full_rank = False  # whether it is known to move in every direction

    @abstractmethod
    def compute_step(self, parameters: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """Return the step that minimizes the model with this `gradient` of the smooth terms."""


class FactoredNewtonSystem(NewtonSystem):
    """The Hessian plus ``diag(l2)``, factored. With dependent columns, steps have minimum norm.

    Given the rounding `errors` of the columns' values, a small, clearly regular matrix gets only a
    Cholesky factor and no `system`, whose rank rules take longer than the pass over X.
    """

    def __init__(
        self,
        objective: RowObjective,
        l2: np.ndarray,
        eps: np.ndarray,
        tolerance: float = 1e-5,
        *,
        errors: np.ndarray | None = None,
    ) -> None:
        class_count = objective.contrasts.shape[1]
        class_basis = get_class_basis(class_count) if class_count > 1 else None
        self.hessian = ReducedHessian(objective, eps, class_basis, tolerance)
        self.weight, self._cholesky = self.hessian.weight, None
        penalty = l2 if class_basis is None else np.concatenate([l2] * (class_count - 1))
        if errors is not None and len(penalty) <= _MAX_SMALL_ORDER:
            upper = np.empty((len(penalty),) * 2)
            if kernels.factor_hessian(self.hessian.gram, penalty, errors, self.weight, upper):
                self._cholesky = upper
        if self._cholesky is None:
            self.system = FactoredSystem(self.hessian, penalty)
        self.has_full_rank = self._cholesky is not None or self.system.factor.rank == len(penalty)

    def compute_step(self, parameters: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        hessian = self.hessian
        if self._cholesky is None:
            coef_gradient, intercept_step = hessian.reduce_gradient(gradient)
            whitened = self.system.whiten(coef_gradient[:, None])
            solution = self.system.unscale_coef(self.system.factor.unwhiten(whitened))[:, 0]
            return hessian.expand_step(-solution, intercept_step)
        basis = hessian.class_basis
        gradient = np.ascontiguousarray(gradient if basis is None else basis @ gradient)
        step = np.empty(gradient.shape)
        kernels.solve_hessian(
            self._cholesky, hessian.means, hessian.intercept_inverse, gradient, step
        )
        return step if basis is None else basis.T @ step

    def compute_loadings(self) -> np.ndarray:
        """Return L of shape (k, d + 1, rank), such that ``L @ L.T`` is the inverse Hessian."""
        factor, hessian = self.system.factor, self.hessian
        whitener = self.system.unscale_coef(factor.unwhiten(np.eye(factor.rank)))
        values, vectors = np.linalg.eigh(hessian.intercept_inverse)
        intercepts = (vectors * np.sqrt(abs(values)))[:, values > 0]
        zeros = np.zeros((len(whitener), intercepts.shape[1]))
        parts = hessian.expand_basis(zeros, intercepts), hessian.expand_basis(whitener)
        return np.concatenate(parts, axis=2)


class ScaledSystem(NewtonSystem):
    """The `system` of a sample of rows, as an estimate for `scale` times as many."""

    def __init__(self, system: NewtonSystem, scale: float) -> None:
        self._system, self._scale, self.weight = system, scale, system.weight * scale

    def compute_step(self, parameters: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        return self._system.compute_step(parameters, gradient / self._scale)


class ProximalNewtonSystem(NewtonSystem):
    """The quadratic model plus the L1 penalty, which the lasso's solver minimizes exactly."""

    def __init__(self, objective: RowObjective, penalties: Penalties) -> None:
        assert penalties.l1 is not None
        self._hessian = ReducedHessian(objective, objective.X.eps)
        self.weight, k = self._hessian.weight, len(self._hessian.means)
        gram = self._hessian.gram + np.diag(np.tile(penalties.l2, k))
        self.has_full_rank = bool(self._hessian.gram.diagonal().all())
        penalty = Penalty(0.0, 1.0, feature_weights=np.tile(penalties.l1, k))
        self._solver = QuadraticPath(gram, np.zeros(len(gram)), penalty)

    def compute_step(self, parameters: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        coef_gradient, intercept_step = self._hessian.reduce_gradient(gradient)
        coef = parameters[:, :-1].flatten()
        solution = self._solver.minimize_model(coef_gradient, coef)
        return self._hessian.expand_step(solution - coef, intercept_step)


class ColumnDescentSystem(NewtonSystem):
    """The quadratic model of one predictor plus the L1 penalty, by coordinate descent on X.

    A solve reduces the largest optimality violation by the factor `forcing`. If that takes too
    long, it clears `is_converged`.
    """

    is_converged = True

    def __init__(self, objective: RowObjective, penalties: Penalties, forcing: float) -> None:
        self._penalties, self._forcing, self._center = penalties, forcing, objective.fit_intercept
        store = make_column_store(objective.X, objective.get_curvatures(), self._center)
        self._block = store.gather_columns(np.arange(store.shape[1]), None, np.empty(0, np.intp))
        self.weight, self._row_count = store.total_weight, store.shape[0]
        self._means = (store.origin - objective.origin) + store.offset

    def compute_step(self, parameters: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        (l2, l1), coef, total = self._penalties, parameters[0, :-1], gradient.item(-1)
        assert l1 is not None
        descent = total * self._means - gradient[0, :-1]
        violations = np.where(coef == 0, abs(descent) - l1, abs(descent - np.copysign(l1, coef)))
        norms = np.sqrt(self._block.squared_norms + l2)
        largest = (violations / np.where(norms > 0, norms, np.inf)).max(initial=0.0)
        tolerances = self._forcing * largest * norms + 64 * EPS * l1 + 1e-300
        arguments = np.zeros(self._row_count), (l1, l2, False), tolerances, _MAX_CYCLES
        solution, _, self.is_converged = descend_columns(
            self._block, coef, *arguments, descent + l2 * coef
        )
        step = solution - coef
        return np.append(step, -self._center * (total / self.weight + self._means @ step))[None]


class DiagonalSystem(NewtonSystem):
    """The diagonal of the Hessian of the centered columns, plus `l2`.

    `diagonal_sums` is a result of ``objective.compute_diagonal_sums()``.
    """

    def __init__(
        self, objective: RowObjective, l2: np.ndarray, diagonal_sums: tuple[np.ndarray, ...]
    ) -> None:
        self._objective, self._l2 = objective, l2
        weights, sums, squares = self._diagonal_sums = diagonal_sums
        self.weight = float(weights.mean())
        weights = np.where(weights > 0, weights, np.inf)
        self._means = sums / weights * objective.fit_intercept
        scatter = np.maximum(squares - sums * self._means, 0)
        varying = find_varying_columns(
            objective.X.eps, objective.origin, np.sqrt(scatter / weights)
        )
        self._diagonal = scatter + l2
        self._inverse_diagonal = np.hstack(
            [np.where(varying, 1 / self._diagonal, 0), objective.fit_intercept / weights]
        ).ravel()

    def _uncenter_step(self, centered: np.ndarray) -> np.ndarray:
        step = centered.reshape(len(self._means), -1).copy()
        step[:, -1] -= np.vecdot(self._means, step[:, :-1])
        return step

    def _center_gradient(self, gradient: np.ndarray) -> np.ndarray:
        gradient[:, :-1] -= self._means * gradient[:, -1:]
        return gradient.ravel()

    def _multiply_hessian(self, centered: np.ndarray) -> np.ndarray:
        step = self._uncenter_step(centered)
        product = self._objective.multiply_hessian(step)
        product[:, :-1] += self._l2 * step[:, :-1]
        return self._center_gradient(product)

    def approximates_hessian(self, gradient: np.ndarray) -> bool:
        """Return True if the step for `gradient` nearly solves the Newton equations, and the
        penalty bounds the factor by which the diagonal can underestimate a decrement."""
        if not (self._diagonal <= _MAX_DIAGONAL_OVER_RIDGE * self._l2).all():
            return False
        rhs = self._center_gradient(gradient.copy())
        step = rhs * self._inverse_diagonal
        product, decrement = self._multiply_hessian(step), rhs @ step
        # With k classes, the diagonal is too small by a factor of about k / (k - 1).
        residual = product * np.clip(decrement / (step @ product), 0.5, 1.0) - rhs
        return bool(residual**2 @ self._inverse_diagonal < _MAX_DIAGONAL_RESIDUAL**2 * decrement)

    def _solve_equations(self, rhs: np.ndarray, inverse_diagonal: np.ndarray) -> np.ndarray:
        return rhs * inverse_diagonal

    def compute_step(self, parameters: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        descent = self._center_gradient(-gradient)
        step = self._uncenter_step(self._solve_equations(descent, self._inverse_diagonal))
        return step - step.mean(axis=0) if len(step) > 1 else step


class HessianFreeSystem(DiagonalSystem):
    """Conjugate gradient on centered and scaled columns, to the relative residual `forcing`.

    With an L1 penalty it solves within one orthant, and stops coefficients at its boundary.
    """

    product_count = 0  # of the last solve

    def __init__(
        self,
        objective: RowObjective,
        penalties: Penalties,
        forcing: float,
        previous: NewtonSystem | None,
    ) -> None:
        self._penalties, self._forcing = penalties, forcing
        # The diagonal costs several products, so it is only renewed after many of them.
        self._diagonal_age = 0
        if isinstance(previous, HessianFreeSystem):
            self._diagonal_age = previous._diagonal_age + previous.product_count
        if isinstance(previous, HessianFreeSystem) and self._diagonal_age < _MAX_DIAGONAL_AGE:
            diagonal_sums = previous._diagonal_sums
        else:
            diagonal_sums, self._diagonal_age = objective.compute_diagonal_sums(), 0
        super().__init__(objective, penalties.l2, diagonal_sums)

    def _solve_equations(self, rhs: np.ndarray, inverse_diagonal: np.ndarray) -> np.ndarray:
        solution, _, self.product_count = solve_conjugate_gradient(
            self._multiply_hessian,
            rhs,
            max_iterations=_MAX_PRODUCTS,
            relative_tolerance=self._forcing,
            inverse_diagonal=inverse_diagonal,
        )
        return solution

    def compute_step(self, parameters: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        if self._penalties.l1 is None:
            return super().compute_step(parameters, gradient)
        descent = self._center_gradient(-gradient)
        l1 = np.tile(np.append(self._penalties.l1, 0), len(parameters))
        step = self._uncenter_step(self._solve_in_orthant(parameters.ravel(), descent, l1))
        if len(step) > 1:  # conjugate gradient is slow along a shift that is common to classes
            coef = (parameters + step)[:, :-1]
            step[:, :-1] = (coef - self._penalties.find_best_shift(coef)) - parameters[:, :-1]
        return step

    def _solve_in_orthant(self, x: np.ndarray, descent: np.ndarray, l1: np.ndarray) -> np.ndarray:
        """Return a centered step from `x` that decreases the quadratic model plus the penalty."""
        signs = np.where(x != 0, np.sign(x), np.sign(descent) * (abs(descent) > l1)) * (l1 > 0)
        is_free, descent = (signs != 0) | (l1 == 0), descent - l1 * signs
        diagonal_step = descent * is_free * self._inverse_diagonal
        direction, residual = np.zeros(len(x)), descent
        # Coefficients that leave the orthant are fixed at 0, and the others adapt to that.
        for _ in range(_MAX_ORTHANT_SOLVES):
            direction += self._solve_equations(residual * is_free, self._inverse_diagonal * is_free)
            if not (is_outside := (x + direction) * signs < 0).any():
                break
            is_free &= ~is_outside
            direction[is_outside] = -x[is_outside]
            residual = descent - self._multiply_hessian(direction)
        step = np.zeros(len(x))
        # The scaled gradient decreases the model even where a projected Newton step does not.
        for candidate in direction, diagonal_step:
            for step_size in 0.5 ** np.arange(_MAX_HALVINGS if candidate is direction else 50):
                step = np.where((x + step_size * candidate) * signs < 0, -x, step_size * candidate)
                if step.dot(self._multiply_hessian(step)) < 1.9 * step.dot(descent):
                    return step
        return step
