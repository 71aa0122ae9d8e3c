"""`SparseMatrix`: CSR arrays, whose passes read only the stored entries."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from fastml import _threading
from fastml._errors import check_column_count
from fastml._kernels.sparse import entries as kernels
from fastml._kernels.sparse.entries import FRACTIONAL, NONCANONICAL, NOT_ONE, TINY
from fastml._kernels.sparse.transpose import count_columns, has_duplicates, scatter_entries

from .base import DesignMatrix, Operation
from .centered import CenteredMatrix, CenteredSparseMatrix
from .parts import FLOAT64, ComputedColumns, CSRArrays, Selection, make_readonly
from .passes import sparse as passes
from .passes import sparse_columns
from .statistics import ClassMoments, ColumnMoments

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MIN_HASHED_COLUMNS = 4096
_ROW_COST_IN_ENTRIES = 4  # starting a row costs as much as reading this many entries
_SAMPLE_FRACTIONS = np.sort(np.arange(64) * 0.6180339887498949 % 1)  # aperiodic row positions
_SHIFT_TOLERANCE = 2.0**-6  # a value this close to its shift loses six bits to a later subtraction


def make_csr_arrays(indptr: np.ndarray, indices: np.ndarray, data: np.ndarray) -> CSRArrays:
    """Return the arrays in the dtypes that the kernels expect."""
    return (
        make_readonly(indptr, np.int64),
        make_readonly(indices, np.int32).view(np.uint32),
        make_readonly(data),
    )


class SparseMatrix(DesignMatrix):
    """Validated, finite CSR `entries`. `flags` is the result of the kernel `inspect_entries`."""

    def __init__(
        self, entries: CSRArrays, column_count: int, dtype: np.dtype, flags: int, name: str = "X"
    ) -> None:
        self.entries, self._dtype, self.flags = entries, dtype, flags
        self.row_count, self.column_count, self.ndim = len(entries[0]) - 1, column_count, 2
        self.arguments = [(name, range(column_count))]
        self._stored_count = int(entries[0][-1] - entries[0][0])
        self.entries_per_row = self._stored_count / max(self.row_count, 1)
        self.row_ns = 0.3 * column_count + self.entries_per_row  # of densifying a row

    @property
    def parts(self) -> tuple["SparseMatrix"]:
        return (self,)

    @property
    def dtype(self) -> np.dtype:
        return self._dtype

    @property
    def stored_count(self) -> int:
        return self._stored_count

    @property
    def is_indicator(self) -> bool:
        return not self.canonicalize_indices().flags & (NOT_ONE | FRACTIONAL)

    def estimate_cost(self, operation: Operation) -> float:
        n, d = self.shape
        if operation == "product":
            return self.stored_count + _ROW_COST_IN_ENTRIES * n
        if operation == "moments":
            return n * passes.estimate_moments_row_ns(self, d)
        return n * n * (1 + 0.05 * self.entries_per_row)

    def __getitem__(self, selection: Selection) -> np.ndarray:
        if isinstance(selection, slice):
            indices = np.arange(*selection.indices(self.row_count), dtype=np.int64)
        else:
            indices = np.asarray(selection, np.int64) % self.row_count
        out = np.zeros((len(indices), self.column_count))
        kernels.densify_rows(self.entries, indices, out)
        return out

    def with_entries(self, entries: CSRArrays, column_count: int, flags: int) -> "SparseMatrix":
        """Return a matrix of `entries` with this dtype and argument name."""
        return SparseMatrix(entries, column_count, self._dtype, flags, self.arguments[0][0])

    def _from_scipy(self, matrix: "csr_array", flags: int) -> "SparseMatrix":
        entries = make_csr_arrays(matrix.indptr, matrix.indices, matrix.data)
        return self.with_entries(entries, matrix.shape[1], flags)

    def to_csr_array(self) -> "csr_array":
        """Return a float64 `csr_array` that shares the memory of the entries."""
        from scipy.sparse import csr_array

        indptr, indices, data = self.entries
        span = slice(indptr[0], indptr[-1])
        indptr = (indptr - indptr[0]).astype(np.int32 if self.stored_count < 2**31 else np.int64)
        return csr_array((data[span], indices[span].view(np.int32), indptr), self.shape)

    def copy_matrix(self) -> "csr_array":
        return self.to_csr_array().copy()

    @cached_property
    def _canonical(self) -> "SparseMatrix":
        source = self
        if self.column_count < self.stored_count:  # two counting sorts beat a sort of each row
            source = self.transpose().transpose()
            if source.to_csr_array().has_canonical_format:
                source.flags &= ~NONCANONICAL
                return source
        matrix = source.copy_matrix()
        matrix.sum_duplicates()
        had_duplicates = matrix.nnz < self.stored_count
        return self._from_scipy(matrix, self.flags & ~NONCANONICAL | FRACTIONAL * had_duplicates)

    def canonicalize_indices(self) -> "SparseMatrix":
        """Return X with sorted indices and no duplicates. Passes linear in X need neither."""
        return self._canonical if self.flags & NONCANONICAL else self

    @cached_property
    def _has_duplicates(self) -> bool:
        return bool(self.flags & NONCANONICAL) and self.map_entries(
            lambda entries, _: has_duplicates(entries, np.zeros(self.column_count, np.int64)),
            3 + self.entries_per_row,
            max,
            setup_ns=5 * self.column_count,
        )

    def sum_duplicates(self) -> "SparseMatrix":
        """Return X without duplicates. Unsorted indices, as of vectorized text, need no copy."""
        return self._canonical if self._has_duplicates else self

    def transpose(self) -> "SparseMatrix":
        """Return a copy of ``X.T``."""
        d = self.column_count
        spans = self._partition_rows(8 * self.entries_per_row, setup_ns=30 * d)
        positions = np.zeros((len(spans), d), np.int64)  # of each span's entries of each column
        indices, data = np.empty(self.stored_count, np.int32), np.empty(self.stored_count)
        entries = [self.select_rows(span).entries for span in spans]
        _threading.run_tasks(lambda k, _: count_columns(entries[k], positions[k]), len(spans), 1)
        indptr = np.concatenate([[0], positions.sum(axis=0).cumsum()])
        start = indptr[:-1]
        for counts in positions:
            counts[:], start = start, start + counts
        _threading.run_tasks(
            lambda k, _: scatter_entries(entries[k], spans[k].start, positions[k], indices, data),
            len(spans),
            1,
        )
        return self.with_entries(make_csr_arrays(indptr, indices, data), self.row_count, self.flags)

    _transposed = cached_property(transpose)

    def select_rows(self, selection: Selection) -> "SparseMatrix":
        if not isinstance(selection, slice) or selection.step not in (None, 1):
            return self._from_scipy(self.to_csr_array()[selection], self.flags)
        start, stop, _ = selection.indices(self.row_count)
        indptr, indices, data = self.entries
        entries = indptr[start : max(start, stop) + 1], indices, data
        return self.with_entries(entries, self.column_count, self.flags)

    def slice_rows(self, start: int, stop: int) -> "SparseMatrix":
        return self.select_rows(slice(start, stop))

    def slice_columns(self, start: int, stop: int) -> "SparseMatrix":
        if start == 0 and stop >= self.column_count:
            return self
        return self._from_scipy(self.to_csr_array()[:, start:stop], self.flags)

    def select_columns(self, indices: np.ndarray) -> "SparseMatrix":
        return self._from_scipy(self.to_csr_array()[:, indices], self.flags)

    def find_nonempty_columns(self) -> np.ndarray | None:
        (indptr, indices, _), d = self.entries, self.column_count
        if d < _MIN_HASHED_COLUMNS or self.stored_count > 8 * d:
            return None
        is_nonempty = np.zeros(d, bool)
        is_nonempty[indices[indptr[0] : indptr[-1]]] = True
        return np.flatnonzero(is_nonempty) if 0 < 2 * np.count_nonzero(is_nonempty) <= d else None

    def subtract_shift(self, shift: np.ndarray | None) -> "SparseMatrix":
        if shift is None or not len(shifted := np.flatnonzero(shift)):
            return self
        (n, d), canonical = self.shape, self.canonicalize_indices()
        capacity = canonical.stored_count + n * len(shifted)
        out = np.empty(n + 1, np.int64), np.empty(capacity, np.int32), np.empty(capacity)
        kernels.shift_rows(canonical.entries, np.append(shifted, d), shift[shifted], out)
        return self.with_entries(make_csr_arrays(*out), d, canonical.flags | FRACTIONAL)

    def split_shift(self, shift: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        # Only columns close to their shift in a sample of rows, such as timestamps, need it early.
        sample, rows = self, np.unique((_SAMPLE_FRACTIONS * self.row_count).astype(np.intp))
        if self.flags & NONCANONICAL:
            sample, rows = self.select_rows(rows).canonicalize_indices(), np.arange(len(rows))
        indptr, indices, data = sample.entries
        lengths = indptr[rows + 1] - indptr[rows]
        positions = np.arange(lengths.sum()) + (indptr[rows + 1] - lengths.cumsum()).repeat(lengths)
        origins = shift[indices[positions]]
        is_close = abs(data[positions] - origins) < _SHIFT_TOLERANCE * abs(origins)
        columns, close_counts = np.unique(indices[positions[is_close]], return_counts=True)
        if not len(columns := columns[8 * close_counts >= len(rows)]):
            return None, shift
        early_shift = np.zeros(len(shift))
        early_shift[columns] = shift[columns]
        return early_shift, shift - early_shift

    def center_columns(
        self, weights: np.ndarray | None, *, center: bool = True, drop_zero_weights: bool = False
    ) -> CenteredMatrix:
        return CenteredSparseMatrix(self, weights, center, drop_zero_weights)

    def map_entries[Result](
        self,
        task: Callable[[CSRArrays, slice], Result],
        row_ns: float,
        merge: Callable[[Result, Result], object] = _threading.discard_results,
        *,
        shift: np.ndarray | None = None,
        setup_ns: float = 0.0,
    ) -> Result:
        """Like `map_blocks`, but run ``task(entries, span)`` on row spans of ``X - shift``."""
        source = self if shift is None else self.canonicalize_indices()
        spans = self._partition_rows(row_ns, setup_ns)

        def run_task(index: int, _stop: int) -> Result:
            span = spans[index]
            return task(source.select_rows(span).subtract_shift(shift).entries, span)

        return _threading.run_tasks(run_task, len(spans), 1, merge)

    def _partition_rows(self, row_ns: float, setup_ns: float = 0.0) -> list[slice]:
        """Return spans of rows with equal cost, however unevenly the entries are distributed."""
        n, indptr = self.row_count, self.entries[0]
        task_count = -(-n // _threading.compute_task_size(n, row_ns, setup_ns=setup_ns))
        task_cost = self.estimate_cost("product") / max(task_count, 1)

        def get_cumulative_cost(row: int) -> int:
            return indptr.item(row) - indptr.item(0) + _ROW_COST_IN_ENTRIES * row

        bounds = {
            bisect_left(range(n), k * task_cost, key=get_cumulative_cost)
            for k in range(1, task_count)
        }
        return [slice(*pair) for pair in pairwise([0, *sorted(bounds - {0, n}), n])]

    def _make_multiplier(
        self, matrix: np.ndarray, shift: np.ndarray | None, offset: np.ndarray | float | None
    ) -> tuple[Callable[[Selection, np.ndarray], None], float]:
        """Return a function that writes selected rows of `compute_product`, and its `row_ns`."""
        check_column_count(self.column_count, len(matrix))
        matrix, early_shift = make_readonly(matrix), None
        offsets = np.full(matrix.shape[1], 0.0 if offset is None else offset, np.float64)
        if shift is not None:
            early_shift, late_shift = self.split_shift(shift)
            offsets -= np.einsum("j,jk", late_shift, matrix)
        source = self if early_shift is None else self.canonicalize_indices()

        def multiply_rows(selection: Selection, out: np.ndarray) -> None:
            block = source.select_rows(selection).subtract_shift(early_shift)
            kernels.multiply_rows(block.entries, matrix, offsets, out)

        return multiply_rows, (self.entries_per_row + 3) * (1 + 0.1 * matrix.shape[1])

    def compute_product(
        self,
        matrix: np.ndarray,
        shift: np.ndarray | None = None,
        offset: np.ndarray | float | None = None,
        dtype: DTypeLike = FLOAT64,
    ) -> np.ndarray:
        multiply_rows, row_ns = self._make_multiplier(matrix, shift, offset)
        out, spans = np.empty((self.row_count, matrix.shape[1])), self._partition_rows(row_ns)
        _threading.run_tasks(lambda k, _: multiply_rows(spans[k], out[spans[k]]), len(spans), 1)
        return out.astype(dtype, copy=False)

    def _make_product_part(
        self, matrix: np.ndarray, origins: np.ndarray, codes: np.ndarray | None
    ) -> ComputedColumns:
        if codes is not None:
            return super()._make_product_part(matrix, origins, codes)
        multiply_rows, row_ns = self._make_multiplier(matrix, origins[0], None)

        def compute(selection: Selection) -> np.ndarray:
            rows = range(self.row_count)[selection] if isinstance(selection, slice) else selection
            multiply_rows(selection, out := np.empty((len(rows), matrix.shape[1])))
            return out

        return ComputedColumns(compute, (self.row_count, matrix.shape[1]), row_ns=row_ns)

    def compute_transpose_product(self, matrix: np.ndarray) -> np.ndarray:
        return self._transposed.compute_product(matrix)

    def compute_inner_products(self, other: "SparseMatrix") -> np.ndarray:
        """Return ``X @ other.T`` as a dense array."""
        out, transposed = np.zeros((self.row_count, other.row_count)), other._transposed.entries
        self.map_entries(
            lambda entries, span: kernels.add_sparse_product(entries, transposed, out[span]),
            other.row_count * (1 + 0.05 * self.entries_per_row),
        )
        return out

    def compute_row_gram(self) -> np.ndarray:
        return self.compute_inner_products(self)

    def compute_moments(
        self,
        weights: np.ndarray | None = None,
        codes: np.ndarray | None = None,
        class_count: int = 1,
        *,
        center: bool = True,
        allow_float32: bool = False,
        allow_underflow: bool = False,
    ) -> ClassMoments:
        return passes.compute_moments(
            self, self, weights, codes, class_count, center, allow_float32, allow_underflow
        )

    def compute_column_moments(
        self, weights: np.ndarray | None, origin: np.ndarray
    ) -> ColumnMoments:
        return sparse_columns.compute_column_moments(self, weights, origin[None], None)

    def compute_column_scores(
        self,
        *,
        target: DesignMatrix | None = None,
        codes: np.ndarray | None = None,
        class_count: int = 1,
        center: bool = True,
    ) -> np.ndarray:
        return sparse_columns.compute_column_scores(self, target, codes, class_count, center)

    def compute_max_abs(self) -> np.ndarray:
        matrix, max_abs = self.canonicalize_indices().to_csr_array(), np.zeros(self.column_count)
        np.maximum.at(max_abs, matrix.indices, abs(matrix.data))
        return max_abs

    def require_finite(self) -> None:
        """Do nothing: the entries were validated when they were read."""


def convert_to_sparse(X: DesignMatrix, rows: Selection | None = None) -> SparseMatrix:
    """Return the canonical entries of X, or of some of its `rows`. Validates the values of X."""
    rows = slice(0, X.row_count) if rows is None else rows
    if isinstance(X, SparseMatrix):
        return X.canonicalize_indices().select_rows(rows)
    from scipy.sparse import csr_array

    matrix = csr_array(X.select_rows(rows).copy_matrix())
    entries = make_csr_arrays(matrix.indptr, matrix.indices, X.diagnose_nonfinite(matrix.data))
    return SparseMatrix(entries, X.column_count, X.dtype, FRACTIONAL | NOT_ONE | TINY)
