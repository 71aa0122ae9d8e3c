"""Proxies: subclasses of scikit-learn's estimators, and wrappers of its functions."""

import copyreg
import inspect
from abc import ABCMeta
from functools import cache, wraps
from importlib import import_module
from types import FunctionType
from typing import Any

from sklearn.base import BaseEstimator
from sklearn.utils.metaestimators import available_if

from fastml.estimators._patch.dispatch import Function, call_function, call_method
from fastml.estimators._patch.state import PRIVATE_STATE, is_proxy_class, make_model, store_model

_PROXY_MODULE = "fastml.patched"
# Meta-estimators test for these methods, so a proxy has them only if its original does.
_HIDDEN_PREFIXES = ("_", "set_", "partial_fit", "transform", "get_feature_names_out")


class ProxyType(ABCMeta):
    """The metaclass under which a proxy and its original have the same instances and subclasses."""

    _sklearn_original: type

    def __new__(
        cls, name: str, bases: tuple[Any, ...], namespace: dict[str, Any], /, **kwargs: Any
    ) -> Any:
        module_name = namespace.get("__module__", "")
        if module_name != _PROXY_MODULE and module_name.partition(".")[0] in ("fastml", "sklearn"):
            # The libraries' own subclasses are the same whether imported before the patch or after.
            bases = tuple(
                base._sklearn_original if is_proxy_class(base) else base for base in bases
            )
            if not any(isinstance(base, ProxyType) for base in bases):
                return type(name, bases, namespace, **kwargs)
        return super().__new__(cls, name, bases, namespace, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        return cls.__subclasscheck__(instance.__class__)

    def __subclasscheck__(cls, subclass: type) -> bool:
        if not is_proxy_class(cls):
            return super().__subclasscheck__(subclass)
        # Not `issubclass`, which ABCMeta would send back here. fastml's own class counts too,
        # because a user's scorer can receive it.
        return type.__subclasscheck__(cls._sklearn_original, subclass) or any(
            (base.__module__, base.__name__) == ("fastml", cls.__name__)
            for base in subclass.__mro__
        )


def get_proxy(original: Any) -> Any:
    """Return the one proxy of a class or function of scikit-learn, or of that proxy itself."""
    return _make_proxy(getattr(original, "_sklearn_original", original))


@cache
def _make_proxy(original: Any) -> Any:
    import_module(_PROXY_MODULE)  # or joblib's cloudpickle would copy the proxy by value
    proxy: Any = _make_class(original) if isinstance(original, type) else _make_function(original)
    proxy._sklearn_original = original
    return proxy


def _make_function(original: Function) -> Function:
    @wraps(original)
    def proxy(*args: Any, **kwargs: Any) -> Any:
        return call_function(proxy, args, kwargs)

    proxy.__module__ = _PROXY_MODULE
    return proxy


def _make_class(original: Any) -> type:
    def get_state(self: BaseEstimator) -> dict[str, Any]:
        state = dict(original.__getstate__(self))
        if PRIVATE_STATE in state:  # in fastml's versioned format
            stored = make_model(self).__getstate__()
            state[PRIVATE_STATE] = {name: stored[name] for name in stored.keys() - state.keys()}
        return state

    def set_state(self: BaseEstimator, state: dict[str, Any]) -> None:
        original.__setstate__(self, state)
        if PRIVATE_STATE in state:
            model = make_model(self)
            stored, model.__dict__ = vars(model), {}
            model.__setstate__(stored)
            store_model(self, model)

    namespace = {
        "__module__": _PROXY_MODULE,
        "__doc__": original.__doc__,
        "__getattr__": _get_fastml_attribute,
        "__getstate__": get_state,
        "__setstate__": set_state,
        "_get_doc_link": lambda self: object.__new__(original)._get_doc_link(),
    }
    proxy = ProxyType(original.__name__, (original,), namespace)
    # Assigned after the class exists, or scikit-learn would wrap them for `set_output` again.
    for name in dir(original):
        if not (name.startswith(("_", "set_")) or hasattr(BaseEstimator, name)):
            attribute = inspect.getattr_static(original, name)
            is_function = isinstance(getattr(original, name), FunctionType)
            if is_function and not isinstance(attribute, staticmethod):
                setattr(proxy, name, _make_method(name, getattr(original, name), attribute))
    if "._" not in original.__module__:  # the proxy hides the name under which pickle finds it
        copyreg.pickle(original, _reduce_original)
    return proxy


def _make_method(name: str, method: Function, descriptor: Any) -> Any:
    @wraps(method)
    def dispatch_call(self: BaseEstimator, /, *args: Any, **kwargs: Any) -> Any:
        return call_method(self, name, method, *args, **kwargs)

    if descriptor is method:
        return dispatch_call
    return available_if(lambda self: descriptor.__get__(self, type(self)))(dispatch_call)


def _get_fastml_attribute(proxy: BaseEstimator, name: str) -> Any:
    """Return a public attribute that a fitted fastml model computes when read, or a method."""
    if name.startswith(_HIDDEN_PREFIXES) or PRIVATE_STATE not in vars(proxy):
        return object.__getattribute__(proxy, name)  # raises the usual AttributeError
    model = make_model(proxy)
    value = getattr(model, name)
    if not inspect.ismethod(value):
        store_model(proxy, model)
        return value

    @wraps(value)
    def call_and_store(*args: Any, **kwargs: Any) -> Any:
        model = make_model(proxy)
        result = getattr(model, name)(*args, **kwargs)
        store_model(proxy, model)
        return proxy if result is model else result

    return call_and_store


def _reduce_original(estimator: BaseEstimator) -> tuple[Any, ...]:
    """Reduce an instance of an original class, by its proxy's name if that hides its own."""
    cls = type(estimator)
    if getattr(inspect.getmodule(cls), cls.__name__) is cls:
        return estimator.__reduce_ex__(2)
    return object.__new__, (get_proxy(cls),), estimator.__getstate__()
