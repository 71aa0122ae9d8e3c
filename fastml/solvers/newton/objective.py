"""The sums over the rows of a `LinearProblem` that Newton's method needs, from any source."""

import copy
import math
import operator
from collections.abc import Callable
from functools import partial
from itertools import combinations
from typing import Any, Self

import numpy as np
from scipy.linalg import lapack

from fastml._data.inputs import require_weight
from fastml._data.sources import Batch
from fastml._linalg.spectrum import EPS
from fastml._matrix import DenseMatrix, DesignMatrix
from fastml._matrix.derivatives import LossDerivatives, LossSums, make_loss_derivatives
from fastml._matrix.passes.moments import choose_origins
from fastml._matrix.weights import count_positive_weights, sum_by_class, sum_weights
from fastml.moments import Moments
from fastml.objectives import Loss, MultinomialLoss
from fastml.solvers.interface import LinearProblem

type Rows = tuple[DesignMatrix, np.ndarray, np.ndarray | None, np.ndarray | None]
type ColumnSelector = Callable[[DesignMatrix], DesignMatrix]

_MAX_COPY_SIZE = 2**22  # values in a subset of columns, unless it is at most a quarter of X
_MAX_UNDERFLOW_GRADIENT = 1e-140  # per unit of weight


class _Sums(tuple):
    """A tuple that adds elementwise."""

    def __add__(self, other: tuple) -> "_Sums":
        return _Sums(map(operator.add, self, other))


