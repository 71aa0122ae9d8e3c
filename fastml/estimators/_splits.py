"""The parameter `cv`: its conversion to `Folds`, and the folds of batches."""

from collections.abc import Iterable
from functools import partial
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping

from fastml._data import ArrayLike, MatrixLike
from fastml._data.input_types import DASK, STREAM
from fastml._data.sources import Batch, BatchReducer, BatchSource, BatchStatistics
from fastml._errors import make_parameter_error
from fastml._matrix import DesignMatrix
from fastml.estimators._base import check_integer
from fastml.estimators._streaming import StreamingMixin
from fastml.moments.fold_scores import METRICS
from fastml.moments.folds import Folds
from fastml.moments.summaries import Summaries, reduce_batch_by_fold

_CONSUMER_METHODS = {"estimator": "fit", "scorer": "score", "splitter": "split"}


# A number of folds, None for five, any object with a `split` method, or an iterable of its splits.
type Splitter = Any


def as_folds(
    cv: Splitter,
    X: MatrixLike,
    y: ArrayLike | None,
    row_count: int,
    groups: ArrayLike | None = None,
    *,
    classifier: bool = False,
    **params: object,
) -> Folds:
    """Read `cv` as scikit-learn does: None for five folds, a number, a splitter or its splits."""
    if (fold_count := count_folds(cv)) and not classifier:
        return Folds.make_contiguous(row_count, fold_count)
    from sklearn.model_selection import check_cv  # slow to import

    if isinstance(cv, str) or not (
        isinstance(cv, Integral | Iterable | None) or hasattr(cv, "split")
    ):
        raise make_parameter_error("cv", "a number of folds, a splitter or its splits", cv)
    if isinstance(cv, Iterable) and not hasattr(cv, "split"):
        cv = list(map(_as_index_pair, cv))
    splitter = check_cv(cv, y, classifier=classifier)
    if isinstance(X, DesignMatrix):  # an encoded table, which a splitter cannot index
        X = np.empty((row_count, 0))
    return Folds.from_splits(row_count, splitter.split(X, y, groups, **params))


def _as_index_pair(split: Iterable[ArrayLike]) -> tuple[ArrayLike, ArrayLike]:
    try:
        train, test = split
    except (TypeError, ValueError):
        raise ValueError(
            "cv must be a number of folds, a splitter, or (train, test) pairs of row indices, "
            f"but it holds {split!r:.60}."
        ) from None
    return train, test


def count_folds(cv: Splitter) -> int | None:
    """Return the number of folds if `cv` is unshuffled k-fold, which batches need, or None."""
    if cv is None or isinstance(cv, Integral):
        return 5 if cv is None else check_integer("cv", cv, 2)
    from sklearn.model_selection import KFold  # slow to import

    return cv.n_splits if type(cv) is KFold and not cv.shuffle else None


class CrossValidationMixin(StreamingMixin):
    """A model that is selected by `cv`. Its summary of a batch has a part for each fold."""

    # Only the splitter's request decides whether `fit` receives `groups`.
    __metadata_request__fit: ClassVar = {"groups": False}
    cv: Splitter

    def get_metadata_routing(self) -> MetadataRouter:
        """Return the router of metadata from `fit` to `cv`, and to any estimator or scorer."""
        router = MetadataRouter(owner=self).add_self_request(super().get_metadata_routing())
        for name, consumer in self._get_consumers().items():
            mapping = MethodMapping().add(caller="fit", callee=_CONSUMER_METHODS[name])
            router.add(method_mapping=mapping, **{name: consumer})
        return router

    def _get_consumers(self) -> dict[str, object]:
        """Return the objects that `fit` routes metadata to, by a key of `_CONSUMER_METHODS`."""
        return {"splitter": self.cv}

    def _get_streaming_error(self) -> str | None:
        if not (isinstance(self.cv, Integral) or count_folds(self.cv)):
            return f"cv={self.cv!r:.60} needs all the rows in memory; give a number of folds."
        if (scoring := getattr(self, "scoring", None)) not in (None, *METRICS):
            return f"scoring={scoring!r} needs all the rows in memory; use one of {METRICS}."
        return None

    def _count_folds(self) -> int:
        return count_folds(self.cv) or 1

    def _interleaves_folds(self) -> bool:
        """Return True if row i is in fold i mod k even where the row count is known."""
        return False

    def _make_batch_reducer(self) -> BatchReducer:
        return partial(reduce_batch_by_fold, n_folds=self._count_folds())

    def _reduce_source(
        self, source: BatchSource, first_row: int, *, is_whole: bool
    ) -> BatchStatistics:
        reducer = self._make_table_reducer(is_continued=first_row > 0)
        if self._count_folds() > 1:
            # A list of batches has the folds of an iterator. Dask counts to set `Batch.start`.
            is_table = source.input_type != STREAM
            is_consecutive = is_table and is_whole and not self._interleaves_folds()
            row_count = source.count_rows() if is_consecutive or source.input_type == DASK else None
            reducer = partial(
                _reduce_with_offset, reducer, first_row, row_count if is_consecutive else None
            )
        return source.reduce_batches(reducer)

    def _get_fold_summaries(self, statistics: BatchStatistics) -> Summaries:
        """Return the summary of `statistics`, which must have the current number of folds."""
        statistics.summary.require(self._count_folds())
        return statistics.summary


def _reduce_with_offset(
    reducer: BatchReducer, first_row: int, total_row_count: int | None, batch: Batch
) -> object:
    return reducer(batch._replace(start=first_row + batch.start, total=total_row_count))
