"""Conversion of the callables and transformers of a `basis` parameter to `BasisFunction`s."""

from collections.abc import Callable
from dataclasses import replace
from itertools import zip_longest
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.preprocessing import SplineTransformer
from sklearn.utils import _safe_indexing  # public, despite its name
from sklearn.utils.validation import has_fit_parameter

from fastml._data import MatrixLike
from fastml._data.sources import Batch
from fastml._matrix import DenseMatrix, DesignMatrix, Selection
from fastml.estimators.families import FourierBasis, GaussianBasis
from fastml.moments.summaries import Summaries, reduce_batch_by_fold
from fastml.regression.basis import BasisFunction, apply_to_expansion, propagate_constant_rounding
from fastml.regression.families import make_spline_function

type BasisItem = Any  # a callable, or any object with `fit` and `transform`

NAMED_BASES = {"fourier": FourierBasis, "gaussian": GaussianBasis}


def _is_transformer(item: BasisItem) -> bool:
    return hasattr(item, "fit") and hasattr(item, "transform")


def is_data_dependent(item: BasisItem) -> bool:
    """Return True if `item` is a transformer whose fit depends on the values in X."""
    if isinstance(item, GaussianBasis):
        has_spacing = (
            item.width is not None or len(np.unique(np.atleast_1d(item.centers), axis=0)) > 1
        )
        return isinstance(item.centers, Integral) or not has_spacing
    return _is_transformer(item) and not isinstance(item, FourierBasis | FrozenEstimator)


def fit_without_data(items: list[BasisItem], matrix: DesignMatrix) -> list[BasisItem]:
    """Fit data-independent `items`, which need only the column count and names of `matrix`."""
    row = DenseMatrix([np.zeros((1, matrix.column_count))], names=matrix.names)
    return [
        item if isinstance(item, FrozenEstimator) else fit_basis_item(item, row, None, row, None)
        for item in items
    ]


def describe_layout(
    basis: list[BasisItem], column_counts: list[int]
) -> tuple[tuple[str, int], ...]:
    """Describe each function and its column count, so that different bases are never merged."""
    names = [
        f"{get_item_name(item, k)} {item.get_params()}"
        if type(item) in NAMED_BASES.values()
        else get_item_name(item, k)
        for k, item in enumerate(basis)
    ]
    return tuple(zip_longest(names, column_counts))


def reduce_expanded_batch(items: list[BasisItem], batch: Batch) -> Summaries:
    matrix = batch.get_host_matrix()
    basis = fit_without_data(items, matrix)
    functions = make_basis_functions(basis, batch.table, matrix)

    def reduce_columns(columns: DesignMatrix) -> Summaries:
        (moments,) = reduce_batch_by_fold(batch, 1, columns).parts
        eps, column_counts = moments.eps.copy(), [part.shape[1] for part in columns.parts]
        rounding = propagate_constant_rounding(matrix, batch.read_weights(), functions)
        eps[: columns.column_count] = np.maximum(eps[: columns.column_count], rounding)
        return Summaries((replace(moments, eps=eps),), describe_layout(basis, column_counts))

    return apply_to_expansion(matrix, functions, reduce_columns, is_batch=True)


def fit_basis_item(
    item: BasisItem, X: object, y: object, matrix: DesignMatrix, weights: np.ndarray | None
) -> BasisItem:
    """Return a callable unchanged, or a fitted clone of a transformer."""
    if not _is_transformer(item):
        if callable(item):
            return item
        raise TypeError(
            f"basis must hold callables, transformers, 'fourier' or 'gaussian', got {item!r}."
        )
    transformer = clone(item, safe=False)
    is_float64_array = type(X) is np.ndarray and X.dtype == np.float64
    if not (is_float64_array or matrix.names or type(item) in NAMED_BASES.values()):
        X = matrix.copy_rows(slice(0, matrix.row_count))
    is_weighted = weights is not None and has_fit_parameter(transformer, "sample_weight")
    transformer.fit(X, y, **({"sample_weight": weights} if is_weighted else {}))
    return transformer


def get_item_name(item: BasisItem, index: int) -> str:
    name = getattr(item, "__name__", type(item).__name__)
    return f"h{index + 1}" if name == "<lambda>" else name


def _compile_splines(item: BasisItem) -> Callable[[np.ndarray], np.ndarray] | None:
    """Return a compiled `transform` if `item` is a `SplineTransformer` with distinct knots and
    constant extrapolation."""
    if type(item) is not SplineTransformer or item.extrapolation != "constant" or not item.degree:
        return None
    knots = np.array([spline.t for spline in item.bsplines_], np.float64)
    if not 1e-150 < np.diff(knots).min() <= np.diff(knots).max() < 1e150:
        return None
    return make_spline_function(knots, int(item.degree), item.n_features_out_ // len(knots))


def make_basis_functions(
    basis: list[BasisItem], X: MatrixLike | None, matrix: DesignMatrix
) -> list[BasisFunction]:
    def read_table(selection: Selection) -> MatrixLike:  # a transformer may select columns by name
        return _safe_indexing(X, np.r_[selection])

    def make_function(index: int, item: BasisItem) -> BasisFunction:
        name = f"basis function {get_item_name(item, index)}"
        if type(item) in NAMED_BASES.values():
            return BasisFunction(item._compute_features, name, trusted=True)
        if splines := _compile_splines(item):
            return BasisFunction(splines, name, trusted=True)
        if _is_transformer(item):
            return BasisFunction(item.transform, name, read=read_table if matrix.names else None)
        is_elementwise = isinstance(item, np.ufunc) and item.nout == 1 and "d->d" in item.types
        return BasisFunction(item, name, trusted=is_elementwise)

    return [make_function(*pair) for pair in enumerate(basis)]
