"""The interface of sources for iterative methods, and the detection of changes between passes."""

from collections.abc import Callable
from typing import Any, Protocol, Self

import numpy as np

from fastml._data.deferred import DeferredMatrix
from fastml._matrix import FLOAT32, DesignMatrix

from .protocol import Batch, BatchSource, BatchStatistics

_SAMPLE_ROWS, _SAMPLE_CELLS = 64, 2**14
_CHECKSUM_ULPS = 8  # upstream tasks, such as BLAS products, may round differently in each pass

# Returns a summary and the batch's next state. It must not modify the previous state.
type StatefulReducer = Callable[[Batch, Any], tuple[Any, Any]]


class RepeatableSource(BatchSource, Protocol):
    """A Dask collection, a lazy table, or a stream that can be iterated again.

    An iterative method needs no code for a particular source::

        source = as_repeatable_source(X, y, sample_weight)  # None if X is in memory
        matrix = source.prepare_passes().make_example_matrix()  # columns, names and dtype
        while not is_converged:  # one pass for each Newton step
            reducer = partial(compute_newton_sums, coef)
            gradient, hessian = source.reduce_batches(reducer).summary.parts
            coef = coef - solve(hessian, gradient)

    The reducer maps a `Batch` to a value that adds, such as an array or `Summaries`, by the code
    that the method runs on rows in memory. It must pickle, and must not keep the batch. Every pass
    has the same batches with the same `Batch.start`, or raises ValueError. A `LinearProblem` with
    a `source` gets these passes from `DistributedObjective`.
    """

    may_have_weights: bool  # if False, the total weight is the row count

    def prepare_passes(self) -> Self:
        """Count the rows, and compare each later pass with the one before it."""

    def make_example_matrix(self) -> DesignMatrix:
        """Return one row with the columns, names and dtypes of `select_features`."""

    def select_features(self) -> Any:
        """Return X as input for another call, without the targets and weights."""

    def map_batches(self, reducer: StatefulReducer, states: Any) -> tuple[BatchStatistics, Any]:
        """Map each batch and its state (initially None) to a summary and a new state.

        Return the merged summaries, and the `states` argument of the next call.
        """


def _take_rows(values: Any, indices: np.ndarray) -> np.ndarray:
    if hasattr(values, "take") and not isinstance(values, np.ndarray):  # pandas or Arrow
        return np.asarray(values.take(indices))
    return np.asarray((values if hasattr(values, "shape") else np.asarray(values))[indices])


def compute_checksum(batch: Batch) -> np.ndarray:
    """Return order-dependent column sums of a sample of rows, and their rounding tolerances."""
    X = batch.X
    sample_size = min(max(_SAMPLE_CELLS // X.column_count, 2), _SAMPLE_ROWS, X.row_count)
    indices = np.arange(sample_size) * X.row_count // sample_size
    if isinstance(X, DeferredMatrix) and not X.is_numeric:
        samples, dtype = [X.hash_rows(indices)], FLOAT32
    else:
        samples, dtype = [X.copy_rows(indices)], X.dtype
    epsilons = [np.full(X.column_count, np.finfo(dtype).eps)]
    for values in batch.y, batch.sample_weight:
        if not (values is None or np.isscalar(values)):
            sample = _take_rows(values, indices).reshape(sample_size, -1)
            if sample.dtype.kind in "biuf":
                samples.append(sample)
                eps = np.finfo(sample.dtype).eps if sample.dtype.kind == "f" else 0.0
                epsilons.append(np.full(sample.shape[1], eps))
    terms = np.hstack(samples) * np.sqrt(np.arange(1, sample_size + 1))[:, None]
    with np.errstate(all="ignore"):  # the fit reports NaN and infinity
        return np.array([terms.sum(0), _CHECKSUM_ULPS * np.hstack(epsilons) * abs(terms).sum(0)])


def is_changed(checksum: np.ndarray, expected: np.ndarray) -> bool:
    """Return True if a batch's `checksum` differs from that of an earlier pass."""
    return checksum.shape != expected.shape or (abs(checksum[0] - expected[0]) > expected[1]).any()
