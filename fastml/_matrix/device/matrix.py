"""The `DesignMatrix` of arrays on a device."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from fastml._errors import check_column_count, make_device_error, make_nonfinite_error
from fastml._matrix.arrays import (
    Array,
    concatenate_blocks,
    convert_dtype,
    copy_array_like,
    copy_array_to_host,
    get_namespace,
    has_accurate_float32_products,
)
from fastml._matrix.base import Arguments, DesignMatrix, RowFunction
from fastml._matrix.parts import (
    FLOAT32,
    FLOAT64,
    ComputedColumns,
    Part,
    get_epsilon,
    make_dtype_with_epsilon,
    transform_part,
)
from fastml._matrix.passes.gradient import GradientFunction
from fastml._matrix.passes.moments import choose_origins
from fastml._matrix.statistics import ClassMoments, ColumnMoments
from fastml._matrix.weights import select_optional
from fastml.objectives import ResidualLoss

from . import moments

# The temporary arrays of a block may take this fraction of the size of X, plus these bytes.
_WORKSPACE_FRACTION, _MIN_WORKSPACE_BYTES = 0.04, 96e6
_BLOCK_ROW_MULTIPLE = 1024  # so that only the last block has a partial group of rows


class DeviceMatrix(DesignMatrix):
    """Arrays on a device, side by side. Weights, codes and results by row are on that device too.

    A method enqueues its operations a block of rows at a time, and synchronizes once to copy its
    summary. A method that would need the rows on the host raises TypeError.

    Attributes
    ----------
    device_parts : list of ComputedColumns
        They return device arrays. The `dtype` of each is its NumPy equivalent.
    reference : array
        Any array on the device.
    workspace_bytes : float
        The limit on the temporary arrays of one block.
    read_bytes : float
        The size of the temporary arrays with which `device_parts` compute a row.
    first_row : int
        The index of the first row in the user's array.
    """

    def __init__(
        self,
        device_parts: Sequence[Any],
        arguments: Arguments,
        reference: Array,
        workspace_bytes: float,
    ) -> None:
        self.device_parts, self.arguments, self.ndim = device_parts, arguments, 2
        self.reference, self.xp, self.device = reference, get_namespace(reference), reference.device
        self.workspace_bytes, self.read_bytes, self.first_row = workspace_bytes, 0.0, 0
        self.row_count = device_parts[0].shape[0]
        self.column_count = sum(part.shape[1] for part in device_parts)

    @staticmethod
    def from_array(array: Array, dtype: np.dtype, name: str, item_size: int) -> "DeviceMatrix":
        """Wrap a 1-D or 2-D `array`, whose values take `item_size` bytes each."""
        xp, values = get_namespace(array), array if array.ndim == 2 else array[:, None]
        (n, d), take_rows = values.shape, partial(xp.take, values, axis=0)
        part = ComputedColumns(
            lambda rows: values[rows, ...] if isinstance(rows, slice) else take_rows(rows),
            (n, d),
            dtype,
        )
        workspace_bytes = _WORKSPACE_FRACTION * n * d * item_size + _MIN_WORKSPACE_BYTES
        matrix = DeviceMatrix([part], [(name, range(d))], values, workspace_bytes)
        matrix.ndim = array.ndim
        return matrix

    @property
    def parts(self) -> NoReturn:
        raise make_device_error()

    @property
    def stored_parts(self) -> Sequence[Part]:
        return self.device_parts

    # Derived matrices.

    def _with_parts(self, parts: Sequence[Part], arguments: Arguments) -> "DeviceMatrix":
        matrix = DeviceMatrix(parts, arguments, self.reference, self.workspace_bytes)
        matrix.read_bytes, matrix.first_row = self.read_bytes, self.first_row
        return matrix

    def copy_matrix_to_device(self, matrix: DesignMatrix) -> "DeviceMatrix":
        """Return a copy of the host `matrix`, which has the rows of X, with its stored dtypes."""
        parts: list[Part] = []
        for part in matrix.parts:
            values = part[0 : self.row_count]
            is_exact = values.dtype in (np.int64, np.uint64)  # so that their range can be checked
            array = self.copy_to_device(values if is_exact else values.astype(FLOAT64))
            parts += self.from_array(array, part.dtype, "", 8).device_parts
        result = self._with_parts(parts, matrix.arguments)
        result.ndim = matrix.ndim
        return result

    def wrap_values(self, values: Array, name: str = "X") -> "DeviceMatrix":
        parts = self.from_array(values, FLOAT64, name, 8).device_parts
        return self._with_parts(parts, [(name, range(values.shape[1]))])

    def concatenate_columns(self, other: DesignMatrix) -> "DeviceMatrix":
        assert isinstance(other, DeviceMatrix)
        parts = [*self.device_parts, *other.device_parts]
        return self._with_parts(parts, self.arguments + other.arguments)

    def slice_rows(self, start: int, stop: int) -> "DeviceMatrix":
        if stop - start == self.row_count:
            return self
        matrix: Any = super().slice_rows(start, stop)
        matrix.first_row, matrix.ndim = self.first_row + start, self.ndim
        return matrix

    def select_columns(self, indices: np.ndarray) -> "DeviceMatrix":
        matrix: Any = super().select_columns(indices)
        matrix.read_bytes += 8 * (self.column_count + len(indices))  # `take` may copy its input
        return matrix

    def make_lazy_product(
        self, matrix: np.ndarray, origins: np.ndarray, codes: Array = None
    ) -> "DeviceMatrix":
        projected: Any = super().make_lazy_product(matrix, origins, codes)
        projected.read_bytes += 8 * (3 * self.column_count + matrix.shape[1])
        return projected

    def _select_part_columns(self, part: Part, indices: np.ndarray) -> Part:
        xp, columns = self.xp, self.copy_to_device(indices)
        return transform_part(
            part, lambda values, _: xp.take(values, columns, axis=1), len(indices)
        )

    def _make_product_part(
        self, matrix: np.ndarray, origins: np.ndarray, codes: Array
    ) -> ComputedColumns:
        device_matrix, device_origins = self.copy_to_device(matrix), self.copy_to_device(origins)

        def compute(rows: Any) -> Array:
            shifts = self.select_origins(device_origins, select_optional(codes, rows))
            return (self.read_rows(rows) - shifts) @ device_matrix

        return ComputedColumns(compute, (self.row_count, matrix.shape[1]))

    # Access to the values, a block at a time.

    def copy_to_device(self, array: np.ndarray | float) -> Array:
        return copy_array_like(array, self.reference)

    def copy_to_host(self, *vectors: Array) -> tuple[DesignMatrix, *tuple[Any, ...]]:
        self.require_finite()
        rows = slice(0, self.row_count)
        parts = [
            copy_array_to_host(convert_dtype(part[rows], FLOAT64)).view(
                make_dtype_with_epsilon(get_epsilon(part.dtype))
            )
            for part in self.device_parts
        ]
        copies = (None if vector is None else copy_array_to_host(vector) for vector in vectors)
        return super()._with_parts(parts, self.arguments), *copies

    def read_rows(self, rows: Any, dtype: np.dtype = FLOAT64) -> Array:
        """Return the rows at a slice or at device indices. The result may be a view of X."""
        blocks = [convert_dtype(part[rows], dtype) for part in self.device_parts]
        return blocks[0] if len(blocks) == 1 else self.xp.concat(blocks, axis=1)

    def read_values(self) -> Array:
        return self.read_rows(slice(0, self.row_count))

    def read_vector(self) -> Array:
        return self.read_values()[:, 0]

    def select_origins(self, origins: Array, codes: Array) -> Array:
        """Return the row of the device array `origins` for each of `codes`, which may be None."""
        if codes is None:
            return origins
        return self.xp.take(origins, self.xp.astype(codes, self.xp.int64), axis=0)

    def split_rows(self, row_bytes: float) -> list[slice]:
        """Return blocks whose temporary arrays, of `row_bytes` for each row, fit the workspace."""
        size = max(int(self.workspace_bytes / (row_bytes + self.read_bytes)), 1)
        size -= size % _BLOCK_ROW_MULTIPLE * (size > _BLOCK_ROW_MULTIPLE)
        return [slice(i, min(i + size, self.row_count)) for i in range(0, self.row_count, size)]

    def reduce_blocks(
        self, function: Callable[[slice], Array], row_bytes: float, merge: Any = None
    ) -> np.ndarray:
        """Return the sum, or the `merge`, of `function` of each block, copied to the host."""
        results = map(function, self.split_rows(row_bytes))
        return copy_array_to_host(reduce(merge or self.xp.add, results))

    def concatenate_blocks(self, function: Callable[[slice], Array], row_bytes: float) -> Array:
        """Return `function` of each block, which has one row for each of its rows."""
        return concatenate_blocks(function, self.split_rows(row_bytes))

    def map_rows(
        self, function: RowFunction, column_count: int, *, max_host_values: int | None = None
    ) -> Array:
        return self.concatenate_blocks(
            lambda rows: function(self.slice_rows(rows.start, rows.stop), rows),
            48 * (column_count + 1),
        )

    def map_deviations(
        self,
        function: Callable[[Array], Array],
        shift: np.ndarray | None,
        row_bytes: float,
        dtype: np.dtype = FLOAT64,
    ) -> Array:
        """Return `function` of ``X - shift``, in which a NaN or infinity of X must propagate."""
        xp, totals = self.xp, []
        device_shift = None if shift is None else self.copy_to_device(shift.astype(dtype))

        def compute_block(rows: slice) -> Array:
            values = self.read_rows(rows, dtype)
            if device_shift is not None:
                values = values - device_shift
            result = function(values)
            totals.append(xp.sum(result if 0 not in result.shape else values))
            return result

        out = self.concatenate_blocks(compute_block, row_bytes)
        if not np.isfinite(float(reduce(xp.add, totals))):
            self.require_finite()
        return out

    # Products and summaries.

    def can_multiply_in_float32(self) -> bool:
        """Return True if X is float32, large enough to gain, and safe from TF32."""
        is_large = self.stored_count >= moments.MIN_FLOAT32_VALUES
        return is_large and self.dtype == FLOAT32 and has_accurate_float32_products(self.reference)

    def compute_product(
        self,
        matrix: np.ndarray,
        shift: np.ndarray | None = None,
        offset: np.ndarray | float | None = None,
        dtype: DTypeLike = FLOAT64,
    ) -> Array:
        check_column_count(self.column_count, len(matrix))
        is_float32 = matrix.dtype == dtype == FLOAT32 and self.can_multiply_in_float32()
        product_dtype, offsets = FLOAT32 if is_float32 else FLOAT64, np.zeros(matrix.shape[1])
        if offset is not None:
            offsets += offset
        if is_float32 and shift is not None:
            offsets += (shift.astype(FLOAT32) - shift) @ matrix
        model = self.copy_to_device(np.vstack([matrix, offsets]).astype(product_dtype))

        def multiply_block(deviations: Array) -> Array:
            product = deviations @ model[:-1, :]
            product += model[-1, :]
            return convert_dtype(product, np.dtype(dtype))

        row_bytes = (8 if is_float32 else 16) * sum(matrix.shape)
        return self.map_deviations(multiply_block, shift, row_bytes, product_dtype)

    def compute_moments(
        self,
        weights: Array = None,
        codes: Array = None,
        class_count: int = 1,
        *,
        center: bool = True,
        allow_float32: bool = False,
        allow_underflow: bool = False,
    ) -> ClassMoments:
        options = center, allow_float32, allow_underflow
        return moments.compute_moments(self, weights, codes, class_count, *options)

    def compute_projected_scatter(
        self,
        weights: Array,
        basis: np.ndarray,
        origins: np.ndarray,
        codes: Array = None,
        *,
        center: bool = True,
    ) -> np.ndarray:
        projected = self.make_lazy_product(basis, origins, codes)
        zeros = np.zeros((1 if codes is None else len(origins), basis.shape[1]))
        options = center, False, True
        return moments.compute_moments(
            projected, weights, codes, len(zeros), *options, zeros
        ).within

    def compute_column_moments(self, weights: Array, origin: np.ndarray) -> ColumnMoments:
        xp, device_origin = self.xp, self.copy_to_device(origin)

        def sum_block(rows: slice) -> Array:
            values = self.read_rows(rows) - device_origin
            factors = xp.ones_like(values[:, 0]) if weights is None else weights[rows]
            total = xp.sum(factors, keepdims=True)
            return xp.concat([total, factors @ values, factors @ (values * values)])

        totals = self.reduce_blocks(sum_block, 24 * (self.column_count + 1))
        return ColumnMoments(totals[:1], origin[None], *totals[1:].reshape(2, 1, -1))

    def compute_max_abs(self) -> np.ndarray:
        xp = self.xp
        return self.reduce_blocks(
            lambda rows: xp.max(xp.abs(self.read_rows(rows)), axis=0),
            16 * self.column_count,
            xp.maximum,
        )

    def make_gradient_function(
        self, weights: Array, loss: ResidualLoss, origin: np.ndarray | None = None
    ) -> GradientFunction:
        xp, shift = self.xp, self.copy_to_device(0.0 if origin is None else origin)

        def sum_block(coef: Array, intercept: float, rows: slice) -> Array:
            values = self.read_rows(rows) - shift
            X, y = values[:, :-1], values[:, -1]
            predictor = X @ coef + intercept
            terms = [
                loss.compute_gradient_hessian(y, predictor, xp)[0],
                loss.compute_value(y, predictor, xp),
            ]
            if weights is not None:  # a row of weight zero may overflow
                terms = [xp.where(weights[rows] > 0, weights[rows] * t, 0.0) for t in terms]
            return xp.concat([terms[0] @ X, xp.stack([xp.sum(term) for term in terms])])

        def compute_gradient(coef: np.ndarray, intercept: float) -> np.ndarray:
            function = partial(sum_block, self.copy_to_device(coef), intercept)
            return self.diagnose_nonfinite(
                self.reduce_blocks(function, 24 * self.column_count + 96)
            )

        return compute_gradient

    def require_finite(self, *, allow_nan: bool = False) -> None:
        xp = self.xp
        for rows in self.split_rows(24 * self.column_count):
            values = self.read_rows(rows)
            is_invalid = xp.isinf(values) if allow_nan else ~xp.isfinite(values)
            if xp.any(is_invalid):
                index = int(xp.argmax(xp.astype(xp.reshape(is_invalid, (-1,)), xp.uint8)))
                row, column = divmod(index, self.column_count)
                location = (
                    f"{self.describe_column(column)}, row {self.first_row + rows.start + row}"
                )
                raise make_nonfinite_error(float(values[row, column]), location)


@choose_origins.register
def _choose_device_origins(
    X: DeviceMatrix, weights: Array, codes: Array, class_count: int
) -> np.ndarray:
    return np.tile(moments.compute_sample_quartiles(X, weights)[1], (class_count, 1))
