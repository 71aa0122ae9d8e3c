"""FourierBasis and GaussianBasis."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Self

import numpy as np
import numpy.typing as npt
from sklearn.base import OneToOneFeatureMixin, TransformerMixin

from fastml._data import ArrayLike, MatrixLike, as_matrix, as_weights, require_memory
from fastml.estimators._base import Estimator, check_integer
from fastml.estimators._methods import wrap_public_methods
from fastml.regression.basis import BasisFunction, apply_to_expansion
from fastml.regression.families import (
    compute_column_ranges,
    compute_fourier_features,
    compute_gaussian_features,
    compute_mean_neighbor_distance,
    compute_radial_features,
)

_MAX_FUNCTION_COUNT = 10**6


class _BasisFamily(TransformerMixin, Estimator):
    """A basis whose `_compute_features` is row-wise and thread-safe."""

    def _compute_features(self, block: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _make_names(self, features: list[str]) -> list[str]:
        raise NotImplementedError

    def transform(self, X: MatrixLike) -> np.ndarray:
        """Return the (n, p) float64 values of the basis functions."""
        function = BasisFunction(self._compute_features, type(self).__name__, trusted=True)
        matrix = self._read_query_matrix(X)
        n, p = matrix.row_count, len(self.get_feature_names_out())
        require_memory(8 * n * p, f"a {n:,} x {p:,} matrix", "pass the basis to BasisRegression")
        return apply_to_expansion(matrix, [function], lambda columns: columns.copy_transposed().T)

    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> np.ndarray:
        """Return a name for each basis function."""
        self._require_fitted()
        names = OneToOneFeatureMixin.get_feature_names_out(self, input_features).tolist()
        return np.array(self._make_names(names), dtype=object)


def _check_per_column(name: str, value: ArrayLike, column_count: int) -> np.ndarray:
    values = np.asarray(value)
    is_numeric = values.dtype.kind in "iuf" and values.shape in ((), (column_count,))
    if not (is_numeric and ((values > 0) & (values < np.inf)).all()):
        raise ValueError(
            f"{name} must be a positive number, or one for each column; got {value!r}."
        )
    return np.full(column_count, values, np.float64)


@dataclass(frozen=True)
class FourierState:
    """The value of `n_harmonics` in `fit`."""

    harmonic_count: int


@wrap_public_methods
class FourierBasis(_BasisFamily):
    """``sin(2 pi k x / period)`` and ``cos(2 pi k x / period)`` of each column, for k = 1, 2, ...

    Parameters
    ----------
    n_harmonics : int, default=3
    period : float or (d,) array, default=2 pi

    Attributes
    ----------
    periods_ : (d,) array

    Examples
    --------
    >>> from fastml import FourierBasis
    >>> FourierBasis(1, period=24).fit_transform([[0], [6]])
    array([[0., 1.],
           [1., 0.]])
    """

    _state: FourierState

    def __init__(self, n_harmonics: int = 3, *, period: ArrayLike = 2 * np.pi) -> None:
        self.n_harmonics = n_harmonics
        self.period = period

    def fit(self, X: MatrixLike, y: object = None) -> Self:
        """Check the parameters against the columns of X."""
        matrix = as_matrix(X)
        harmonic_count = check_integer(
            "n_harmonics", self.n_harmonics, 1, _MAX_FUNCTION_COUNT // matrix.column_count
        )
        periods = _check_per_column("period", self.period, matrix.column_count)
        compute_column_ranges(matrix, None)  # raises for NaN
        self.periods_, self._state = periods, FourierState(harmonic_count)
        self._store_features(matrix)
        return self

    def _compute_features(self, block: np.ndarray) -> np.ndarray:
        return compute_fourier_features(block, self.periods_, self._state.harmonic_count)

    def _make_names(self, features: list[str]) -> list[str]:
        harmonics = range(1, self._state.harmonic_count + 1)
        return [
            f"{function}{k}({x})"
            for x in features
            for k in harmonics
            for function in ("sin", "cos")
        ]


@dataclass(frozen=True)
class GaussianState:
    """Whether each center is a point in all columns, rather than one value per column."""

    is_radial: bool


@wrap_public_methods
class GaussianBasis(_BasisFamily):
    """Gaussian functions ``exp(-|(x - center) / width|**2 / 2)``.

    Parameters
    ----------
    centers : int or (k, d) array, default=10
        An integer is the number of evenly spaced univariate Gaussians over the range of each
        column. An array holds the centers of radial Gaussians of all columns.
    width : float or (d,) array, optional
        By default, the mean distance from a center to its nearest neighbor.

    Attributes
    ----------
    centers_ : (k, d) array
    widths_ : (d,) array

    Examples
    --------
    >>> from fastml import GaussianBasis
    >>> GaussianBasis(3).fit([[0], [4]]).transform([[2]]).round(3)
    array([[0.607, 1.   , 0.607]])
    """

    _state: GaussianState

    def __init__(self, centers: npt.ArrayLike = 10, *, width: ArrayLike | None = None) -> None:
        self.centers = centers
        self.width = width

    def fit(self, X: MatrixLike, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Compute the centers and widths. Rows of weight zero are excluded from the ranges."""
        matrix = as_matrix(X)
        minima, maxima = compute_column_ranges(matrix, as_weights(sample_weight, matrix.row_count))
        is_radial = not isinstance(self.centers, Integral)
        if is_radial:
            centers = self._check_centers(matrix.column_count)
            spacing = np.full(
                matrix.column_count,
                compute_mean_neighbor_distance(centers) or (maxima - minima).max(),
            )
        else:
            center_count = check_integer(
                "centers", self.centers, 1, _MAX_FUNCTION_COUNT // matrix.column_count
            )
            centers = (
                np.linspace(minima, maxima, center_count)
                if center_count > 1
                else (minima + maxima)[None] / 2
            )
            spacing = (maxima - minima) / max(center_count - 1, 1)
        width = np.where(spacing > 0, spacing, 1.0) if self.width is None else self.width
        self.widths_ = _check_per_column("width", width, matrix.column_count)
        self.centers_, self._state = centers, GaussianState(is_radial)
        self._store_features(matrix)
        return self

    def _check_centers(self, column_count: int) -> np.ndarray:
        is_vector = column_count == 1 and np.ndim(self.centers) == 1
        points = as_matrix(
            np.reshape(self.centers, (-1, 1)) if is_vector else self.centers, "centers"
        )
        if points.column_count != column_count:
            raise ValueError(
                f"centers has {points.column_count} columns, but X has {column_count}."
            )
        points.require_finite()
        return points.copy_rows(slice(0, points.row_count))

    def _compute_features(self, block: np.ndarray) -> np.ndarray:
        if self._state.is_radial:
            return compute_radial_features(block, self.centers_, self.widths_)
        return compute_gaussian_features(block, self.centers_.T, self.widths_)

    def _make_names(self, features: list[str]) -> list[str]:
        suffixes = [""] if self._state.is_radial else [f"({x})" for x in features]
        return [f"gauss{k}{suffix}" for suffix in suffixes for k in range(len(self.centers_))]
