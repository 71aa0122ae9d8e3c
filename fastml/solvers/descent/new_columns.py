"""The state of a descent over batches, after a batch has added levels to a categorical column."""

import numpy as np
from scipy import sparse

from fastml._data.schema import ColumnMap

from .base import OptimizerState


def insert_zero_coefficients(vector: np.ndarray, column_map: ColumnMap) -> np.ndarray:
    """Return coefficients and an intercept that predict as `vector` does, for the new columns."""
    result, is_copied = np.zeros(len(column_map.shift) + 1, vector.dtype), column_map.factors == 1
    result[column_map.targets[is_copied]] = vector[column_map.sources[is_copied]]
    result[-1] = vector[-1]
    return result


def map_state_columns(state: OptimizerState, column_map: ColumnMap) -> OptimizerState:
    """Return `state` as if the earlier rows had been encoded with the new columns."""
    sources, targets, factors, shift, d = column_map
    # Every vector has a last entry, for y or the intercept, which is unchanged.
    entries = np.append(factors, 1), (np.append(sources, d), np.append(targets, len(shift)))
    matrix, shift = sparse.csr_array(entries, (d + 1, len(shift) + 1)), np.append(shift, 0)
    result = state | {
        key: insert_zero_coefficients(state[key], column_map)
        for key in state.keys() & {"point", "average"}
    }
    if (hessian := state.get("hessian")) is not None:
        result["origin"] = state["origin"] @ matrix + shift
        result["gradient"] = state["gradient"] @ matrix
        is_diagonal = hessian.ndim == 1
        result["hessian"] = hessian @ abs(matrix) if is_diagonal else matrix.T @ hessian @ matrix
    if (rows := state.get("recent_rows")) is not None:
        result["recent_rows"] = rows @ matrix + rows[:, [-1]] @ sparse.csr_array(shift[None])
    return result
