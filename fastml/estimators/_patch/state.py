"""Transfer of state between proxies and temporary fastml estimators.

A proxy holds its parameters and public fitted attributes, as scikit-learn's estimator does, and
fastml's private attributes in one dict. Each call runs on a temporary estimator, so a proxy
changes only after fastml has accepted the call.
"""

from collections.abc import Callable
from operator import is_
from typing import Any

from sklearn.base import BaseEstimator

import fastml
from fastml.estimators._patch.arguments import (
    Arguments,
    UnsupportedCallError,
    convert_inverse_penalty,
    get_defaults,
    select_supported_arguments,
)

PRIVATE_STATE = "_fastml_state"  # present if fastml fitted the proxy
_SETTINGS = ("_sklearn_output_config", "_metadata_request")


def get_replacement(proxy: BaseEstimator) -> Any:
    """Return fastml's class or function for a proxy class, instance or function."""
    return getattr(fastml, proxy._sklearn_original.__name__)


def is_proxy_class(cls: type) -> bool:
    """Return True for a proxy class, and False for other classes, its subclasses included."""
    return "_sklearn_original" in vars(cls)


def list_fitted_names(model: object) -> list[str]:
    """Return the names of the public fitted attributes that are assigned on `model`."""
    return [name for name in vars(model) if name[-1] == "_" and name[0] != "_"]


def make_model(proxy: BaseEstimator) -> Any:
    """Return a fastml estimator that shares the attribute values of `proxy`."""
    cls = get_replacement(proxy)
    model = object.__new__(cls)
    public = {
        name: value for name, value in vars(proxy).items() if name[0] != "_" or name in _SETTINGS
    }
    model.__dict__ = get_defaults(cls) | public | vars(proxy).get(PRIVATE_STATE, {})
    return model


def make_query_model(proxy: BaseEstimator) -> Any:
    """Return `make_model`, with a pipeline's steps as models too, so that it can compose them."""
    model = make_model(proxy)
    steps = vars(model).get("steps", ())
    estimators = [step for _, step in steps if hasattr(type(step), "fit")]
    if estimators and all(is_proxy_class(type(e)) and PRIVATE_STATE in vars(e) for e in estimators):
        model.steps = _map_estimators(make_query_model, steps)
    return model


def store_model(proxy: BaseEstimator, model: BaseEstimator) -> None:
    """Invert `make_model`: assign the attributes of the fitted `model` to `proxy`."""
    cls: type = type(model)
    extra_names = get_defaults(cls).keys() - get_defaults(proxy._sklearn_original).keys()
    extra_names |= convert_inverse_penalty(vars(proxy)).keys()
    public: Arguments = {}
    private: Arguments = {}
    for name, value in vars(model).items():
        if name not in extra_names:
            (private if name[0] == "_" and name not in _SETTINGS else public)[name] = value
    removed_names = [name for name in list_fitted_names(proxy) if name not in public]
    vars(proxy).update(public, **{PRIVATE_STATE: private})
    for name in removed_names:
        vars(proxy).pop(name, None)


class Transaction:
    """The temporary estimators of one call, nested ones such as a pipeline's steps included."""

    def __init__(self, get_proxy_class: Callable[[type], Any]) -> None:
        self.get_proxy_class = get_proxy_class
        self.entries: dict[int, tuple[Any, Any, Arguments]] = {}  # by the id of the model

    def begin_fit(self, proxy: BaseEstimator, *, is_incremental: bool = False) -> Any:
        """Return the model to fit in place of `proxy`, or raise UnsupportedCallError."""
        original, attributes = proxy._sklearn_original, vars(proxy)
        if attributes.get("_skl_callbacks"):
            raise UnsupportedCallError("fastml does not run callbacks")
        parameters = {
            name: attributes[name] for name in get_defaults(original) if name in attributes
        }
        parameters |= convert_inverse_penalty(parameters)
        parameters = select_supported_arguments(parameters, original, get_replacement(proxy))
        model = make_model(proxy)
        if PRIVATE_STATE not in attributes:
            for name in list_fitted_names(model):
                if is_incremental or attributes.get("warm_start"):
                    raise UnsupportedCallError("it continues a fit that fastml did not start")
                del vars(model)[name]
        vars(model).update(self.unwrap_proxies(parameters))
        self.entries[id(model)] = proxy, model, vars(model).copy()
        return model

    def unwrap_proxies(self, value: Any) -> Any:
        """Replace the proxies nested in `value` by models, which fastml can fit together."""
        return _map_estimators(self._unwrap_proxy, value)

    def wrap_models(self, value: Any) -> Any:
        """Invert `unwrap_proxies`, and store the new state of each model on its proxy."""
        return _map_estimators(self._wrap_model, value)

    def _unwrap_proxy(self, estimator: BaseEstimator) -> Any:
        if not is_proxy_class(type(estimator)):
            # scikit-learn's meta-estimator then calls each proxy with the input that it receives.
            raise UnsupportedCallError(f"{type(estimator).__name__} is not a patched class")
        return self.begin_fit(estimator)

    def _wrap_model(self, model: BaseEstimator) -> Any:
        if entry := self.entries.get(id(model)):
            proxy, _, initial = entry
            if len(initial) == len(vars(model)) and all(
                map(is_, initial.values(), vars(model).values())
            ):
                return proxy  # only its clones were fitted
        elif cls := self.get_proxy_class(type(model)):
            proxy = object.__new__(cls)
            proxy.__dict__ = get_defaults(proxy._sklearn_original).copy()
        else:
            return model
        model.__dict__ = self.wrap_models(vars(model))
        store_model(proxy, model)
        if not (entry or list_fitted_names(proxy) or vars(proxy)[PRIVATE_STATE]):
            del vars(proxy)[PRIVATE_STATE]
        return proxy


def _map_estimators(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to the estimators in nested containers. Others keep their identity."""
    if hasattr(type(value), "fit"):
        return function(value)
    if type(value) not in (dict, list, tuple):
        return value
    items = value.values() if type(value) is dict else value
    results = [_map_estimators(function, item) for item in items]
    if all(map(is_, results, items)):
        return value
    return dict(zip(value, results, strict=True)) if type(value) is dict else type(value)(results)
