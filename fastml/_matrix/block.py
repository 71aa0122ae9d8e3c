"""`BlockMatrix`: matrices of different storage formats, side by side."""

from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from fastml._errors import check_column_count
from fastml.objectives import ResidualLoss

from .base import Arguments, DesignMatrix, Operation
from .categorical import CategoricalMatrix
from .dense import DenseMatrix
from .parts import FLOAT64, ComputedColumns, Part, Selection
from .passes import sparse as sparse_passes
from .passes.gradient import GradientFunction
from .sparse import SparseMatrix
from .statistics import ClassMoments, ColumnMoments

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def make_matrix(parts: Sequence[Part], arguments: Arguments | None = None) -> DesignMatrix:
    """Return the simplest `DesignMatrix` of `parts`, which are dense or matrices themselves."""
    blocks: list[DesignMatrix] = []
    for is_matrix, group in groupby(parts, lambda part: isinstance(part, DesignMatrix)):
        members: list = list(group)
        blocks += members if is_matrix else [DenseMatrix(members)]
    if any(isinstance(block, CategoricalMatrix) for block in blocks):
        from .table import TableMatrix  # which imports this module

        matrix: DesignMatrix = TableMatrix(blocks)
    else:
        matrix = blocks[0] if len(blocks) == 1 else BlockMatrix(blocks)
    if arguments and matrix is not parts[0]:
        matrix.arguments = arguments
    return matrix


class BlockMatrix(DesignMatrix):
    """The horizontal concatenation of `blocks`, such as a sparse X and a dense y.

    Products and column statistics delegate to the blocks. Passes that couple the blocks have
    fused kernels for a leading `SparseMatrix`, and otherwise use dense blocks of rows.
    """

    def __init__(self, blocks: Sequence[DesignMatrix]) -> None:
        self.blocks, self._parts = blocks, [part for block in blocks for part in block.parts]
        bounds = list(accumulate((block.column_count for block in blocks), initial=0))
        self._spans = [slice(*pair) for pair in pairwise(bounds)]
        self.row_count, self.column_count, self.ndim = blocks[0].row_count, bounds[-1], 2
        self.arguments = [("X", range(self.column_count))]
        self._sparse = blocks[0] if isinstance(blocks[0], SparseMatrix) else None

    @property
    def parts(self) -> list[Part]:
        return self._parts

    @property
    def stored_count(self) -> int:
        return sum(block.stored_count for block in self.blocks)

    def estimate_cost(self, operation: Operation) -> float:
        if operation != "moments":
            return sum(block.estimate_cost(operation) for block in self.blocks)
        if self._sparse is None:
            return super().estimate_cost(operation)
        row_ns = sparse_passes.estimate_moments_row_ns(self._sparse, self.column_count)
        return self.row_count * row_ns

    def _list_blocks(self) -> list[tuple[DesignMatrix, slice]]:
        return list(zip(self.blocks, self._spans, strict=True))

    def _with_blocks(self, blocks: list[DesignMatrix]) -> DesignMatrix:
        return make_matrix([part for block in blocks for part in block.parts], self.arguments)

    def select_rows(self, selection: Selection) -> DesignMatrix:
        return self._with_blocks([block.select_rows(selection) for block in self.blocks])

    def split_shift(self, shift: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        late = [block.split_shift(shift[span])[1] for block, span in self._list_blocks()]
        late_shift = np.concatenate(late)
        return shift - late_shift, late_shift

    def subtract_shift(self, shift: np.ndarray | None) -> DesignMatrix:
        if shift is None:
            return self
        blocks = [block.subtract_shift(shift[span]) for block, span in self._list_blocks()]
        return self._with_blocks(blocks)

    def copy_matrix(self) -> "csr_array":
        from scipy.sparse import csr_array, hstack

        return hstack([csr_array(block.copy_matrix()) for block in self.blocks], format="csr")

    def compute_product(
        self,
        matrix: np.ndarray,
        shift: np.ndarray | None = None,
        offset: np.ndarray | float | None = None,
        dtype: DTypeLike = FLOAT64,
    ) -> np.ndarray:
        check_column_count(self.column_count, len(matrix))
        (first, span), *others = self._list_blocks()
        out = first.compute_product(matrix[span], None if shift is None else shift[span], offset)
        for _, span in others:  # slices, unlike blocks, have the column labels for errors
            block = self.slice_columns(span.start, span.stop)
            out += block.compute_product(matrix[span], None if shift is None else shift[span])
        return out.astype(dtype, copy=False)

    def _make_product_part(
        self, matrix: np.ndarray, origins: np.ndarray, codes: np.ndarray | None
    ) -> ComputedColumns:
        terms = [
            block._make_product_part(matrix[span], origins[:, span], codes)
            for block, span in self._list_blocks()
        ]

        def compute(selection: Selection) -> np.ndarray:
            out = terms[0][selection]
            for term in terms[1:]:
                out += term[selection]
            return out

        return ComputedColumns(compute, terms[0].shape, row_ns=sum(term.row_ns for term in terms))

    def compute_transpose_product(self, matrix: np.ndarray) -> np.ndarray:
        return np.concatenate([block.compute_transpose_product(matrix) for block in self.blocks])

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
        return sparse_passes.compute_moments(
            self, self._sparse, weights, codes, class_count, center, allow_float32, allow_underflow
        )

    def compute_column_moments(
        self, weights: np.ndarray | None, origin: np.ndarray
    ) -> ColumnMoments:
        moments = [
            block.compute_column_moments(weights, origin[span])
            for block, span in self._list_blocks()
        ]
        sums = np.hstack([block.sums for block in moments])
        sums_of_squares = np.hstack([block.sums_of_squares for block in moments])
        return ColumnMoments(moments[0].counts, origin[None], sums, sums_of_squares)

    def compute_max_abs(self) -> np.ndarray:
        return np.concatenate([block.compute_max_abs() for block in self.blocks])

    def compute_residual_sums(
        self,
        weights: np.ndarray | None,
        origin: np.ndarray,
        coef: np.ndarray,
        prediction_at_origin: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if self._sparse and self._sparse.column_count == len(coef):
            return sparse_passes.compute_residual_sums(
                self, self._sparse, weights, origin, coef, prediction_at_origin
            )
        return super().compute_residual_sums(weights, origin, coef, prediction_at_origin)

    def make_gradient_function(
        self, weights: np.ndarray | None, loss: ResidualLoss, origin: np.ndarray | None = None
    ) -> GradientFunction:
        if self._sparse and self._sparse.column_count == self.column_count - 1:
            return sparse_passes.make_gradient_function(self, self._sparse, weights, loss, origin)
        return super().make_gradient_function(weights, loss, origin)

    def require_finite(self) -> None:
        for span in self._spans:
            self.slice_columns(span.start, span.stop).require_finite()
