"""The columns of ``R = sqrt(W) (X - mean)``, for solvers that work on a few of them at a time."""

import operator
from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from fastml import _threading
from fastml._kernels.lasso import gather as kernels
from fastml._kernels.linear import matvec
from fastml._kernels.sparse.entries import FRACTIONAL
from fastml._linalg import interruptible
from fastml._linalg.rounding import find_varying_columns
from fastml._matrix.weights import sum_weights

from .base import DesignMatrix
from .memory import require_memory
from .parts import CSRArrays, make_readonly
from .sparse import SparseMatrix, convert_to_sparse, make_csr_arrays

_MIN_SQUARED_NORM = 1e-280


class ColumnBlock(ABC):
    """A copy of some columns of R. One that is constant up to rounding has a squared norm of 0.

    Attributes
    ----------
    entries : CSC arrays
        Column j of R is its entries minus ``means[j]`` times the unit vector along ``sqrt(W)``.
        Dense columns have no indices.
    squared_norms, means : (k,) array
    """

    entries: CSRArrays
    squared_norms: np.ndarray
    means: np.ndarray

    @abstractmethod
    def compute_product(self, coef: np.ndarray) -> np.ndarray:
        """Return the combination of the columns with the (k,) or (t, k) `coef`."""

    @abstractmethod
    def compute_gram(self, start: int) -> np.ndarray:
        """Return the rows of the Gram matrix from `start`."""

    @abstractmethod
    def compute_row_gram(self, weights: np.ndarray) -> np.ndarray:
        """Return the (n, n) sum of the outer products of the columns, with (k,) `weights`."""

    @abstractmethod
    def compute_transpose_product(self, vector: np.ndarray) -> np.ndarray:
        """Return the product of each column with a centered (n,) `vector`."""

    @abstractmethod
    def _copy_rows(self, rows: slice) -> np.ndarray:
        """Return some rows as a dense array."""

    def compute_root(self, y: np.ndarray) -> np.ndarray:
        """Return the transposed R of the QR decomposition of the columns followed by `y`."""
        root = np.empty((0, len(self.means) + 1))
        block_row_count = max(2 * root.shape[1], 2**20 // root.shape[1])
        for start in range(0, len(y), block_row_count):
            rows = slice(start, start + block_row_count)
            values = np.column_stack([self._copy_rows(rows), y[rows]])
            root = np.linalg.qr(np.concatenate([root, values]), mode="r")
        return root.T


class ColumnStore(ABC):
    """The matrix R, whose rows of zero weight are zero. The mean of X is ``origin + offset``."""

    origin: np.ndarray
    offset: np.ndarray  # known for at least the columns that have been gathered, and otherwise zero

    def __init__(self, X: DesignMatrix, weights: np.ndarray | None, center: bool) -> None:
        self.shape, self.eps, self._center = X.shape, X.eps, center
        self._root_weights = np.ones(X.row_count) if weights is None else np.sqrt(weights)
        self.total_weight = float(sum_weights(weights, X.row_count))
        self.mean_direction = self._root_weights / self.total_weight**0.5

    @abstractmethod
    def compute_correlations(self, residual: np.ndarray) -> np.ndarray:
        """Return ``R.T @ residual`` for a centered (n,) `residual`. Validates the values of X."""

    @abstractmethod
    def compute_block_correlations(self, vectors: np.ndarray) -> np.ndarray:
        """Return ``vectors @ R`` for centered (k, n) `vectors`, in one pass over a validated X."""

    @abstractmethod
    def gather_columns(
        self, indices: np.ndarray, previous: ColumnBlock | None, retained: np.ndarray
    ) -> ColumnBlock:
        """Return the columns `indices`, which start with the columns `retained` of `previous`."""


def make_column_store(X: DesignMatrix, weights: np.ndarray | None, center: bool) -> ColumnStore:
    """Return a store that reads a dense X in place, or holds a CSC copy of any other."""
    return (_DenseStore if X.is_cheap_to_densify else _SparseStore)(X, weights, center)


class DenseBlock(ColumnBlock):
    """The columns as the rows of `values`, which are centered and weighted."""

    def __init__(self, values: np.ndarray, squared_norms: np.ndarray) -> None:
        self._values, self.squared_norms = values, squared_norms
        self.means = np.zeros(len(values))

    @cached_property
    def entries(self) -> CSRArrays:  # type: ignore[override]
        indptr = np.arange(len(self._values) + 1) * self._values.shape[1]
        return make_csr_arrays(indptr, np.empty(0, np.int32), self._values.ravel())

    def compute_product(self, coef: np.ndarray) -> np.ndarray:
        return coef @ self._values

    def compute_gram(self, start: int) -> np.ndarray:
        if not start:
            return interruptible.compute_gram(self._values.T)
        return self._values[start:] @ self._values.T

    def compute_row_gram(self, weights: np.ndarray) -> np.ndarray:
        scaled = self._values[weights > 0]
        scaled *= np.sqrt(weights[weights > 0])[:, None]
        return interruptible.compute_gram(scaled)

    def compute_transpose_product(self, vector: np.ndarray) -> np.ndarray:
        return self._values @ vector

    def _copy_rows(self, rows: slice) -> np.ndarray:
        return self._values[:, rows].T


class _DenseStore(ColumnStore):
    def __init__(self, X: DesignMatrix, weights: np.ndarray | None, center: bool) -> None:
        super().__init__(X, weights, center)
        self._X = X
        self._weights = np.array([center * self.mean_direction**2, self._root_weights])
        self.offset, row = np.zeros(X.column_count), int(self._root_weights.argmax())
        self.origin = X.copy_rows(slice(row, row + 1))[0] if center else np.zeros(X.column_count)

    def compute_correlations(self, residual: np.ndarray) -> np.ndarray:
        X, (n, d) = self._X, self.shape
        if self._center:
            residual = residual - self.mean_direction * (self.mean_direction @ residual)
        vector, correlations = residual * self._root_weights, np.empty(d)
        block_row_count = 64 if X.is_row_major else 2**14

        def multiply_columns(first: int, last: int) -> None:
            def multiply_rows(blocks: np.ndarray, start: int, stop: int) -> np.ndarray:
                shift, out = self.origin[first:last], np.zeros(last - first)
                kernels.add_transpose_product(
                    blocks, start, stop, block_row_count, shift, vector, out
                )
                return out

            columns = X if last - first == d else X.slice_columns(first, last)
            correlations[first:last] = columns.map_blocks(
                multiply_rows,
                0.2 * d * (columns is X),
                operator.iadd,
                reader=matvec.matvec_reader,
                setup_ns=2 * d,
            )

        is_column_major = not X.is_row_major and len(X.parts) == 1
        task_size = _threading.compute_task_size(d, 0.2 * n) if is_column_major else d
        with np.errstate(all="ignore"):
            _threading.run_tasks(multiply_columns, d, task_size)
        if not np.isfinite(correlations).all():
            X.require_finite()
            raise X.make_magnitude_error(is_overflow=True)
        return correlations

    def compute_block_correlations(self, vectors: np.ndarray) -> np.ndarray:
        if self._center:
            vectors = vectors - np.outer(vectors @ self.mean_direction, self.mean_direction)
        shifted = self._X.subtract_shift(self.origin)
        return shifted.compute_transpose_product((vectors * self._root_weights).T).T

    def gather_columns(
        self, indices: np.ndarray, previous: ColumnBlock | None, retained: np.ndarray
    ) -> ColumnBlock:
        n, start = self._X.row_count, len(retained)
        require_memory(16 * n * len(indices), f"{len(indices):,} columns of X", "increase alpha")
        values, squared_norms = np.empty((len(indices), n)), np.empty(len(indices))
        if isinstance(previous, DenseBlock):
            previous._values.take(retained, axis=0, out=values[:start], mode="clip")
            squared_norms[:start] = previous.squared_norms[retained]
        if start < len(indices):
            squared_norms[start:] = self._read_columns(indices[start:], values[start:])
        return DenseBlock(values, squared_norms)

    def _read_columns(self, indices: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Write the columns with increasing `indices` to `out`, and return their squared norms."""
        origin, statistics = self.origin[indices], np.empty((2, len(indices)))
        self._X.map_blocks(
            lambda *rows: kernels.gather_columns(*rows, indices.astype(np.int64), out),
            4.0 * len(indices),
            reader=kernels.column_reader,
        )
        kernels.center_columns(out, origin, self._weights, statistics)
        self.offset[indices], squared_norms = statistics[0], statistics[1]
        is_overflow = not np.isfinite(squared_norms).all()
        if is_overflow or out[squared_norms < _MIN_SQUARED_NORM].any():
            raise self._X.make_magnitude_error(is_overflow=is_overflow)
        std = np.sqrt(squared_norms / self.total_weight)
        is_varying = find_varying_columns(self.eps[indices], origin, std)
        out[~is_varying] = 0.0
        return squared_norms * is_varying


class _SparseBlock(ColumnBlock):
    def __init__(
        self,
        columns: SparseMatrix,
        squared_norms: np.ndarray,
        means: np.ndarray,
        mean_direction: np.ndarray,
    ) -> None:
        self._columns, self._mean_direction = columns, mean_direction
        self.entries, self.squared_norms, self.means = columns.entries, squared_norms, means

    def compute_product(self, coef: np.ndarray) -> np.ndarray:
        product = coef @ self._columns.to_csr_array()
        return product - np.multiply.outer(coef @ self.means, self._mean_direction)

    def compute_gram(self, start: int) -> np.ndarray:
        columns, is_varying = self._columns, self.squared_norms > 0
        gram = columns.slice_rows(start, columns.row_count).compute_inner_products(columns)
        gram -= np.outer(self.means[start:], self.means)
        gram[~is_varying[start:]] = gram[:, ~is_varying] = 0.0
        return gram

    def compute_row_gram(self, weights: np.ndarray) -> np.ndarray:
        columns, direction = self._columns.to_csr_array(), self._mean_direction
        gram = (columns.T @ (columns * weights[:, None])).toarray()
        correction = (weights * self.means) @ columns - (weights @ self.means**2) / 2 * direction
        return gram - np.outer(direction, correction) - np.outer(correction, direction)

    def compute_transpose_product(self, vector: np.ndarray) -> np.ndarray:
        return self._columns.compute_product(vector[:, None])[:, 0] * (self.squared_norms > 0)

    def _copy_rows(self, rows: slice) -> np.ndarray:
        values = self._columns.to_csr_array()[:, rows].toarray().T
        return (values - np.outer(self._mean_direction[rows], self.means)) * (
            self.squared_norms > 0
        )


class _SparseStore(ColumnStore):
    def __init__(self, X: DesignMatrix, weights: np.ndarray | None, center: bool) -> None:
        super().__init__(X, weights, center)
        # Stores of the same `SparseMatrix` under other weights share its cached transpose.
        rows = X.sum_duplicates() if isinstance(X, SparseMatrix) else convert_to_sparse(X)
        centered = rows.center_columns(weights, center=center)
        self.origin, self.offset = centered.origin, centered.offset
        self._squared_norms = centered.column_norms**2
        assert isinstance(centered.shifted, SparseMatrix)
        self._columns = columns = centered.shifted._transposed
        if weights is not None:
            indptr, indices, data = columns.entries
            scaled = self._root_weights.take(indices, mode="clip")
            entries = indptr, indices, make_readonly(np.multiply(data, scaled, out=scaled))
            self._columns = columns.with_entries(entries, X.row_count, FRACTIONAL)
        self._means = self.offset * self.total_weight**0.5

    def compute_correlations(self, residual: np.ndarray) -> np.ndarray:
        return self.compute_block_correlations(residual[None])[0]

    def compute_block_correlations(self, vectors: np.ndarray) -> np.ndarray:
        correlations = self._columns.compute_product(vectors.T).T
        return correlations - np.outer(vectors @ self.mean_direction, self._means)

    def gather_columns(
        self, indices: np.ndarray, previous: ColumnBlock | None, retained: np.ndarray
    ) -> ColumnBlock:
        is_complete = np.array_equal(indices, np.arange(self.shape[1]))
        columns = self._columns if is_complete else self._columns.select_rows(indices)
        squared_norms = self._squared_norms[indices]
        return _SparseBlock(columns, squared_norms, self._means[indices], self.mean_direction)
