"""The Woodbury preconditioner of wide sparse ridge problems."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from fastml._data import as_matrix
from fastml.solvers.dual_preconditioner import make_dual_preconditioner


def make_counts(row_count, column_count):
    rng = np.random.default_rng(0)
    columns = (column_count ** rng.random((row_count, 40)) - 1).astype(int).ravel()
    rows = np.arange(row_count).repeat(40)
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), (row_count, column_count))


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("has_weights", [False, True])
def test_preconditioner_is_positive_definite_and_lowers_the_condition_number(center, has_weights):
    counts = make_counts(150, 3000).tolil()
    counts[:, 5] = counts[:, [5]].toarray() + 1e3 * center
    weights = np.random.default_rng(1).uniform(0.5, 2, 150) if has_weights else None
    X = as_matrix(counts.tocsr(), sparse=True).center_columns(weights, center=center)
    precondition = make_dual_preconditioner(X, center, 10.0)
    inverse = np.array([precondition(column) for column in np.eye(150)])
    assert_allclose(inverse, inverse.T, atol=1e-12)
    factor, gram = np.linalg.cholesky(inverse), X.compute_row_gram() + 10 * np.eye(150)
    assert np.linalg.cond(factor.T @ gram @ factor) < np.linalg.cond(gram) / 3


def test_columns_of_equal_or_extreme_norms_are_not_preconditioned():
    uniform = sparse.random_array((100, 3000), density=0.02, rng=0, format="csr")
    extreme = make_counts(100, 3000) * np.r_[1e9, np.ones(2999)]
    for X in uniform, extreme.tocsr():
        assert (
            make_dual_preconditioner(as_matrix(X, sparse=True).center_columns(None), True, 1.0)
            is None
        )
