"""The implementations of the estimators' public methods for Dask, lazy tables and streams.

A handler takes the fastml class that owns the method, the method's name, and its arguments.
"""

import copy
import inspect
from collections.abc import Callable
from functools import partial

import numpy as np
from sklearn import config_context, get_config
from sklearn.base import BaseEstimator, is_classifier, is_regressor

from fastml._data import ArrayLike, MatrixLike
from fastml._data.input_types import DASK, DEVICE, get_input_type
from fastml._data.inputs import require_weight
from fastml._data.sources import Batch, as_source, require_repeatable
from fastml._data.sources.row_wise import map_rows
from fastml._data.sources.stream import get_column_names
from fastml._matrix.weights import sum_weights
from fastml.estimators._base import Estimator
from fastml.estimators._labels import count_device_matches
from fastml.estimators._state import copy_attributes
from fastml.estimators._streaming import filter_ignored_target
from fastml.moments import Moments
from fastml.regression.score import compute_r_squared_from_moments, compute_residual_moments

_ROW_WISE_METHODS = (
    "predict",
    "predict_proba",
    "predict_log_proba",
    "predict_interval",
    "decision_function",
    "score_samples",
    "transform",
    "inverse_transform",
)


def _apply_to_source(
    owner: type, name: str, model: Estimator, X: MatrixLike, /, **arguments: object
) -> object:
    """Return a lazy result for a Dask X, and otherwise the result for all rows, in memory."""
    call, offset = (owner, name, arguments, get_config()), arguments.get("offset")
    if not (offset is None or np.isscalar(offset)):
        raise TypeError(f"X is {get_input_type(X)}, so offset must be a column name or a number.")
    if get_input_type(X) != DASK:
        model._require_fitted()
        columns = getattr(model, "feature_names_in_", ()) if name != "inverse_transform" else ()
        return map_rows(
            partial(_call_method, model, *call),
            X,
            {*columns, offset} if isinstance(offset, str) else set(columns),
        )
    from fastml._data.sources.dask import make_example_rows, map_partitions

    # An example row validates the call and gives the format of the output.
    example = _call_method(model._make_example_model(), *call, make_example_rows(X))
    snapshot = copy.deepcopy(_drop_dask_attributes(model))  # the model may be refitted
    return map_partitions(partial(_call_method, snapshot, *call), X, example)


def _drop_dask_attributes(model: Estimator) -> Estimator:
    """Return a shallow copy without Dask attributes, which pickling for a worker would compute."""
    return copy_attributes(model, lambda value: get_input_type(value) != DASK)


def _call_method(
    model: Estimator,
    owner: type,
    name: str,
    arguments: dict[str, object],
    config: dict[str, object],
    X: MatrixLike,
) -> object:
    with config_context(**config):  # the configuration is thread-local
        return getattr(owner, name)(model, X, **arguments)


def _fit_then_apply(
    _owner: type, name: str, model: Estimator, X: MatrixLike, /, **arguments: object
) -> object:
    require_repeatable(X=X)
    model.fit(X, **arguments)
    if get_input_type(X) == DASK:
        from fastml._data.sources.dask import drop_columns

        X = drop_columns(
            X, [column for value in arguments.values() for column in get_column_names(value)]
        )
    elif name == "fit_predict":
        return model.labels_
    return getattr(model, name.removeprefix("fit_"))(X)


def _compute_score(
    owner: type[Estimator],
    _name: str,
    model: Estimator,
    X: MatrixLike,
    /,
    **arguments: ArrayLike | None,
) -> float:
    """Return R², accuracy, negative inertia or mean log-likelihood, reduced batch by batch."""
    model._require_fitted()
    inspect.signature(owner.score).bind_partial(model, X, **arguments)  # raises for an unknown name
    y, weights = arguments.get("y"), arguments.get("sample_weight")
    y = y if is_regressor(model) or is_classifier(model) else filter_ignored_target(y)
    source = as_source(X, y, weights, is_whole=False, offset=arguments.get("offset"))
    assert source is not None
    model = _drop_dask_attributes(model)
    if hasattr(model, "_score_source"):  # a score that takes several passes
        require_repeatable(X=X, **arguments)
        return model._score_source(source)
    if is_regressor(model):
        moments = source.reduce_batches(partial(reduce_residuals, model, model)).summary
        return compute_r_squared_from_moments(moments)
    reducer = partial(_reduce_scores, owner, model)
    if is_classifier(model) and source.input_type == DEVICE:
        reducer = partial(count_device_matches, model)
    score_sum, total_weight = source.reduce_batches(reducer).summary
    require_weight(total_weight)
    return float(score_sum if _is_score_additive(model) else score_sum / total_weight)


def reduce_residuals(model: BaseEstimator, regressor: Estimator, batch: Batch) -> Moments:
    """Return the residual moments of `model`, whose last step or itself is `regressor`."""
    regressor._check_target_order(batch.y)
    return compute_residual_moments(
        batch.read_targets(), model.predict(batch.get_query()), batch.read_weights()
    )


def _is_score_additive(model: Estimator) -> bool:
    return hasattr(model, "inertia_")


def _reduce_scores(owner: type[Estimator], model: Estimator, batch: Batch) -> np.ndarray:
    """Return the weighted sum of the scores of the rows in `batch`, and their total weight."""
    weights = batch.read_weights()
    total_weight = sum_weights(weights, batch.X.row_count)
    y = batch.require_y() if is_classifier(model) else None
    params = {} if weights is None else {"sample_weight": weights}
    params |= {} if batch.offset is None else {"offset": batch.offset}
    score = owner.score(model, batch.get_query(), y, **params) if total_weight else 0.0
    return np.array([score if _is_score_additive(model) else score * total_weight, total_weight])


SOURCE_HANDLERS: dict[str, Callable[..., object]] = {
    **dict.fromkeys(_ROW_WISE_METHODS, _apply_to_source),
    "fit_transform": _fit_then_apply,
    "fit_predict": _fit_then_apply,
    "score": _compute_score,
}
