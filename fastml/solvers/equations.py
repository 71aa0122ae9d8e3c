"""Normal equations that can be refined: from the rows of X, or from a factor of its moments."""

import numpy as np

from fastml._linalg import interruptible
from fastml._linalg.equations import NormalEquations, RefinableProblem
from fastml._linalg.spectrum import EPS
from fastml._matrix import DesignMatrix
from fastml.moments import FactoredMoments, Moments, compute_moments

from .interface import LinearProblem

# Up to this many multiplications a pass takes microseconds, so the solution is refined to EPS.
_MAX_TINY_SIZE = 4096
# Targets per pass, at least. With more, their products with each other would dominate the time.
_TARGET_BATCH_SIZE = 32


def get_tolerance(X: DesignMatrix) -> float:
    """Return the relative error that is accepted in the coefficients, for the dtype of X."""
    return 1e-5 if X.dtype == np.float32 else 1e-12


def make_normal_equations(moments: Moments, d: int) -> NormalEquations:
    """Split the moments of ``[X, y]``, where X has d columns, into normal equations."""
    scatter, origin, offset = moments.scatter, moments.origin, moments.offset
    return NormalEquations(
        xx=scatter[:d, :d],
        xy=scatter[:d, d:],
        yy=scatter.diagonal()[d:],
        x_origin=origin[:d],
        x_offset=offset[:d],
        y_origin=origin[d:],
        y_offset=offset[d:],
        weight=moments.weight,
        precision=moments.precision,
        weight_statistics=moments.weight_statistics,
        column_sums=None if moments.column_sums is None else moments.column_sums[:d],
    )


class MatrixEquations:
    """The `RefinableProblem` of a `LinearProblem` whose X and y are read in place.

    `allow_float32` permits float32 products of a float32 X. Given `equations` save the first pass.
    """

    def __init__(
        self,
        problem: LinearProblem,
        *,
        allow_float32: bool = True,
        equations: NormalEquations | None = None,
    ) -> None:
        self._X, self._y, self._weights = X, y, _ = problem[:3]
        self.fit_intercept, self.eps = problem.fit_intercept, X.eps
        self.column_scales, self.row_count = problem.column_scales, float(X.row_count)
        is_tiny = X.row_count * X.column_count * y.column_count <= _MAX_TINY_SIZE
        self.tolerance = EPS if is_tiny else get_tolerance(X)
        self.moments: Moments | None = None  # of [X, y], if one pass covered all targets
        self.equations = equations or self._compute_equations(allow_float32 and not is_tiny)

    def promote_precision(self) -> bool:
        is_float32 = self.equations.precision > 1e-10
        if is_float32:
            self.equations = self._compute_equations(allow_float32=False)
        return is_float32

    def compute_projected_gram(self, basis: np.ndarray) -> np.ndarray:
        return self._X.compute_projected_scatter(
            self._weights, basis, self.equations.x_origin, center=self.fit_intercept
        )

    def compute_residual_sums(
        self, coef: np.ndarray, centered_intercept: np.ndarray, targets: slice
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        origin = np.concatenate([self.equations.x_origin, self.equations.y_origin[targets]])
        Xy = self._append_targets(targets)
        return Xy.compute_residual_sums(self._weights, origin, coef, centered_intercept)

    def _append_targets(self, targets: slice) -> DesignMatrix:
        y = self._y
        start, stop, _ = targets.indices(y.column_count)
        return self._X.concatenate_columns(
            y if stop - start == y.column_count else y.slice_columns(start, stop)
        )

    def _compute_moments(self, Xy: DesignMatrix, allow_float32: bool) -> Moments:
        return compute_moments(
            Xy, self._weights, center=self.fit_intercept, allow_float32=allow_float32
        )

    def _compute_equations(self, allow_float32: bool) -> NormalEquations:
        d, t = self._X.column_count, self._y.column_count
        batch_size = max(d, _TARGET_BATCH_SIZE)
        if t <= batch_size:
            Xy = self._X.concatenate_columns(self._y)
            self.moments = self._compute_moments(Xy, allow_float32)
            return make_normal_equations(self.moments, d)
        xy, yy, origin, offset = np.empty((d, t)), np.empty(t), np.empty(t), np.empty(t)
        precision = 0.0
        for start in range(0, t, batch_size):
            targets = slice(start, start + batch_size)
            moments = self._compute_moments(self._append_targets(targets), allow_float32)
            batch = make_normal_equations(moments, d)
            xy[:, targets], yy[targets] = batch.xy, batch.yy
            origin[targets], offset[targets] = batch.y_origin, batch.y_offset
            precision = max(precision, batch.precision)
        return batch._replace(xy=xy, yy=yy, y_origin=origin, y_offset=offset, precision=precision)


class MomentEquations(RefinableProblem):
    """The `RefinableProblem` of the moments of ``[X, y]``. Their Gram factor replaces the rows."""

    tolerance = EPS  # a pass over the factor is cheap

    def __init__(self, moments: FactoredMoments, d: int) -> None:
        gram_factor, origin, offset = moments.root(), moments.origins[0], moments.offsets[0]
        self._X, self._y = gram_factor[:, :d], gram_factor[:, d:]
        if moments.n_separate_targets:
            self.equations = NormalEquations(
                interruptible.compute_gram(self._X),
                self._X.T @ self._y,
                np.einsum("ij,ij->j", self._y, self._y),
                *(origin[:d], offset[:d], origin[d:], offset[d:]),
                moments.weights.item(),
                EPS,
            )
        else:
            self.equations = make_normal_equations(moments.moments(gram_factor)[0], d)
        self.fit_intercept, self.eps = moments.centred, moments.eps[:d]
        self.row_count = len(gram_factor)

    def compute_projected_gram(self, basis: np.ndarray) -> np.ndarray:
        return interruptible.compute_gram(self._X @ basis)

    def compute_residual_sums(
        self, coef: np.ndarray, centered_intercept: np.ndarray, targets: slice
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        equations = self.equations
        residuals = self._y[:, targets] - self._X @ coef
        mean = equations.y_offset[targets] - equations.x_offset @ coef - centered_intercept
        residual_sum = equations.weight * mean if self.fit_intercept else np.zeros_like(mean)
        gradient = self._X.T @ residuals + equations.x_offset[:, None] * residual_sum
        return gradient, residual_sum, (residuals**2).sum(axis=0) + residual_sum * mean
