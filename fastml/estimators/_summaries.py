"""The arguments that the `summary` methods of all models share, and their pass over the data."""

from collections.abc import Callable
from functools import partial
from numbers import Real

from fastml._data import ArrayLike, MatrixLike
from fastml._data.groups import Grouping, prepare_source_groups, read_groups
from fastml._data.input_types import DASK, get_input_type
from fastml._data.sources import Batch, as_source
from fastml._matrix import DesignMatrix
from fastml.estimators._base import Estimator, check_option
from fastml.moments.summaries import Summaries
from fastml.regression.inference.sandwich import COV_TYPES, CovarianceOptions
from fastml.regression.inference.table import Terms

# Receives a batch, its clusters, and the `start` of `reduce_scores`.
type ScoreReducer = Callable[[Batch, list[Grouping] | None, int | None], Summaries]
type MatrixReader = Callable[[MatrixLike], DesignMatrix]


def check_weight_type(weight_type: str | None) -> None:
    if weight_type is not None:
        check_option("weight_type", weight_type, ("precision", "frequency"))


def check_confidence(confidence: float) -> None:
    if not (isinstance(confidence, (float, Real)) and 0 < float(confidence) < 1):
        raise ValueError(f"confidence must lie between 0 and 1, got {confidence!r}.")


def read_covariance_options(
    cov_type: str, groups: object, maxlags: int | None
) -> CovarianceOptions:
    check_option("cov_type", cov_type, COV_TYPES)
    return CovarianceOptions(cov_type, maxlags, groups is not None)


def has_data(X: object, y: object, sample_weight: object) -> bool:
    return not (X is None and y is None and sample_weight is None)


def require_data(
    options: CovarianceOptions, X: MatrixLike | None, y: ArrayLike | None
) -> tuple[MatrixLike, ArrayLike]:
    if X is None or y is None:
        raise ValueError(
            f"summary with cov_type={options.cov_type!r} needs the X and y that were given to fit"
            + (", or no data at all." if options.cov_type == "nonrobust" else ".")
        )
    return X, y


def require_rows_in_memory(X: object) -> None:
    if input_type := get_input_type(X):
        raise TypeError(f"X is {input_type}, but compute_influence needs every row in memory.")


def list_terms(model: Estimator, names: list[str], has_intercept: bool) -> Terms:
    """Return the parameter indices of each column of a table, or else of each of the `names`."""
    first, schema = int(has_intercept), model._schema
    offsets = schema.list_column_offsets() if schema else []
    if not (schema and offsets[-1] == len(names)):
        return {name: [j] for j, name in enumerate(names, first)}
    columns = schema.names or [f"x{j}" for j in range(len(offsets) - 1)]
    spans = zip(columns, offsets, offsets[1:], strict=False)
    return {
        name: [*range(first + start, first + stop)] for name, start, stop in spans if start < stop
    }


def reduce_training_data(
    model: Estimator,
    read_matrix: MatrixReader,
    reducer: ScoreReducer,
    options: CovarianceOptions,
    X: MatrixLike | None,
    y: ArrayLike | None,
    sample_weight: ArrayLike | None,
    groups: object,
    offset: ArrayLike | None = None,
) -> Summaries:
    """Apply `reducer` to the arguments of a `summary`, in memory or a batch at a time."""
    if not get_input_type(X):
        X, y = require_data(options, X, y)
        model._check_target_order(y)
        batch = Batch(read_matrix(X), y, sample_weight, offset=offset)
        return reducer(batch, read_groups(groups, batch.X.row_count), None)
    groups = prepare_source_groups(groups, getattr(model, "feature_names_in_", ()), X)
    source = as_source(X, y, sample_weight, offset=offset, groups=groups)
    assert source is not None
    if options.needs_leverages and source.input_type == DASK:
        source.count_rows()  # so that an error can give the index of a row with leverage 1
    return source.reduce_batches(partial(_reduce_batch, model, read_matrix, reducer)).summary


def _reduce_batch(
    model: Estimator, read_matrix: MatrixReader, reducer: ScoreReducer, batch: Batch
) -> Summaries:
    model._check_target_order(batch.y)
    X = batch.get_host_matrix()
    batch = batch._replace(X=read_matrix(X if batch.table is None else batch.table))
    return reducer(batch, read_groups(batch.groups, batch.X.row_count), batch.start or 0)
