"""The threaded LAPACK calls used for large matrices, tested on small ones."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastml._linalg import interruptible

UPPER_FACTOR = np.triu(np.random.default_rng(0).uniform(size=(30, 30))) + 3 * np.eye(30)
MATRIX = UPPER_FACTOR.T @ UPPER_FACTOR


@pytest.fixture(autouse=True)
def force_threaded_calls(monkeypatch):
    monkeypatch.setattr(interruptible, "_MIN_THREADED_EIGH_ORDER", 0)
    monkeypatch.setattr(interruptible, "_MIN_THREADED_CHOLESKY_ORDER", 0)


def test_cholesky_overwrites_input_and_reports_failing_row():
    matrix = np.asfortranarray(MATRIX)
    upper, info = interruptible.cholesky(matrix)
    assert upper is matrix and not info
    assert_allclose(upper, UPPER_FACTOR)
    assert interruptible.cholesky(np.diag([1.0, 1, -1]))[1] == 3


def test_eigenpair_range():
    lower = np.tril(MATRIX)
    values, vectors = interruptible.eigh_range(lower, 25, 29)
    assert_allclose(values, np.linalg.eigvalsh(MATRIX)[25:29])
    assert_allclose(MATRIX @ vectors, vectors * values, atol=1e-11)
    assert_allclose(vectors.T @ vectors, np.eye(4), atol=1e-13)
    assert_array_equal(lower, np.tril(MATRIX))


def test_results_and_exceptions_propagate():
    assert_allclose(interruptible.compute_gram(UPPER_FACTOR), MATRIX)
    singular = interruptible.svd(UPPER_FACTOR, compute_uv=False)
    assert_allclose(interruptible.eigh(MATRIX)[0], singular[::-1] ** 2)
    with pytest.raises(np.linalg.LinAlgError):
        interruptible.eigh(UPPER_FACTOR[:3])
