"""The exact minimum of a quadratic plus an elastic-net penalty."""

import numpy as np

from fastml._kernels.lasso import active_set
from fastml._linalg.spectrum import EPS
from fastml.objectives import Penalty

# With a smaller relative pivot, a Gram matrix leaves under 8 significant digits in a coefficient.
MIN_ACCURATE_PIVOT = 1e-8
_NO_ROOT = np.empty((0, 0))


class QuadraticPath:
    """Minimizes ``b @ gram @ b / 2 - linear @ b + multiple * penalty(b)`` for many multiples.

    Each solve starts from the previous one, and reuses its factorization. After `solve_multiples`:

    Attributes
    ----------
    coefs, correlations : (m, d) array
        The minimizers b, and ``linear - gram @ b``.
    iteration_counts : (m,) array
    min_pivots : (m,) array
        Estimates of the reciprocal condition number of the scaled `gram` of each support.
    """

    def __init__(
        self,
        gram: np.ndarray,
        linear: np.ndarray,
        penalty: Penalty,
        initial_coef: np.ndarray | None = None,
    ) -> None:
        d = len(linear)
        if gram.shape != (d, d):
            raise ValueError(f"gram has the shape {gram.shape}, but {(d, d)} is expected.")
        is_ready = gram.flags.carray and gram.dtype == np.float64
        self._gram = gram if is_ready else np.array(gram, np.float64, order="C")
        self._penalty, self._root = penalty, _NO_ROOT
        self._vectors = vectors = np.zeros((active_set.VECTOR_COUNT, d))
        vectors[active_set.LINEAR], vectors[active_set.ROUNDING] = linear, 8 * EPS
        weights = penalty.feature_weights
        vectors[active_set.WEIGHT] = 1.0 if weights is None else weights
        if initial_coef is not None:
            self.set_coef(initial_coef)
        self._factor = np.empty((d, d)), _NO_ROOT, np.empty(d, np.int64), np.zeros(d, np.int64)
        self._state = np.zeros(active_set.STATE_SIZE)

    def set_coef(self, coef: np.ndarray) -> None:
        """Set the warm start of the next solve."""
        self._vectors[active_set.COEF] = coef.clip(0) if self._penalty.positive else coef

    def minimize_model(self, gradient: np.ndarray, coef: np.ndarray) -> np.ndarray:
        """Return the b that minimizes ``gradient @ s + s @ gram @ s / 2 + penalty(b)``.

        The step is ``s = b - coef``, and `coef` is the warm start. This replaces `linear`, which
        keeps the factor valid. `gram` may be singular.
        """
        self._vectors[active_set.LINEAR] = self._gram @ coef - gradient
        self.set_coef(coef)
        self.solve_multiples(np.ones(1))
        return self.coefs[0]

    def reuse_factor(self, previous: "QuadraticPath", retained: np.ndarray) -> None:
        """Take the factor of `previous`, whose coordinates `retained` are the first ones here."""
        size = int(previous._state[active_set.SIZE])
        upper, _, support, is_factored = previous._factor
        if size and is_factored[retained].sum() == size:
            self._state[:] = previous._state
            self._factor[0][:size, :size] = upper[:size, :size]
            self._factor[2][:size] = retained.searchsorted(support[:size])
            self._factor[3][: len(retained)] = is_factored[retained]

    def solve_multiples(self, multiples: np.ndarray) -> None:
        path = np.zeros((len(multiples), active_set.PATH_COLUMN_COUNT))
        path[:, active_set.L1] = multiples * self._penalty.l1
        path[:, active_set.L2] = multiples * (2 * self._penalty.l2)
        out, state = np.empty((2, len(path), len(self._gram))), self._state
        arguments = self._gram, self._root, self._vectors, self._factor, state
        state[active_set.PATH_INDEX] = 0
        while state[active_set.PATH_INDEX] < len(path):
            active_set.advance_path(*arguments, bool(self._penalty.positive), path, out)
        self.coefs, self.correlations = out[0], out[1]
        self.iteration_counts = path[:, active_set.ITERATION_COUNT]
        self.min_pivots = path[:, active_set.MIN_PIVOT]

    def refine_solutions(
        self, multiples: np.ndarray, root: np.ndarray, rounding: np.ndarray
    ) -> None:
        """Solve the ill-conditioned `multiples` again, without squaring the condition number.

        The rows of `root` are columns whose Gram matrix is `gram`, followed by the target.
        `rounding` is the relative error of each column, below which it counts as dependent.
        """
        penalty, d = self._penalty, len(self._gram)
        weights, linear = self._vectors[active_set.WEIGHT], self._vectors[active_set.LINEAR]
        for k in np.flatnonzero(self.min_pivots < MIN_ACCURATE_PIVOT):
            ridge = 2 * multiples[k] * penalty.l2 * weights
            l1_penalty = Penalty(
                0.0, penalty.l1, feature_weights=weights, positive=penalty.positive
            )
            solver = QuadraticPath(self._gram + np.diag(ridge), linear, l1_penalty, self.coefs[k])
            ridge_columns = np.eye(d + 1, d * bool(penalty.l2)) * np.append(ridge**0.5, 0)[:, None]
            solver._root = np.ascontiguousarray(np.hstack([root, ridge_columns]))
            solver._factor = solver._factor[0], np.empty_like(solver._root), *solver._factor[2:]
            solver._vectors[active_set.ROUNDING] = np.maximum(rounding, 8 * EPS)
            solver.solve_multiples(multiples[k : k + 1])
            self.coefs[k] = solver.coefs[0]
            self.correlations[k] = solver.correlations[0] + ridge * solver.coefs[0]
            self.iteration_counts[k] += solver.iteration_counts[0]
