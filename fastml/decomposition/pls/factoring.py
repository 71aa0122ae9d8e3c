"""The choice of a Gram factor of X and y: that of their moments, or the centered rows.

The rows are the dual form: a component costs two products with them, and no d x d matrix exists.
"""

import numpy as np

from fastml._data import require_memory
from fastml._kernels.linear.pls import center_columns
from fastml._matrix import DesignMatrix
from fastml._matrix.weight_statistics import compute_weight_statistics
from fastml._matrix.weights import count_positive_weights
from fastml.moments import FactoredMoments
from fastml.moments.factored import MAX_STORED_ORDER
from fastml.moments.limits import MIN_MAGNITUDE

_MAX_COPIED_VALUES = 2**24  # of a tall X
_FEW_ROWS = 256  # centering this many is faster than setting up a pass


def has_few_rows(Xy: DesignMatrix, target_count: int) -> bool:
    """Return True if a triangular factor would be little smaller than the rows."""
    return Xy.row_count <= 3 * (Xy.column_count - target_count) + _FEW_ROWS


def is_dual_cheaper(Xy: DesignMatrix, target_count: int, n_components: int) -> bool:
    """Return True if the centered rows are a cheaper factor than that of the moments."""
    n, d = Xy.row_count, Xy.column_count - target_count
    if has_few_rows(Xy, target_count):
        return True
    dual_ns = n * d * (3 + n_components * (0.5 + 0.05 * target_count))
    is_cheaper = dual_ns < Xy.estimate_cost("moments")
    return is_cheaper and d > MAX_STORED_ORDER and n * d <= _MAX_COPIED_VALUES


def center_rows(Xy: DesignMatrix, weights: np.ndarray | None) -> FactoredMoments | None:
    """Return moments whose factor is the centered rows.

    The result is None for NaN, extreme magnitudes or no weight, which the general pass handles.
    """
    n, d = Xy.shape
    if not (count := count_positive_weights(weights, n)):
        return None
    require_memory(8 * n * d, f"centering {n:,} rows of {d:,} columns", "use fewer columns")
    statistics = compute_weight_statistics(weights)
    factor, sums = np.ascontiguousarray(Xy.copy_rows(slice(0, n))), np.zeros((3, d))
    row_weights = np.ones(n) if weights is None else weights.copy()
    center_columns(factor, row_weights, int(row_weights.argmax()), sums)
    total_weight = statistics["total"] if statistics else float(n)
    if not max(abs(sums).max(), total_weight) < 1 / MIN_MAGNITUDE:
        return None
    means = np.array([total_weight]), sums[:1], sums[1:2]
    return FactoredMoments(*means, count, Xy.eps, roots=(factor,), weight_statistics=statistics)
