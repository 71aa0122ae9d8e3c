"""`partial_fit`, `merge` and batch sources, for models that are fitted from summary statistics."""

from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.exceptions import NotFittedError

from fastml._data import ArrayLike, MatrixLike
from fastml._data.input_types import get_input_type
from fastml._data.integers import check_narrow_ranges
from fastml._data.sources import (
    Batch,
    BatchReducer,
    BatchSource,
    BatchStatistics,
    as_source,
    reduce_batch,
)
from fastml._data.sources.stream import get_column_names
from fastml._data.targets import check_target_order, get_target_labels
from fastml._matrix import DesignMatrix
from fastml.estimators._base import Estimator
from fastml.estimators._state import (
    LazyAttribute,
    delete_attributes,
    get_assigned_attributes,
    make_atomic,
)
from fastml.moments.factored import MAX_STORED_ORDER


@dataclass(frozen=True)
class StreamingState:
    """The statistics of all rows so far. `is_pending` if the model has yet to be solved."""

    statistics: BatchStatistics | None = None
    is_pending: bool = False


class StreamingMixin(Estimator):
    """A subclass defines `_result_names`, `_make_batch_reducer` and `_fit_statistics`.

    Its `fit` starts with `_fit_source` and, for data in memory, ends with `_store_summary`.
    `partial_fit` deletes the attributes in `_result_names`; reading one of them solves for all.
    """

    verbose: int
    _result_names: ClassVar[tuple[str, ...]] = ()
    _streaming_state: StreamingState = StreamingState()

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        for name in cls._result_names:
            if not hasattr(cls, name):
                setattr(cls, name, attribute := LazyAttribute(StreamingMixin._solve_if_pending))
                attribute.__set_name__(cls, name)

    def __dir__(self) -> list[str]:
        with suppress(NotFittedError):
            self._solve_if_pending()  # the solve determines which results exist
        return super().__dir__()

    def _make_batch_reducer(self) -> BatchReducer:
        """Return the function that computes a batch's summary."""
        raise NotImplementedError

    def _fit_statistics(self, statistics: BatchStatistics) -> None:
        """Set the fitted attributes."""
        raise NotImplementedError

    def _get_streaming_error(self) -> str | None:
        """Return the reason why the parameters need all rows in memory, or None."""
        return None

    def _make_table_reducer(self, *, is_continued: bool) -> BatchReducer:
        """Return the reducer of raw batches. Rows that continue a fit to numbers are numbers."""
        reducer = self._make_batch_reducer()
        return reducer if is_continued and not self._schema else self._wrap_batch_reducer(reducer)

    def _reduce_source(
        self, source: BatchSource, first_row: int, *, is_whole: bool
    ) -> BatchStatistics:
        return source.reduce_batches(self._make_table_reducer(is_continued=first_row > 0))

    def _fit_source(
        self,
        X: MatrixLike,
        y: ArrayLike | None,
        sample_weight: ArrayLike | None,
        groups: ArrayLike | None = None,
    ) -> bool:
        """Fit to X and return True if it is a source of batches. Otherwise return False."""
        source = as_source(X, y, sample_weight, verbose=bool(self.verbose))
        if source is None:
            return False
        if reason := self._get_streaming_error():
            raise TypeError(f"X is {source.input_type}, but {reason}")
        if groups is not None:
            raise TypeError(f"X is {source.input_type}, but groups need every row in memory.")
        self._solve_statistics(self._reduce_source(source, 0, is_whole=True))
        return True

    def _require_transformable(self, X: MatrixLike) -> None:
        """Raise TypeError for a source that `transform` cannot read, before a fit consumes it."""
        if get_input_type(X):
            self._read_matrix(X, is_whole=False)

    def _solve_statistics(self, statistics: BatchStatistics) -> None:
        check_narrow_ranges(statistics.narrow_ranges)
        self._fit_statistics(self._prepare_statistics(statistics))
        self._streaming_state = StreamingState(statistics)

    def _store_summary(
        self, summary: object, X: DesignMatrix, flat_y: bool = False, y: ArrayLike | None = None
    ) -> None:
        """Store the `summary` that `partial_fit` continues from, which may be None.

        A regressor passes `y`, whose column order later calls must match.
        """
        labels = None if flat_y or y is None else get_target_labels(y)
        layout = X.row_count, X.column_count, X.names, X.dtype
        self._streaming_state = StreamingState(
            BatchStatistics(summary, *layout, flat_y, labels, schema=self._schema)
        )

    def _get_statistics(self) -> BatchStatistics | None:
        """Return the mergeable statistics of all rows so far, or None if there are no rows."""
        statistics = self._streaming_state.statistics
        if statistics is not None and statistics.summary is None:
            raise ValueError(
                f"This fit kept no summary statistics to continue from, as with over "
                f"{MAX_STORED_ORDER} columns or some wide, collinear or uncentered fits. "
                "Pass the first batch to partial_fit too."
            )
        return statistics

    def _get_mergeable_statistics(self) -> BatchStatistics | None:
        statistics = self._streaming_state.statistics
        if schema := statistics and statistics.schema:
            schema.check_summarizable()
            if schema.missing_counts.any() and not schema.flags_missing:
                raise ValueError(
                    'A fit that imputed numbers with missing="mean" cannot continue, since more '
                    "rows change the means. Pass the first batch to partial_fit too."
                )
        return self._get_statistics()

    def _check_target_order(self, y: object) -> None:
        statistics = self._streaming_state.statistics
        if statistics is not None and statistics.target_labels:
            check_target_order(get_target_labels(y), statistics.target_labels)

    def partial_fit(
        self, X: MatrixLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Add rows to those seen so far. Any batching gives the model that one `fit` would.

        The model is solved when a result is next read. An invalid batch changes nothing.

        Parameters
        ----------
        X : (n, d) array or table, or a source of batches as `fit` takes
        y : array, optional
        sample_weight : (n,) array, optional

        Returns
        -------
        self
        """
        previous = self._streaming_state.statistics
        first_row = previous.row_count if previous else 0
        if source := as_source(X, y, sample_weight, verbose=bool(self.verbose), is_whole=False):
            return self._add_statistics(self._reduce_source(source, first_row, is_whole=False))
        reducer = self._make_table_reducer(is_continued=previous is not None)
        matrix = self._read_matching_matrix(X) if previous else self._read_matrix(X, is_whole=False)
        batch = Batch(matrix, y, sample_weight, first_row, table=X)
        return self._add_statistics(reduce_batch(batch, reducer))

    @make_atomic
    def merge(self, other: Self) -> Self:
        """Add the rows that another model of this class has seen, as in another process.

        Returns
        -------
        self
        """
        if type(other) is not type(self):
            raise TypeError(f"Cannot merge a {type(other).__name__} into a {type(self).__name__}.")
        if reason := self._get_streaming_error():
            raise ValueError(f"Cannot merge: {reason}")
        statistics = other._get_mergeable_statistics()
        return self._add_statistics(statistics) if statistics else self

    def set_params(self, **params: object) -> Self:
        """Set parameters. The results do not change until the next fit or batch."""
        with suppress(NotFittedError):
            self._solve_if_pending()
        return super().set_params(**params)

    def _add_statistics(self, statistics: BatchStatistics) -> Self:
        if previous := self._get_mergeable_statistics():
            statistics = previous.merge(statistics)
        delete_attributes(self, *self._result_names)
        if not self._streaming_state.is_pending:
            self._store_schema(statistics.schema)
            self._store_features(statistics.make_empty_matrix())
        self._streaming_state = StreamingState(statistics, is_pending=True)
        return self

    def _require_fitted(self) -> None:
        self._solve_if_pending()
        super()._require_fitted()

    def _solve_if_pending(self) -> None:
        if self._streaming_state.is_pending:
            self._solve_pending()

    @make_atomic
    def _solve_pending(self) -> None:
        user_edits = get_assigned_attributes(self, *self._result_names)  # since the last batch
        assert self._streaming_state.statistics is not None
        try:
            self._solve_statistics(self._streaming_state.statistics)
        except (ValueError, np.linalg.LinAlgError) as error:
            # Both an AttributeError and a ValueError, so `hasattr` keeps working.
            raise NotFittedError(f"The rows so far give no model: {error}") from error
        for name, value in user_edits.items():
            setattr(self, name, value)


class StreamingTransformer(TransformerMixin, StreamingMixin, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    def fit_transform(
        self, X: MatrixLike, y: ArrayLike | None = None, **fit_params: object
    ) -> np.ndarray:
        """Fit to X, then transform it."""
        self._require_transformable(X)
        return super().fit_transform(X, y, **fit_params)


def filter_ignored_target(y: ArrayLike | None) -> ArrayLike | None:
    """Return an ignored `y` only if it names columns, which a source must exclude from X."""
    return y if get_column_names(y) else None
