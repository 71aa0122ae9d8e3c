"""Classical MDS: the points whose inner products best approximate a distance matrix."""

from typing import NamedTuple

import numpy as np

from fastml._linalg.eigen import compute_signs
from fastml._linalg.eigen_refinement import add_compensated
from fastml._linalg.spectrum import EPS
from fastml._matrix import (
    DenseMatrix,
    DesignMatrix,
)
from fastml.decomposition.pca.axes import compute_principal_axes
from fastml.manifold.dissimilarities import Dissimilarities
from fastml.pairwise import CenteredSpectrum, Metric, compute_centered_spectrum


def compute_classical_spectrum(
    distances: np.ndarray, n_components: int, eps: float = EPS
) -> CenteredSpectrum:
    """Return the `n_components` largest eigenpairs of -H D² H / 2, from the lower triangle of D."""
    return compute_centered_spectrum(distances, n_components, distances=True, eps=eps)


class PrincipalMap(NamedTuple):
    """Classical MDS of Euclidean distances, which maps x to ``(x - mean) @ axes + offset``."""

    mean: np.ndarray
    axes: np.ndarray
    offset: np.ndarray

    def project(self, X: DesignMatrix) -> np.ndarray:
        return X.compute_product(self.axes, shift=self.mean, offset=self.offset)


class ClassicalResult(NamedTuple):
    """The eigenvalues, the embedding, and the arrays that `transform_classical_mds` needs."""

    values: np.ndarray
    embedding: np.ndarray
    mapping: tuple[np.ndarray, ...]


def is_euclidean(dissimilarities: Dissimilarities) -> bool:
    return dissimilarities.metric == Metric("euclidean")


def fit_classical_mds(dissimilarities: Dissimilarities, n_components: int) -> ClassicalResult:
    """Embed in ``min(n_components, n_samples)`` dimensions. Euclidean input uses PCA."""
    n, d = dissimilarities.points.shape
    n_components = min(n_components, n)
    if not is_euclidean(dissimilarities):
        spectrum = compute_classical_spectrum(
            dissimilarities.compute_matrix(lower=True), n_components, dissimilarities.eps
        )
        return ClassicalResult(spectrum.values, spectrum.compute_embedding(), tuple(spectrum))
    X = DenseMatrix([dissimilarities.points])
    values, axes = np.zeros(n_components), np.zeros((d, n_components), order="F")
    mean, mean_remainder = dissimilarities.points[0], np.zeros(d)
    if n > 1:
        singular_values, directions, _, origin, mean_offset, _ = compute_principal_axes(
            X, None, min(n_components, d)
        )
        rank = min(len(singular_values), n_components)
        values[:rank], axes[:, :rank] = singular_values[:rank] ** 2, directions[:rank].T
        mean, mean_remainder = add_compensated(origin, mean_offset)
    offset = -np.einsum("i,ij->j", mean_remainder, axes)
    embedding = PrincipalMap(mean, axes, offset).project(X)
    signs = compute_signs(embedding)
    return ClassicalResult(values, embedding * signs, (mean, axes * signs, offset * signs))


def transform_classical_mds(
    dissimilarities: Dissimilarities, mapping: tuple[np.ndarray, ...], X: DesignMatrix
) -> np.ndarray:
    """Return the coordinates of the rows of X, by Gower's formula."""
    if is_euclidean(dissimilarities):
        return PrincipalMap(*mapping).project(X)
    return CenteredSpectrum(*mapping).project(dissimilarities.make_query_matrix(X))
