"""Kernel principal component analysis with scikit-learn's interface."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import csr_array
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags
from sklearn.utils.random import sample_without_replacement

from fastml._data import ArrayLike, MatrixLike, as_matrix, require_memory
from fastml._linalg.eigen import Eigenpairs
from fastml._matrix import DesignMatrix
from fastml.decomposition.kernel_pca import (
    KernelMap,
    fit_kernel_pca,
    fit_preimage_weights,
    predict_preimages,
)
from fastml.estimators._base import (
    Constraints,
    Estimator,
    accept_integers,
    accept_numbers,
    accept_options,
    accept_value,
    check_flag,
    check_number,
    check_option,
    check_optional_dict,
    check_optional_integer,
    check_optional_number,
)
from fastml.estimators._edits import is_edited
from fastml.estimators._methods import wrap_public_methods
from fastml.estimators._random_state import check_random_state
from fastml.estimators._state import delete_attributes, get_assigned_attributes
from fastml.estimators._transformers import DtypePreservingMixin
from fastml.pairwise import Kernel

_KERNELS = ("linear", "poly", "rbf", "sigmoid", "cosine", "precomputed")


@dataclass(frozen=True)
class KernelPCAState:
    """The fitted `Kernel`, eigenpairs and `KernelMap`, and the intercept of `inverse_transform`."""

    kernel: str | Callable[..., float]
    gamma: float
    degree: float
    coef0: float
    kernel_params: Mapping[str, object]
    eigenvalues: np.ndarray
    eigenvectors: np.ndarray
    origin: np.ndarray
    origin_remainder: np.ndarray
    axes: np.ndarray
    columns: np.ndarray | None = None
    inverse_intercept: np.ndarray | float = 0

    def make_kernel(self) -> Kernel:
        return Kernel(self.kernel, self.gamma, self.degree, self.coef0, self.kernel_params)

    def make_map(self) -> KernelMap:
        return KernelMap(self.origin, self.origin_remainder, self.axes, self.columns)


@wrap_public_methods
class KernelPCA(DtypePreservingMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """Principal component analysis in the feature space of a kernel.

    Parameters
    ----------
    n_components : int, optional
        By default, all with a positive eigenvalue.
    kernel : {"linear", "poly", "rbf", "sigmoid", "cosine", "precomputed"} or callable
        A callable takes two rows and `kernel_params`. With ``"precomputed"``, each row of X holds
        the kernel values of a point with the fitted points.
    gamma : float, optional
        Scale of ``"rbf"``, ``"poly"`` and ``"sigmoid"``; by default 1 / n_features.
    degree, coef0 : float
        The power of ``"poly"``, and the constant in it and in ``"sigmoid"``.
    kernel_params : dict, optional
        Keyword arguments of a callable kernel.
    fit_inverse_transform : bool
        Learn `inverse_transform`, by kernel ridge regression with the penalty `alpha`.
    remove_zero_eig : bool
        Drop the components whose eigenvalue is not positive. Otherwise they give 0.
    n_landmarks : int, optional
        Approximate the kernel through this many rows (Nyström's method), so that time and memory
        are linear in the number of rows. By default the fit is exact.
    random_state : int or RandomState, optional
        Seeds the choice of landmarks. None means the seed 0.
    copy_X : bool
        If false, `X_fit_` may share memory with X. X is never modified.
    eigen_solver, tol, max_iter, iterated_power, n_jobs
        Accepted as in scikit-learn, and ignored: the solver is chosen by cost, and converges.

    Attributes
    ----------
    eigenvalues_ : ndarray of shape (k,)
        The eigenvalues of the centered kernel matrix, descending, with negative ones set to 0.
    eigenvectors_ : ndarray of shape (n_samples, k)
        The largest entry of each is positive.
    X_fit_ : ndarray
        The fitted rows, or the landmarks among them.
    X_transformed_fit_, dual_coef_ : ndarray
        With `fit_inverse_transform`: the coordinates of `X_fit_`, and the weights of the inverse.
        Under the linear kernel, they predict X minus its mean.
    gamma_ : float
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Present if X had named columns.

    Examples
    --------
    >>> from fastml import KernelPCA
    >>> KernelPCA(1, kernel="poly", degree=2, coef0=0).fit_transform([[-2], [1], [-1]]).round(6)
    array([[ 2.],
           [-1.],
           [-1.]])
    """

    _state: KernelPCAState
    _accepts_sparse = True
    _constraints: ClassVar[Constraints] = {
        "n_components": check_optional_integer,
        "gamma": check_optional_number,
        "degree": accept_numbers(0, 2**31),
        "coef0": accept_numbers(-math.inf),
        "kernel_params": check_optional_dict,
        "alpha": check_number,
        "fit_inverse_transform": check_flag,
        "eigen_solver": accept_options("auto", "dense", "arpack", "randomized"),
        "tol": check_number,
        "max_iter": check_optional_integer,
        "iterated_power": accept_value("auto", accept_integers(0)),
        "remove_zero_eig": check_flag,
        "copy_X": check_flag,
        "n_landmarks": accept_value(None, accept_integers(2)),
    }

    def __init__(
        self,
        n_components: int | None = None,
        *,
        kernel: str | Callable[..., float] = "linear",
        gamma: float | None = None,
        degree: float = 3,
        coef0: float = 1,
        kernel_params: dict[str, Any] | None = None,
        alpha: float = 1.0,
        fit_inverse_transform: bool = False,
        eigen_solver: str = "auto",
        tol: float = 0,
        max_iter: int | None = None,
        iterated_power: int | str = "auto",
        remove_zero_eig: bool = False,
        random_state: int | np.random.RandomState | None = None,
        copy_X: bool = True,
        n_jobs: int | None = None,
        n_landmarks: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.kernel_params = kernel_params
        self.alpha = alpha
        self.fit_inverse_transform = fit_inverse_transform
        self.eigen_solver = eigen_solver
        self.tol = tol
        self.max_iter = max_iter
        self.iterated_power = iterated_power
        self.remove_zero_eig = remove_zero_eig
        self.random_state = random_state
        self.copy_X = copy_X
        self.n_jobs = n_jobs
        self.n_landmarks = n_landmarks

    def fit(self, X: MatrixLike, y: object = None) -> Self:
        """Find the components of X; y is ignored."""
        matrix = self._read_matrix(X)
        gamma = 1 / matrix.column_count if self.gamma is None else self.gamma
        kernel_arguments = self.kernel, gamma, self.degree, self.coef0, self.kernel_params or {}
        kernel = Kernel(*kernel_arguments)
        selection = self._choose_landmarks(matrix.row_count)
        points = self._copy_points(matrix.select_rows(selection))
        keep_zeros = self.n_components is not None and not self.remove_zero_eig
        try:
            (values, vectors), mapping = fit_kernel_pca(
                replace(kernel, relative=True),
                matrix,
                points,
                self.n_components,
                keep_zeros=keep_zeros,
            )
        except ValueError:
            matrix.require_finite()  # `points` lacks the column names and row indices of X
            raise
        if len(values) and matrix.dtype == np.float32:
            _check_float32_range(values[0])
        intercept: np.ndarray | float = 0
        if self.fit_inverse_transform:
            # A linear kernel of centered coordinates cannot represent a constant.
            if self.kernel == "linear":
                intercept = mapping.get_feature_means(matrix.column_count)
            embedding = (vectors[selection] * np.sqrt(values)).astype(matrix.dtype, copy=False)
            weights = fit_preimage_weights(kernel, embedding, points - intercept, self.alpha)
            self.X_transformed_fit_ = embedding
            self.dual_coef_ = weights.astype(matrix.dtype, copy=False)
        else:
            delete_attributes(self, "X_transformed_fit_", "dual_coef_")
        values, vectors = values.astype(matrix.dtype), vectors.astype(matrix.dtype, copy=False)
        delete_attributes(self, "eigenvectors_")
        self.eigenvalues_, self.X_fit_, self.gamma_ = values.copy(), points, gamma
        self._state = KernelPCAState(*kernel_arguments, values, vectors, *mapping, intercept)
        self._store_features(matrix)
        return self

    def fit_transform(self, X: MatrixLike, y: object = None) -> np.ndarray:
        """Find the components of X, and return its coordinates on them."""
        state = self.fit(X)._state
        return state.eigenvectors * np.sqrt(state.eigenvalues)

    def transform(self, X: MatrixLike) -> np.ndarray:
        """Return the coordinates of X on the components."""
        matrix = self._read_query_matrix(X)
        state = self._state
        kernel, mapping = replace(state.make_kernel(), relative=True), state.make_map()
        fitted = Eigenpairs(state.eigenvalues, state.eigenvectors)
        assigned = get_assigned_attributes(self, "eigenvectors_")
        values, vectors = self.eigenvalues_, assigned.get("eigenvectors_", fitted.vectors)
        if is_edited(values, fitted.values) or is_edited(vectors, fitted.vectors):
            edited = _validate_eigenpairs(values, vectors, len(fitted.vectors))
            mapping = mapping.replace_eigenpairs(kernel, self.X_fit_, fitted, edited)
        return mapping.transform(kernel, self.X_fit_, matrix)

    def inverse_transform(self, X: MatrixLike) -> np.ndarray:
        """Return the approximate pre-images of X. Requires `fit_inverse_transform`."""
        self._require_fitted()
        if not hasattr(self, "dual_coef_"):
            raise NotFittedError("inverse_transform needs a fit with fit_inverse_transform=True.")
        kernel = self._state.make_kernel()
        result = predict_preimages(kernel, self.X_transformed_fit_, self.dual_coef_, as_matrix(X))
        result += self._state.inverse_intercept
        return result

    @cached_property
    def eigenvectors_(self) -> np.ndarray:
        # Copied on first access. Until then, `transform` need not compare n_samples rows for edits.
        self._require_fitted()
        return self._state.eigenvectors.copy()

    @property
    def _n_features_out(self) -> int:
        return len(self.eigenvalues_)

    def _choose_landmarks(self, n_rows: int) -> slice | np.ndarray:
        if self.n_landmarks is None or self.n_landmarks >= n_rows:
            return slice(0, n_rows)
        random_state = check_random_state(0 if self.random_state is None else self.random_state)
        return np.sort(
            sample_without_replacement(n_rows, self.n_landmarks, random_state=random_state)
        )

    def _copy_points(self, matrix: DesignMatrix) -> np.ndarray | csr_array:
        """Return `X_fit_` in the dtype of `matrix`."""
        is_precomputed = self.kernel == "precomputed"  # X is then not read again
        if len(matrix.parts) == 1 and isinstance(array := matrix.parts[0], np.ndarray):
            return np.array(array, matrix.dtype, copy=(self.copy_X and not is_precomputed) or None)
        if not (is_precomputed or self.fit_inverse_transform):
            return matrix.copy_matrix().astype(matrix.dtype, copy=False)
        byte_count = 24 * matrix.row_count * matrix.column_count
        require_memory(byte_count, "a dense matrix of the shape of X", "use fewer rows")
        return matrix.copy_rows(slice(0, matrix.row_count)).astype(matrix.dtype, copy=False)

    def _check_parameters(self) -> None:
        if not callable(self.kernel):
            check_option("kernel", self.kernel, _KERNELS)
        super()._check_parameters()
        for name in "fit_inverse_transform", "n_landmarks":
            if self.kernel == "precomputed" and getattr(self, name):
                action = "use n_landmarks" if name == "n_landmarks" else name
                raise ValueError(f"Cannot {action} with a precomputed kernel.")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags


def _validate_eigenpairs(values: ArrayLike, vectors: ArrayLike, n_samples: int) -> Eigenpairs:
    values, vectors = np.asarray(values, float), np.asarray(vectors, float)
    if values.ndim != 1 or vectors.shape != (n_samples, len(values)):
        raise ValueError(
            f"eigenvalues_ and eigenvectors_ must have the shapes (k,) and ({n_samples}, k), got "
            f"{values.shape} and {vectors.shape}."
        )
    if not (((values >= 0) & (values < np.inf)).all() and np.isfinite(vectors).all()):
        raise ValueError(
            f"eigenvectors_ must be finite, and eigenvalues_ finite and nonnegative, got {values}."
        )
    return Eigenpairs(values, vectors)


def _check_float32_range(eigenvalue: float) -> None:
    if eigenvalue and not 1e-37 < eigenvalue < 3e38:
        raise ValueError(
            f"The largest eigenvalue, {eigenvalue:.3g}, is outside the range of float32; rescale X "
            "or convert it to float64."
        )


def make_precomputed_model(
    values: np.ndarray, vectors: np.ndarray, means: np.ndarray, axes: np.ndarray
) -> KernelPCA:
    """Return a fitted model of a precomputed kernel from its eigenpairs, column means and axes."""
    model, values = KernelPCA(len(values), kernel="precomputed"), values.astype(vectors.dtype)
    model.eigenvalues_, model.n_features_in_ = values.copy(), len(means)
    model.X_fit_, model.gamma_ = np.empty((0, len(means))), 1 / len(means)
    model._state = KernelPCAState(
        "precomputed", 1.0, 3, 1.0, {}, values, vectors, means, 0 * means, axes
    )
    return model
