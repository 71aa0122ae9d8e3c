"""Canonical correlation analysis, by the SVD of the product of two orthonormal bases."""

import numpy as np

from fastml._linalg import interruptible
from fastml._linalg.eigen import compute_signs
from fastml._linalg.spectrum import find_null_directions

from .result import Components, CrossDecomposition
from .standardization import Block, Blocks


def fit_cca(blocks: Blocks, n_components: int) -> tuple[CrossDecomposition, np.ndarray]:
    """Return the canonical components, scaled as by NIPALS, and their correlations."""
    (x_basis, x_inverse), (y_basis, y_inverse) = map(_compute_basis, blocks[:2])
    count = min(n_components, x_basis.shape[1], y_basis.shape[1])
    correlations = np.zeros(n_components)
    x, y = (np.zeros((3, len(block.norms), n_components)) for block in (blocks.x, blocks.y))
    if count:
        left, values, right = interruptible.svd(x_basis.T @ y_basis, full_matrices=False)
        left, right = left[:, :count], right[:count].T
        correlations[:count] = np.minimum(values[:count], 1.0)
        x[..., :count] = _scale_components(blocks.x, x_basis @ left, x_inverse @ left)
        y[..., :count] = _scale_components(blocks.y, y_basis @ right, y_inverse @ right)
    signs = compute_signs(x[0])
    return CrossDecomposition(Components(*x * signs), Components(*y * signs), count), correlations


def _compute_basis(block: Block) -> tuple[np.ndarray, np.ndarray]:
    """Return an orthonormal basis of the columns, and the minimum-norm map from them to it."""
    norms = np.where(block.norms > 0, block.norms, 1.0)
    left, values, right = interruptible.svd(
        block.factor * (block.multipliers / norms), full_matrices=False
    )
    is_kept = ~find_null_directions(values**2, right.T, block.errors / norms)
    vectors = right[is_kept].T * (block.norms > 0)[:, None]
    inverse = vectors / values[is_kept] / norms[:, None]
    if 0 < vectors.shape[1] < np.count_nonzero(block.norms):
        row_space = np.linalg.qr(vectors * norms[:, None]).Q
        projected = row_space @ (row_space.T @ inverse)
        # With mixed units, the projection loses digits, which one refinement step restores.
        image = (vectors * values[is_kept]).T @ (projected * norms[:, None])
        inverse = projected + inverse @ (np.eye(len(image)) - image)
    return left[:, is_kept], inverse


def _scale_components(block: Block, scores: np.ndarray, directions: np.ndarray) -> Components:
    """Return the components for the orthonormal `scores`, to which `directions` map the block."""
    # The null space of the deflated block is spanned by the earlier directions.
    weights, triangle = np.linalg.qr(directions)
    diagonal = triangle.diagonal()
    loadings = (scores.T @ block.factor * block.multipliers).T
    return Components(
        weights * np.sign(diagonal), loadings * abs(diagonal), directions / abs(diagonal)
    )
