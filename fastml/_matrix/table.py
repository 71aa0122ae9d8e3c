"""`TableMatrix`: categorical and numeric columns in any order, with fused passes over both."""

import operator
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from fastml import _threading
from fastml._errors import check_column_count
from fastml._kernels.strided_blocks import Reader, describe_blocks
from fastml._matrix.weights import select_optional
from fastml.objectives import ResidualLoss

from .base import DesignMatrix, Operation
from .block import BlockMatrix
from .categorical import CategoricalMatrix
from .centered import CenteredMatrix, LateCenteredMatrix
from .parts import FLOAT64, ComputedColumns, Part, Selection
from .passes import levels as passes
from .passes import product
from .passes.gradient import GradientFunction
from .statistics import ClassMoments


class _NumericColumns(DesignMatrix):
    """The numeric `parts` of a table, whose errors name the table's columns."""

    __slots__ = ("_columns", "parts")
    parts: Sequence[Part]

    def __init__(self, table: "TableMatrix") -> None:
        parts = [part for part in table.parts if not isinstance(part, CategoricalMatrix)]
        self.parts, self._columns = parts or [np.empty((table.row_count, 0))], table.numeric_columns
        self.row_count, self.column_count, self.ndim = table.row_count, len(self._columns), 2
        self.arguments = table.arguments

    def describe_column(self, column: int) -> str:
        return super().describe_column(self._columns.item(column))

    def list_row_blocks(self) -> list[slice]:
        return super().list_row_blocks() if self.column_count else []


