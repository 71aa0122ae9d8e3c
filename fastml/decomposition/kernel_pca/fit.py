"""Kernel PCA by plain PCA, by the full kernel matrix, or by landmarks (Nyström)."""

from typing import NamedTuple

import numpy as np

from fastml._data import as_matrix, require_memory
from fastml._errors import MagnitudeError
from fastml._linalg.eigen import Eigenpairs, complete_basis, compute_dense_eigenpairs, compute_signs
from fastml._linalg.spectrum import EPS
from fastml._matrix import (
    FLOAT64,
    DesignMatrix,
)
from fastml._threading import configure_blas_threads
from fastml.decomposition.coordinates import compute_coordinates
from fastml.decomposition.pca import pca
from fastml.moments import compute_moments
from fastml.pairwise import (
    Kernel,
    as_points,
    compute_centered_spectrum,
    compute_pairwise_matrix,
    make_lazy_pairwise_matrix,
)
from fastml.pairwise.centered import compute_asymmetric_spectrum, find_asymmetry
from fastml.pairwise.matrices import normalize_matrix_rows

# The tolerated relative eigenvalue error from accumulating the scatter before whitening.
_LANDMARK_ERROR = 1e-8


class KernelMap(NamedTuple):
    """Maps a point to ``(features - origin - remainder) @ axes``.

    Its features are its kernel values with the fitted points. With a linear kernel they are the
    point itself, restricted to `columns` if the other columns were empty.
    """

    origin: np.ndarray
    remainder: np.ndarray
    axes: np.ndarray
    columns: np.ndarray | None = None

    def transform(self, kernel: Kernel, points: np.ndarray, X: DesignMatrix) -> np.ndarray:
        features = _make_features(kernel, points, X)
        if self.columns is not None:
            features.require_finite()
            features = features.select_columns(self.columns)
        result = compute_coordinates(features, self.axes, self.origin, self.remainder)
        return result.astype(X.dtype, copy=False)

    def replace_eigenpairs(
        self, kernel: Kernel, points: np.ndarray, fitted: Eigenpairs, edited: Eigenpairs
    ) -> "KernelMap":
        """Return the map for `edited` instead of the `fitted` eigenpairs.

        With landmarks, the vectors of `edited` are projected onto the span of the fitted ones.
        """
        weights = edited.vectors / np.sqrt(np.where(edited.values > 0, edited.values, np.inf))
        # The fitted axes give the part within that span without cancellation.
        coefficients = fitted.vectors.T @ weights
        axes = self.axes * np.sqrt(fitted.values, dtype=FLOAT64) @ coefficients
        residual = weights - fitted.vectors @ coefficients
        residual -= residual.mean(axis=0)
        if kernel.name not in ("linear", "cosine"):
            axes += residual if len(residual) == len(axes) else 0
        elif points.shape[0] == len(residual):
            features = _make_features(kernel, points, as_matrix(points, sparse=True))
            product = features.compute_transpose_product(residual)
            axes += product if self.columns is None else product[self.columns]
        return self._replace(axes=axes)

    def get_feature_means(self, feature_count: int) -> np.ndarray:
        """Return the training mean of every feature, including the empty columns."""
        means = np.zeros(feature_count)
        means[slice(None) if self.columns is None else self.columns] = self.origin + self.remainder
        return means


def fit_kernel_pca(
    kernel: Kernel,
    X: DesignMatrix,
    points: np.ndarray,
    n_components: int | None,
    *,
    keep_zeros: bool,
) -> tuple[Eigenpairs, KernelMap]:
    """Return the largest eigenpairs of the centered kernel matrix, and the fitted map.

    `points` is all rows of X, or a subset used as landmarks. Nonpositive eigenvalues are dropped,
    or returned as 0 if `keep_zeros`.
    """
    n = X.row_count
    n_components = min(n_components or n, n)
    if kernel.name in ("linear", "cosine"):
        eigenpairs, mapping = _fit_linear(_make_features(kernel, points, X), n_components)
    elif points.shape[0] < n:
        eigenpairs, mapping = _fit_landmarks(kernel, X, as_points(points), n_components)
    else:
        eigenpairs, mapping = _fit_kernel_matrix(
            kernel, points, n_components, float(X.eps.max(initial=EPS))
        )
    rank = int(np.count_nonzero(eigenpairs.values > 0))
    output_count = n_components if keep_zeros else rank
    if output_count > len(eigenpairs.values):
        require_memory(
            32 * n * output_count,
            f"{output_count:,} components of {n:,} rows",
            "lower n_components",
        )
    vectors = complete_basis(eigenpairs.vectors[:, :output_count].T, output_count).T
    signs = compute_signs(vectors)
    values, axes = np.zeros(output_count), np.zeros((len(mapping.axes), output_count), order="F")
    values[:rank], axes[:, :rank] = eigenpairs.values[:rank], mapping.axes[:, :rank] * signs[:rank]
    return Eigenpairs(values, vectors * signs), mapping._replace(axes=axes)


