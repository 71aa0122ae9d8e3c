"""`CenteredMatrix`: weighted, centered data as a lazy operator."""

import operator
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from fastml import _threading
from fastml._linalg.block_lanczos import multiply_block
from fastml._linalg.rounding import find_varying_columns
from fastml._linalg.subspace import BlockOperator
from fastml._matrix.weights import fill_weights, select_optional, sum_weights
from fastml.objectives import SQUARED_ERROR

from .base import DesignMatrix
from .memory import require_memory
from .parts import FLOAT64, ComputedColumns, Selection, make_readonly
from .passes.gram_product import make_gram_operator
from .passes.sparse_columns import compute_centered_moments

if TYPE_CHECKING:
    from .sparse import SparseMatrix

_MAX_CACHED_VALUES = 3 * 2**20  # up to 24 MB, centering once is faster than centering on each pass
_WIDE_BLOCK_VALUES, _TALL_BLOCK_VALUES = 2**17, 2**20
_MAX_TASK_PRODUCTS = 25 * 10**9  # KeyboardInterrupt is handled only between tasks
_MAX_LATE_MEAN = 16  # in standard deviations; subtracting it after a product loses four bits
_MAX_FUSED_COLUMNS = 8  # for a product with more, BLAS repays centering the blocks


def compute_row_norms(matrix: np.ndarray) -> np.ndarray:
    """Return the Euclidean norm of each row, even if its squares overflow or underflow."""
    norms = np.sqrt(np.einsum("ij,ij->i", matrix, matrix))
    is_regular = (norms > 1e-140) & (norms < 1e140)
    if np.count_nonzero(is_regular) < len(norms):
        is_extreme = ~is_regular
        max_abs = np.abs(matrix[is_extreme]).max(axis=1, keepdims=True, initial=0.0)
        scaled = matrix[is_extreme] / np.where(max_abs > 0, max_abs, 1)
        norms[is_extreme] = max_abs[:, 0] * np.linalg.norm(scaled, axis=1)
    return norms


