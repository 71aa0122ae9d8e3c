"""Categorical, date and missing values in the X of a linear model."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils import Tags, _safe_indexing  # public, despite its name
from sklearn.utils.validation import validate_data

from fastml._data import ArrayLike, MatrixLike
from fastml._data.deferred import DeferredMatrix
from fastml._data.groups import split_group_columns
from fastml._data.input_types import DEVICE, EncodedInput, get_input_type
from fastml._data.inputs import check_length
from fastml._data.integers import check_narrow_ranges, compute_narrow_ranges
from fastml._data.schema import (
    ColumnMap,
    TableSchema,
    check_training_schema,
    encode_table,
    read_raw_table,
)
from fastml._data.schema.categories import Categories
from fastml._data.schema.columns import as_table_or_array, list_column_labels
from fastml._data.sources import BatchReducer, BatchStatistics, as_repeatable_source
from fastml._data.sources.stream import get_column_names
from fastml._data.tables import as_frame, convert_record_batch, is_table
from fastml._matrix import DenseMatrix, DesignMatrix
from fastml.estimators._base import Estimator, check_option
from fastml.estimators._named_columns import COLUMN_PARAMETERS, split_table
from fastml.estimators._patch.arguments import Arguments
from fastml.estimators._state import copy_attributes, delete_attributes, get_assigned_attributes
from fastml.estimators._table_batches import (
    TableOptions,
    encode_batch,
    fill_incomplete_rows,
    learn_batch_schema,
    read_first_table,
    reduce_table_batch,
)

type Continuation = Callable[[Arguments], Any]  # runs a public method on the encoded arguments
_METHODS_WITH_TARGET = "score", "summary", "compute_influence"
_MAX_ARGUMENT_COLUMNS = 4096  # a longer list of strings holds labels


class TableMixin(Estimator):
    """Encodes X before `fit`, `partial_fit`, `score`, `summary` and the row-wise methods run.

    A subclass declares the parameters `categorical_features`, `handle_unknown` and `missing`. Its
    methods then receive a `DesignMatrix` with a column for each coefficient, and arguments
    without the dropped rows. It counts as penalized unless `alpha` is 0 or it overrides
    `_is_penalized`.
    """

    categorical_features: ArrayLike | None = None
    handle_unknown: str = "error"
    missing: str = "raise"
    fit_intercept: bool
    _argument_columns: tuple[str, ...] = ()  # the columns that y and the like named in `fit`
    _offset_column: str | list[str] | None = None  # which is also the default offset of later calls

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = isinstance(self.missing, str) and self.missing != "raise"
        return tags

    @property
    def coef_names_(self) -> np.ndarray:
        """The name of each coefficient, such as "carat" or "cut[Ideal]"."""
        self._require_fitted()
        return np.array(self._list_column_names(), object)

    @property
    def n_samples_dropped_(self) -> int:
        """The number of training rows that ``missing="drop"`` excluded."""
        self._require_fitted()
        return self._schema.dropped_count if self._schema else 0

    def _is_penalized(self) -> bool:
        return bool(np.any(getattr(self, "alpha", True)))

    def _get_table_options(self) -> TableOptions:
        check_option("handle_unknown", self.handle_unknown, ("error", "ignore"))
        check_option("missing", self.missing, ("raise", "drop", "mean"))
        has_labels = self.missing == "drop" and is_classifier(self)
        return TableOptions(
            self.categorical_features, self.handle_unknown, self.missing, has_labels
        )

    def _select_model_encoding(self, schema: TableSchema) -> TableSchema:
        drop_reference = bool(self.fit_intercept) and not self._is_penalized()
        return schema.select_encoding(drop_reference=drop_reference)

    def _make_example_model(self) -> Self:
        if self._schema is None:
            return self
        self._require_fitted()
        model = copy_attributes(self, lambda _: True)
        model.handle_unknown = "ignore"
        return model

    # The hooks of `StreamingMixin`.

    def _wrap_batch_reducer(self, reducer: BatchReducer) -> BatchReducer:
        return partial(reduce_table_batch, self._get_table_options(), reducer)

    def _prepare_statistics(self, statistics: BatchStatistics) -> BatchStatistics:
        if statistics.schema is not None:
            check_training_schema(statistics.schema)
            statistics = statistics.convert_encoding(self._select_model_encoding(statistics.schema))
        self._store_schema(statistics.schema)
        return statistics

    # The handlers of the public methods.

    def _store_argument_columns(self, arguments: Arguments) -> None:
        names = [name for key in COLUMN_PARAMETERS for name in get_column_names(arguments.get(key))]
        if 0 < len(names) <= _MAX_ARGUMENT_COLUMNS:
            self._argument_columns = tuple(dict.fromkeys(names))
        else:
            delete_attributes(self, "_argument_columns")

    def _drop_argument_columns(self, X: MatrixLike) -> MatrixLike:
        """Return X without the columns that `fit` took as the target, weights or groups."""
        if not (self._argument_columns and is_table(X)):
            return X
        names = set(self._argument_columns).intersection(list_column_labels(X))
        names = names and names.difference(getattr(self, "feature_names_in_", ()))
        return as_frame(X).drop(names).to_native() if names else X

    def _encodes_arrays(self) -> bool:
        """Return False if the public methods take a NumPy array as it is."""
        is_default = (self.handle_unknown, self.missing) == ("error", "raise")
        return not (is_default and self._schema is None and self.categorical_features is None)

    def _fit_table(self, name: str, method: Continuation, arguments: Arguments) -> object:
        options, is_partial = self._get_table_options(), name == "partial_fit"
        is_continued = is_partial and hasattr(self, "n_features_in_")
        if not is_continued:
            self._store_argument_columns(arguments)
        if input_type := get_input_type(arguments["X"]):
            if input_type == DEVICE and options.needs_schema(None):
                raise TypeError(
                    f"X is {DEVICE}, but categorical_features and missing need host memory."
                )
            if not (is_partial or hasattr(self, "_streaming_state")):  # which encodes each batch
                arguments["X"] = self._learn_source(options, arguments)
            return method(arguments)
        arguments |= split_table({"self": self} | arguments)
        X = arguments["X"] = (
            self._drop_argument_columns(arguments["X"]) if is_continued else arguments["X"]
        )
        if is_continued:
            if needs_schema := self._schema is not None:
                X = self._check_query_columns(X)
        else:
            needs_schema = not isinstance(X, DesignMatrix) and options.needs_schema(X)
        if not needs_schema:
            self._store_schema(None)
            return method(arguments)
        if is_partial and hasattr(self, "_streaming_state"):
            return method(arguments | {"X": DeferredMatrix(as_table_or_array(X))})
        schema, table, is_complete = options.learn_table(
            X, arguments.get("y"), arguments.get("sample_weight"), arguments.get("offset")
        )
        if is_continued:
            assert self._schema is not None
            schema = self._schema + schema
            if not all(isinstance(table.blocks.get(j), Categories) for j in schema.levels):
                table = read_raw_table(X, None, schema.levels)
        schema = self._adopt_schema(schema, is_partial=is_partial)
        if is_complete is not None:
            _check_splitter(getattr(self, "cv", None), schema.dropped_count)
        if is_complete is not None and not is_complete.any():
            return self
        matrix = encode_table(schema, table, fill_missing=options.missing == "mean")
        arguments = self._select_rows(arguments, matrix, is_complete)
        check_narrow_ranges(None if is_partial else compute_narrow_ranges(arguments["X"], None))
        return method(arguments)

    def _adopt_schema(self, schema: TableSchema, *, is_partial: bool = False) -> TableSchema:
        """Validate the `schema` of the training rows, and store it with this model's encoding."""
        check_training_schema(schema, is_whole=not is_partial)
        schema = self._select_model_encoding(schema)
        previous = self._schema if is_partial else None
        if (
            previous
            and previous.drops_reference == schema.drops_reference
            and not (column_map := previous.make_column_map(schema)).is_identity
        ):
            self._map_optimizer_state(column_map)
        if is_partial or getattr(self, "warm_start", False):
            self._align_coefficients(schema)
        self._schema = schema
        return schema

    def _map_optimizer_state(self, column_map: ColumnMap) -> None:
        """Convert what `partial_fit` keeps besides `coef_`, when a batch adds levels."""

    def _learn_source(self, options: TableOptions, arguments: Arguments) -> object:
        """Return the X of an iterative fit. A source that needs a schema is read once for it."""
        X = arguments["X"]
        source = as_repeatable_source(
            X, arguments.get("y"), arguments.get("sample_weight"), offset=arguments.get("offset")
        )
        if source is None or not options.needs_schema(read_first_table(source)):
            self._store_schema(None)
            return X
        self._adopt_schema(source.reduce_batches(partial(learn_batch_schema, options)).summary)
        return self._encode_source(X)

    def _encode_source(self, X: object) -> EncodedInput:
        assert self._schema is not None
        encode = partial(encode_batch, self._get_table_options(), self._schema)
        example = DenseMatrix([np.zeros((1, self._schema.list_column_offsets()[-1]))])
        return EncodedInput(X, encode, example)

    def _align_coefficients(self, schema: TableSchema) -> None:
        """Give `coef_` the columns of `schema`, as the start of an iteration. New ones are 0."""
        coef = get_assigned_attributes(self, "coef_").get("coef_")
        if coef is None or self._schema is None:
            return
        old_names, names = self._schema.list_encoded_names(), schema.list_encoded_names()
        if old_names != names:
            coef = coef.toarray() if hasattr(coef, "toarray") else np.asarray(coef)
            index_by_name = {name: k for k, name in enumerate(old_names)}
            padded = np.concatenate([coef, np.zeros_like(coef[..., :1])], axis=-1)
            self.coef_ = padded[..., [index_by_name.get(name, -1) for name in names]]

    def _select_rows(
        self, arguments: Arguments, matrix: DesignMatrix, is_complete: np.ndarray | None
    ) -> Arguments:
        """Return `arguments` with X as `matrix`, and with only the complete rows."""
        if is_complete is None:
            return arguments | {"X": matrix}
        if not (rows := np.flatnonzero(is_complete)).size:
            raise ValueError('missing="drop" leaves no rows: each has a missing value.')
        selected: Arguments = {"X": matrix.gather_rows(rows)}
        for name in COLUMN_PARAMETERS:
            values: Any = arguments.get(name)
            if name == "groups" and "cov_type" in arguments and values is not None:
                columns = split_group_columns(values)
                selected[name] = tuple(_select_values(c, is_complete, name) for c in columns)
            elif np.shape(values):
                selected[name] = _select_values(values, is_complete, name)
        return arguments | selected

    def _check_query_columns(self, X: MatrixLike) -> Any:
        """Return X as a table or an array. It must have the columns of the training table."""
        assert self._schema is not None
        X = as_table_or_array(X)
        labels = list(map(str, list_column_labels(X))) if is_table(X) else None
        if labels is None or labels != self._schema.names:
            validate_data(self, convert_record_batch(X), reset=False, skip_check_array=True)
        return X

    def _encode_query(
        self, X: MatrixLike, y: ArrayLike | None, offset: ArrayLike | None = None
    ) -> tuple[DesignMatrix, np.ndarray | None]:
        """Return the design matrix of X, and the mask of its complete rows or None."""
        self._require_fitted()
        assert self._schema is not None
        options = self._get_table_options()
        table = read_raw_table(self._check_query_columns(X), None, self._schema.levels)
        is_complete = options.find_complete_rows(table, y, offset)
        return options.encode_query(self._schema, table, is_complete), is_complete

    def _query_table(self, name: str, method: Continuation, arguments: Arguments) -> object:
        is_row_wise = name not in _METHODS_WITH_TARGET
        if (input_type := get_input_type(arguments["X"])) or isinstance(
            arguments["X"], DesignMatrix
        ):
            if self._schema and input_type and not is_row_wise:  # a row-wise one recurs on batches
                self._require_fitted()
                arguments["X"] = self._encode_source(arguments["X"])
            return method(arguments)
        arguments |= split_table({"self": self} | arguments)
        arguments["X"] = self._drop_argument_columns(arguments["X"])
        if self._schema is None:
            return method(arguments)
        offset = arguments.get("offset")
        matrix, is_complete = self._encode_query(arguments["X"], arguments.get("y"), offset)
        if not is_row_wise:
            return method(self._select_rows(arguments, matrix, is_complete))
        if is_complete is not None and offset is not None:
            arguments["offset"] = fill_incomplete_rows(offset, is_complete)
        result = method(arguments | {"X": matrix})
        if is_complete is not None:
            result = result if result.dtype.kind == "f" else result.astype(object)
            result[~is_complete] = np.nan
        return result


def _check_splitter(cv: object, dropped_count: int) -> None:
    """Raise ValueError if `cv` holds row indices, which dropping rows would shift."""
    if hasattr(cv, "test_fold") or (np.iterable(cv) and not hasattr(cv, "split")):
        raise ValueError(
            f'cv lists row indices, but missing="drop" removes {dropped_count:,} rows. Give a '
            "number of folds or a splitter, or drop those rows before computing the splits."
        )


def _select_values(values: Any, mask: np.ndarray, name: str) -> Any:
    check_length(len(values), len(mask), name)
    return _safe_indexing(convert_record_batch(values), np.flatnonzero(mask))
