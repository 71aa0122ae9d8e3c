"""The public methods of `LinearRegression` when its `absorb` lists columns."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import validate_data

from fastml._data import ArrayLike, MatrixLike, as_targets, as_weights
from fastml._data.groups import Grouping, prepare_source_groups
from fastml._data.input_types import DASK, DEVICE, get_input_type
from fastml._data.inputs import require_weight
from fastml._data.integers import check_narrow_ranges, compute_narrow_ranges
from fastml._data.schema import TableSchema, check_training_schema, encode_table, learn_schema
from fastml._data.schema.absorbed import find_absorbed_columns, select_levels
from fastml._data.sources import (
    Batch,
    BatchStatistics,
    RepeatableSource,
    as_repeatable_source,
    as_source,
)
from fastml._data.tables import convert_record_batch
from fastml._matrix import DenseMatrix, DesignMatrix
from fastml._matrix.weights import select_optional
from fastml.estimators._absorbed_rows import (
    Columns,
    FittedReader,
    as_absorbable,
    describe_batch,
    encode_origin,
    list_labels,
    list_names,
    read_training_columns,
    select_rows,
    wrap_summary,
)
from fastml.estimators._base import check_option
from fastml.estimators._inference import InferenceMixin
from fastml.estimators._named_columns import Method, split_table
from fastml.estimators._source_methods import SOURCE_HANDLERS
from fastml.estimators._state import delete_attributes, make_atomic
from fastml.estimators._steps import LinearStep
from fastml.estimators._streaming import StreamingState
from fastml.estimators._summaries import (
    has_data,
    list_terms,
    read_covariance_options,
    require_data,
    require_rows_in_memory,
)
from fastml.estimators._table_batches import exclude_incomplete_rows, get_batch_table
from fastml.moments.summaries import Summaries
from fastml.regression.fixed_effects import (
    Cells,
    FixedEffectsFit,
    LevelBatch,
    WithinTransform,
    find_origin,
    fit_fixed_effects,
)
from fastml.regression.inference.covariance import stack_bounds
from fastml.regression.inference.fixed_effects import FixedEffectsSummary, WithinCovariance
from fastml.regression.inference.influence import Influence
from fastml.regression.inference.report import build_summary
from fastml.regression.inference.sandwich import DATA_MISMATCH_MESSAGE, CovarianceOptions
from fastml.regression.linear import LinearFit
from fastml.regression.score import (
    compute_r_squared,
    compute_r_squared_from_moments,
    compute_residual_moments,
)
from fastml.solvers.effects import LevelSlots

_STREAMING_REASON = (
    "absorb reads the rows three times. Pass all batches to fit, as a list, a lazy table or a "
    "Dask collection."
)


@dataclass(frozen=True)
class EffectsState:
    """The index in X of each absorbed column, and the transform that `summary` repeats."""

    indices: list[int]
    transform: WithinTransform


class FixedEffectsMixin(LinearStep, InferenceMixin):
    """Implements each public method as ``_<name>_absorbed``, which `add_absorbed_methods` calls.

    `_schema` covers the columns that are not absorbed, and `feature_names_in_` all of them.
    """

    absorb: ArrayLike | None = None
    positive: bool
    fixed_effects_: dict[str, np.ndarray]
    fixed_effect_levels_: dict[str, np.ndarray]
    _effects_state: EffectsState | None = None

    def _store_factors(self, fit: LinearFit, gram_factor: np.ndarray | None = None) -> None:
        raise NotImplementedError

    def _is_absorbing(self) -> bool:
        absorb = self.absorb
        return absorb is not None and not (
            isinstance(absorb, list | tuple | np.ndarray) and np.size(absorb) == 0
        )

    def _get_streaming_error(self) -> str | None:
        return _STREAMING_REASON if self._effects_state or self._is_absorbing() else None

    def _get_mergeable_statistics(self) -> BatchStatistics | None:
        if self._effects_state:
            raise ValueError(f"Cannot merge: {_STREAMING_REASON}")
        return super()._get_mergeable_statistics()

    def _fit_absorbed(
        self, X: MatrixLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        self._check_parameters()
        self._require_target(y, X)
        if source := as_repeatable_source(X, y, sample_weight, verbose=bool(self.verbose)):
            self._fit_absorbed_source(source)
            return self
        data, options = as_absorbable(X), self._get_table_options()
        columns = read_training_columns(options, self.absorb, data, y)
        table, weights = columns.table, as_weights(sample_weight, data.shape[0])
        mask = columns.find_used_rows(weights)
        if mask is not None and not mask.any():
            raise ValueError('missing="drop" leaves no rows: each has a missing value.')
        schema = self._adopt_other_columns(
            learn_schema(table, self.missing, weights, columns.is_complete)
        )
        matrix = encode_table(schema, table, fill_missing=self.missing == "mean")
        targets = as_targets(y, matrix.row_count)
        groupings = [select_levels(grouping, mask) for grouping in columns.groupings.values()]
        slots = LevelSlots.from_groupings(groupings)
        batch = LevelBatch(*select_rows(columns, matrix, targets, weights), slots)
        check_narrow_ranges(compute_narrow_ranges(batch.Xy, None))
        fit = fit_fixed_effects(
            lambda reducer: reducer(batch),
            Cells(slots, batch.weights),
            find_origin(batch.Xy, batch.weights).center,
            targets.shape[1 : targets.ndim],
            self.positive,
        )
        reader = self._make_training_reader(list_labels(data), groupings)
        self._store_effects(fit, reader, matrix)
        self._store_summary(None, matrix, targets.ndim == 1, y)
        validate_data(self, convert_record_batch(data), skip_check_array=True)
        return self

    def _fit_absorbed_source(self, source: RepeatableSource) -> None:
        reducer = partial(describe_batch, self._get_table_options(), self.absorb)
        statistics = source.reduce_batches(reducer)
        schema, combinations, spread = statistics.summary.parts
        schema = self._adopt_other_columns(schema)
        require_weight(combinations is not None)
        totals, groupings = combinations.combine_pieces()
        labels: list[Any] = statistics.names or list(range(statistics.column_count))
        reader = self._make_training_reader(labels, groupings)
        fit = fit_fixed_effects(
            partial(reader.run_pass, source.prepare_passes()),
            Cells(LevelSlots.from_groupings(groupings), totals[:, 1].copy(), totals[:, 0]),
            encode_origin(schema, spread.center),
            () if statistics.flat_y else (len(spread.center) - len(schema.kinds),),
            self.positive,
        )
        matrix = DenseMatrix([np.empty((0, len(fit.origin)), statistics.dtype)])
        self._store_effects(fit, reader, matrix)
        self._streaming_state = StreamingState(
            statistics._replace(summary=None, column_count=matrix.column_count, schema=schema)
        )
        self.n_features_in_ = len(labels)
        delete_attributes(self, "feature_names_in_")
        if statistics.names:
            self.feature_names_in_ = np.array(labels, object)

    def _adopt_other_columns(self, schema: TableSchema) -> TableSchema:
        check_training_schema(schema)
        self._schema = schema.select_encoding(drop_reference=True)  # as with an intercept
        return self._schema

    def _make_training_reader(
        self, labels: list[Any], groupings: Sequence[Grouping]
    ) -> FittedReader:
        assert self._schema
        indices, names = find_absorbed_columns(self.absorb, labels), list_names(labels)
        levels = {names[j]: grouping.labels for j, grouping in zip(indices, groupings, strict=True)}
        return FittedReader(self._get_table_options(), indices, self._schema, levels)

    def _make_reader(self) -> FittedReader:
        assert self._effects_state and self._schema
        indices, levels = self._effects_state.indices, self.fixed_effect_levels_
        return FittedReader(self._get_table_options(), indices, self._schema, levels)

    def _store_effects(self, fit: FixedEffectsFit, reader: FittedReader, X: DesignMatrix) -> None:
        coef, prediction = fit.within.coef, fit.prediction_at_origin
        effects = fit.effects if coef.ndim == 2 else [values[:, 0] for values in fit.effects]
        origin, intercept = fit.origin, prediction.reshape(coef.shape[:-1]) - coef @ fit.origin
        if not self.fit_intercept:
            effects[0] += intercept
            origin, intercept, prediction = 0 * origin, 0 * intercept, 0 * prediction
        self._store_coefficients(X, coef, intercept, origin, prediction)
        self._store_factors(fit.within)
        self.fixed_effects_ = dict(zip(reader.levels, effects, strict=True))
        self.fixed_effect_levels_ = reader.levels
        self._effects_state = EffectsState(reader.indices, fit.transform)

    def _check_absorbed_query(self, X: MatrixLike, y: ArrayLike | None) -> Any:
        """Return `as_absorbable` of X, which must have the columns of the training rows."""
        self._check_target_order(y)
        data = as_absorbable(self._drop_argument_columns(X))
        if list_labels(data) != list(getattr(self, "feature_names_in_", ())):
            validate_data(self, convert_record_batch(data), reset=False, skip_check_array=True)
        return data

    def _read_query_columns(
        self, X: MatrixLike, y: ArrayLike | None
    ) -> tuple[Columns, DesignMatrix]:
        return self._make_reader().read_query(self._check_absorbed_query(X, y), y)

    def _predict_columns(
        self, columns: Columns, matrix: DesignMatrix, check_mask: np.ndarray | None
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return (n, t) float64 predictions, and the codes of each absorbed column."""
        predictions = self._predict_targets(matrix, self._get_dense_coef(), np.float64)
        all_codes = self._make_reader().match_levels(columns, check_mask)
        for effects, codes in zip(self.fixed_effects_.values(), all_codes, strict=True):
            values = np.reshape(effects, (len(effects), -1)).take(codes, axis=0)
            values[codes < 0] = 0.0
            predictions += values
        return predictions, all_codes

    def _predict_absorbed(self, X: MatrixLike) -> np.ndarray:
        columns, matrix = self._read_query_columns(X, None)
        predictions = self._predict_columns(columns, matrix, columns.is_complete)[0]
        if columns.is_complete is not None:
            predictions[~columns.is_complete] = np.nan
        coef = self._get_dense_coef()
        predictions = predictions.astype(np.promote_types(matrix.dtype, coef.dtype), copy=False)
        return predictions[:, 0] if coef.ndim == 1 else predictions

    def _score_absorbed(
        self, X: MatrixLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> float:
        if source := as_source(X, y, sample_weight, is_whole=False):
            moments = source.reduce_batches(self._score_batch).summary.parts[0]
            return compute_r_squared_from_moments(moments)
        self._require_target(y)
        columns, matrix = self._read_query_columns(X, y)
        weights = as_weights(sample_weight, matrix.row_count)
        mask = columns.find_used_rows(weights)
        predictions = self._predict_columns(columns, matrix, mask)[0]
        if mask is not None:
            y = as_targets(y, len(mask)).copy_rows(np.flatnonzero(mask))
            predictions, weights = predictions[mask], select_optional(weights, mask)
        return compute_r_squared(y, predictions, weights)

    def _score_batch(self, batch: Batch) -> BatchStatistics:
        columns, matrix = self._read_query_columns(get_batch_table(batch), batch.y)
        mask = columns.find_used_rows(batch.read_weights())
        predictions = self._predict_columns(columns, matrix, mask)[0]
        batch = exclude_incomplete_rows(batch, mask)
        moments = compute_residual_moments(batch.read_targets(), predictions, batch.read_weights())
        return wrap_summary(moments, batch)

    def _make_within_covariance(
        self, confidence: float, weight_type: str | None
    ) -> WithinCovariance:
        assert self._effects_state
        statistics = self._make_covariance(confidence, weight_type).statistics
        return WithinCovariance(statistics, self._effects_state.transform, weight_type)

    def _read_training_rows(
        self, X: MatrixLike, y: ArrayLike | None, sample_weight: ArrayLike | None
    ) -> tuple[LevelBatch | None, Columns, np.ndarray | None]:
        data = self._check_absorbed_query(X, y)
        weights = as_weights(sample_weight, data.shape[0], allow_all_zero=True)
        return self._make_reader().read_training_rows(data, y, weights)

    def _reduce_scores(
        self,
        fit: WithinCovariance,
        options: CovarianceOptions,
        data: tuple[Any, Any, Any, Any],
        start: int | None = None,
    ) -> Summaries | None:
        """Reduce `data`: X, y, the weights and the groups. Return None if no row is used."""
        rows, columns, mask = self._read_training_rows(*data[:3])
        return rows and fit.reduce_scores(
            options, rows, columns.read_clusters(data[3], mask), start
        )

    def _reduce_batch_scores(
        self, fit: WithinCovariance, options: CovarianceOptions, batch: Batch
    ) -> BatchStatistics:
        data = get_batch_table(batch), batch.require_y(), batch.sample_weight, batch.groups
        return wrap_summary(self._reduce_scores(fit, options, data, batch.start or 0), batch)

    def _summary_absorbed(
        self,
        X: MatrixLike | None = None,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        cov_type: str = "nonrobust",
        groups: ArrayLike | None = None,
        maxlags: int | None = None,
        confidence: float = 0.95,
        weight_type: str | None = None,
    ) -> FixedEffectsSummary:
        options = read_covariance_options(cov_type, groups, maxlags)
        fit, sandwiches = self._make_within_covariance(confidence, weight_type), None
        if options.needs_leverages:
            fit.require_leverages(f"cov_type={cov_type!r}")
        if cov_type != "nonrobust" or has_data(X, y, sample_weight):
            source_groups = prepare_source_groups(groups, getattr(self, "feature_names_in_", ()), X)
            if source := as_source(X, y, sample_weight, groups=source_groups):
                if options.needs_leverages and source.input_type == DASK:
                    source.count_rows()  # for the index of a row with leverage 1
                reducer = partial(self._reduce_batch_scores, fit, options)
                sums = source.reduce_batches(reducer).summary.parts[0]
            else:
                require_data(options, X, y)
                sums = self._reduce_scores(fit, options, (X, y, sample_weight, groups))
            if sums is None:
                raise ValueError(DATA_MISMATCH_MESSAGE)
            sandwiches = fit.compute_sandwiches(cov_type, sums)
        names = self._get_term_names()
        summary = build_summary(
            fit,
            names,
            confidence,
            is_single_target=np.ndim(self.coef_) == 1,
            cov_type=cov_type,
            sandwiches=sandwiches,
            terms=list_terms(self, names, False),
        )
        return fit.extend_summary(self._add_dropped_count(summary))

    def _predict_interval_absorbed(
        self,
        X: MatrixLike,
        *,
        kind: str = "prediction",
        confidence: float = 0.95,
        weight_type: str | None = None,
    ) -> np.ndarray:
        check_option("kind", kind, ("prediction", "confidence"))
        fit = self._make_within_covariance(confidence, weight_type)
        fit.require_leverages("predict_interval")
        columns, matrix = self._read_query_columns(X, None)
        predictions, codes = self._predict_columns(columns, matrix, columns.is_complete)
        is_known = (np.min(codes, axis=0) >= 0) & (
            columns.is_complete is None or columns.is_complete
        )
        slots = self._make_reader().make_slots([values.clip(0) for values in codes]).slots
        variances = np.where(is_known, fit.compute_variances(matrix, slots), np.nan)
        std = np.sqrt(variances + (kind == "prediction"))[:, None] * fit.sigma
        bounds = stack_bounds(predictions, fit.compute_critical_value(confidence) * std)
        return bounds[:, 0] if np.ndim(self.coef_) == 1 else bounds

    def _compute_influence_absorbed(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        weight_type: str | None = None,
    ) -> Influence:
        require_rows_in_memory(X)
        fit = self._make_within_covariance(0.95, weight_type)
        fit.require_leverages("compute_influence")
        rows, columns, mask = self._read_training_rows(X, y, sample_weight)
        if rows is None:
            raise ValueError(DATA_MISMATCH_MESSAGE)
        influence = fit.compute_influence(rows, is_single_target=np.ndim(self.coef_) == 1)
        if mask is None:
            return influence
        # As without absorb, dropped rows have no entries, and rows of weight 0 have leverage 0.
        mask = mask if columns.is_complete is None else mask[columns.is_complete]
        arrays: dict[str, Any] = {}
        for name, values in vars(influence).items():
            if isinstance(values, np.ndarray):
                shape = len(mask), *values.shape[1:]
                arrays[name] = np.full(shape, 0.0 if name == "leverage" else np.nan)
                arrays[name][mask] = values
        return replace(influence, **arrays)


def add_absorbed_methods[Class: type](cls: Class) -> Class:
    """Make the public methods of a `FixedEffectsMixin` call their absorbed forms when needed."""
    for name in "fit", "predict", "score", "summary", "predict_interval", "compute_influence":
        setattr(cls, name, _add_absorbed_method(cls, name, getattr(cls, name)))
    return cls


def _add_absorbed_method(cls: type, name: str, method: Method) -> Method:
    signature, absorbed_method = inspect.signature(method), getattr(cls, f"_{name}_absorbed")
    is_fit = name == "fit"

    @make_atomic
    def call_absorbed(self: FixedEffectsMixin, /, *args: Any, **kwargs: Any) -> Any:
        if is_fit:
            delete_attributes(self, "_effects_state", "fixed_effects_", "fixed_effect_levels_")
            if not self._is_absorbing():
                return method(self, *args, **kwargs)
        arguments = dict(signature.bind_partial(self, *args, **kwargs).arguments)
        input_type = get_input_type(X := arguments.get("X"))
        if input_type == DEVICE:
            raise TypeError(f"X is {DEVICE}, but absorb needs host memory.")
        if input_type and name.startswith("predict"):
            options = {key: arguments[key] for key in arguments.keys() - {"self", "X"}}
            return SOURCE_HANDLERS[name](cls, name, self, X, **options)
        if is_fit:
            self._store_argument_columns(arguments)
        groups = arguments.get("groups")
        updates = split_table(arguments)
        if isinstance(groups, str) and groups in self.fixed_effects_:
            updates.pop("groups", None)  # which is encoded with the absorbed columns
        return absorbed_method(**arguments | updates)

    @wraps(method)
    def call_method(self: FixedEffectsMixin, /, *args: Any, **kwargs: Any) -> Any:
        if self._effects_state is None and (self.absorb is None or not is_fit):
            return method(self, *args, **kwargs)
        return call_absorbed(self, *args, **kwargs)

    return call_method
