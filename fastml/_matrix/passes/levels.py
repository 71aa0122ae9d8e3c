"""Fused passes over the categorical and numeric columns of a table."""

import operator
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np

from fastml import _threading
from fastml._kernels import packing
from fastml._kernels.cpu import VECTOR_BYTES
from fastml._kernels.linear import levels as kernels
from fastml._kernels.linear.levels import BLOCK_ROWS, ROW_BASE, ROW_SIZE
from fastml._matrix.categorical import CategoricalMatrix
from fastml._matrix.dense import DenseMatrix
from fastml._matrix.memory import require_memory
from fastml._matrix.parts import FLOAT64
from fastml._matrix.statistics import MAX_CANCELLATION, ClassMoments
from fastml.objectives import ResidualLoss

from . import moments, residuals
from .gradient import GradientFunction

if TYPE_CHECKING:
    from fastml._matrix.table import TableMatrix

_LANES = VECTOR_BYTES // 8
_MIN_WITHIN_FRACTION = 2.0**-44  # of an indicator's sum of squares; less is rounding error


def _round_to_vectors(count: int) -> int:
    return count + -count % _LANES


def make_code_table(columns: Sequence[CategoricalMatrix]) -> np.ndarray:
    """Return the code table that the kernels read. The caller keeps `columns` alive."""
    table, first_slot = [], 0
    for column in columns:
        codes, lookup = column.codes, column.code_slots
        addresses = codes.ctypes.data, codes.itemsize, lookup.ctypes.data
        table.append((*addresses, len(lookup) - 1, first_slot, 0, 0))
        first_slot += column.column_count + 1
    return np.array(table, np.int64)


def estimate_sums_row_ns(categorical_count: int, numeric_count: int, count_pairs: bool) -> float:
    """Return the nanoseconds per row of `LevelSums`."""
    cell_count = 2 + numeric_count / _LANES + count_pairs * categorical_count / 2
    return 0.5 * numeric_count + 0.6 * categorical_count * cell_count


class LevelSums:
    """The `FusedSums` of the kernel `add_level_sums`, for `numeric_count` numeric columns."""

    totals: np.ndarray

    def __init__(
        self, columns: Sequence[CategoricalMatrix], numeric_count: int, count_pairs: bool
    ) -> None:
        self._columns, self._numeric_count, self._count_pairs = columns, numeric_count, count_pairs
        self._width, self.table = _round_to_vectors(numeric_count + 1), make_code_table(columns)
        slot_counts = [column.column_count + 1 for column in columns]
        self.slot_bounds, self.size = list(accumulate(slot_counts, initial=0)), 0
        for fields, first, slot_count in zip(self.table, self.slot_bounds, slot_counts):  # noqa: B905
            row_size = _round_to_vectors(self._width + first * count_pairs)
            fields[ROW_BASE], fields[ROW_SIZE] = self.size - first * row_size, row_size
            self.size += slot_count * row_size
        require_memory(32 * self.size, "the sums of the categorical levels", "use fewer levels")
        self.row_ns = estimate_sums_row_ns(len(columns), numeric_count, count_pairs)

    def sum_rows(
        self, blocks: np.ndarray, start: int, stop: int, options: tuple, out: np.ndarray
    ) -> None:
        layout = self._numeric_count, self.table, self._count_pairs
        panel = packing.allocate_panel(self._width, BLOCK_ROWS, FLOAT64)
        indices = kernels.allocate_indices(self.table)
        kernels.add_level_sums(blocks, start, stop, *options, *layout, panel, indices, out)


def compute_moments(
    X: "TableMatrix",
    weights: np.ndarray | None,
    codes: np.ndarray | None,
    class_count: int,
    center: bool,
    allow_underflow: bool,
) -> ClassMoments:
    """Implement `DesignMatrix.compute_moments`. The classes are one more categorical column."""
    d, numeric = X.column_count, X.numeric_columns
    moments.require_scatter_memory(d)
    classes = [] if codes is None else [CategoricalMatrix(codes, class_count)]
    level_sums = LevelSums([*X.categoricals, *classes], len(numeric), True)
    result = moments.compute_moments(
        X.numeric, weights, codes, class_count, center, False, allow_underflow, level_sums
    )
    if codes is not None and not len(numeric):  # the class weights are summed with a column
        result.counts = np.bincount(codes, weights, class_count).astype(FLOAT64)
    origin, sums, scatter = np.zeros(d), np.zeros((class_count, d)), np.zeros((d, d))
    layout = level_sums.table, np.array(level_sums.slot_bounds), numeric, X.slot_columns
    kernels.unpack_level_sums(level_sums.totals, *layout, center, origin, sums, scatter)
    origins = origin[None].repeat(class_count, axis=0)
    origins[:, numeric] = result.origins
    if result.column_sums is not None:
        sums[0, numeric] = result.column_sums
        result.column_sums = sums[0].copy()
    offsets = sums / np.where(result.counts > 0, result.counts, 1)[:, None] * center
    if codes is not None:
        result.precision *= _center_by_class(scatter, offsets, result, numeric)
    elif center:
        offsets[:, numeric] = result.offsets
        weighted_offsets = offsets[0] * result.counts**0.5
        scatter -= weighted_offsets[:, None] * weighted_offsets
    scatter[numeric[:, None], numeric] = result.within
    result.within, result.origins, result.offsets = scatter, origins, offsets
    return result


