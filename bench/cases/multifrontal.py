"""The multifrontal solver against SciPy's `splu`, on the matrices of locally linear embedding.

Both times include the fill-reducing ordering. The solve that checks a factor is not timed.
"""

from functools import partial

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import norm, splu
from sklearn.neighbors import NearestNeighbors

from bench.case import Case, Implementation, Shape, Target, make_fastml_implementation
from fastml import _threading
from fastml._linalg.elimination import plan_elimination
from fastml._linalg.multifrontal import SparseFactor

NEIGHBOR_COUNT, REGULARIZATION, DIAGONAL_SHIFT = 12, 1e-3, 1e-6
SHAPES = {"targets": [Shape(20_000, 2)]}
LONG_SHAPES = {"targets": [Shape(10_000, 3), Shape(4_000, 8)]}


def make_lle_matrix(shape, symmetric):
    """Return I - W, or its Gram matrix if `symmetric`, with a shift that makes it nonsingular.

    Row i of W holds the weights that reconstruct point i from its neighbors.
    """
    points = np.random.default_rng(0).random((shape.n, shape.d))
    indices = NearestNeighbors(n_neighbors=NEIGHBOR_COUNT).fit(points).kneighbors()[1]
    differences = points[indices] - points[:, None]
    grams = differences @ differences.mT
    grams += REGULARIZATION * np.linalg.trace(grams)[:, None, None] * np.eye(NEIGHBOR_COUNT)
    weights = np.linalg.solve(grams, np.ones(NEIGHBOR_COUNT))
    weights /= weights.sum(axis=1, keepdims=True)
    indptr = NEIGHBOR_COUNT * np.arange(shape.n + 1)
    identity = sparse.eye_array(shape.n, format="csr")
    matrix = identity - sparse.csr_array((weights.ravel(), indices.ravel(), indptr), identity.shape)
    return ((matrix.T @ matrix if symmetric else matrix) + DIAGONAL_SHIFT * identity).tocsr()


def factorize_multifrontal(matrix, symmetric):
    with _threading.limit_blas_threads():
        factor = SparseFactor(matrix, plan_elimination(matrix), symmetric)
    return lambda vector: factor.solve(vector[None])[0]


def factorize_splu(matrix):
    """Tune SuperLU to use a symmetric ordering and diagonal pivots, as fastml does."""
    options = {"SymmetricMode": True}
    return splu(matrix, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0, options=options).solve


def compute_backward_error(solve, matrix):
    """Return the normwise backward error of `solve` for a random solution vector."""
    right_hand_side = matrix @ np.random.default_rng(0).normal(size=matrix.shape[0])
    solution = solve(right_hand_side)
    residual = matrix @ solution - right_hand_side
    return np.abs(residual).max() / (norm(matrix, np.inf) * np.abs(solution).max())


def make_factorization_case(name, symmetric):
    return Case(
        name,
        partial(make_lle_matrix, symmetric=symmetric),
        [
            make_fastml_implementation(partial(factorize_multifrontal, symmetric=symmetric)),
            Implementation("SciPy splu", factorize_splu, setup=sparse.csc_array),
        ],
        SHAPES,
        long_shapes=LONG_SHAPES,
        get_targets=lambda shape: [Target(1)],
        compute_reference=lambda matrix: matrix,
        compute_error=compute_backward_error,
        tolerance=1e-7,  # without pivoting, element growth costs digits on I - W
    )


CASES = [
    make_factorization_case("multifrontal_symmetric", symmetric=True),
    make_factorization_case("multifrontal_unsymmetric", symmetric=False),
]
