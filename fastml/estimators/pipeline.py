"""A Pipeline that applies affine steps to the moments of X instead of its rows."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial, wraps
from typing import Any, Self

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline as SklearnPipeline
from sklearn.pipeline import make_pipeline as make_sklearn_pipeline
from sklearn.utils.metadata_routing import process_routing
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from fastml._data import ArrayLike, MatrixLike
from fastml._data.input_types import DASK, DEVICE, get_input_type
from fastml._data.schema.columns import list_column_labels
from fastml._data.sources import as_source
from fastml._data.sources.row_wise import map_rows
from fastml._data.sparse import is_sparse
from fastml._data.tables import as_frame, is_table
from fastml._serialization import Versioned
from fastml.estimators._chain import FALLBACK_ERRORS, Chain, has_no_hooks
from fastml.estimators._named_columns import split_table
from fastml.estimators._source_methods import reduce_residuals
from fastml.estimators._state import delete_attributes
from fastml.estimators._steps import RegressionStep
from fastml.estimators._streaming import filter_ignored_target
from fastml.regression.score import (
    compute_r_squared,
    compute_r_squared_from_moments,
)

_DEFAULT_TRANSFORM_INPUT = ("X_val",)
_PARAMETER_NAMES = tuple(SklearnPipeline([]).get_params(deep=False))


def _extend_query_method(name: str) -> Callable[..., np.ndarray]:
    """Return scikit-learn's method `name`, for an X that may still hold the target column."""

    @wraps(getattr(SklearnPipeline, name))
    def call_method(self: "Pipeline", X: MatrixLike, **params: object) -> object:
        return getattr(super(Pipeline, self), name)(self._drop_target_column(X), **params)

    return available_if(lambda self: getattr(super(Pipeline, self), name))(call_method)


class Pipeline(Versioned, SklearnPipeline):
    """scikit-learn's `Pipeline`, in which a sequence of affine steps costs one read of X.

    If every step is fastml's `StandardScaler`, `PCA`, a least-squares model or `PLSRegression`,
    `fit` summarizes X once and maps that summary from step to step, and also takes a source of
    batches. `predict` and `score` compose the steps into one linear map. Anything else runs as in
    scikit-learn.

    Parameters
    ----------
    steps : list of (str, estimator)
    transform_input, memory, verbose
        As in scikit-learn. With any of them set, the steps run one by one.

    Examples
    --------
    >>> from fastml import LinearRegression, Pipeline, StandardScaler
    >>> model = Pipeline([("scale", StandardScaler()), ("fit", LinearRegression())])
    >>> model.fit([[0], [0], [20], [20]], [0, 2, 6, 8])["fit"].coef_.round(6)
    array([3.])
    >>> model.predict([[10]]).round(6)
    array([4.])
    """

    _target_column: str | None = None  # the column that y named in `fit`

    decision_function = _extend_query_method("decision_function")
    predict_log_proba = _extend_query_method("predict_log_proba")
    predict_proba = _extend_query_method("predict_proba")
    transform = _extend_query_method("transform")

    @wraps(SklearnPipeline.get_params)
    def get_params(self, deep: bool = True) -> dict[str, Any]:
        if deep or type(self) is not Pipeline:
            return super().get_params(deep)
        # Every fit makes this call, in which scikit-learn would inspect the signature again.
        return {name: getattr(self, name) for name in _PARAMETER_NAMES}

    def fit(self, X: MatrixLike, y: ArrayLike | None = None, **params: object) -> Self:
        """Fit the steps.

        Parameters
        ----------
        X : (n, d) array or table, or a source of batches if all steps are affine
        y : array, or the name of a column of X
        **params
            The steps' arguments, such as ``ridge__sample_weight``, as in scikit-learn.

        Returns
        -------
        self
        """
        X, targets = extract_target(self, X, y)
        chain = make_chain(self, params)
        if chain and len(chain.steps) > 1 and _fit_chain(chain, X, targets):
            self.steps: list[tuple[str, Any]] = list(self.steps)  # as scikit-learn does
        else:
            super().fit(X, targets, **params)
        if isinstance(y, str):
            self._target_column = y
        else:
            delete_attributes(self, "_target_column")
        return self

    @available_if(lambda self: super().predict)
    def predict(self, X: MatrixLike, **params: object) -> np.ndarray:
        """Transform X and return the predictions of the last step."""
        X = self._drop_target_column(X)
        if not params and (chain := self._make_regression_chain(X)):
            if get_input_type(X) == DASK:
                return super().predict(X)  # the lazy steps share each partition
            if get_input_type(X) not in (None, DEVICE):
                check_is_fitted(self)
                columns = set(getattr(chain.steps[0], "feature_names_in_", ()))
                return map_rows(self.predict, X, columns)
            with suppress(*FALLBACK_ERRORS):
                predictions = chain.predict_targets(X)
                return predictions[:, 0] if self[-1]._is_prediction_flat() else predictions
        return super().predict(X, **params)

    @available_if(lambda self: super().score)
    def score(
        self,
        X: MatrixLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        **params: object,
    ) -> float:
        """Transform X and return the score of the last step. `y` may name a column of X."""
        X, y = extract_target(self, X, y)
        X = self._drop_target_column(X)
        is_routed = get_config()["enable_metadata_routing"]
        if not (params or is_routed) and (chain := self._make_regression_chain(X)):
            if source := as_source(X, y, sample_weight, is_whole=False):
                check_is_fitted(self)
                statistics = source.reduce_batches(partial(reduce_residuals, self, self[-1]))
                return compute_r_squared_from_moments(statistics.summary)
            with suppress(*FALLBACK_ERRORS):
                chain.steps[-1]._check_target_order(y)
                return compute_r_squared(y, chain.predict_targets(X, np.float64), sample_weight)
        return super().score(X, y, sample_weight, **params)

    def _drop_target_column(self, X: MatrixLike) -> MatrixLike:
        """Return an in-memory table without the column that `fit` took as the target."""
        name = self._target_column
        if name is None or not is_table(X) or name not in list_column_labels(X):
            return X
        is_feature = name in getattr(self, "feature_names_in_", ())  # after `fit_transform`
        return X if is_feature else as_frame(X).drop(name).to_native()

    def _make_regression_chain(self, X: MatrixLike) -> Chain | None:
        if is_sparse(X) or not isinstance(self._final_estimator, RegressionStep):
            return None
        steps = _list_steps(self)
        return Chain.from_steps(list(steps.values())) if len(steps) > 1 else None


