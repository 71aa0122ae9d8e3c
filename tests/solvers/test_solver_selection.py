"""The solver that each kind of problem gets, and the contract that all solvers meet."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from fastml._data import as_matrix, as_targets
from fastml.moments import compute_factored_moments
from fastml.objectives import ElasticNetPenalty, HuberLoss, L2Penalty
from fastml.solvers import LinearProblem, select_solvers, solve_linear_problem


def make_dense(n, d, magnitude=1.0, graded=False):
    X = np.random.default_rng(0).normal(size=(n, d)) * magnitude
    if graded:
        X[:, :3] *= 1e9
    return X


def make_sparse(n, d, entries_per_row, graded=False, empty_count=0):
    rng = np.random.default_rng(0)
    X = sparse.random_array((n, d), density=entries_per_row / d, rng=rng)
    X = X * np.logspace(0, 6 * graded, d)
    return sparse.hstack([X, sparse.csr_array((n, empty_count))], format="csr")


def make_one_hot(n, level_count, variable_count, skew=1):
    codes = (np.random.default_rng(0).random((n, variable_count)) ** skew * level_count).astype(int)
    columns = (codes + level_count * np.arange(variable_count)).ravel()
    indptr = np.arange(n + 1) * variable_count
    return sparse.csr_array((np.ones(len(columns)), columns, indptr))


def make_problem(X, alpha=0.0, positive=False):
    n = X.shape[0]
    y = as_targets(np.random.default_rng(1).normal(size=n), n)
    penalty = L2Penalty(1.0, positive=positive)
    return LinearProblem(as_matrix(X, sparse=True), y, None, np.array([alpha]), True, penalty)


RIDGE, POSITIVE = {"alpha": 1.0}, {"positive": True}


@pytest.mark.parametrize(
    ("make_X", "options", "expected_solver", "expected_rank"),
    [
        (lambda: make_dense(50, 5), {}, "normal_equations", 5),
        (lambda: make_dense(50, 5), POSITIVE, "normal_equations", 5),
        (lambda: make_dense(50, 5, 1e200), {}, "normal_equations", 5),
        (lambda: make_dense(20, 200), {}, "dual", 19),
        (lambda: make_dense(20, 60), RIDGE, "dual", 19),
        (lambda: make_dense(20, 60, graded=True), {}, "normal_equations", 19),
        (lambda: make_dense(20, 200, graded=True), {}, "row_space", 19),
        (lambda: make_dense(20, 60), POSITIVE, "normal_equations", 19),
        (lambda: make_dense(20, 200), POSITIVE, "nonnegative", 19),
        (lambda: make_sparse(2000, 256, 5), {}, "normal_equations", 256),
        (lambda: make_sparse(30, 200, 20), {}, "dual", 29),
        (lambda: make_sparse(2000, 300, 5), {}, "normal_equations", 300),
        (lambda: make_sparse(3000, 700, 5), {}, "conjugate_gradient", None),
        (lambda: make_sparse(3000, 400, 20), {}, "conjugate_gradient", None),
        (lambda: make_sparse(1000, 400, 20), {}, "normal_equations", 400),
        (lambda: make_sparse(3000, 700, 5, graded=True), {}, "normal_equations", 700),
        (lambda: make_sparse(3000, 700, 5), RIDGE, "conjugate_gradient", None),
        (lambda: make_sparse(40, 600, 30), {}, "dual", 39),
        (lambda: make_sparse(600, 2000, 30), RIDGE, "conjugate_gradient", None),
        (lambda: make_sparse(40, 600, 30), RIDGE | POSITIVE, "conjugate_gradient", None),
        (lambda: make_sparse(300, 50, 5, empty_count=5000), {}, "normal_equations", 50),
        (lambda: make_one_hot(5000, 100, 3), {}, "normal_equations", 297),
        (lambda: make_one_hot(20000, 200, 3), {}, "categorical_gram", None),
        (lambda: make_one_hot(20000, 200, 3, skew=3), {}, "categorical_gram", 597),
        (lambda: make_one_hot(20000, 200, 3), RIDGE, "conjugate_gradient", None),
        (lambda: make_one_hot(20000, 400, 3), {}, "conjugate_gradient", None),
    ],
)
def test_selected_solver(make_X, options, expected_solver, expected_rank):
    result = solve_linear_problem(make_problem(make_X(), **options))
    assert (result.solver_name, result.rank) == (expected_solver, expected_rank)
    assert result.converged


def solve_reference(problem, diagonal):
    X, y = problem.X.copy_transposed().T, problem.y.copy_matrix()
    X -= X.mean(axis=0)
    return np.linalg.solve(X.T @ X + np.diag(diagonal), X.T @ y)


@pytest.mark.parametrize("X", [make_dense(20, 200), make_one_hot(3000, 180, 3)])
def test_every_candidate_solves_the_problem(X):
    problem = make_problem(X, alpha=2.0)
    expected = solve_reference(problem, np.full(X.shape[1], 2.0))
    solvers = select_solvers(problem)
    assert len(solvers) >= 3
    for solver in solvers:
        if hasattr(solver, "estimate_cost"):
            assert 0 < solver.estimate_cost(problem) < np.inf
        result = solver.solve_problem(problem)
        assert result.solver_name == solver.name
        assert_allclose(result.solution.coef, expected, atol=1e-8)


@pytest.mark.parametrize("shape", [(50, 5), (20, 200)])
def test_penalty_strength_and_feature_weights_multiply_alpha(shape):
    feature_weights = np.linspace(1, 4, shape[1])
    penalty = L2Penalty(3.0, feature_weights=feature_weights)
    problem = make_problem(make_dense(*shape), alpha=2.0)._replace(penalty=penalty)
    expected = solve_reference(problem, 6 * feature_weights)
    assert_allclose(solve_linear_problem(problem).solution.coef, expected, atol=1e-12)


def test_warm_start_saves_iterations():
    problem = make_problem(make_sparse(3000, 700, 5), alpha=1.0)
    cold = solve_linear_problem(problem)
    warm = solve_linear_problem(problem, cold.solution.coef)
    assert warm.iteration_count == 0 < cold.iteration_count
    assert_allclose(warm.solution.coef, cold.solution.coef, rtol=1e-12)


@pytest.mark.parametrize(
    "fields",
    [
        {"loss": HuberLoss(1.0)},
        {"loss": HuberLoss(1.0), "penalty": ElasticNetPenalty(1.0, 0.5)},
        {"offset": np.ones(50)},
    ],
)
def test_unsupported_objective_raises(fields):
    moments = compute_factored_moments(as_matrix(make_dense(50, 6)), None)
    problem = LinearProblem.from_moments(moments, np.ones(1), True)  # a descent needs the rows
    with pytest.raises(ValueError, match="No solver supports"):
        solve_linear_problem(problem._replace(**fields))