class CenteredMatrix(DesignMatrix):
    """``R = sqrt(W) (X - class means) diag(scale)``, read in dense blocks of columns.

    R is cached if it is small. The means and norms are computed during the first pass, which
    raises ValueError on NaN in X. Prefer ``X.center_columns(weights)`` if there are no `codes`.

    Parameters
    ----------
    center : bool
        If False, the means are taken as zero. Otherwise a column that is constant up to rounding
        is set to zero.
    drop_zero_weights : bool
        Omit the rows with zero weight from R.
    Attributes
    ----------
    source : DesignMatrix
        X, without any dropped rows.
    origins : ndarray of shape (k, d)
        With `offsets`, the class means. Subtracting it turns a constant column into exact zeros.
    weights, root_weights : ndarray of shape (n,) or None
    max_rank : int
        The number of rows with positive weight, minus one for each mean.
    """

    def __init__(
        self,
        X: DesignMatrix,
        weights: np.ndarray | None,
        codes: np.ndarray | None = None,
        *,
        center: bool = True,
        drop_zero_weights: bool = False,
    ) -> None:
        if drop_zero_weights and weights is not None and not weights.all():
            X.require_finite()
            indices = np.flatnonzero(weights)
            X, weights = X.gather_rows(indices), weights[indices]
            codes = select_optional(codes, indices)
        self.source, self.weights, self._codes, self._center = X, weights, codes, center
        self.root_weights = None if weights is None else np.sqrt(weights)
        n, d = self.row_count, self.column_count = X.shape
        self.arguments, self.ndim = X.arguments, 2
        self._eps = X.eps if center else None
        self._scale: np.ndarray | None = None
        self._cache: dict[int, np.ndarray] | None = {} if n * d <= _MAX_CACHED_VALUES else None
        membership = np.zeros((n, 1 if codes is None else codes.max() + 1))
        row_weights = 1 if weights is None else weights
        membership[(slice(None), 0) if codes is None else (np.arange(n), codes)] = row_weights
        self.max_rank = int(np.count_nonzero(membership)) - center * membership.shape[1]
        self.origins = X.copy_rows(membership.argmax(axis=0)) if center else np.zeros((1, d))
        self._mean_weights = membership / membership.sum(axis=0)
        self._offsets, self._norms = np.zeros(self.origins.shape), np.empty(d)
        self._has_statistics = False

    @property
    def parts(self) -> list[ComputedColumns]:
        return [ComputedColumns(self._compute_rows, self.shape, row_ns=2.0 * self.column_count)]

    @property
    def offsets(self) -> np.ndarray:
        """The class means minus `origins`."""
        if not self._has_statistics:
            self.map_column_blocks(lambda *_: None)
        return self._offsets

    @property
    def origin(self) -> np.ndarray:
        return self.origins[0]

    @property
    def offset(self) -> np.ndarray:
        return self.offsets[0]

    @property
    def mean(self) -> np.ndarray:
        return self.origin + self.offset

    @property
    def column_norms(self) -> np.ndarray:
        """The norm of each column of R before `scale_columns`. Raises `MagnitudeError`."""
        if not (np.isfinite(self.offsets).all() and np.isfinite(self._norms).all()):
            raise self.source.make_magnitude_error(is_overflow=True)
        return self._norms

    @cached_property
    def shifted(self) -> DesignMatrix:
        """``X - origin``, for fused passes that apply the weights and `offset` themselves."""
        return self.source.subtract_shift(self.origin)

    def scale_columns(self, scale: np.ndarray) -> None:
        """Multiply each column of R by its entry of `scale`, in place."""
        self._scale = scale if self._scale is None else self._scale * scale
        for start, block in (self._cache or {}).items():
            block *= scale[start : start + len(block), None]

    def map_column_blocks[Result](
        self,
        task: Callable[[slice, np.ndarray], Result],
        merge: Callable[[Result, Result], object] = _threading.discard_results,
    ) -> Result:
        """Run ``task(span, R[:, span].T)`` on the thread pool, and merge the results in order.

        `task` must not modify the block. Floating-point errors are ignored.
        """

        def run_task(start: int, stop: int) -> Result:
            with np.errstate(all="ignore"):
                return task(span := slice(start, stop), self._get_block(span))

        n, d = self.shape
        if d > n:
            size = max(512, _WIDE_BLOCK_VALUES // n, min(n // 2, _MAX_TASK_PRODUCTS // n**2))
        else:
            size = max(32, _TALL_BLOCK_VALUES // n) if self._cache is None else d
        if d <= size:
            result = run_task(0, d)
        else:
            with _threading.limit_blas_threads():
                result = _threading.run_tasks(run_task, d, size, merge)
        if not self._has_statistics:
            if not np.isfinite(self._norms).all():
                self.source.require_finite()
            self._has_statistics = True
        return result

    def _get_block(self, span: slice) -> np.ndarray:
        if self._cache and span.start in self._cache:
            return self._cache[span.start]
        X, codes = self.source, self._codes
        if span.stop - span.start < self.column_count:
            X = X.slice_columns(span.start, span.stop)
        block = X.copy_transposed(self.origins[0, span] if codes is None else None)
        if codes is not None:
            block -= self.origins.T[span].take(codes, axis=1)
        if self._center:
            if not self._has_statistics:
                self._offsets[:, span] = (block @ self._mean_weights).T
            offsets = self._offsets.T[span]
            block -= offsets if codes is None else offsets.take(codes, axis=1)
        if self.root_weights is not None:
            block *= self.root_weights
        if not self._has_statistics:
            self._norms[span] = self._compute_norms(block, span)
        if not self._norms[span].all():
            block[self._norms[span] == 0] = 0.0
        if self._scale is not None:
            block *= self._scale[span, None]
        if self._cache is not None:
            self._cache[span.start] = block
        return block

    def _compute_norms(self, block: np.ndarray, span: slice) -> np.ndarray:
        norms = compute_row_norms(block)
        if self._eps is not None:
            total_weight = sum_weights(self.weights, self.row_count)
            magnitude = np.abs(self.origins[:, span]).max(axis=0)
            norms *= find_varying_columns(self._eps[span], magnitude, norms / total_weight**0.5)
        return norms

    def _get_column_factors(self) -> np.ndarray:
        return (self.column_norms > 0) * (1.0 if self._scale is None else self._scale)

    def _apply_weights(self, matrix: np.ndarray) -> np.ndarray:
        return matrix if self.root_weights is None else matrix * self.root_weights[:, None]

    def _compute_rows(self, selection: Selection) -> np.ndarray:
        classes = 0 if self._codes is None else self._codes[selection]
        values = self.source.copy_rows(selection) - self.origins[classes] - self.offsets[classes]
        values *= self._get_column_factors()
        return values if self.root_weights is None else values * self.root_weights[selection, None]

    def copy_matrix(self) -> np.ndarray:
        blocks = self.map_column_blocks(lambda _, block: [block.T], operator.iadd)
        return np.concatenate(blocks, axis=1)

    def compute_product(
        self,
        matrix: np.ndarray,
        shift: np.ndarray | None = None,
        offset: np.ndarray | float | None = None,
        dtype: DTypeLike = FLOAT64,
    ) -> np.ndarray:
        out = self._multiply(matrix)
        if shift is not None:
            out -= shift @ matrix
        if offset is not None:
            out += offset
        return out.astype(dtype, copy=False)

    def _multiply(self, matrix: np.ndarray) -> np.ndarray:
        if self._cache is None and self._codes is None and matrix.shape[1] <= _MAX_FUSED_COLUMNS:
            matrix = matrix * self._get_column_factors()[:, None]
            product = self.source.compute_product(matrix, self.origin, -self.offset @ matrix)
            return self._apply_weights(product)
        return self.map_column_blocks(lambda span, block: matrix[span].T @ block, operator.iadd).T

    def compute_transpose_product(self, matrix: np.ndarray) -> np.ndarray:
        left, out = np.ascontiguousarray(matrix.T), np.empty((matrix.shape[1], self.column_count))
        self.map_column_blocks(lambda span, block: np.matmul(left, block.T, out=out[:, span]))
        return out.T

    def compute_row_gram(self, basis: np.ndarray | None = None) -> np.ndarray:
        """Return ``R @ R.T``, or ``(R.T @ basis).T @ (R.T @ basis)``. Overflow is not an error."""
        size = self.row_count if basis is None else basis.shape[1]
        require_memory(32 * size**2, f"the {size} x {size} Gram matrix", "use fewer rows")

        def compute_block_gram(_: slice, block: np.ndarray) -> np.ndarray:
            block = block if basis is None else block @ basis
            return block.T @ block

        return self.map_column_blocks(compute_block_gram, operator.iadd)

    def compute_row_gram_product(self, matrix: np.ndarray) -> np.ndarray:
        """Return ``R @ R.T @ matrix`` in one pass."""
        return self.map_column_blocks(lambda _, block: (block @ matrix).T @ block, operator.iadd).T

    def make_row_gram_operator(self) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function that maps a vector v to ``R @ R.T @ v``, for repeated use."""
        return lambda vector: self.compute_row_gram_product(vector[:, None])[:, 0]

    def make_block_operator(self, *, by_rows: bool) -> BlockOperator:
        """Return the map from V to ``R @ R.T @ V`` if `by_rows`, else to ``R.T @ R @ V``."""
        if not by_rows:
            return lambda block: self.compute_transpose_product(self.compute_product(block))
        values, std = (
            self.source.parts[0],
            self.column_norms / sum_weights(self.weights, self.row_count) ** 0.5,
        )
        if (
            isinstance(values, np.ndarray)
            and (values.shape, values.dtype, values.flags.forc) == (self.shape, FLOAT64, True)
            and self._scale is self._codes is None
            and (abs(self.mean) <= _MAX_LATE_MEAN * std).all()
        ):
            return self._center_row_operator(
                lambda block: multiply_block(values, multiply_block(values.T, block))
            )
        return self.compute_row_gram_product

    def _center_row_operator(self, apply_operator: BlockOperator) -> BlockOperator:
        """Convert the operator of ``X @ X.T`` to that of ``R @ R.T``."""
        if self.weights is None and not self._center:
            return apply_operator
        direction = self._get_mean_direction()

        def center_block(block: np.ndarray) -> np.ndarray:
            return block - np.dot(direction[:, None], (direction @ block)[None])

        return lambda block: center_block(
            self._apply_weights(apply_operator(self._apply_weights(center_block(block))))
        )

    def _get_mean_direction(self) -> np.ndarray:
        """Return the unit vector that centering removes from each column, or zero."""
        roots = fill_weights(self.root_weights, self.row_count)
        return roots / np.linalg.norm(roots) * self._center


class LateCenteredMatrix(CenteredMatrix):
    """A `CenteredMatrix` whose products read only stored entries, and then subtract the mean."""

    def _apply_scale(self, matrix: np.ndarray) -> np.ndarray:
        return matrix if self._scale is None else matrix * self._scale[:, None]

    def _multiply(self, matrix: np.ndarray) -> np.ndarray:
        matrix = self._apply_scale(matrix)
        offset = -np.einsum("j,jk", self.offset, matrix)
        return self._apply_weights(self.shifted.compute_product(matrix, None, offset))

    def compute_transpose_product(self, matrix: np.ndarray) -> np.ndarray:
        matrix = self._apply_weights(matrix)
        product = self.shifted.compute_transpose_product(matrix)
        product -= np.outer(self.offset, np.einsum("ij->j", matrix))
        return self._apply_scale(product)

    def compute_row_gram_product(self, matrix: np.ndarray) -> np.ndarray:
        return self._multiply(self.compute_transpose_product(matrix))


class CenteredSparseMatrix(LateCenteredMatrix):
    """The `CenteredMatrix` of a `SparseMatrix`.

    Only nearly full columns far from zero have a nonzero origin, so `shifted` stays sparse.
    """

    shifted: "SparseMatrix"

    def __init__(
        self, X: "SparseMatrix", weights: np.ndarray | None, center: bool, drop_zero_weights: bool
    ) -> None:
        if drop_zero_weights and weights is not None and not weights.all():
            X, weights = X.select_rows(np.flatnonzero(weights)), weights[weights > 0]
        super().__init__(X, weights, center=center)
        moments = compute_centered_moments(X, weights, center=center)
        self.origins, self._offsets, self._cache = moments.origins, moments.offsets, None
        self._norms, self._has_statistics = np.sqrt(moments.within.clip(0)), True
        self.shifted = shifted = X.subtract_shift(self.origin)
        if not self.origin.any():  # a column that is constant up to rounding has an origin
            return
        std = self._norms / np.sqrt(moments.counts[0])
        if (is_constant := ~find_varying_columns(X.eps, self.origin, std) & (std > 0)).any():
            matrix = shifted.to_csr_array()
            data = make_readonly(np.where(is_constant[matrix.indices], 0.0, matrix.data))
            entries = (*shifted.entries[:2], data)
            self.shifted = shifted.with_entries(entries, X.column_count, shifted.flags)
            self._offsets[:, is_constant] = self._norms[is_constant] = 0.0

    def compute_row_gram(self, basis: np.ndarray | None = None) -> np.ndarray:
        if basis is not None or self._scale is not None:
            return super().compute_row_gram(basis)
        gram, offset = self.shifted.compute_row_gram(), self.offset
        correction = self.shifted.compute_product(offset[:, None], None, -offset @ offset / 2)
        gram -= correction
        gram -= correction.T
        return self._apply_weights(self._apply_weights(gram).T)

    def make_block_operator(self, *, by_rows: bool) -> BlockOperator:
        if self._scale is not None:
            return super().make_block_operator(by_rows=by_rows)
        if not by_rows:
            return make_gram_operator(self.shifted, self.weights, self.offset)
        return self._center_row_operator(
            make_gram_operator(self._sort_columns(), None, np.zeros(self.row_count))
        )

    def _sort_columns(self) -> "SparseMatrix":
        """Return the nonempty columns of `shifted` as rows, in any order."""
        columns = self.shifted._transposed
        entry_counts = np.diff(columns.entries[0])
        # Sorting the columns by entry count makes the loop exits predictable for the CPU.
        order = entry_counts.clip(max=255).astype(np.uint8).argsort(kind="stable")
        return columns.select_rows(order[len(order) - np.count_nonzero(entry_counts) :])

    def make_row_gram_operator(self) -> Callable[[np.ndarray], np.ndarray]:
        if self._scale is not None:
            return super().make_row_gram_operator()
        columns = self._sort_columns()
        # With a zero target, the squared-error gradient of X.T is 2 X X.T v, in one pass.
        with_target = self._with_parts([columns, np.zeros((columns.row_count, 1))], self.arguments)
        compute_sums = with_target.make_gradient_function(None, SQUARED_ERROR)
        roots = fill_weights(self.root_weights, self.row_count)
        mean_direction = self._get_mean_direction()

        def center_vector(vector: np.ndarray) -> np.ndarray:
            return vector - mean_direction * (mean_direction @ vector)

        return lambda vector: center_vector(
            roots / 2 * compute_sums(roots * center_vector(vector), 0.0)[:-2]
        )
