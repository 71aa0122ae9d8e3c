"""`DesignMatrix`: the interface that hides the storage format of X."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from fastml import _threading
from fastml._errors import MagnitudeError, make_nonfinite_error
from fastml._kernels import packing
from fastml._kernels.strided_blocks import Reader, describe_blocks
from fastml.objectives import ResidualLoss

from .arrays import Array, concatenate_blocks
from .parts import (
    FLOAT32,
    FLOAT64,
    ComputedColumns,
    Part,
    Selection,
    gather_part,
    get_epsilon,
    select_part_columns,
    select_part_rows,
    slice_part,
    transform_part,
)
from .passes import gradient, moments, product, residuals, scores
from .passes.gradient import GradientFunction
from .statistics import ClassMoments, ColumnMoments
from .weights import fill_weights

if TYPE_CHECKING:
    from scipy.sparse import csr_array

    from .categorical import CategoricalMatrix
    from .centered import CenteredMatrix

type Arguments = list[tuple[str, Sequence[object]]]
type RowFunction = Callable[[DesignMatrix, slice], Array]
type Operation = Literal["product", "moments", "row_gram"]

_BLOCK_VALUES = 2**18  # the size of a temporary dense block, in each thread
_MAX_NUMPY_PRODUCTS = 2**17  # up to this many, NumPy is faster than setting up a pass


class DesignMatrix(ABC):
    """A read-only n x d matrix. Its values have not been checked for NaN or infinity.

    A subclass provides `parts`, through which every method has a default implementation on dense
    blocks of rows, and overrides the methods for which it has faster kernels.

    In all methods, `weights` is None or a contiguous float64 array of shape (n,), and `codes` is
    None or an int32 array of shape (n,) with each row's class.

    Attributes
    ----------
    row_count, column_count : int
    ndim : int
        1 if the user passed a vector, else 2.
    arguments : list of (str, sequence)
        For error messages, the name and column labels of each argument that the columns came from.
    xp, device
        The array API namespace and the device of X, its weights and its results by row.
    """

    __slots__ = ("arguments", "column_count", "ndim", "row_count")
    row_count: int
    column_count: int
    ndim: int
    arguments: Arguments
    xp: ModuleType = np
    device: object = "cpu"

    @property
    @abstractmethod
    def parts(self) -> Sequence[Part]:
        """The groups of columns, from left to right."""

    @property
    def stored_parts(self) -> Sequence[Part]:
        """`parts`, unless these are on a device. They are for operations that read no values."""
        return self.parts

    @property
    def shape(self) -> tuple[int, int]:
        return self.row_count, self.column_count

    @property
    def names(self) -> list[str] | None:
        """The column names, if this is one table and they are all strings."""
        labels = self.arguments[0][1]
        return labels if len(self.arguments) == 1 and isinstance(labels, list) else None

    @property
    def dtype(self) -> np.dtype:
        """The dtype for results: float32 if every column is, else float64."""
        for part in self.stored_parts:
            if part.dtype != FLOAT32:
                return FLOAT64
        return FLOAT32

    @property
    def eps(self) -> np.ndarray:
        """The machine epsilon of each column's stored dtype."""
        eps, stop = np.empty(self.column_count), 0
        for part in self.stored_parts:
            start, stop = stop, stop + part.shape[1]
            eps[start:stop] = get_epsilon(part.dtype)
        return eps

    @property
    def is_row_major(self) -> bool:
        """Whether the values of a row are adjacent in memory."""
        first = self.parts[0]
        return isinstance(first, np.ndarray) and first.strides[0] > first.strides[1] > 0

    # Cost and structure, from which algorithms choose a method.

    @property
    def stored_count(self) -> int:
        """The number of values that a product reads. The other entries are implicit zeros."""
        return self.row_count * self.column_count

    @property
    def is_cheap_to_densify(self) -> bool:
        """Whether dense blocks of rows cost no more memory and time than the stored values."""
        return self.row_count * self.column_count <= self.stored_count

    @property
    def is_indicator(self) -> bool:
        """Whether all entries are known to be 0 or 1, so that X.T @ X holds exact counts."""
        return False

    def estimate_cost(self, operation: Operation) -> float:
        """Return the approximate nanoseconds on one thread of `compute_product` with a vector,
        `compute_moments` or `compute_row_gram`."""
        n, d = self.shape
        if operation == "product":
            return 0.4 * n * d
        return n * d * (1 + 0.024 * (d if operation == "moments" else n))

    def find_nonempty_columns(self) -> np.ndarray | None:
        """Return the indices of the columns with stored entries, or None unless most of many
        columns have none, as after feature hashing."""
        return None

    def list_categorical_blocks(self) -> list[tuple["CategoricalMatrix", slice]]:
        """Return each categorical column that is stored as codes, and its span of columns."""
        return []

    def split_shift(self, shift: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        """Split `shift` into a term for `subtract_shift` (None if zero), and a remainder that can
        be applied to a product instead without cancellation."""
        return shift, np.zeros(len(shift))

    # Derived matrices.

    def _with_parts(self, parts: Sequence[Part], arguments: Arguments) -> "DesignMatrix":
        from .block import make_matrix  # which imports this module

        return make_matrix(parts, arguments)

    def concatenate_columns(self, other: "DesignMatrix") -> "DesignMatrix":
        """Return these columns followed by those of `other`, without copying."""
        return self._with_parts([*self.parts, *other.parts], self.arguments + other.arguments)

    def slice_rows(self, start: int, stop: int) -> "DesignMatrix":
        """Return ``X[start:stop]``, without copying or computing values."""
        rows = range(self.row_count)[start:stop]
        parts = [slice_part(part, rows, range(part.shape[1])) for part in self.stored_parts]
        return self._with_parts(parts, self.arguments)

    def slice_columns(self, start: int, stop: int) -> "DesignMatrix":
        """Return ``X[:, start:stop]``."""
        parts, arguments, first = [], [], 0
        for part in self.stored_parts:
            if overlap := range(part.shape[1])[max(start - first, 0) : max(stop - first, 0)]:
                parts.append(slice_part(part, range(self.row_count), overlap))
            first += part.shape[1]
        first = 0
        for name, labels in self.arguments:
            if selected := labels[max(start - first, 0) : max(stop - first, 0)]:
                arguments.append((name, selected))
            first += len(labels)
        return self._with_parts(parts, arguments)

    def select_rows(self, selection: Selection) -> "DesignMatrix":
        """Return ``X[selection]`` in memory: a view for a slice where possible, else a copy."""
        return self._with_parts(
            [select_part_rows(part, selection) for part in self.parts], self.arguments
        )

    def gather_rows(self, selection: Selection) -> "DesignMatrix":
        """Return ``X[selection]`` without a dense copy: rows are gathered when they are read."""
        if isinstance(selection, slice):
            if (selection.step or 1) == 1:
                return self.slice_rows(selection.start, selection.stop)
            if all(isinstance(part, np.ndarray) for part in self.parts):
                return self.select_rows(selection)  # strided views
            selection = np.arange(selection.start, selection.stop, selection.step)
        parts = [gather_part(part, selection) for part in self.parts]
        return self._with_parts(parts, self.arguments)

    def select_columns(self, indices: np.ndarray) -> "DesignMatrix":
        """Return ``X[:, indices]`` for increasing `indices`, without a dense copy."""
        parts, first = [], 0
        for part in self.stored_parts:
            local = indices[(first <= indices) & (indices < first + part.shape[1])] - first
            if len(local):
                parts.append(self._select_part_columns(part, local))
            first += part.shape[1]
        labels = [label for _, labels in self.arguments for label in labels]
        return self._with_parts(parts, [(self.arguments[0][0], tuple(labels[j] for j in indices))])

    def copy_columns(self, indices: np.ndarray) -> "DesignMatrix":
        """Do `select_columns`, but copy the columns of arrays, so that later passes are fast."""
        selected = self.select_columns(indices)
        if not all(isinstance(part, np.ndarray) for part in self.stored_parts):
            return selected
        parts = [part[0 : self.row_count] for part in selected.parts]
        return self._with_parts(parts, selected.arguments)

    def _select_part_columns(self, part: Part, indices: np.ndarray) -> Part:
        return select_part_columns(part, indices)

    def wrap_values(self, values: Array, name: str = "X") -> "DesignMatrix":
        """Return the matrix of the 2-D float64 `values`, which are on the device of X."""
        return DesignMatrix._with_parts(self, [values], [(name, range(values.shape[1]))])

    def _apply_by_column(self, ufunc: np.ufunc, operands: np.ndarray) -> "DesignMatrix":
        def apply(part: Part, operand: np.ndarray) -> Part:
            return transform_part(part, lambda values, _: ufunc(values, operand), part.shape[1])

        ends = np.cumsum([part.shape[1] for part in self.parts])
        parts = list(map(apply, self.parts, np.split(operands, ends[:-1])))
        return self._with_parts(parts, self.arguments)

    def subtract_shift(self, shift: np.ndarray | None) -> "DesignMatrix":
        """Return ``X - shift``, or X for None. Columns with a zero shift keep implicit zeros."""
        return self if shift is None else self._apply_by_column(np.subtract, shift)

    def rescale_columns(self) -> tuple["DesignMatrix", np.ndarray]:
        """Return X with each column divided by a power of two near its maximum magnitude, and
        those divisors."""
        scale = np.ldexp(0.5, np.frexp(self.compute_max_abs())[1])
        return self._apply_by_column(np.divide, scale), scale

    def center_columns(
        self, weights: np.ndarray | None, *, center: bool = True, drop_zero_weights: bool = False
    ) -> "CenteredMatrix":
        """Return the lazy ``sqrt(W) (X - mean)`` whose products suit the storage format."""
        from .centered import CenteredMatrix  # which imports this module

        return CenteredMatrix(self, weights, center=center, drop_zero_weights=drop_zero_weights)

    # Access to the values.

    def copy_rows(self, selection: Selection) -> np.ndarray:
        """Return a dense float64 copy of ``X[selection]``."""
        return np.concatenate([part[selection] for part in self.parts], axis=1, dtype=FLOAT64)

    def copy_finite_rows(self, selection: Selection) -> np.ndarray:
        """Return `copy_rows`. Raise ValueError if they contain NaN or infinity."""
        return self.diagnose_nonfinite(self.copy_rows(selection))

    def copy_matrix(self) -> "np.ndarray | csr_array":
        """Return a float64 copy of X: a `csr_array` if the input was sparse, else an ndarray."""
        return self.copy_rows(slice(0, self.row_count))

    def copy_transposed(self, shift: np.ndarray | None = None) -> np.ndarray:
        """Return a dense, C-contiguous float64 copy of ``(X - shift).T``."""
        out = np.empty((self.column_count, self.row_count))
        origin = np.zeros(self.column_count) if shift is None else np.array(shift, FLOAT64)
        self.map_blocks(lambda *block: packing.copy_columns(*block, origin, out), self.column_count)
        return out

    def copy_to_host(self, *vectors: Any) -> tuple["DesignMatrix", *tuple[Any, ...]]:
        """Return X and `vectors`, such as its weights, in host memory."""
        return self, *vectors

    def copy_to_device(self, array: np.ndarray) -> Array:
        """Return the host `array` on the device of X."""
        return array

    def read_values(self) -> Array:
        """Return X as a float64 array on its device. The caller must not modify it."""
        return self.copy_rows(slice(0, self.row_count))

    def read_vector(self) -> Array:
        """Return the one column of X as a float64 vector on its device, which may be a view."""
        return np.ascontiguousarray(self.parts[0][0 : self.row_count][:, 0], FLOAT64)

    def map_rows(
        self, function: RowFunction, column_count: int, *, max_host_values: int | None = None
    ) -> Array:
        """Return ``function(X[rows], rows)`` for all rows, which has a row for each of them.

        Its temporary arrays have `column_count` columns. On the host, the rows are split into
        blocks only if such an array would exceed `max_host_values`.
        """
        n = self.row_count
        size = n if max_host_values is None else max(max_host_values // column_count, 1)
        if n <= size:
            return function(self, slice(0, n))
        blocks = [slice(start, min(start + size, n)) for start in range(0, n, size)]
        try:
            return concatenate_blocks(
                lambda rows: function(self.slice_rows(rows.start, rows.stop), rows), blocks
            )
        except ValueError:
            self.require_finite()  # reports the row index in X, not in the block
            raise

    def list_row_blocks(self) -> list[slice]:
        """Return consecutive slices of rows that are small enough to copy."""
        size = max(_BLOCK_VALUES // self.column_count, 1)
        return [slice(i, min(i + size, self.row_count)) for i in range(0, self.row_count, size)]

    def map_blocks[Result](
        self,
        task: Callable[[np.ndarray, int, int], Result],
        row_ns: float,
        merge: Callable[[Result, Result], object] = _threading.discard_results,
        *,
        weights: np.ndarray | None = None,
        reader: Reader = packing.PACKERS[FLOAT64],
        setup_ns: float = 0.0,
    ) -> Result:
        """Run ``task(blocks, start, stop)`` over all rows on the thread pool, and merge in order.

        `blocks` lets a kernel apply `reader` to those rows, with any `weights` as a last column.
        `row_ns` and `setup_ns` are the estimated nanoseconds per row and per task.
        """
        parts = self.parts if weights is None else [*self.parts, weights[:, None]]
        panel_row_count = packing.get_panel_row_count(FLOAT32)
        arrays = []
        for part in parts:
            if isinstance(part, np.ndarray):
                arrays.append(part)
            else:
                row_ns += part.row_ns
        multiple = panel_row_count if self.row_count >= 16 * panel_row_count else 32
        task_size = _threading.compute_task_size(
            self.row_count, row_ns, multiple=multiple, setup_ns=setup_ns
        )
        if len(arrays) == len(parts):
            blocks = describe_blocks(arrays, reader)
            return _threading.run_tasks(
                lambda start, stop: task(blocks, start, stop), self.row_count, task_size, merge
            )

        def compute_and_run(start: int, stop: int) -> Result:
            values = [part[start:stop] for part in parts]
            return task(describe_blocks(values, reader, start), start, stop)

        panel_count = max(_BLOCK_VALUES // self.column_count // panel_row_count, 1)
        task_size = min(task_size, panel_count * panel_row_count)
        return _threading.run_tasks(compute_and_run, self.row_count, task_size, merge)

    # Products.

    def compute_product(
        self,
        matrix: np.ndarray,
        shift: np.ndarray | None = None,
        offset: np.ndarray | float | None = None,
        dtype: DTypeLike = FLOAT64,
    ) -> np.ndarray:
        """Return ``(X - shift) @ matrix + offset`` for a 2-D `matrix`. Validates the values of X.

        The products are float64, unless X, a large `matrix` and `dtype` are all float32.
        A Fortran-ordered `matrix` is read in place.
        """
        return product.compute_product(self, matrix, shift, offset, dtype)

    def make_lazy_product(
        self, matrix: np.ndarray, origins: np.ndarray, codes: np.ndarray | None = None
    ) -> "DesignMatrix":
        """Return ``(X - origins[codes]) @ matrix``, computed in blocks whenever it is read."""
        part = self._make_product_part(matrix, np.atleast_2d(origins), codes)
        return self._with_parts([part], [("X", range(matrix.shape[1]))])

    def _make_product_part(
        self, matrix: np.ndarray, origins: np.ndarray, codes: np.ndarray | None
    ) -> ComputedColumns:
        return product.make_product_part(self, matrix, origins, codes)

    def compute_transpose_product(self, matrix: np.ndarray) -> np.ndarray:
        """Return ``X.T @ matrix`` for a 2-D `matrix`."""
        return product.compute_transpose_product(self, matrix)

    def compute_row_gram(self) -> np.ndarray:
        """Return ``X @ X.T``."""
        return self.center_columns(None, center=False).compute_row_gram()

    # Fused single passes.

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
        """Return the scatter about the class means, or about zero if `center` is False.

        Validates the values of X and `weights`. With `allow_float32`, float32 columns may be
        multiplied in float32. Raises `MagnitudeError` if squares leave the range of float64.
        """
        return moments.compute_moments(
            self, weights, codes, class_count, center, allow_float32, allow_underflow
        )

    def compute_gram(self, weights: np.ndarray | None = None) -> np.ndarray:
        """Return ``X.T @ W @ X``, to the precision of `dtype`. Validates X and `weights`."""
        return self.compute_moments(
            weights, center=False, allow_float32=True, allow_underflow=True
        ).within

    def compute_projected_scatter(
        self,
        weights: np.ndarray | None,
        basis: np.ndarray,
        origins: np.ndarray,
        codes: np.ndarray | None = None,
        *,
        center: bool = True,
    ) -> np.ndarray:
        """Return the scatter of ``(X - origins[codes]) @ basis`` about its class means.

        Projecting before squaring preserves the directions with small variance.
        """
        is_small = self.row_count * max(basis.size, 32) <= _MAX_NUMPY_PRODUCTS
        if is_small and weights is None and codes is None:
            values = basis.T @ self.copy_transposed(origins.reshape(-1))
            if center:
                values -= values.sum(axis=1, keepdims=True) / self.row_count
            return values @ values.T
        class_count = 1 if codes is None else len(origins)
        projected = self.make_lazy_product(basis, origins, codes)
        return projected.compute_moments(
            weights, codes, class_count, center=center, allow_underflow=True
        ).within

    def compute_column_moments(
        self, weights: np.ndarray | None, origin: np.ndarray
    ) -> ColumnMoments:
        """Return the sums and sums of squares about `origin`, as one class, in O(n d).

        The `weights` may be negative. The caller checks that the result is finite.
        """
        sums, sums_of_squares = np.zeros((2, 1, self.column_count))
        weights = fill_weights(weights, self.row_count)
        with np.errstate(all="ignore"):
            for block in self.list_row_blocks():
                values = self.copy_rows(block)
                values -= origin
                sums += np.einsum("i,ij", weights[block], values)
                sums_of_squares += np.einsum("i,ij", weights[block], np.square(values, out=values))
            return ColumnMoments(weights.sum(keepdims=True), origin[None], sums, sums_of_squares)

    def compute_column_scores(
        self,
        *,
        target: "DesignMatrix | None" = None,
        codes: np.ndarray | None = None,
        class_count: int = 1,
        center: bool = True,
    ) -> np.ndarray:
        """Return each column's correlation with the one column of `target`, or given `codes`, its
        between-class over its within-class sum of squares. A constant column gives NaN."""
        return scores.compute_column_scores(self, target, codes, class_count, center)

    def compute_max_abs(self) -> np.ndarray:
        """Return the maximum absolute value of each column."""
        maxima = [abs(self.copy_rows(block)).max(axis=0) for block in self.list_row_blocks()]
        return np.max(maxima, axis=0)

    def compute_residual_sums(
        self,
        weights: np.ndarray | None,
        origin: np.ndarray,
        coef: np.ndarray,
        prediction_at_origin: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return ``(X - origin).T @ W @ r``, ``sum(w r)`` and ``sum(w r r)``, each rounded once.

        This matrix is X followed by y, and `origin` covers both. `coef` has a column for each
        target, and ``r = (y - origin) - (X - origin) @ coef - prediction_at_origin``.
        """
        return residuals.compute_residual_sums(self, weights, origin, coef, prediction_at_origin)

    def make_gradient_function(
        self, weights: np.ndarray | None, loss: ResidualLoss, origin: np.ndarray | None = None
    ) -> GradientFunction:
        """Return a function that maps `coef` and `intercept` to an array of the gradient in `coef`,
        the derivative in `intercept` and the loss, each summed over the rows.

        This matrix is X followed by one column y. `origin` covers both, and is subtracted first.
        The caller checks that the result is finite.
        """
        return gradient.make_gradient_function(self, weights, loss, origin)

    # Error messages.

    def describe_column(self, column: int) -> str:
        """Return the argument and label of `column`, such as "X, column 'age'"."""
        for name, labels in self.arguments:
            if column < len(labels):
                is_vector = len(labels) == 1 and not isinstance(labels, list) and name != "X"
                return name if is_vector else f"{name}, column {labels[column]!r}"
            column -= len(labels)
        raise IndexError(column)

    def require_finite(self) -> None:
        """Raise ValueError for the first NaN or infinity. Call it once a result is not finite."""
        for block in self.list_row_blocks():
            values = self.copy_rows(block)
            for row, column in np.argwhere(~np.isfinite(values))[:1].tolist():
                location = f"{self.describe_column(column)}, row {block.start + row}"
                raise make_nonfinite_error(values[row, column], location)

    def diagnose_nonfinite(self, result: np.ndarray) -> np.ndarray:
        """Return `result`, computed from X. Call `require_finite` first unless it is finite."""
        if not np.isfinite(result).all():
            self.require_finite()
        return result

    def make_magnitude_error(
        self, *, is_overflow: bool, is_weighted: bool = False
    ) -> MagnitudeError:
        """Return the error that names the column of the largest, or smallest nonzero, magnitude."""
        max_abs = self.compute_max_abs()
        column = int(np.argmin(-max_abs if is_overflow else np.where(max_abs, max_abs, np.inf)))
        return MagnitudeError.from_value(
            self.describe_column(column),
            max_abs[column],
            is_overflow=is_overflow,
            is_weighted=is_weighted,
        )