class RowObjective:
    """The loss of a problem as a function of (k, d + 1) parameters; see `LossDerivatives`.

    The last parameter of each predictor is its value at `origin`, a point within the data.

    Attributes
    ----------
    X : DesignMatrix
        The rows, or only the column layout if they come from a source.
    row_count : int
        The number of rows with positive weight.
    contrasts : (term_count, k) array
        The Hessian is the sum over terms of ``kron(outer(contrast, contrast), gram_matrix)``.
    """

    def __init__(self, problem: LinearProblem) -> None:
        self.X, self.loss, self.fit_intercept = problem.X, problem.loss, problem.fit_intercept
        self.has_offset, self._source = problem.offset is not None, problem.source
        self._selectors: tuple[ColumnSelector, ...] = ()
        self.contrasts = np.ones((1, 1))
        if isinstance(self.loss, MultinomialLoss):
            pairs = combinations(np.eye(self.loss.class_count), 2)
            self.contrasts = np.array([first - second for first, second in pairs])
        self._rows: Rows = problem.X, problem.y.read_vector(), problem.weights, problem.offset
        summary = self._reduce_rows(partial(_summarize_rows, self.loss, self.fit_intercept))
        self.row_count, self.total_weight, self.target_sums, self._offset_sum, origins = summary
        require_weight(self.total_weight)
        self.origin = origins[len(origins) // 2]
        self._reset()

    @property
    def order(self) -> int:
        """The number of identifiable coefficients, if the columns are independent."""
        return max(self.contrasts.shape[1] - 1, 1) * self.X.column_count

    @property
    def has_finite_intercept(self) -> bool:
        """False if a class has no weight, or all counts are 0."""
        return not self.fit_intercept or bool(
            np.count_nonzero(self.target_sums) == len(self.target_sums)
        )

    def _reset(self) -> None:
        self._parameters = np.empty((0, 0))
        self._terms: list[Moments] | None = None
        self._derivatives: LossDerivatives | None = None
        if self._source is None:
            model = self.loss, self.origin, self.fit_intercept
            self._derivatives = make_loss_derivatives(*self._rows, *model)

    def _reduce_rows(self, function: Callable[[Rows], Any]) -> Any:
        if self._source is None:
            return function(self._rows)
        reducer = partial(_reduce_batch, function, self._selectors)
        return self._source.reduce_batches(reducer).summary

    def _reduce_derivatives(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Sum ``function(derivatives, *arguments)`` at the last evaluated parameters."""
        if self._derivatives:
            return function(self._derivatives, *arguments)
        model = self.loss, self.origin, self.fit_intercept
        return self._reduce_rows(partial(_apply_at, model, self._parameters, function, arguments))

    # Derived objectives.

    def _select(self, selector: ColumnSelector, origin: np.ndarray) -> Self:
        selected = copy.copy(self)
        selected.X, selected.origin = selector(self.X), origin
        selected._rows = selected.X, *self._rows[1:]
        selected._selectors += (selector,)
        selected._reset()
        return selected

    def select_columns(self, indices: np.ndarray) -> Self:
        """Return the objective of the columns at the increasing `indices`."""
        is_small = len(indices) * self.row_count <= _MAX_COPY_SIZE
        method = (
            "copy_columns" if is_small or 4 * len(indices) <= len(self.origin) else "select_columns"
        )
        return self._select(operator.methodcaller(method, indices), self.origin[indices])

    def drop_columns(self) -> Self:
        """Return the objective of the intercept alone, with one column of zeros."""
        return self._select(_make_zero_column, np.zeros(1))

    def replace_loss(self, loss: Loss) -> Self:
        replaced = copy.copy(self)
        replaced.loss = loss
        replaced._reset()
        return replaced

    def sample_rows(self, step: int) -> Self | None:
        """Return the objective of every `step`-th row, or None if the rows are not in memory."""
        if self._source:
            return None
        sample, (X, *vectors) = copy.copy(self), self._rows
        sample.X = X.select_rows(np.arange(0, X.row_count, step))
        y, weights, offset = (v if v is None else v[::step].copy() for v in vectors)
        assert y is not None
        sample._rows, sample.row_count = (sample.X, y, weights, offset), self.row_count // step + 1
        sample._reset()
        return sample

    def reduce_to_row_space(self) -> tuple[Self, Callable[[np.ndarray], np.ndarray]] | None:
        """Return the objective in an orthonormal basis of the rows, and the map back from its
        parameters. Return None if the rows are not in memory, or their Gram matrix is unusable."""
        if self._source:
            return None
        X = self.X.center_columns(None, center=self.fit_intercept)
        upper, pivots, rank, _ = lapack.dpstrf(X.compute_row_gram())
        if not (rank and np.isfinite(upper := np.triu(upper[:rank])).all()):
            return None
        coordinates = DenseMatrix([upper.T[pivots.argsort()]])

        def restore_parameters(reduced: np.ndarray) -> np.ndarray:
            dual = np.zeros((X.row_count, len(reduced)))
            dual[pivots[:rank] - 1] = lapack.dtrtrs(upper[:, :rank], reduced[:, :-1].T)[0]
            coef = np.ascontiguousarray(X.compute_transpose_product(dual).T)
            return np.column_stack(
                [coef, reduced[:, -1] + coef @ (self.origin - X.origin - X.offset)]
            )

        return self._select(lambda _: coordinates, np.zeros(rank)), restore_parameters

    # Values and derivatives.

    def make_null_parameters(self) -> np.ndarray:
        """Return zero coefficients, and any intercepts that are optimal without an offset."""
        parameters = np.zeros((self.contrasts.shape[1], self.X.column_count + 1))
        if self.fit_intercept:
            parameters[:, -1] = self._estimate_intercept()
        return parameters

    def _estimate_intercept(self) -> np.ndarray:
        means = self.target_sums / self.total_weight
        if isinstance(self.loss, MultinomialLoss):
            intercepts = np.log(np.maximum(means, EPS * EPS)) - self._offset_sum / self.total_weight
            return intercepts - intercepts.mean()
        intercept = self.loss.link.compute_predictor(means)
        if not math.isfinite(intercept.item()):  # the mean is at the boundary of the link's domain
            intercept = self.loss.link.compute_predictor(np.clip(means, EPS, 1 - EPS))
        return intercept - self._offset_sum / self.total_weight

    def estimate_costs(self) -> tuple[float, float]:
        """Return the nanoseconds of `evaluate_loss` and of `compute_hessian_terms`."""
        (term_count, k), X = self.contrasts.shape, self.X
        if self._source:  # whose batches are taken to be dense
            d = X.column_count
            return self.row_count * d * (4 + 0.1 * k), self.row_count * d * d * 0.024 * term_count
        gradient_ns = X.estimate_cost("product") * (1.5 + 0.3 * k) + 6 * k * X.row_count
        return gradient_ns, term_count * (X.estimate_cost("moments") + 5e4 * (k > 1))

    def evaluate_loss(self, parameters: np.ndarray, expects_hessian: bool = False) -> LossSums:
        """Return the sums at `parameters`, where later calls take the Hessian."""
        self._parameters, self._terms = parameters, None
        if self._derivatives:
            return self._derivatives.evaluate_loss(parameters, expects_hessian)
        model = self.loss, self.origin, self.fit_intercept
        sums = self._reduce_rows(partial(_evaluate_rows, model, parameters, expects_hessian))
        self._terms = list(sums[3:])
        return LossSums(*sums[:3])

    def get_curvatures(self) -> np.ndarray | None:
        """Return the second derivative of each row's loss, if the rows are in host memory."""
        derivatives = self._derivatives
        return derivatives.curvatures if derivatives and derivatives.stores_curvatures else None

    def compute_hessian_terms(self) -> list[Moments]:
        return self._terms or list(self._reduce_derivatives(_compute_terms))

    def multiply_hessian(self, direction: np.ndarray) -> np.ndarray:
        return self._reduce_derivatives(_multiply_hessian, direction)

    def compute_projected_hessian(self, basis: np.ndarray) -> np.ndarray:
        """Return ``B.T @ hessian @ B`` from the rows, for a `basis` of shape (k, d + 1, m)."""
        return self._reduce_derivatives(_project_hessian, np.tensordot(self.contrasts, basis, 1))

    def compute_diagonal_sums(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each predictor's curvature-weighted sums of 1, ``X - origin`` and its square."""
        return self._reduce_derivatives(_compute_diagonal_sums)

    def require_no_underflow(self, parameters: np.ndarray) -> None:
        """Raise ValueError if a column is absent from the unpenalized optimum `parameters` because
        its squares underflow. Its gradient is then tiny, whereas a constant column's is 0."""
        is_absent = ~parameters[:, :-1].any(axis=0)
        if is_absent.any():
            gradient = abs(self.evaluate_loss(parameters).gradient[:, :-1][:, is_absent])
            if ((gradient > 0) & (gradient < _MAX_UNDERFLOW_GRADIENT * self.total_weight)).any():
                self._reduce_rows(partial(_require_no_underflow, self.fit_intercept))

    def require_finite(self) -> None:
        self._reduce_rows(_require_finite)


def _make_zero_column(X: DesignMatrix) -> DesignMatrix:
    return X.wrap_values(X.xp.zeros((X.row_count, 1), dtype=X.xp.float64, device=X.device))


def _reduce_batch(
    function: Callable[[Rows], Any],
    selectors: tuple[ColumnSelector, ...],
    batch: Batch,
) -> Any:
    X, targets = batch.X, batch.read_targets()
    for selector in selectors:
        X = selector(X)
    with np.errstate(all="ignore"):  # the state is local to each worker thread
        return function((X, targets.read_vector(), batch.read_weights(), batch.offset))


def _summarize_rows(loss: Loss, center: bool, rows: Rows) -> _Sums:
    X, y, weights, offset = rows
    row_count = count_positive_weights(weights, X.row_count)

    def sum_rows(values: np.ndarray) -> float:
        return float(X.xp.sum(values if weights is None else values * weights))

    if isinstance(loss, MultinomialLoss):
        target_sums = sum_by_class(y, weights, loss.class_count)
    else:
        target_sums = np.array([sum_rows(y)])
    total_weight, origins = sum_weights(weights, X.row_count), []
    if row_count:
        origins = [choose_origins(X, weights, None, 1)[0] if center else np.zeros(X.column_count)]
    if offset is not None and offset.ndim == 2:
        offset_sum = np.array([sum_rows(offset[:, k]) for k in range(offset.shape[1])])
    else:
        offset_sum = np.array([0.0 if offset is None else sum_rows(offset)])
    return _Sums((row_count, total_weight, target_sums, offset_sum, origins))


def _evaluate_rows(model: tuple, parameters: np.ndarray, with_hessian: bool, rows: Rows) -> _Sums:
    derivatives = make_loss_derivatives(*rows, *model)
    sums = derivatives.evaluate_loss(parameters, with_hessian)
    if with_hessian and not np.isfinite(sums.loss):
        derivatives.curvatures[:] = 0  # the point will be rejected
    return _Sums((*sums, *(_compute_terms(derivatives) if with_hessian else ())))


def _apply_at(
    model: tuple, parameters: np.ndarray, function: Callable[..., Any], arguments: tuple, rows: Rows
) -> Any:
    derivatives = make_loss_derivatives(*rows, *model)
    derivatives.evaluate_loss(parameters, function is _compute_terms)
    return function(derivatives, *arguments)


def _compute_terms(derivatives: LossDerivatives) -> _Sums:
    return _Sums(
        Moments(
            t.counts.item(), t.positive_count, t.origins[0], t.offsets[0], t.within, t.precision
        )
        for t in derivatives.compute_hessian_terms()
    )


def _multiply_hessian(derivatives: LossDerivatives, direction: np.ndarray) -> np.ndarray:
    return derivatives.multiply_hessian(direction)


def _project_hessian(derivatives: LossDerivatives, bases: np.ndarray) -> np.ndarray:
    """Sum the Gram matrices of ``[X - origin, 1] @ basis``, with one basis for each term."""
    total = np.zeros((bases.shape[2],) * 2)
    for weights, basis in zip(derivatives.iterate_term_weights(), bases, strict=True):
        projected = derivatives.X.make_lazy_product(basis[:-1], derivatives.origin)
        moments = projected.compute_moments(weights, allow_underflow=True)
        mean = (moments.origins[0] + basis[-1]) + moments.offsets[0]
        total += moments.within + moments.counts * np.outer(mean, mean)
    return total


def _compute_diagonal_sums(derivatives: LossDerivatives) -> _Sums:
    moments = [
        derivatives.X.compute_column_moments(weights, derivatives.origin)
        for weights in derivatives.get_diagonal_weights()
    ]
    fields = [(m.counts, m.sums[0], m.sums_of_squares[0]) for m in moments]
    return _Sums(map(np.array, zip(*fields, strict=True)))


def _require_finite(rows: Rows) -> int:
    rows[0].require_finite()
    return 0


def _require_no_underflow(center: bool, rows: Rows) -> int:
    rows[0].compute_moments(rows[2], center=center)
    return 0
