"""The initial factors W and H.T."""

import numpy as np

from fastml._linalg.block_lanczos import StoppingRule
from fastml._matrix import DesignMatrix
from fastml.decomposition.pca.axes import compute_principal_axes

_SVD_RULE = StoppingRule(1e-2)
_FILL_RATIO = 0.3
_ZERO_THRESHOLD = 1e-8  # of an entry of a unit singular vector

type Factors = tuple[np.ndarray, np.ndarray]


def draw_random_factors(
    shape: tuple[int, int], component_count: int, mean: float, rng: np.random.RandomState
) -> Factors:
    """Return half-normal factors, drawn in the same order as in scikit-learn."""
    scale = (mean / component_count) ** 0.5
    H = scale * abs(rng.standard_normal((component_count, shape[1])))
    return scale * abs(rng.standard_normal((shape[0], component_count))), H.T


def compute_svd_factors(X: DesignMatrix, component_count: int) -> Factors:
    """Return the larger nonnegative part of each singular pair (Boutsidis and Gallopoulos)."""
    axes = compute_principal_axes(X, None, component_count, center=False, rule=_SVD_RULE)
    singular_values = axes.singular_values[:component_count]
    right = axes.directions[:component_count].T
    left = X.compute_product(right / singular_values)

    def compute_positive_norms(vectors: np.ndarray) -> np.ndarray:
        positive = np.maximum(vectors, 0)
        return np.sqrt(np.einsum("ij,ij->j", positive, positive))

    positive, negative = (
        compute_positive_norms(sign * left) * compute_positive_norms(sign * right)
        for sign in (1, -1)
    )
    signs, masses = np.where(positive > negative, 1, -1), np.maximum(positive, negative)

    def build_factor(vectors: np.ndarray) -> np.ndarray:
        part, factor = vectors * signs, np.zeros((len(vectors), component_count))
        part *= part > _ZERO_THRESHOLD
        scales = np.sqrt(singular_values * masses) / compute_positive_norms(part).clip(1e-150)
        factor[:, : len(scales)] = part * scales
        return factor

    return build_factor(left), build_factor(right)


def fill_zeros(factors: Factors, mean: float, rng: np.random.RandomState | None) -> Factors:
    """Replace zeros by a constant, or given `rng`, by random values of about a hundredth of it.

    The constant scales with the square root of the `mean` of X, as the factors do.
    """
    value = _FILL_RATIO * (mean / factors[0].shape[1]) ** 0.5
    for factor in factors:
        is_zero = factor == 0
        draw_count = np.count_nonzero(is_zero)
        factor[is_zero] = value * (1 if rng is None else abs(rng.standard_normal(draw_count)) / 100)
    return factors
