"""The targets and offsets of a generalized linear model, in memory or in batches."""

from collections.abc import Callable

import numpy as np

from fastml._data import ArrayLike
from fastml._data.inputs import as_columns
from fastml._data.sources import Batch
from fastml._data.sources.encoded import map_source as map_source
from fastml._matrix import DesignMatrix

# Maps a batch and its validated weights to the targets and weights of the loss.
type TargetEncoder = Callable[[Batch, np.ndarray | None], tuple[np.ndarray, np.ndarray | None]]


def read_finite_values(matrix: DesignMatrix) -> np.ndarray:
    """Return `matrix` as a float64 array, which is a vector if it has one column."""
    values = matrix.read_vector() if matrix.column_count == 1 else matrix.read_values()
    xp = matrix.xp
    if not xp.all(xp.isfinite(values)):
        matrix.require_finite()
    return values


def read_offset(
    offset: ArrayLike | None, X: DesignMatrix, predictor_count: int
) -> np.ndarray | None:
    """Return `offset` in float64 on the device of X: a vector, or a column for each predictor."""
    if offset is None:
        return None
    if not isinstance(offset, str) and np.isscalar(offset):
        offset = np.full((X.row_count, predictor_count), offset)
    matrix = as_columns(offset, X, "offset")
    if matrix.column_count != predictor_count:
        expected = f"a column for each of the {predictor_count} classes"
        raise ValueError(
            f"offset must be {expected if predictor_count > 1 else 'one column'}, "
            f"got {matrix.column_count} column{'s' * (matrix.column_count > 1)}."
        )
    return read_finite_values(matrix)


def encode_batch(encode_targets: TargetEncoder, predictor_count: int, batch: Batch) -> Batch:
    """Return `batch` with the validated float64 vectors of a loss."""
    weights, X = batch.read_weights(), batch.X
    if weights is None or X.xp.any(weights > 0):
        targets, weights = encode_targets(batch, weights)
    else:  # a batch without weight may have a placeholder for y
        targets = X.xp.zeros_like(weights)
    offset = read_offset(batch.offset, X, predictor_count)
    return batch._replace(y=targets, sample_weight=weights, offset=offset)
