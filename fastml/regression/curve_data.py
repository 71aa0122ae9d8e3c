"""Validation and conversion of the `xdata`, `ydata` and `sigma` of `curve_fit`."""

__lazy_modules__ = ["narwhals"]

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import narwhals as nw
import numpy as np
from numpy.typing import ArrayLike

from fastml._data.conversion import as_array, as_part
from fastml._data.input_types import DASK, STREAM, get_input_type
from fastml._matrix import FLOAT64, DenseMatrix


def _as_float64(data: object, name: str) -> np.ndarray:
    if isinstance(data, list | tuple) and get_input_type(data) == STREAM:  # such as a meshgrid
        items = [_as_float64(item, name) for item in data]
        if len(shapes := {item.shape for item in items}) > 1:
            raise ValueError(f"{name} is not rectangular: its items have shapes {sorted(shapes)}.")
        return np.stack(items)
    array = as_array(data, name)
    if array.dtype == FLOAT64 or not array.size:
        return array
    column = as_part(array.reshape(-1, 1), name, is_column=True)[0 : array.size]
    return column.astype(FLOAT64).reshape(array.shape)


def require_finite(array: np.ndarray, name: str) -> None:
    if not np.isfinite(array).all():
        DenseMatrix([array.reshape(len(array) if array.ndim else 1, -1)], name).require_finite()


def _wrap_table(x: object) -> nw.DataFrame[Any] | nw.Series[Any] | None:
    if isinstance(x, np.ndarray):
        return None
    table = nw.from_native(x, eager_only=True, allow_series=True, pass_through=True)
    return table if isinstance(table, nw.DataFrame | nw.Series) else None


def _cast_columns(x: Any) -> Any:
    """Return `x` in its own container type with float64 numbers, or `x` itself if it has those."""

    def needs_cast(dtype: object) -> bool:
        return getattr(dtype, "kind", "O") in "iuf" and dtype != FLOAT64

    if hasattr(x, "astype"):  # pandas and xarray
        if hasattr(type(x), "columns"):
            dtypes = {name: FLOAT64 for name, dtype in x.dtypes.items() if needs_cast(dtype)}
            return x.astype(dtypes) if dtypes else x
        return x.astype(FLOAT64) if needs_cast(getattr(x, "dtype", None)) else x
    if (table := _wrap_table(x)) is None:
        return x
    columns = [table] if isinstance(table, nw.Series) else table.iter_columns()
    cast = [c.cast(nw.Float64) for c in columns if c.dtype.is_numeric() and c.dtype != nw.Float64]
    if not cast:
        return x
    return (cast[0] if isinstance(table, nw.Series) else table.with_columns(cast)).to_native()


def _find_missing_rows(table: nw.DataFrame[Any] | nw.Series[Any]) -> np.ndarray:
    missing_mask = np.zeros(len(table), bool)
    for column in [table] if isinstance(table, nw.Series) else table.iter_columns():
        missing_mask |= column.is_null().to_numpy()
        if column.dtype.is_float():
            missing_mask |= np.isnan(column.to_numpy())
    return missing_mask


def _apply_nan_policy(
    x: Any, y: np.ndarray, sigma: np.ndarray | None, nan_policy: str
) -> tuple[Any, np.ndarray, np.ndarray | None]:
    """Raise for NaN in `x`, or omit each point that has NaN in `x` or `y`."""
    table = _wrap_table(x)
    missing_mask = np.isnan(_as_float64(x, "xdata")) if table is None else _find_missing_rows(table)
    if nan_policy == "raise" and missing_mask.any():
        raise ValueError(f"Input contains NaN: xdata, at {np.argwhere(missing_mask)[0].tolist()}.")
    if nan_policy == "raise" or not (missing_mask.any() or np.isnan(y).any()):
        return x, y, sigma
    # The points lie along the last axes, as in SciPy, or else along the first.
    shape, n = missing_mask.shape, y.size
    axis = next((i for i in reversed(range(len(shape))) if math.prod(shape[i:]) == n), None)
    if axis is None and shape[:1] != (n,):
        raise ValueError(
            f"nan_policy='omit' cannot match xdata of shape {shape} to the {n} points of ydata."
        )
    missing_by_point = (
        missing_mask.reshape(n, -1).T if axis is None else missing_mask.reshape(-1, n)
    )
    mask = ~(missing_by_point.any(axis=0) | np.isnan(y.ravel()))
    if table is not None:
        x = table[np.flatnonzero(mask)].to_native()
    else:
        x = _as_float64(x, "xdata")
        x = x[mask] if axis is None else x.reshape(*shape[:axis], n)[..., mask]
    if sigma is not None and sigma.size > 1:
        sigma = sigma[np.ix_(*[mask] * sigma.ndim)]
    return x, y.ravel()[mask], sigma


def read_curve_data(
    x: object,
    y: Any,
    sigma: Any,
    check_finite: bool | None,
    nan_policy: str | None,
    call_model: Callable[[object], ArrayLike],
) -> tuple[object, np.ndarray, np.ndarray | None]:
    """Return the data as float64, without the points that `nan_policy` omits.

    `call_model(x)` evaluates the model at the start.
    """
    if nan_policy not in (None, "raise", "omit"):
        raise ValueError(f"nan_policy must be None, 'raise' or 'omit', got {nan_policy!r}.")
    y = _as_float64(y, "ydata")
    # Converting a Dask array raises an error. Other objects reach the model unconverted.
    if isinstance(x, list | tuple | np.ndarray) or get_input_type(x) == DASK:
        x = _as_float64(x, "xdata")
        if check_finite or (check_finite is None and nan_policy is None):
            require_finite(x, "xdata")
    elif (cast := _cast_columns(x)) is not x:
        # Integer arithmetic overflows silently, but a model that indexes needs the integers.
        with suppress(Exception), np.errstate(all="ignore"):
            call_model(cast)
            x = cast
    if y.size == 1:
        with np.errstate(all="ignore"):
            y = np.full(np.shape(call_model(x)) or 1, y.item())
    if sigma is not None:
        sigma = _as_float64(sigma, "sigma")
        if sigma.size != 1 and sigma.shape not in ((y.size,), (y.size, y.size)):
            raise ValueError(f"`sigma` has incorrect shape: {sigma.shape} for {y.size} points.")
    if nan_policy is not None and not check_finite and y.size:
        x, y, sigma = _apply_nan_policy(x, y, sigma, nan_policy)
    if not y.size:
        raise ValueError("`ydata` must not be empty!")
    require_finite(y, "ydata")
    return x, y, sigma