def _make_features(kernel: Kernel, points: np.ndarray, X: DesignMatrix) -> DesignMatrix:
    if kernel.name == "cosine":
        return normalize_matrix_rows(X)
    if kernel.name in ("linear", "precomputed"):
        return X
    return make_lazy_pairwise_matrix(kernel, as_points(points), X)


def _fit_kernel_matrix(
    kernel: Kernel, points: np.ndarray, n_components: int, eps: float
) -> tuple[Eigenpairs, KernelMap]:
    if kernel.name == "precomputed":
        matrix = np.asarray(points, FLOAT64)
        asymmetric = find_asymmetry(matrix) is not None
    else:
        eps, asymmetric = EPS, False
        matrix = compute_pairwise_matrix(
            kernel, as_points(points), lower=True, remedy="set n_landmarks"
        )
    decompose = compute_asymmetric_spectrum if asymmetric else compute_centered_spectrum
    spectrum = decompose(matrix, n_components, eps=eps)
    mapping = KernelMap(spectrum.means, np.zeros(len(matrix)), spectrum.compute_axes())
    return Eigenpairs(spectrum.values, spectrum.vectors), mapping


def _fit_linear(features: DesignMatrix, n_components: int) -> tuple[Eigenpairs, KernelMap]:
    if (nonempty_columns := features.find_nonempty_columns()) is not None:
        eigenpairs, mapping = _fit_linear(features.select_columns(nonempty_columns), n_components)
        return eigenpairs, mapping._replace(columns=nonempty_columns)
    n, d = features.row_count, features.column_count
    if n == 1:
        features.require_finite()
        return _compute_eigenvectors(
            features, KernelMap(np.zeros(d), np.zeros(d), np.empty((d, 0))), np.empty(0)
        )
    pca_result = pca(features, min(n_components, d))
    singular_values = pca_result.singular_values[pca_result.singular_values > 0]
    if len(singular_values) and not 1e-150 < singular_values[-1] <= singular_values[0] < 1e150:
        is_overflow = singular_values[0] >= 1e150
        value = singular_values[0 if is_overflow else -1]
        raise MagnitudeError.from_value("X, along a component,", value, is_overflow=is_overflow)
    mapping = KernelMap(
        pca_result.mean, pca_result.mean_remainder, pca_result.components[: len(singular_values)].T
    )
    return _compute_eigenvectors(features, mapping, singular_values**2)


def _fit_landmarks(
    kernel: Kernel, X: DesignMatrix, landmarks: np.ndarray, n_components: int
) -> tuple[Eigenpairs, KernelMap]:
    """Run PCA on the projections of X onto the affine span of `landmarks` in feature space."""
    m, features = len(landmarks), make_lazy_pairwise_matrix(kernel, landmarks, X)
    landmark_spectrum = compute_centered_spectrum(
        compute_pairwise_matrix(kernel, landmarks, lower=True), m
    )
    landmark_eigenvalues = landmark_spectrum.values[landmark_spectrum.values > 0]
    basis = landmark_spectrum.compute_axes()[:, : len(landmark_eigenvalues)]
    n_components = min(n_components, len(landmark_eigenvalues))
    if not n_components:
        X.require_finite()
        return _compute_eigenvectors(
            features, KernelMap(landmark_spectrum.means, np.zeros(m), basis), landmark_eigenvalues
        )
    # Whitening the scatter instead of the rows is 3 times faster, but amplifies rounding errors.
    norm_estimate = np.hypot(landmark_eigenvalues[0], m * landmark_spectrum.means.std())
    if (
        EPS
        * (norm_estimate / landmark_eigenvalues[-1])
        * (norm_estimate / landmark_eigenvalues[n_components - 1])
        < _LANDMARK_ERROR
    ):
        moments = compute_moments(features)
        origin, remainder = moments.origin, moments.offset
        with configure_blas_threads(m):
            scatter = basis.T @ moments.scatter @ basis
    else:
        moments = compute_moments(features.make_lazy_product(basis, landmark_spectrum.means))
        scatter, origin = moments.scatter, landmark_spectrum.means
        remainder = (
            landmark_spectrum.compute_embedding()[:, : len(landmark_eigenvalues)] @ moments.mean
        )
    with configure_blas_threads(m):
        values, rotation = compute_dense_eigenpairs(scatter, n_components)
        nonzero_mask = values > m * EPS * values[0]
        mapping = KernelMap(origin, remainder, basis @ rotation[:, nonzero_mask])
    return _compute_eigenvectors(features, mapping, values[nonzero_mask])


def _compute_eigenvectors(
    features: DesignMatrix, mapping: KernelMap, values: np.ndarray
) -> tuple[Eigenpairs, KernelMap]:
    """Return the eigenpairs, whose vectors are the normalized coordinates of the fitted rows."""
    n, n_components = features.row_count, len(values)
    require_memory(
        32 * n * n_components, f"{n_components:,} components of {n:,} rows", "lower n_components"
    )
    axes = mapping.axes / np.sqrt(values)
    vectors = compute_coordinates(features, axes, mapping.origin, mapping.remainder)
    return Eigenpairs(values, vectors), mapping
