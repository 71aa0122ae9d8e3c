"""PCA whitening: uncorrelated signals of variance 1, as many as the rank of X."""

from typing import NamedTuple

import numpy as np

from fastml._data import MatrixLike
from fastml.decomposition.pca import pca
from fastml.moments.limits import require_representable


class WhiteningTransform(NamedTuple):
    """Maps X to ``(X - mean - mean_remainder) @ whitener.T``; `dewhitener` is the inverse."""

    whitener: np.ndarray
    dewhitener: np.ndarray
    mean: np.ndarray
    mean_remainder: np.ndarray


def fit_whitening(X: MatrixLike, component_count: int) -> WhiteningTransform:
    """Scale the first `component_count` principal components to variance 1; drop null ones."""
    pca_result = pca(X, component_count)
    singular_values = pca_result.singular_values[pca_result.singular_values > 0, None]
    if not len(singular_values):
        raise ValueError("Every column of X is constant; FastICA needs a rank of at least 1.")
    axes = pca_result.components[: len(singular_values)]
    axes = np.where(axes[:, :1] < 0, -axes, axes)  # scikit-learn's signs, so that w_init agrees
    std = singular_values / np.sqrt(pca_result.weight)
    with np.errstate(all="ignore"):
        whitener = axes / std
    require_representable(whitener, "the unmixing weights")
    return WhiteningTransform(whitener, (axes * std).T, pca_result.mean, pca_result.mean_remainder)
