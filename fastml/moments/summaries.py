"""Tuples of mergeable statistics, such as one for each fold of the batches."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from fastml._data import require_memory
from fastml._data.schema import ColumnMap
from fastml._data.sources import Batch
from fastml._matrix import DesignMatrix
from fastml._serialization import Versioned
from fastml.moments.folds import pair_folds

from .factored import FactoredMoments, can_store_scatter, split_targets
from .factoring import compute_factored_moments
from .folds import Folds, select_weighted_rows
from .limits import MIN_MAGNITUDE
from .summary import Moments


@dataclass(frozen=True, eq=False)
class Summaries(Versioned):
    """Several mergeable statistics of one model. ``a + b`` merges them elementwise.

    Attributes
    ----------
    parts : tuple
        Values that support ``+``, or None for those without rows.
    layout : tuple
        The settings with which `parts` were computed, which must match in a merge.
    """

    parts: tuple[Any, ...]
    layout: tuple[Any, ...] = ()

    def __add__(self, other: "Summaries") -> "Summaries":
        self.require(len(other.parts), other.layout)
        pairs = zip(self.parts, other.parts, strict=True)
        parts = (b if a is None else a if b is None else a + b for a, b in pairs)
        return Summaries(tuple(parts), self.layout)

    def require(self, n_parts: int, layout: tuple[Any, ...] = ()) -> None:
        """Raise ValueError unless `n_parts` and `layout` match these statistics."""
        if len(self.parts) != n_parts or self.layout != layout:
            has_same_fold_count = len(self.parts) == n_parts
            settings = (
                (self.layout, layout)
                if has_same_fold_count
                else (len(self.parts), f"{n_parts} folds")
            )
            raise ValueError(
                "The settings differ from those of the earlier batches: {}, then {}. "
                "Use a clone to start again.".format(*settings)
            )

    def total(self) -> Any:
        """Return the merged statistics of all folds."""
        return reduce(operator.add, (part for part in self.parts if part is not None))

    def splits(self) -> list[tuple[FactoredMoments, FactoredMoments]]:
        """Return the training and validation statistics of each fold."""
        if not all(part and part.count for part in self.parts):
            raise ValueError(f"Each of the {len(self.parts)} folds needs a row of positive weight.")
        magnitudes = np.abs(np.concatenate([v for p in self.parts for v in (p.origins, *p.roots)]))
        if not magnitudes[magnitudes < MIN_MAGNITUDE].any():
            return pair_folds(self.parts)
        norms = np.abs(self.total().root()).max(axis=0)
        return pair_folds([part.drop_underflow(norms) for part in self.parts])

    def map_columns(self, column_map: ColumnMap) -> "Summaries":
        """Apply `FactoredMoments.map_columns` to each fold."""
        parts = (part and part.map_columns(column_map) for part in self.parts)
        return Summaries(tuple(parts), self.layout)

    def select_targets(self, n_features: int, targets: slice) -> "Summaries":
        """Apply `FactoredMoments.select_targets` to each fold."""
        parts = (part and part.select_targets(n_features, targets) for part in self.parts)
        return Summaries(tuple(parts), self.layout)


def reduce_batch_by_fold(
    batch: Batch,
    n_folds: int,
    features: DesignMatrix | None = None,
    expand: Callable[[DesignMatrix], DesignMatrix] = lambda X: X,
) -> Summaries:
    """Summarize X, or `features`, followed by y in each fold, independently of the batching.

    `expand` computes the fitted columns from the rows of one fold.
    """
    targets, weights, features = (
        batch.read_targets(),
        batch.read_weights(),
        features or batch.get_host_matrix(),
    )
    Xy = expand(features).concatenate_columns(targets)
    n_features = Xy.column_count - targets.column_count
    factor_row_count = n_features + split_targets(targets.column_count, n_features)[0].stop
    description = f"summarizing {n_folds:,} folds of {Xy.column_count:,} columns"
    require_memory(
        32 * n_folds * factor_row_count * Xy.column_count, description, "use fewer folds or columns"
    )

    def factor_fold(indices: range) -> FactoredMoments:
        if len(indices) == Xy.row_count:
            return compute_factored_moments(Xy, weights, n_targets=targets.column_count)
        selection = slice(indices.start, indices.stop, indices.step)
        X, fold_weights = select_weighted_rows(features, weights, selection)
        fold_Xy = expand(X).concatenate_columns(targets.gather_rows(selection))
        return compute_factored_moments(fold_Xy, fold_weights, n_targets=targets.column_count)

    try:
        parts = [
            factor_fold(indices) if indices else None for indices in _list_fold_rows(batch, n_folds)
        ]
    except ValueError:
        Xy.require_finite()  # reports the row index within the batch
        raise
    return Summaries(tuple(parts))


def _list_fold_rows(batch: Batch, n_folds: int) -> list[range]:
    """Return the batch's rows in each fold: contiguous if `total` is known, else interleaved."""
    n, start = batch.X.row_count, batch.start
    if n_folds == 1:
        return [range(n)]
    if batch.total is None:
        return [range((k - start) % n_folds, n, n_folds) for k in range(n_folds)]
    tests: Any = map(Folds.make_contiguous(batch.total, n_folds).get_test_rows, range(n_folds))
    return [range(max(test.start - start, 0), min(test.stop - start, n)) for test in tests]


def make_fold_summaries(folds: Sequence[Moments], eps: np.ndarray) -> Summaries | None:
    """Return the statistics for `partial_fit`, or None if `folds` cannot be stored."""
    if not can_store_scatter([fold.scatter for fold in folds]):
        return None
    return Summaries(tuple(FactoredMoments.of_moments(fold, eps) for fold in folds))
