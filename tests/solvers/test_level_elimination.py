"""Eliminating a categorical column gives the solution of the expanded problem."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastml._data import as_matrix
from fastml._matrix import CategoricalMatrix, make_matrix
from fastml.solvers import LinearProblem, solve_linear_problem
from fastml.solvers.level_elimination import LevelEliminationSolver
from fastml.solvers.level_iteration import LevelIterationSolver

N, LEVELS = 400, 40
RNG = np.random.default_rng(0)
CODES = RNG.integers(0, LEVELS - 1, N)  # the last level is empty
NUMBERS, Y = RNG.normal(size=(N, 3)), RNG.normal(size=(N, 2)) + CODES[:, None] % 5
WEIGHTS = RNG.random(N) * (CODES != 7)
OTHER_COLUMNS = {
    "none": [],
    "numeric": [NUMBERS],
    "offset and units": [NUMBERS * [1e-3, 1, 1e3] + [0, 1e6, 0]],
    "crossed": [NUMBERS, CategoricalMatrix(RNG.integers(0, 4, N), 4)],
    "nested": [CategoricalMatrix(CODES % 3, 3, reference=0), NUMBERS],
    "dependent": [NUMBERS, NUMBERS[:, :1] * 2, np.sqrt(CODES)[:, None], np.full((N, 1), 3.0)],
}


def make_problem(others, reference, alpha, weights, fit_intercept):
    parts = [*OTHER_COLUMNS[others]]
    parts.insert(1, CategoricalMatrix(CODES, LEVELS, reference=reference))
    return LinearProblem(make_matrix(parts), as_matrix(Y), weights, np.array(alpha), fit_intercept)


def assert_matches_expansion(actual, problem):
    expanded = problem._replace(X=as_matrix(problem.X.copy_matrix().toarray()))
    expected = solve_linear_problem(expanded).solution
    assert_allclose(actual.coef, expected.coef, rtol=1e-9, atol=1e-10)
    assert_allclose(actual.intercept, expected.intercept, rtol=1e-9, atol=1e-10)
    assert_allclose(actual.rss, expected.rss, rtol=1e-10)


@pytest.mark.parametrize("others", OTHER_COLUMNS)
@pytest.mark.parametrize("reference", [None, 2])
@pytest.mark.parametrize("alpha", [[0.0, 0.0], [1e-4, 30.0]])
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_solution_matches_the_expansion(others, reference, alpha, weights, fit_intercept):
    problem = make_problem(others, reference, alpha, weights, fit_intercept)
    assert_matches_expansion(LevelEliminationSolver().solve_problem(problem).solution, problem)


@pytest.mark.parametrize("others", ["none", "offset and units", "nested", "dependent"])
@pytest.mark.parametrize("alpha", [[0.0, 0.0], [1e-2, 30.0]])
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_iteration_matches_the_expansion(others, alpha, weights, fit_intercept):
    problem = make_problem(others, 2, alpha, weights, fit_intercept)
    second = CategoricalMatrix(np.arange(N) % 35, 35, reference=0)
    problem = problem._replace(X=make_matrix([second, *problem.X.parts]))
    result = LevelIterationSolver().solve_problem(problem)
    if others in ("nested", "dependent") and not any(alpha):
        assert result is None
    else:
        assert_matches_expansion(result.solution, problem)


def test_iteration_declines_a_disconnected_design():
    second = CategoricalMatrix(np.arange(N) % 18 + 18 * (CODES < 20), 36, reference=0)
    problem = make_problem("numeric", 2, [0.0, 0.0], None, True)
    problem = problem._replace(X=make_matrix([second, *problem.X.parts]))
    assert LevelIterationSolver().solve_problem(problem) is None


@pytest.mark.parametrize("level_counts", [[30_000, 12], [30_000, 20_000]])
@pytest.mark.parametrize("alpha", [0.0, 1.0])
def test_many_levels_fit_in_linear_memory(level_counts, alpha):
    rng, n = np.random.default_rng(1), 150_000
    columns = [rng.permutation(n) % level_count for level_count in level_counts]
    parts = [CategoricalMatrix(codes, codes.max() + 1, reference=0) for codes in columns]
    X = make_matrix([rng.normal(size=(n, 2)) * [1, 50] + [1000, 0], *parts])
    y = X.compute_product(rng.normal(size=(X.column_count, 1))) + rng.normal(size=(n, 1))
    problem = LinearProblem(X, as_matrix(y), None, np.array([alpha]), True)
    solve_linear_problem(problem)  # compiles outside the trace
    tracemalloc.start()
    solution = solve_linear_problem(problem).solution
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 100e6
    A = X.copy_matrix()
    residuals = y - A @ solution.coef - solution.intercept
    assert abs(residuals.mean()) < 1e-11
    gradient = A.T @ (residuals - residuals.mean()) - alpha * solution.coef
    assert_allclose(gradient / np.sqrt(A.power(2).sum(axis=0))[:, None], 0, atol=1e-9)
