"""Single-vector Lanczos returns the largest eigenpairs, or None."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastml._linalg.lanczos import find_lanczos_eigenpairs

ORDER = 200


def make_matrix(values):
    basis = np.linalg.qr(np.random.default_rng(1).normal(size=(ORDER, ORDER))).Q
    return (basis * values) @ basis.T


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
@pytest.mark.parametrize("min_eigenvalue", [0, -50])
def test_largest_pairs_from_the_lower_triangle(min_eigenvalue, scale):
    values = np.r_[0.8 ** np.arange(ORDER - 1), min_eigenvalue]
    matrix = make_matrix(values)
    eigenpairs = find_lanczos_eigenpairs(np.tril(matrix) * scale, 5)
    assert_allclose(eigenpairs.values / scale, values[:5], rtol=1e-10)
    assert_allclose(matrix @ eigenpairs.vectors, eigenpairs.vectors * values[:5], atol=1e-9)


@pytest.mark.parametrize("multiplicity", [2, 3, 8, ORDER])
@pytest.mark.parametrize("decay", [0, 0.5, 0.95])
def test_repeated_eigenvalues_keep_their_multiplicity(multiplicity, decay):
    values = np.r_[np.ones(multiplicity), decay ** np.arange(1, ORDER - multiplicity + 1)]
    eigenpairs = find_lanczos_eigenpairs(make_matrix(values), 4)
    assert eigenpairs is None or np.allclose(eigenpairs.values, values[:4], rtol=1e-9, atol=1e-13)