def make_pipeline(
    *steps: BaseEstimator,
    memory: object = None,
    transform_input: Sequence[str] | None = _DEFAULT_TRANSFORM_INPUT,
    verbose: bool = False,
) -> Pipeline:
    """Return a `Pipeline` of `steps`, each named by its class in lowercase.

    Parameters
    ----------
    *steps : estimators
    memory, transform_input, verbose
        As in `Pipeline`.

    Returns
    -------
    Pipeline

    Examples
    --------
    >>> from fastml import Ridge, StandardScaler, make_pipeline
    >>> make_pipeline(StandardScaler(), Ridge())
    Pipeline(steps=[('standardscaler', StandardScaler()), ('ridge', Ridge())])
    """
    named_steps = make_sklearn_pipeline(*steps).steps
    return Pipeline(named_steps, transform_input=transform_input, memory=memory, verbose=verbose)


def extract_target(
    estimator: object, X: MatrixLike, y: ArrayLike | None
) -> tuple[MatrixLike, ArrayLike | None]:
    """Return X and y, with the column that a string `y` names moved out of an in-memory table."""
    updates = split_table({"self": estimator, "X": X, "y": y}) if isinstance(y, str) else {}
    return updates.get("X", X), updates.get("y", y)


def make_chain(estimator: BaseEstimator, params: Mapping[str, Any]) -> Chain | None:
    """Return the chain that is equivalent to ``estimator.fit(X, y, **params)``, or None."""
    if not isinstance(estimator, SklearnPipeline):
        return Chain.from_steps([estimator], [params])
    with suppress(*FALLBACK_ERRORS, LookupError):
        estimator._validate_steps()
        is_default = estimator.memory is None and estimator.verbose is False
        is_default &= estimator.transform_input in (None, _DEFAULT_TRANSFORM_INPUT)
        steps = _list_steps(estimator)
        if is_default and estimator.steps[-1][0] in steps and type(estimator.steps) is list:
            return Chain.from_steps(list(steps.values()), _route_params(estimator, steps, params))
    return None


def _list_steps(pipeline: SklearnPipeline) -> dict[str, Any]:
    """Return the steps other than "passthrough", or none if `pipeline` has its own behavior."""
    if not (type(pipeline) in (Pipeline, *Pipeline.__bases__) and has_no_hooks(pipeline)):
        return {}
    return {name: step for name, step in pipeline.steps if step not in (None, "passthrough")}


def _route_params(
    pipeline: SklearnPipeline, steps: dict[str, Any], params: Mapping[str, Any]
) -> list[Mapping[str, Any]]:
    """Return the arguments of each step's fit. Raises an error for those that no step takes."""
    if params and get_config()["enable_metadata_routing"]:
        routed = process_routing(pipeline, "fit", **params)
        *names, last_name = steps
        return [*(routed[name].fit_transform for name in names), routed[last_name].fit]
    step_params: dict[str, dict[str, Any]] = {name: {} for name in steps}
    for key, value in params.items():
        name, parameter = key.split("__", 1)
        step_params[name][parameter] = value
    return list(step_params.values())


def _fit_chain(chain: Chain, X: MatrixLike, y: ArrayLike | None) -> bool:
    """Fit from one summary and return True, or change nothing and return False."""
    if get_input_type(X):  # a source may be readable only once, so its errors are final
        y = y if chain.uses_targets else filter_ignored_target(y)
        is_verbose = any(step.verbose for step in chain.steps)
        source = as_source(X, y, chain.sample_weight, verbose=is_verbose)
        assert source is not None
        chain.fit_source(source)
        return True
    with suppress(*FALLBACK_ERRORS):
        if rows := chain.read_rows(X, y):
            chain.fit_statistics(rows.summarize_rows(set(chain.is_weighted)))
            chain.store_row_results(rows)
            return True
    return False
