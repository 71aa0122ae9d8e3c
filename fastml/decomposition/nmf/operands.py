"""X and its transpose, prepared for the many products that a factorization takes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import singledispatch
from typing import Self

import numpy as np

from fastml import _threading
from fastml._data import require_memory
from fastml._kernels.optimize.divergences import sum_divergence_terms
from fastml._kernels.optimize.factorization import compute_predictions
from fastml._kernels.sparse.entries import multiply_rows
from fastml._matrix import FLOAT32, FLOAT64, CSRArrays, DesignMatrix, SparseMatrix, make_readonly

_BLOCK_VALUES = 2**18
_MIN_PREDICTION = 1e-16  # relative to the mean of X; prevents division by zero
# A task holds the GIL between its calls, so only long tasks gain from threads.
_SETUP_NS, _MIN_PARALLEL_NS = 100_000, 400_000
_FLOAT32_RANGE = 1e-8, 1e8  # of the mean of X, for which no power of a prediction overflows


class Operand(ABC):
    """A nonnegative matrix X, which is approximated by ``factor @ other.T``.

    Methods take a `span` of rows, the `factor` of those rows, and the whole `other` factor.
    """

    shape: tuple[int, int]
    stored_count: int
    dtype = FLOAT64  # of the products
    mean: float
    sum_of_squares: float
    minimum: float

    @abstractmethod
    def transpose(self) -> Self: ...

    @abstractmethod
    def multiply(self, span: slice, other: np.ndarray) -> np.ndarray:
        """Return ``X[span] @ other`` as float64."""

    def map_spans[Result](
        self, task: Callable[[slice], Result], row_ns: float, merge: Callable[..., object]
    ) -> Result:
        """Run ``task(span)`` over all rows on the thread pool, and merge the results in order."""
        if self.shape[0] * row_ns < _MIN_PARALLEL_NS:
            return task(slice(0, self.shape[0]))
        return self._map_spans(task, row_ns, merge)

    @abstractmethod
    def _map_spans[Result](
        self, task: Callable[[slice], Result], row_ns: float, merge: Callable[..., object]
    ) -> Result: ...

    @abstractmethod
    def find_minimum(self) -> tuple[int, int]:
        """Return the row and column of the smallest value."""

    @abstractmethod
    def _sum_terms(
        self, span: slice, factor: np.ndarray, other: np.ndarray, beta: float, term_count: int
    ) -> tuple[float, np.ndarray]:
        """Return the result of `sum_divergence_terms`, and its output of `term_count` terms."""

    def estimate_row_ns(self, component_count: int, beta: float = 2) -> float:
        """Return the time per row of `multiply`, or for another `beta`, of the other methods."""
        row_size = self.stored_count / self.shape[0] if beta in (1, 2) else self.shape[1]
        entry_ns = 0.05 if row_size == self.shape[1] else 0.2
        if beta == 2:
            return row_size * entry_ns * (component_count + 6)
        return row_size * (2 * entry_ns * (component_count + 6) + 4 * (beta != 1))

    @property
    def min_prediction(self) -> float:
        return _MIN_PREDICTION * (self.mean or 1e-100)

    def compute_gradient_terms(
        self, span: slice, factor: np.ndarray, other: np.ndarray, beta: float
    ) -> np.ndarray:
        """Return the negative and the positive term of the gradient of the divergence, stacked.

        For ``beta=1`` the second is left out: it is the sum of the rows of `other`.
        """
        return self._sum_terms(span, factor, other, beta, 1 if beta == 1 else 2)[1]

    def compute_divergence(
        self, span: slice, factor: np.ndarray, other: np.ndarray, beta: float
    ) -> float:
        """Return the beta-divergence of the predictions from ``X[span]``."""
        return self._sum_terms(span, factor, other, beta, 0)[0]


class DenseOperand(Operand):
    """A float array in any layout."""

    def __init__(self, values: np.ndarray, statistics: tuple[float, float, float]) -> None:
        self.values, self.dtype, self.stored_count = values, values.dtype, values.size
        self.shape, (self.mean, self.sum_of_squares, self.minimum) = values.shape, statistics

    def transpose(self) -> Self:
        return type(self)(self.values.T, (self.mean, self.sum_of_squares, self.minimum))

    def multiply(self, span: slice, other: np.ndarray) -> np.ndarray:
        return (self.values[span] @ other.astype(self.dtype, copy=False)).astype(
            FLOAT64, copy=False
        )

    def _map_spans[Result](
        self, task: Callable[[slice], Result], row_ns: float, merge: Callable[..., object]
    ) -> Result:
        n = self.shape[0]
        task_size = _threading.compute_task_size(
            n, row_ns, multiple=16, setup_ns=_SETUP_NS + 20 * self.shape[1]
        )
        return _threading.run_tasks(lambda *bounds: task(slice(*bounds)), n, task_size, merge)

    def find_minimum(self) -> tuple[int, int]:
        return divmod(int(self.values.argmin()), self.shape[1])

    def _sum_terms(
        self, span: slice, factor: np.ndarray, other: np.ndarray, beta: float, term_count: int
    ) -> tuple[float, np.ndarray]:
        strides = (self.shape[1], 1) if self.values.flags.c_contiguous else (1, self.shape[0])
        flat = make_readonly(self.values.ravel("K")[span.start * strides[0] :], self.dtype)
        out = np.empty((term_count, *factor.shape))
        return sum_divergence_terms(
            flat, strides, factor, other, float(beta), self.min_prediction, out
        ), out


class SparseOperand(Operand):
    """Canonical sparse rows. The Frobenius and Kullback-Leibler losses read only their entries."""

    def __init__(self, X: SparseMatrix) -> None:
        self.X, self.shape, self.stored_count = X, X.shape, X.stored_count
        data, size = self._get_data(slice(0, X.row_count)), X.row_count * X.column_count
        self.mean, self.sum_of_squares, self.minimum = _compute_statistics(data, size)

    def transpose(self) -> Self:
        return type(self)(self.X.transpose())

    def _get_data(self, span: slice) -> np.ndarray:
        indptr, _, data = self.X.entries
        return data[indptr[span.start] : indptr[span.stop]]

    def _get_entries(self, span: slice) -> CSRArrays:
        indptr, indices, data = self.X.entries
        return indptr[span.start : span.stop + 1], indices, data

    def multiply(self, span: slice, other: np.ndarray) -> np.ndarray:
        return _multiply_entries(self._get_entries(span), other)

    def _map_spans[Result](
        self, task: Callable[[slice], Result], row_ns: float, merge: Callable[..., object]
    ) -> Result:
        return self.X.map_entries(lambda _, span: task(span), row_ns, merge, setup_ns=_SETUP_NS)

    def find_minimum(self) -> tuple[int, int]:
        return divmod(int(self.X.copy_matrix().argmin()), self.shape[1])

    def _sum_terms(
        self, span: slice, factor: np.ndarray, other: np.ndarray, beta: float, term_count: int
    ) -> tuple[float, np.ndarray]:
        total, out = 0.0, np.empty((term_count, *factor.shape))
        row_count = max(_BLOCK_VALUES // self.shape[1], 64)
        for first in range(0, len(factor), row_count):
            rows = slice(first, min(first + row_count, len(factor)))
            values = self.X[span.start + first : span.start + rows.stop]
            block = DenseOperand(values, (self.mean, self.sum_of_squares, self.minimum))
            divergence, out[:, rows] = block._sum_terms(
                slice(0, len(values)), factor[rows], other, beta, term_count
            )
            total += divergence
        return total, out

    def _predict(self, span: slice, factor: np.ndarray, other: np.ndarray) -> np.ndarray:
        out = np.empty(len(self._get_data(span)))
        compute_predictions(self._get_entries(span), factor, other, self.min_prediction, out)
        return out

    def compute_gradient_terms(
        self, span: slice, factor: np.ndarray, other: np.ndarray, beta: float
    ) -> np.ndarray:
        if beta != 1:
            return super().compute_gradient_terms(span, factor, other, beta)
        (indptr, indices, _), ratios = self._get_entries(span), self._predict(span, factor, other)
        np.divide(self._get_data(span), ratios, out=ratios)
        local_indptr = make_readonly(indptr - indptr[0], np.int64)
        entries = local_indptr, indices[indptr[0] :], make_readonly(ratios)
        return _multiply_entries(entries, other)[None]

    def compute_divergence(
        self, span: slice, factor: np.ndarray, other: np.ndarray, beta: float
    ) -> float:
        if beta != 1:
            return super().compute_divergence(span, factor, other, beta)
        values, ratios = self._get_data(span), self._predict(span, factor, other)
        np.divide(values, ratios, out=ratios)
        logs = np.log(ratios.clip(1e-300, out=ratios), out=ratios)
        return np.einsum("ij->j", factor) @ np.einsum("ij->j", other) + values @ logs - values.sum()


def _multiply_entries(entries: CSRArrays, other: np.ndarray) -> np.ndarray:
    out = np.empty((len(entries[0]) - 1, other.shape[1]))
    multiply_rows(entries, make_readonly(other), np.zeros(other.shape[1]), out)
    return out


@np.errstate(all="ignore")
def _compute_statistics(values: np.ndarray, size: int) -> tuple[float, float, float]:
    """Return the mean, sum of squares and minimum of `values`, padded with zeros to `size`."""
    flat = values.ravel("K")
    sum_of_squares = np.einsum("i,i", flat, flat, dtype=FLOAT64)
    minimum = flat.min(initial=0.0 if flat.size < size else np.inf)
    return float(flat.sum(dtype=FLOAT64)) / size, float(sum_of_squares), float(minimum)


@singledispatch
def make_operand(X: DesignMatrix, beta: float) -> Operand:
    """Return X, which is copied unless it is one contiguous float array."""
    first = X.parts[0]
    is_float_array = isinstance(first, np.ndarray) and first.dtype in (FLOAT32, FLOAT64)
    if is_float_array and len(X.parts) == 1 and np.asarray(first).flags.forc:
        values = np.require(first, requirements="A")
    else:
        require_memory(8 * X.row_count * X.column_count, "a float copy of X", "pass a sparse X")
        values = X.copy_transposed().T.astype(X.dtype, copy=False)
    statistics = _compute_statistics(values, values.size)
    if beta not in (1, 2) or not _FLOAT32_RANGE[0] < statistics[0] < _FLOAT32_RANGE[1]:
        values = values.astype(FLOAT64, copy=False)
    return DenseOperand(values, statistics)


@make_operand.register
def _make_sparse_operand(X: SparseMatrix, beta: float) -> Operand:
    return SparseOperand(X.canonicalize_indices())