class TableMatrix(BlockMatrix):
    """A `BlockMatrix` with at least one `CategoricalMatrix`, whose indicators are never formed.

    Attributes
    ----------
    categoricals : list of CategoricalMatrix
        In order of their column counts, which keeps the rows of level sums short.
    numeric_columns : ndarray of int
        The indices of all other columns.
    slot_columns : ndarray of int
        The column of each slot of `categoricals`, or -1. See `fastml._kernels.linear.levels`.
    """

    def __init__(self, blocks: Sequence[DesignMatrix]) -> None:
        super().__init__(blocks)
        pairs = [(b, span) for b, span in self._list_blocks() if isinstance(b, CategoricalMatrix)]
        self._categorical_blocks = sorted(pairs, key=lambda pair: pair[0].column_count)
        self.categoricals = [block for block, _ in self._categorical_blocks]

    @cached_property
    def slot_columns(self) -> np.ndarray:
        ranges = [np.arange(span.start, span.stop + 1) for _, span in self._categorical_blocks]
        for columns in ranges:
            columns[-1] = -1
        return np.concatenate(ranges)

    @cached_property
    def numeric_columns(self) -> np.ndarray:
        is_numeric = np.ones(self.column_count, bool)
        for _, span in self._categorical_blocks:
            is_numeric[span] = False
        return is_numeric.nonzero()[0].copy()

    @property
    def numeric(self) -> DesignMatrix:
        """The columns `numeric_columns`."""
        return _NumericColumns(self)

    def expand_to_slots(self, values: np.ndarray) -> np.ndarray:
        """Return the row of `values` for each slot's column, and zeros for a slot without one."""
        if not len(values):
            return np.zeros((len(self.slot_columns), *values.shape[1:]))
        out = values.take(self.slot_columns, axis=0).astype(FLOAT64, order="C", copy=False)
        out[self.slot_columns < 0] = 0
        return out

    def collect_columns(self, values: np.ndarray) -> np.ndarray:
        """Reorder `values` for the first numeric columns and then all slots to column order."""
        numeric_count = len(values) - len(self.slot_columns)
        out = np.empty((len(values) - len(self.categoricals) + 1, *values.shape[1:]))
        out[self.numeric_columns[:numeric_count]] = values[:numeric_count]
        out[self.slot_columns] = values[numeric_count:]
        return out[:-1]

    def list_categorical_blocks(self) -> list[tuple[CategoricalMatrix, slice]]:
        return self._categorical_blocks

    def estimate_cost(self, operation: Operation) -> float:
        k, m = len(self.categoricals), len(self.numeric_columns)
        if operation == "product":
            return self.row_count * (0.4 * m + k)
        if operation == "moments":
            return self.row_count * (m * (1 + 0.024 * m) + passes.estimate_sums_row_ns(k, m, True))
        return DesignMatrix.estimate_cost(self, operation)

    def _has_numeric_suffix(self, column_count: int) -> bool:
        first = self.column_count - column_count
        return all(span.stop <= first for _, span in self._categorical_blocks)

    def center_columns(
        self, weights: np.ndarray | None, *, center: bool = True, drop_zero_weights: bool = False
    ) -> CenteredMatrix:
        return CenteredTableMatrix(self, weights, center, drop_zero_weights)

    def _make_numeric_multiplier(
        self, matrix: np.ndarray, origins: np.ndarray, offset: np.ndarray | float, by_class: bool
    ) -> tuple[product.Multiplier, Reader, np.ndarray]:
        """Return `product.make_multiplier` for the numeric columns, and for each class the product
        of the indicators' origins. Without classes, the multiplier subtracts that already."""
        check_column_count(self.column_count, len(matrix))
        columns, late_origins = self.numeric_columns, origins.copy()
        late_origins[:, columns] = 0
        corrections = np.einsum("kj,jt->kt", late_origins, matrix, dtype=FLOAT64)
        offsets = offset - corrections[0] * (not by_class)
        arguments = matrix[columns], origins[:, columns], offsets, by_class
        multiply, reader = product.make_multiplier(self.numeric, *arguments)
        return multiply if len(columns) else _make_filler(offsets), reader, corrections

    def _estimate_product_row_ns(self, width: int) -> float:
        entry_count = len(self.numeric_columns) / 4 + len(self.categoricals)
        return (entry_count + 1) * (1 + 0.2 * width)

    def compute_product(
        self,
        matrix: np.ndarray,
        shift: np.ndarray | None = None,
        offset: np.ndarray | float | None = None,
        dtype: DTypeLike = FLOAT64,
    ) -> np.ndarray:
        origins = np.zeros((1, self.column_count)) if shift is None else shift[None]
        out, offset = np.empty((self.row_count, matrix.shape[1])), 0.0 if offset is None else offset
        multiply, reader, _ = self._make_numeric_multiplier(matrix, origins, offset, False)
        add_products = passes.make_level_adder(self, matrix)

        def run_task(blocks: np.ndarray, start: int, stop: int) -> bool:
            is_finite = multiply(blocks, start, stop, None, out[start:stop])
            add_products(self.categoricals, start, out[start:stop])
            return is_finite

        row_ns = self._estimate_product_row_ns(matrix.shape[1])
        if not (
            out.size and self.numeric.map_blocks(run_task, row_ns, operator.and_, reader=reader)
        ):
            self.require_finite()
        return out.astype(dtype, copy=False)

    def _make_product_part(
        self, matrix: np.ndarray, origins: np.ndarray, codes: np.ndarray | None
    ) -> ComputedColumns:
        by_class, width, numeric_parts = codes is not None, matrix.shape[1], self.numeric.parts
        multiply, reader, corrections = self._make_numeric_multiplier(matrix, origins, 0, by_class)
        add_products = passes.make_level_adder(self, matrix)

        def compute(selection: Selection) -> np.ndarray:
            values = [part[selection] for part in numeric_parts]
            out = np.empty((len(values[0]), width))
            selected_codes = select_optional(codes, selection)
            multiply(describe_blocks(values, reader), 0, len(out), selected_codes, out)
            add_products([column.select_rows(selection) for column in self.categoricals], 0, out)
            if selected_codes is not None:
                out -= corrections.take(selected_codes, axis=0)
            return out

        row_ns = self._estimate_product_row_ns(width)
        return ComputedColumns(compute, (self.row_count, width), row_ns=row_ns)

    def compute_transpose_product(self, matrix: np.ndarray) -> np.ndarray:
        with _threading.limit_blas_threads():
            numeric_sums = self.numeric.compute_transpose_product(matrix)
        slot_sums = passes.compute_slot_sums(self, np.require(matrix, FLOAT64, "A"))
        return self.collect_columns(np.concatenate([numeric_sums, slot_sums]))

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
        return passes.compute_moments(self, weights, codes, class_count, center, allow_underflow)

    def compute_residual_sums(
        self,
        weights: np.ndarray | None,
        origin: np.ndarray,
        coef: np.ndarray,
        prediction_at_origin: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if self._has_numeric_suffix(coef.shape[1]):
            return passes.compute_residual_sums(self, weights, origin, coef, prediction_at_origin)
        return super().compute_residual_sums(weights, origin, coef, prediction_at_origin)

    def make_gradient_function(
        self, weights: np.ndarray | None, loss: ResidualLoss, origin: np.ndarray | None = None
    ) -> GradientFunction:
        if self._has_numeric_suffix(1):
            return passes.make_gradient_function(self, weights, loss, origin)
        return super().make_gradient_function(weights, loss, origin)

    def require_finite(self) -> None:
        self.numeric.require_finite()


class CenteredTableMatrix(LateCenteredMatrix):
    """The `CenteredMatrix` of a `TableMatrix`. Only the numeric columns have nonzero origins."""

    def __init__(
        self, X: TableMatrix, weights: np.ndarray | None, center: bool, drop_zero_weights: bool
    ) -> None:
        super().__init__(X, weights, center=center, drop_zero_weights=drop_zero_weights)
        self._cache, self._has_statistics = None, True
        table = self.source
        assert isinstance(table, TableMatrix)
        for block, span in table.list_categorical_blocks():
            self.origins[:, span] = 0
            moments = block.compute_column_moments(self.weights, self.origins[0, span])
            if center:
                self._offsets[:, span] = moments.offsets
                moments = block.compute_column_moments(self.weights, moments.offsets[0])
            self._norms[span] = np.sqrt(moments.sums_of_squares[0])
        if len(columns := table.numeric_columns):
            numeric = CenteredMatrix(table.numeric, self.weights, center=center)
            self.origins[:, columns], self._offsets[:, columns] = numeric.origins, numeric.offsets
            self._norms[columns] = numeric.column_norms

    def _apply_scale(self, matrix: np.ndarray) -> np.ndarray:
        return matrix * self._get_column_factors()[:, None]


def _make_filler(offsets: np.ndarray) -> Callable[..., bool]:
    """Return the multiplier of a matrix without columns."""

    def fill_rows(
        _blocks: object, _start: int, _stop: int, _codes: object, out: np.ndarray
    ) -> bool:
        out[:] = offsets
        return True

    return fill_rows
