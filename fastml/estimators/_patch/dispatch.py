"""The choice between fastml and scikit-learn for each call of a proxy."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from sklearn.base import BaseEstimator
from sklearn.utils import get_tags

import fastml
from fastml._errors import InvalidParameterError
from fastml.estimators._patch.arguments import (
    Arguments,
    UnsupportedCallError,
    decode_numeric_categoricals,
    get_defaults,
    read_features,
    select_supported_arguments,
)
from fastml.estimators._patch.report import report_call
from fastml.estimators._patch.state import (
    PRIVATE_STATE,
    Transaction,
    get_replacement,
    is_proxy_class,
    list_fitted_names,
    make_query_model,
)

type Function = Callable[..., Any]

FIT_METHODS = ("fit", "partial_fit", "fit_transform", "fit_predict")
_DATA_PARAMETERS = ("X", "y", "sample_weight", "groups")

# The ids of the proxies whose nested calls go straight to scikit-learn.
_bypassed_ids: ContextVar[tuple[int, ...]] = ContextVar("bypassed_ids", default=())


def call_function(proxy: BaseEstimator, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    """Call fastml's version of the function `proxy` if it supports the arguments."""
    original = proxy._sklearn_original
    if id(proxy) in _bypassed_ids.get():  # fastml's version defers to scikit-learn's
        return original(*args, **kwargs)
    transaction = Transaction(_get_proxy_class)
    try:
        with _bypass_proxy(proxy):
            result = _call_replacement(original, get_replacement(proxy), args, kwargs, transaction)
    except UnsupportedCallError as error:
        report_call(original.__name__, str(error))
    else:
        report_call(original.__name__, None)
        return transaction.wrap_models(result)
    return original(*args, **kwargs)  # outside the handler, so that its errors have no context


def call_method(
    proxy: BaseEstimator, name: str, method: Function, /, *args: Any, **kwargs: Any
) -> Any:
    """Call fastml's method `name` if it supports the call, or else scikit-learn's `method`."""
    if id(proxy) in _bypassed_ids.get() or not hasattr(proxy, "_sklearn_original"):
        return method(proxy, *args, **kwargs)
    call_name = f"{type(proxy).__name__}.{name}"
    try:
        result = _call_model(proxy, name, method, args, kwargs)
    except UnsupportedCallError as error:
        report_call(call_name, str(error))
    else:
        report_call(call_name, None)
        return result
    with _bypass_proxy(proxy), _discard_fastml_fit(proxy, name):
        return method(proxy, *args, **kwargs)


def _call_model(
    proxy: BaseEstimator, name: str, method: Function, args: tuple[Any, ...], kwargs: Arguments
) -> Any:
    cls: type = type(proxy)
    if overridden_name := _find_overridden_method(cls):
        raise UnsupportedCallError(f"the subclass overrides {overridden_name}")
    transaction = Transaction(_get_proxy_class)
    if name in FIT_METHODS:
        model = transaction.begin_fit(proxy, is_incremental=name == "partial_fit")
    elif PRIVATE_STATE in vars(proxy):
        model = make_query_model(proxy)
    else:
        raise UnsupportedCallError("fastml did not fit the model")
    if not hasattr(model, name):
        raise UnsupportedCallError(f"fastml has no method {name!r} for these parameters")
    try:
        result = _call_replacement(
            method,
            getattr(type(model), name),
            (model, *args),
            kwargs,
            is_query=name not in FIT_METHODS,
        )
    except ValueError as error:
        if "contains NaN" in str(error) and get_tags(proxy).input_tags.allow_nan:
            raise UnsupportedCallError("the input contains NaN") from error
        raise
    if name in FIT_METHODS:
        transaction.wrap_models(model)
    return proxy if result is model else result


def _call_replacement(
    original: Function,
    replacement: Function,
    args: tuple[Any, ...],
    kwargs: Arguments,
    transaction: Transaction | None = None,
    *,
    is_query: bool = False,
) -> Any:
    """Convert the arguments of `original` and call `replacement`, or raise UnsupportedCallError."""

    def convert_argument(name: str, value: Any) -> Any:
        if name == "X":
            return read_features(value, is_fitted=is_query)
        if name in _DATA_PARAMETERS:
            return decode_numeric_categoricals(value)
        return transaction.unwrap_proxies(value) if transaction else value

    kwargs = select_supported_arguments(kwargs, original, replacement)
    names = [*get_defaults(original), *["*"] * len(args)]
    arguments = [*map(convert_argument, names, args)]
    kwargs = {name: convert_argument(name, value) for name, value in kwargs.items()}
    try:
        return replacement(*arguments, **kwargs)
    except (InvalidParameterError, NotImplementedError) as error:
        # If scikit-learn rejects the value too, it raises its own error.
        raise UnsupportedCallError(str(error)) from error
    except ValueError as error:
        if "contains text" in str(error) and not is_query:  # scikit-learn parses numbers in y
            raise UnsupportedCallError("an argument contains text") from error
        raise
    except TypeError as error:
        if "dense data is required" in str(error):  # a key phrase of scikit-learn's message
            raise UnsupportedCallError("X is sparse") from error
        raise


@cache
def _find_overridden_method(cls: Any) -> str | None:
    """Return a method that a subclass of a proxy overrides, and that fastml would not call."""
    original = cls._sklearn_original
    for base in cls.__mro__:
        if is_proxy_class(base):
            break
        for name, value in vars(base).items():
            is_generated = name == "__init__" or name.endswith("_request")
            is_method = callable(value) or isinstance(value, property | classmethod)
            if is_method and not is_generated and hasattr(original, name):
                return name
    return None


def _get_proxy_class(cls: type) -> type | None:
    """Return the proxy for a public fastml class, or None if there is none."""
    from fastml import patched  # which imports this module

    is_public = getattr(fastml, cls.__name__, None) is cls
    return getattr(patched, cls.__name__, None) if is_public else None


@contextmanager
def _bypass_proxy(proxy: object) -> Iterator[None]:
    token = _bypassed_ids.set((*_bypassed_ids.get(), id(proxy)))
    try:
        yield
    finally:
        _bypassed_ids.reset(token)


@contextmanager
def _discard_fastml_fit(proxy: BaseEstimator, method_name: str) -> Iterator[None]:
    """Remove fastml's fitted state before scikit-learn fits, and restore it if that fails."""
    if method_name not in FIT_METHODS or PRIVATE_STATE not in vars(proxy):
        yield
        return
    snapshot = vars(proxy).copy()
    is_continued = method_name == "partial_fit" or snapshot.get("warm_start")
    for name in PRIVATE_STATE, *([] if is_continued else list_fitted_names(proxy)):
        del vars(proxy)[name]
    try:
        yield
    except BaseException:
        proxy.__dict__ = snapshot
        raise
