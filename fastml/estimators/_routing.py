"""scikit-learn's metadata routing, for the estimators that cross-validate."""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils.metadata_routing import (
    get_routing_for_object,
)

from fastml._data import ArrayLike, MatrixLike, as_weights
from fastml._data.input_types import get_input_type

# Where scikit-learn's estimator takes no weights, those of a pipeline are meant for other steps.
UNWEIGHTED = {"sample_weight": False}


type Params = dict[str, Any]


class FitMetadata(NamedTuple):
    """The keyword arguments of each fit, each score and the splitter of a cross-validation."""

    fit: Params
    score: Params
    split: Params

    @property
    def weights(self) -> ArrayLike | None:
        """The `sample_weight` of the fits, or None."""
        return self.fit.get("sample_weight")

    @property
    def is_uniform(self) -> bool:
        """True if fits and scores receive only the same weights, as summary statistics require."""
        has_extras = any(name != "sample_weight" for name in (*self.fit, *self.score))
        return not has_extras and self.weights is self.score.get("sample_weight")

    def check_weights(self, row_count: int) -> "FitMetadata":
        """Return this metadata with each `sample_weight` validated and converted to an array."""
        fit, score = dict(self.fit), dict(self.score)
        for params in fit, score:
            if "sample_weight" in params:
                params["sample_weight"] = as_weights(params["sample_weight"], row_count)
        return FitMetadata(fit, score, self.split)

    def require_streamable(self, X: MatrixLike) -> None:
        """Raise TypeError if X is a source of batches, whose summaries cannot use this metadata."""
        if not self.is_uniform and get_input_type(X):
            raise TypeError(
                "X is a source of batches, so fit and score must request the same sample_weight "
                f"and no other metadata; got {sorted(self.fit)} and {sorted(self.score)}."
            )


def route_metadata(
    owner: BaseEstimator, sample_weight: ArrayLike | None, groups: ArrayLike | None, params: Params
) -> FitMetadata:
    """Distribute the arguments of `owner.fit`.

    `sample_weight` goes to fits and scores unless routing is enabled and `owner` routes to an
    estimator or a scorer, whose request then decides.
    """
    weights = {} if sample_weight is None else {"sample_weight": sample_weight}
    split = {} if groups is None else {"groups": groups}
    if not (weights or split or params) or not get_config()["enable_metadata_routing"]:
        if params:
            raise ValueError(
                f"Passing extra keyword arguments to {type(owner).__name__}.fit is only supported "
                f"if enable_metadata_routing=True, got {sorted(params)}."
            )
        return FitMetadata(weights, weights, split)
    router, arguments = get_routing_for_object(owner), weights | split | params
    routed = router.route_params(caller="fit", params=arguments)
    router.validate_metadata(
        method="fit", params=arguments if "estimator" in routed else split | params
    )
    fit = routed.estimator.fit if "estimator" in routed else weights
    score = routed.scorer.score if "scorer" in routed else fit
    return FitMetadata(fit, score, routed.splitter.split if "splitter" in routed else {})


def select_param_rows(params: Params, indices: np.ndarray, row_count: int) -> Params:
    """Return `params`, in which each value with `row_count` entries is indexed by `indices`."""

    def select_rows(value: Any) -> object:
        if issparse(value):
            return value.tocsr()[indices] if value.shape[0] == row_count else value
        is_sized = isinstance(value, list | tuple) or np.ndim(value) > 0
        return np.asarray(value)[indices] if is_sized and len(value) == row_count else value

    return {name: select_rows(value) for name, value in params.items()}
