"""The arguments that fastml reads as scikit-learn does, and conversions of the others."""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from numbers import Real
from typing import Any

import narwhals as nw
import numpy as np
from scipy.sparse import issparse
from sklearn.utils import check_array

from fastml._data.aliases import PandasDtype

type Arguments = dict[str, Any]

_NUMERIC_KINDS = "biuf"


class UnsupportedCallError(Exception):
    """Only scikit-learn supports the call. The message is the reason."""


@cache
def get_defaults(function: Callable[..., object]) -> Arguments:
    """Map each parameter of `function` to its default. Variadic ones are named "*" and "**"."""
    variadic_names: dict[object, str] = {
        inspect.Parameter.VAR_POSITIONAL: "*",
        inspect.Parameter.VAR_KEYWORD: "**",
    }
    return {
        variadic_names.get(parameter.kind, name): parameter.default
        for name, parameter in inspect.signature(function).parameters.items()
    }


def select_supported_arguments(
    arguments: Arguments, original: Callable[..., object], replacement: Callable[..., object]
) -> Arguments:
    """Drop the `arguments` that `replacement` lacks; each must have its default in `original`."""
    supported, defaults = get_defaults(replacement), get_defaults(original)
    if "**" in supported:
        return arguments
    for name in arguments.keys() - supported.keys():
        value, default = arguments[name], defaults.get(name, inspect.Parameter.empty)
        if not (type(value) is type(default) and value == default):
            raise UnsupportedCallError(f"fastml has no parameter {name!r}")
    return {name: value for name, value in arguments.items() if name in supported}


def convert_inverse_penalty(parameters: Arguments) -> Arguments:
    """Return the changes to `parameters` that replace the deprecated `C` by ``alpha = 1 / C``.

    There are none if scikit-learn rejects the values, so that it raises its own error.
    """
    C, alpha = parameters.get("C"), parameters.get("alpha")
    if isinstance(C, Real) and isinstance(alpha, Real) and float(C) > 0 and alpha == 1:
        return {"C": "deprecated", "alpha": 1 / float(C)}
    return {}


def decode_numeric_categoricals(data: Any) -> Any:
    """Return `data` with pandas categoricals of numbers as numbers, as scikit-learn reads them."""
    if type(data) is np.ndarray or not (pandas := sys.modules.get("pandas")):
        return data

    def is_numeric_categorical(dtype: PandasDtype) -> bool:
        is_categorical = isinstance(dtype, pandas.CategoricalDtype)
        return is_categorical and dtype.categories.dtype.kind in _NUMERIC_KINDS

    if isinstance(data, pandas.Series) and is_numeric_categorical(data.dtype):
        return np.asarray(data)
    if isinstance(data, pandas.DataFrame) and any(map(is_numeric_categorical, data.dtypes)):
        data = data.copy(deep=False)
        for index, dtype in enumerate(data.dtypes):
            if is_numeric_categorical(dtype):
                data.isetitem(index, np.asarray(data.iloc[:, index]))
    return data


def read_features(X: Any, *, is_fitted: bool) -> Any:
    """Return X as numbers that fastml reads. `is_fitted` allows scikit-learn's slow conversion."""
    X = decode_numeric_categoricals(X)
    reason = _find_nonnumeric_reason(X)
    if not reason:
        return X
    if not is_fitted:
        raise UnsupportedCallError(reason)
    # scikit-learn's methods may need private attributes that only its own `fit` sets.
    values = check_array(X, dtype=np.float64, ensure_all_finite=False, input_name="X")
    if nw.dependencies.is_pandas_dataframe(X):
        return type(X)(values, index=X.index, columns=X.columns)
    return values


def _find_nonnumeric_reason(X: Any) -> str | None:
    if isinstance(X, list | tuple):
        try:
            X = np.asarray(X)
        except ValueError:
            return "X has rows of different lengths"
    if type(X) in (np.ndarray, np.memmap) or issparse(X):
        return None if X.dtype.kind in _NUMERIC_KINDS else f"X has the dtype {X.dtype}"
    if nw.dependencies.is_pandas_dataframe(X):  # whose column names may repeat
        names = [name for name, dtype in X.dtypes.items() if dtype.kind not in _NUMERIC_KINDS]
    elif nw.dependencies.is_polars_dataframe(X) or nw.dependencies.is_pyarrow_table(X):
        schema = nw.from_native(X).schema.items()
        names = [name for name, dtype in schema if not (dtype.is_numeric() or dtype == nw.Boolean)]
    else:
        return f"X has the type {type(X).__name__}"
    return f"column {names[0]!r} of X is not numeric" if names else None