def _center_by_class(
    scatter: np.ndarray,
    offsets: np.ndarray,
    numeric_moments: ClassMoments,
    numeric: np.ndarray,
) -> float:
    """Subtract the class means from `scatter`, and return the factor by which its error grows."""
    counts, magnitudes = numeric_moments.counts, np.abs(offsets)
    sums_of_squares = scatter.diagonal().copy()
    within = np.einsum("k,kj,kj->j", counts, magnitudes, 1 - magnitudes)
    offsets[:, numeric] = numeric_moments.offsets
    weighted_offsets = np.multiply(offsets, np.sqrt(counts)[:, None], out=magnitudes)
    with _threading.configure_blas_threads(len(scatter), _threading.SMALL_CHOLESKY):
        scatter -= weighted_offsets.T @ weighted_offsets
    np.fill_diagonal(scatter, within)
    is_varying = within > _MIN_WITHIN_FRACTION * sums_of_squares
    cancellation = (sums_of_squares[is_varying] / within[is_varying]).max(initial=0)
    is_varying[numeric] = True
    scatter[~is_varying] = scatter[:, ~is_varying] = 0  # constant within each class
    return max(float(cancellation) / MAX_CANCELLATION, 1.0)


def make_level_adder(
    X: "TableMatrix", matrix: np.ndarray
) -> Callable[[Sequence[CategoricalMatrix], int, np.ndarray], None]:
    """Return ``add(categoricals, start, out)``, which adds the indicators' part of X @ matrix."""
    slot_matrix = X.expand_to_slots(matrix)

    def add_products(columns: Sequence[CategoricalMatrix], start: int, out: np.ndarray) -> None:
        table = make_code_table(columns)
        kernels.add_level_products(table, start, slot_matrix, kernels.allocate_indices(table), out)

    return add_products


def compute_slot_sums(X: "TableMatrix", matrix: np.ndarray) -> np.ndarray:
    """Return the sum of the rows of `matrix` in each slot of X."""
    width = matrix.shape[1]
    level_sums = LevelSums(X.categoricals, width, False)
    options = False, 0, packing.stack_origins(np.zeros((1, width)), FLOAT64, by_class=False)

    def run_task(blocks: np.ndarray, start: int, stop: int) -> np.ndarray:
        level_sums.sum_rows(blocks, start, stop, options, out := np.empty(level_sums.size))
        return out

    totals = DenseMatrix([matrix]).map_blocks(
        run_task, level_sums.row_ns, operator.iadd, setup_ns=20 * level_sums.size
    )
    return totals.reshape(len(X.slot_columns), -1)[:, :width]


def compute_residual_sums(
    Xy: "TableMatrix",
    weights: np.ndarray | None,
    origin: np.ndarray,
    coef: np.ndarray,
    prediction_at_origin: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Implement `DesignMatrix.compute_residual_sums` for a numeric y."""
    (d, t), table = coef.shape, make_code_table(Xy.categoricals)
    features = Xy.numeric_columns[:-t]
    slot_coef = np.concatenate([coef[features], Xy.expand_to_slots(coef)])
    slot_origin = np.concatenate([origin[features], Xy.expand_to_slots(origin), origin[d:]])
    gradient, residual_sum, rss = residuals.compute_residual_sums(
        Xy.numeric, weights, slot_origin, slot_coef, prediction_at_origin, table
    )
    return Xy.collect_columns(gradient), residual_sum, rss


def make_gradient_function(
    Xy: "TableMatrix", weights: np.ndarray | None, loss: ResidualLoss, origin: np.ndarray | None
) -> GradientFunction:
    """Implement `DesignMatrix.make_gradient_function` for a numeric y."""
    origin = np.zeros(Xy.column_count) if origin is None else origin
    features, table = Xy.numeric_columns[:-1], make_code_table(Xy.categoricals)
    early_shift, late_shift = np.append(origin[Xy.numeric_columns], 0.0), origin[:-1].copy()
    late_shift[features] = 0
    row_ns = 2 + 0.5 * len(features) + 2 * len(table)

    def compute_gradient(coef: np.ndarray, intercept: float) -> np.ndarray:
        slot_coef = np.concatenate([coef[features], Xy.expand_to_slots(coef)])
        offset = float(intercept - np.einsum("j,j", late_shift, coef))
        model = early_shift, slot_coef, offset, loss.kernel_code, loss.epsilon

        def run_task(blocks: np.ndarray, start: int, stop: int) -> np.ndarray:
            panel = packing.allocate_panel(len(early_shift), BLOCK_ROWS, FLOAT64)
            workspaces = panel, kernels.allocate_indices(table)
            out = np.empty(len(slot_coef) + 2)
            kernels.add_gradient(
                blocks, start, stop, weights is not None, table, *model, *workspaces, out
            )
            return out

        sums = Xy.numeric.map_blocks(
            run_task, row_ns, operator.iadd, weights=weights, setup_ns=20 * len(coef)
        )
        return np.append(Xy.collect_columns(sums[:-2]) - sums[-2] * late_shift, sums[-2:])

    return compute_gradient
