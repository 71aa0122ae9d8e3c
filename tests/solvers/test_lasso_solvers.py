"""The solvers of L1 penalties, below the estimators."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from optimality import compute_violations
from scipy import sparse

from fastml._data import as_matrix
from fastml.objectives import ElasticNetPenalty
from fastml.regression.linear import make_problem
from fastml.solvers import select_solvers, solve_linear_problem
from fastml.solvers.lasso import working_set
from fastml.solvers.lasso.gram import GramLassoSolver
from fastml.solvers.lasso.quadratic import QuadraticPath


@pytest.mark.parametrize("d", range(1, 36))
@pytest.mark.parametrize("l1_ratio", [1.0, 0.5])
def test_quadratic_is_minimized_at_every_remainder_size(d, l1_ratio):
    rng = np.random.default_rng(d)
    X = rng.normal(size=(25, d)) + 2 * rng.normal(size=(25, 1))
    hessian, gradient, start = X.T @ X, X.T @ rng.normal(size=25), rng.normal(size=d)
    weights = np.arange(d) % 4 / 2
    penalty = ElasticNetPenalty(0.1, l1_ratio, feature_weights=weights, positive=d % 3 == 0)
    coef = QuadraticPath(hessian, 0 * start, penalty).minimize_model(gradient, start)
    violations = compute_violations(penalty, coef, gradient + hessian @ (coef - start))
    assert violations.max() < 1e-10 and penalty.compute_value(coef) < np.inf


def make_lasso_problem(X, y, weights=None, **options):
    problem = make_problem(as_matrix(X, sparse=True), y, weights, True)
    return problem._replace(alpha=np.array([4.0]), penalty=ElasticNetPenalty(1, 0.7, **options))


@pytest.mark.parametrize("n", range(24, 33))
@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, sparse.csr_array])
@pytest.mark.parametrize("max_gram_order", [0, 8192])
def test_working_set_matches_the_gram_matrix(n, convert, max_gram_order, monkeypatch):
    monkeypatch.setattr(working_set, "_MAX_GRAM_ORDER", max_gram_order)
    rng = np.random.default_rng(n)
    X = rng.uniform(0, 3, (n, 130 + n)) * (rng.random((n, 130 + n)) < 0.5)
    y, weights = X[:, :4].sum(axis=1) + rng.normal(size=n), np.arange(n) % 3
    options = {"feature_weights": np.arange(130.0 + n) % 50 / 25, "positive": n % 2 == 0}
    problem = make_lasso_problem(convert(X), y, weights, **options)
    expected = GramLassoSolver().solve_problem(problem).solution
    actual = solve_linear_problem(problem, None, [working_set.WorkingSetSolver()]).solution
    for name in "coef", "intercept", "rss":
        assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((1000, 50), ["gram_lasso"]),
        ((50, 3000), ["working_set"]),
        ((2000, 1000), ["working_set", "gram_lasso"]),
    ],
)
def test_solvers_depend_on_the_shape(shape, expected):
    problem = make_lasso_problem(np.zeros(shape), np.zeros(shape[0]))
    assert [solver.name for solver in select_solvers(problem)] == expected
