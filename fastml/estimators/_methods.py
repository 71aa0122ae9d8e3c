"""The class decorator that gives the public methods of every estimator their common behavior."""

import inspect
from contextlib import suppress
from functools import partial, wraps
from types import MethodType

import numpy as np

from fastml._data.input_types import DASK, DEVICE, get_input_type
from fastml._errors import make_device_error
from fastml.estimators._base import Estimator, has_table_output
from fastml.estimators._named_columns import Method, split_table
from fastml.estimators._patch.arguments import Arguments
from fastml.estimators._source_methods import SOURCE_HANDLERS
from fastml.estimators._state import make_atomic
from fastml.estimators._streaming import StreamingMixin
from fastml.estimators._tables import TableMixin

_FIT_METHODS = ("fit", "partial_fit", "fit_transform", "fit_predict")


def wrap_public_methods[Class: type](cls: Class) -> Class:
    """Add parameter validation, every input type and rollback on error to the methods of `cls`.

    A decorator runs after scikit-learn's `set_output` wrapping, which would compute a Dask result.
    It does not affect the methods of a user's subclass, which may need all rows at once.
    """
    for name in {*SOURCE_HANDLERS, *_FIT_METHODS, "summary", "compute_influence"}:
        # A second wrapper would take the encoded X for the user's.
        if (method := getattr(cls, name, None)) and not hasattr(method, "dispatches_input"):
            method = _add_input_dispatch(cls, name, method)
            if name in _FIT_METHODS:
                method = make_atomic(method)
            is_conditional = name == "partial_fit" and hasattr(cls, "_get_streaming_error")
            setattr(cls, name, _ConditionalPartialFit(method) if is_conditional else method)
    return cls


def _add_input_dispatch(cls: type, name: str, method: Method) -> Method:
    """Return `method`, extended to raw tables, arguments that name columns, and sources."""
    _, *parameters = inspect.signature(method).parameters.values()
    positional_names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    is_fit, reads_tables = name in ("fit", "partial_fit"), issubclass(cls, TableMixin)
    takes_fitted_offset = not is_fit and any(p.name == "offset" for p in parameters)

    def dispatch_source(model: Estimator, arguments: Arguments) -> object:
        if name in SOURCE_HANDLERS and _needs_source_handler(model, name, arguments):
            return SOURCE_HANDLERS[name](cls, name, model, arguments.pop("X"), **arguments)
        return method(model, **arguments)

    @wraps(method)
    def call_method(self: Estimator, /, *args: object, **kwargs: object) -> object:
        if is_fit:
            self._check_parameters()
        if not (reads_tables and self._encodes_arrays()):
            for value in (*args, *kwargs.values()) if kwargs else args:
                if value is not None and type(value) is not np.ndarray:
                    break
            else:
                return method(self, *args, **kwargs)
        arguments = dict(zip(positional_names, args, strict=False), **kwargs)
        if arguments.get("X") is None or len(arguments) < len(args) + len(kwargs):
            return method(self, *args, **kwargs)  # which raises if the arguments are invalid
        if not reads_tables:
            return dispatch_source(self, arguments | split_table({"self": self} | arguments))
        if takes_fitted_offset and arguments.get("offset") is None:
            arguments["offset"] = self._offset_column
        handler = self._fit_table if is_fit else self._query_table
        return handler(name, partial(dispatch_source, self), arguments)

    vars(call_method)["dispatches_input"] = True  # which `wraps` copies
    return call_method


def _needs_source_handler(model: Estimator, name: str, arguments: Arguments) -> bool:
    """Return True if X is read in batches. Raise TypeError if the method `name` cannot read it."""
    input_type = get_input_type(arguments["X"])
    if input_type == DEVICE:
        if not model._accepts_device:
            raise make_device_error()
        if name in ("transform", "fit_transform") and has_table_output(model):
            raise TypeError(f"X is {DEVICE}, but set_output requests a table on the host.")
    # A device array is scored by batch, so that no prediction for all rows is stored.
    if input_type and (input_type != DEVICE or name == "score"):
        return True
    if DASK in map(get_input_type, arguments.values()):
        raise TypeError(f"{name} got X in memory, so no other argument can be a Dask collection.")
    return False


class _ConditionalPartialFit:
    """Like scikit-learn's `available_if`, but the AttributeError states the reason."""

    def __init__(self, method: Method) -> None:
        self.method = method
        self.unbound_method = wraps(method)(
            lambda model, /, *args, **kwargs: self.__get__(model)(*args, **kwargs)
        )

    def __get__(self, model: StreamingMixin | None, owner: type | None = None) -> Method:
        if model is None:
            return self.unbound_method
        reason: str | None = "a parameter is not valid."
        with suppress(TypeError, ValueError):
            reason = model._get_streaming_error()
        if reason:
            raise AttributeError(f"There is no partial_fit, because {reason}")
        return MethodType(self.method, model)
