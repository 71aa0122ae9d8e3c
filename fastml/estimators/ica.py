"""Independent component analysis with scikit-learn's interface."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from fastml._data import ArrayLike, MatrixLike, as_matrix
from fastml._data.sources import as_repeatable_source
from fastml.decomposition.coordinates import compute_coordinates, validate_column_count
from fastml.decomposition.ica import Contrast, fit_ica
from fastml.estimators._base import (
    Constraints,
    Estimator,
    accept_options,
    check_integer,
    check_number,
    check_option,
    check_optional_array,
    check_optional_dict,
    check_optional_integer,
)
from fastml.estimators._edits import is_edited
from fastml.estimators._methods import wrap_public_methods
from fastml.estimators._random_state import check_random_state
from fastml.estimators._state import delete_attributes
from fastml.estimators._streaming import filter_ignored_target
from fastml.estimators._transformers import DtypePreservingMixin


@dataclass(frozen=True)
class ICAState:
    """The column means of the training data as float64, and their rounding errors."""

    mean: np.ndarray
    mean_remainder: np.ndarray


@wrap_public_methods
class FastICA(DtypePreservingMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """Independent component analysis: unmix signals into their least Gaussian sources.

    Parameters
    ----------
    n_components : int or None
        How many leading principal components to unmix; never more than the rank of the data.
    algorithm : {"parallel", "deflation"}
        Find the sources all at once, or one after another.
    whiten : {"unit-variance", "arbitrary-variance"} or False
        Scale each source to variance 1, or to norm 1. False takes X as centered and white.
    fun : {"logcosh", "exp", "cube"} or callable
        The contrast. A callable takes a block of source values, with the samples on the last
        axis, and returns g of each value and the mean of g' along that axis.
    fun_args : dict or None
        Keywords for a callable, or ``{"alpha": a}``, from 1 to 2, for ``"logcosh"``.
    max_iter : int
        Maximum number of iterations; under deflation, for each source.
    tol : float
        Stop once a fixed-point step rotates no source by more than this, as 1 - cos of the angle.
    w_init : array-like of shape (n_components, n_components), optional
        The unmixing matrix of the whitened data to start from. By default it is random.
    whiten_solver : {"svd", "eigh"}
        Ignored; accepted for scikit-learn compatibility.
    random_state : int, RandomState or None
        Seeds the initial unmixing matrix.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features_in_)
        Maps centered rows to sources.
    mixing_ : ndarray of shape (n_features_in_, n_components)
        Its pseudo-inverse.
    mean_ : ndarray of shape (n_features_in_,)
        Absent with ``whiten=False``.
    whitening_ : ndarray of shape (n_components, n_features_in_)
        Maps centered rows to principal components of norm 1. Absent with ``whiten=False``.
    n_iter_ : int
        Number of iterations; under deflation, the maximum over the sources.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Present if X had named columns.

    Examples
    --------
    >>> import numpy as np
    >>> from fastml import FastICA
    >>> sources = np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]])
    >>> abs(FastICA(random_state=0).fit_transform(sources @ [[2, 1], [1, 3]])).round(2)
    array([[1., 1.],
           [1., 1.],
           [1., 1.],
           [1., 1.]])
    """

    _state: ICAState | None = None
    _constraints: ClassVar[Constraints] = {
        "n_components": check_optional_integer,
        "algorithm": accept_options("parallel", "deflation"),
        "fun_args": check_optional_dict,
        "w_init": check_optional_array,
        "max_iter": check_integer,
        "tol": check_number,
        "whiten_solver": accept_options("svd", "eigh"),
    }

    def __init__(
        self,
        n_components: int | None = None,
        *,
        algorithm: str = "parallel",
        whiten: str | bool = "unit-variance",
        fun: str | Callable[..., tuple[np.ndarray, np.ndarray]] = "logcosh",
        fun_args: dict[str, object] | None = None,
        max_iter: int = 200,
        tol: float = 1e-4,
        w_init: MatrixLike | None = None,
        whiten_solver: str = "svd",
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.n_components = n_components
        self.algorithm = algorithm
        self.whiten = whiten
        self.fun = fun
        self.fun_args = fun_args
        self.max_iter = max_iter
        self.tol = tol
        self.w_init = w_init
        self.whiten_solver = whiten_solver
        self.random_state = random_state

    def fit(self, X: MatrixLike, y: ArrayLike | None = None) -> Self:
        """Find the independent components of X; y is ignored."""
        source = as_repeatable_source(X, filter_ignored_target(y))
        matrix = source.prepare_passes().make_example_matrix() if source else as_matrix(X)
        result = fit_ica(
            matrix,
            self.n_components,
            Contrast(self.fun, self.fun_args or {}),
            whiten=self.whiten,
            deflation=self.algorithm == "deflation",
            w_init=self.w_init,
            random=check_random_state(self.random_state),
            max_iter=self.max_iter,
            tol=self.tol,
            source=source,
        )
        self.components_ = result.components.astype(matrix.dtype, copy=False)
        self.mixing_ = result.mixing.astype(matrix.dtype, copy=False)
        if self.whiten:
            self.mean_ = result.mean.astype(matrix.dtype)
            self.whitening_ = result.whitening.astype(matrix.dtype, copy=False)
        else:
            delete_attributes(self, "mean_", "whitening_")
        self._state = ICAState(result.mean, result.mean_remainder)
        self.n_iter_ = result.n_iter
        self._store_features(matrix)
        return self

    def transform(self, X: MatrixLike, copy: bool = True) -> np.ndarray:
        """Return the sources of X, which is never modified; `copy` is ignored."""
        matrix = self._read_query_matrix(X)
        return compute_coordinates(matrix, self.components_.T, *self._get_mean())

    def inverse_transform(self, X: MatrixLike, copy: bool = True) -> np.ndarray:
        """Return the mixture of the sources X, which is never modified; `copy` is ignored."""
        self._require_fitted()
        matrix = validate_column_count(X, self.mixing_.shape[1])
        return matrix.compute_product(
            self.mixing_.T, offset=self._get_mean()[0], dtype=matrix.dtype
        )

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _get_mean(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the float64 mean and its remainder, or `mean_` if the user has modified it."""
        mean, d = getattr(self, "mean_", 0.0), self.components_.shape[1]
        if self._state is None or (hasattr(self, "mean_") and is_edited(mean, self._state.mean)):
            return np.full(d, mean, float), np.zeros(d)
        return self._state.mean, self._state.mean_remainder

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.whiten is not False and self.whiten is not np.False_:
            check_option("whiten", self.whiten, ("unit-variance", "arbitrary-variance"))
        if not callable(self.fun):
            check_option("fun", self.fun, ("logcosh", "exp", "cube"))
            check_number("alpha", (self.fun_args or {}).get("alpha", 1), 1, 2)
