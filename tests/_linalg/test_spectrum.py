"""The two-pass spectrum and the rank rule, on data built from its singular values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastml._linalg.spectrum import EPS, compute_refined_spectrum, find_null_directions


@pytest.mark.parametrize(
    "singular", [[1, 0.5], [1, 0.1, 1e-3, 1e-6, 1e-9, 1e-11, 0, 0], [1, 0.011, 0], [0, 0]]
)
def test_small_singular_values_and_rank(singular):
    rng, d = np.random.default_rng(0), len(singular)
    left, right = (np.linalg.qr(rng.normal(size=(n, d)))[0] for n in (500, d))
    X = left * singular @ right
    values, vectors = compute_refined_spectrum(X.T @ X, lambda basis: (X @ basis).T @ (X @ basis))
    assert_allclose(np.sqrt(values), singular, rtol=0, atol=300 * EPS)
    assert_allclose(np.linalg.norm(X @ vectors, axis=0), singular, rtol=0, atol=300 * EPS)
    assert_array_equal(
        find_null_directions(values, vectors, np.full(d, EPS)), np.equal(singular, 0)
    )
