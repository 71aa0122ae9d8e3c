"""Basis expansions of X, evaluated one block of rows at a time."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from fastml._data import MatrixLike, as_targets, require_memory
from fastml._data.conversion import as_array
from fastml._linalg.rounding import EPS, find_varying_columns
from fastml._matrix import (
    FLOAT64,
    ComputedColumns,
    DenseMatrix,
    DesignMatrix,
    Selection,
    make_dtype_with_epsilon,
)
from fastml._matrix.weights import sum_weights

_SMALL_SIZE = 2**16
_SENTINEL_COUNT = 4
_RELATIVE_TOLERANCE = 1e-13  # a function's rounding may depend on the number of rows
_VALUE_NS = 5.0
_SAMPLE_ROW_COUNT = 16
_MAX_CONSTANT_RANGE = 8  # in machine epsilons of the values
_MAX_ERROR_GAIN = 4096  # a basis column that is near 0 in one batch may be large in another


class BasisFunction(NamedTuple):
    """A function of a float64 copy of a block of X, or of ``read(selection)`` if `read` is set.

    A `trusted` function is known to be row-wise and thread-safe.
    """

    call: Callable[..., MatrixLike]
    name: str
    trusted: bool = False
    read: Callable[[Selection], MatrixLike] | None = None


class _RowDependenceError(ValueError):
    """The value of basis function `index` on a row depends on other rows."""

    def __init__(self, index: int) -> None:
        super().__init__(f"Basis function {index} depends on rows other than its own.")
        self.index = index


def materialize_if_cheap(columns: DesignMatrix) -> DesignMatrix:
    """Materialize `columns` if it is small, or wide: the dual solver reads it by column."""
    n, p = columns.row_count, columns.column_count
    if n * p > _SMALL_SIZE and n >= p:
        return columns
    require_memory(16 * n * p, f"expanding {n:,} rows to {p:,} columns", "use a smaller basis")
    stored = DenseMatrix([part[0:n].view(part.dtype) for part in columns.parts])
    stored.arguments = columns.arguments
    return stored


def _find_rounded_constants(
    X: DesignMatrix, weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the columns that vary by rounding error alone, and sample row indices."""
    indices = np.arange(0, X.row_count, -(-X.row_count // _SAMPLE_ROW_COUNT))
    if weights is not None:
        indices = np.append(weights.argmax(), indices[weights[indices] > 0])
    sample, eps = X.copy_rows(indices), X.eps
    origin = sample[0]
    with np.errstate(all="ignore"):  # non-finite values raise an error later
        is_candidate = abs(sample - origin).max(axis=0) < _MAX_CONSTANT_RANGE * eps * abs(origin)
        if not is_candidate.any():
            return is_candidate, indices
        moments = X.compute_column_moments(weights, origin)
        total_weight = sum_weights(weights, X.row_count)
        offsets, squares = moments.sums[0] / total_weight, moments.sums_of_squares[0] / total_weight
        std = np.sqrt(squares - offsets**2)
        is_varying = find_varying_columns(eps, origin + offsets, std)
    return is_candidate & (std > 0) & ~is_varying, indices


def flatten_constant_columns(X: DesignMatrix, weights: np.ndarray | None) -> DesignMatrix:
    """Return X with one value in each column that is constant up to rounding.

    A basis function can amplify that rounding error until the solver fits it.
    """
    is_constant, indices = _find_rounded_constants(X, weights)
    if not is_constant.any():
        return X
    origin = X.copy_rows(indices[:1])

    def compute_block(selection: Selection) -> np.ndarray:
        return np.where(is_constant, origin, X.copy_finite_rows(selection))

    dtype = make_dtype_with_epsilon(float(X.eps.min()))
    return DenseMatrix([ComputedColumns(compute_block, (X.row_count, X.column_count), dtype)])


def propagate_constant_rounding(
    X: DesignMatrix, weights: np.ndarray | None, functions: Sequence[BasisFunction]
) -> np.ndarray | float:
    """Return the relative error that X's rounded constants cause in each basis column.

    Batches cannot agree on one value for `flatten_constant_columns`, so they record this error.
    """
    is_constant, indices = _find_rounded_constants(X, weights)
    if not is_constant.any():
        return 0.0
    sample = X.copy_rows(indices)
    values, perturbed = (
        np.hstack([_call_function(function, rows.copy(), indices) for function in functions])
        for rows in (sample, sample * (1 - _MAX_CONSTANT_RANGE * X.eps * is_constant))
    )
    with np.errstate(all="ignore"):
        errors = np.nan_to_num(abs(perturbed - values).max(axis=0) / abs(values).max(axis=0))
    return np.minimum(errors, _MAX_ERROR_GAIN * X.eps[is_constant].max())


def apply_to_expansion[Result](
    X: DesignMatrix,
    functions: Sequence[BasisFunction],
    operation: Callable[[DesignMatrix], Result],
    *,
    is_batch: bool = False,
) -> Result:
    """Return ``operation(columns)``, where `columns` has one block of columns per function.

    A function that is not row-wise, such as ``x - x.mean()``, is evaluated on all of X at once.
    """
    if is_batch:
        _require_row_wise(X, functions)
    lock = threading.Lock()  # user functions may share state, so serialize them
    is_small = X.row_count * X.column_count * len(functions) <= _SMALL_SIZE // 4
    parts: list[np.ndarray | ComputedColumns] = [
        _evaluate_all_rows(X, function)
        if is_small
        else _make_lazy_columns(X, function, index, lock)
        for index, function in enumerate(functions)
    ]
    while True:
        columns = DenseMatrix(list(parts))
        columns.arguments = [
            (f"the values of {function.name}", range(part.shape[1]))
            for function, part in zip(functions, parts, strict=True)
        ]
        try:
            return operation(materialize_if_cheap(columns))
        except _RowDependenceError as error:
            if is_batch:
                raise _make_batch_error(functions[error.index]) from None
            byte_count = 8 * X.row_count * (X.column_count + 2 * parts[error.index].shape[1])
            require_memory(
                byte_count, "a basis function that couples rows", "make it treat rows alone"
            )
            parts[error.index] = _evaluate_all_rows(X, functions[error.index])


def _require_row_wise(X: DesignMatrix, functions: Sequence[BasisFunction]) -> None:
    """Raise ValueError unless each function is row-wise, so that batching has no effect."""
    indices = np.linspace(0, X.row_count - 1, min(X.row_count, 2 * _SENTINEL_COUNT)).astype(np.intp)
    for function in (candidate for candidate in functions if not candidate.trusted):
        joint_values, first_index = _evaluate_rows(X, function, indices), indices[:1]
        if X.row_count == 1 and function.read is None:  # a single row: add a perturbed copy
            with suppress(Exception):  # the copy may lie outside the function's domain
                joint_values = _call_function(
                    function, X.copy_rows(first_index) * [[1], [1 - 2**-4]], indices
                )
        single_values = _evaluate_rows(X, function, first_index)
        with np.errstate(invalid="ignore"):
            tolerance = _RELATIVE_TOLERANCE * np.abs(joint_values).max(axis=0)
            is_equal = joint_values.shape[1:] == single_values.shape[1:] and (
                np.isclose(
                    single_values, joint_values[:1], 0, np.nan_to_num(tolerance), equal_nan=True
                ).all()
            )
        if not is_equal:
            raise _make_batch_error(function)


def _make_batch_error(function: BasisFunction) -> ValueError:
    return ValueError(
        f"The {function.name} depends on rows other than its own, so it cannot take batches."
    )


def _evaluate_all_rows(X: DesignMatrix, function: BasisFunction) -> np.ndarray:
    values = _evaluate_rows(X, function, slice(0, X.row_count))
    sample = slice(0, min(X.row_count, _SAMPLE_ROW_COUNT))
    return values.view(_infer_dtype(X, sample, values[sample]))


def _infer_dtype(X: DesignMatrix, selection: Selection, values: np.ndarray) -> np.dtype:
    """Return float64, with the rounding error of X's dtype if `values` are columns of X.

    `values` belong to the rows `selection`. One row can match by chance, as 1 does its powers.
    """
    if len(values) < 2 or values.shape[1] > X.column_count or (eps := X.eps).max() <= EPS:
        return FLOAT64
    columns = X.copy_rows(selection).T
    column_eps = dict(zip(map(np.ndarray.tobytes, columns), eps.tolist(), strict=True))
    return make_dtype_with_epsilon(min(column_eps.get(v.tobytes(), EPS) for v in values.T))


def _make_lazy_columns(
    X: DesignMatrix, function: BasisFunction, index: int, lock: threading.Lock
) -> np.ndarray | ComputedColumns:
    """Return the function's columns, evaluated lazily if it is row-wise.

    Each block is evaluated between sentinel rows, whose values must not change. A single test would
    miss a dependence that only rare rows trigger.
    """
    sentinel_indices = np.arange(1, 2 * _SENTINEL_COUNT, 2) * X.row_count // (2 * _SENTINEL_COUNT)
    try:
        expected = _evaluate_rows(X, function, sentinel_indices)
    except Exception:  # it may need all rows; any other error is raised again
        return _evaluate_all_rows(X, function)
    column_count = expected.shape[1]
    if (
        X.row_count * column_count <= _SMALL_SIZE * 2 and not function.trusted
    ):  # cheaper than sentinel rows
        return _evaluate_all_rows(X, function)
    sentinel_rows = X.copy_rows(sentinel_indices)
    tolerance = _RELATIVE_TOLERANCE * np.abs(expected).max(axis=0)
    dtype = _infer_dtype(X, sentinel_indices, expected)

    def compute_block(selection: Selection) -> np.ndarray:
        if function.trusted:
            return _evaluate_rows(X, function, selection)
        indices = np.r_[sentinel_indices, selection, sentinel_indices]
        block = np.concatenate([sentinel_rows, X.copy_finite_rows(selection), sentinel_rows])
        with lock:
            values = _call_function(function, block, indices)
        sentinel_values = np.array([values[:_SENTINEL_COUNT], values[-_SENTINEL_COUNT:]])
        with np.errstate(invalid="ignore"):
            if (
                values.shape[1] != len(tolerance)
                or not (np.abs(sentinel_values - expected) <= tolerance).all()
            ):
                raise _RowDependenceError(index)
        return values[_SENTINEL_COUNT:-_SENTINEL_COUNT]

    return ComputedColumns(
        compute_block, (X.row_count, column_count), dtype, row_ns=_VALUE_NS * column_count
    )


def _evaluate_rows(X: DesignMatrix, function: BasisFunction, selection: Selection) -> np.ndarray:
    # A function such as x > 0 would hide NaN.
    return _call_function(function, X.copy_finite_rows(selection), selection)


def _call_function(function: BasisFunction, block: np.ndarray, selection: Selection) -> np.ndarray:
    """Return the function's values on `block` as a float64 matrix, copied unless it is trusted."""
    with np.errstate(all="ignore"):  # non-finite values raise an error later
        if function.trusted:
            return np.asarray(function.call(block), np.float64)
        values = function.call(block if function.read is None else function.read(selection))
        return _as_columns(values, len(block), f"the result of {function.name}")


def _as_columns(values: MatrixLike, row_count: int, name: str) -> np.ndarray:
    array = as_array(values.toarray() if hasattr(values, "toarray") else values, name)
    if array.ndim == 0:
        array = np.full(row_count, array)
    return as_targets(array, row_count, name).copy_rows(slice(0, row_count))
