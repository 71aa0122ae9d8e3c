import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastml._linalg.conjugate_gradient import solve_conjugate_gradient


@pytest.mark.parametrize("stop", [{"tolerance": 1e-12}, {"relative_tolerance": 1e-13}])
@pytest.mark.parametrize("preconditioned", [False, True])
def test_matches_direct_solve(stop, preconditioned):
    rng = np.random.default_rng(0)
    X, rhs = rng.normal(size=(60, 12)) * np.arange(1, 13), rng.normal(size=12)
    gram = X.T @ X
    inverse_diagonal = 1 / gram.diagonal() if preconditioned else None
    result = solve_conjugate_gradient(
        gram.dot, rhs, max_iterations=50, inverse_diagonal=inverse_diagonal, **stop
    )
    assert result.converged
    assert_allclose(result.x, np.linalg.solve(gram, rhs), rtol=1e-9)


@pytest.mark.parametrize(("max_iterations", "converged"), [(0, False), (2, False), (3, True)])
def test_needs_one_iteration_per_distinct_eigenvalue(max_iterations, converged):
    matrix = np.diag([1.0, 1, 2, 2, 5])
    result = solve_conjugate_gradient(
        matrix.dot, np.ones(5), max_iterations=max_iterations, tolerance=1e-12
    )
    assert (result.converged, result.iteration_count) == (converged, max_iterations)


@pytest.mark.parametrize(("eigenvalue", "min_curvature"), [(0.0, 0.0), (1e-14, 1e-3)])
def test_stops_before_a_direction_of_small_curvature(eigenvalue, min_curvature):
    matrix = np.diag([1.0, eigenvalue])
    result = solve_conjugate_gradient(
        matrix.dot, np.ones(2), max_iterations=9, min_curvature=min_curvature
    )
    assert not result.converged
    assert_allclose(result.x, [2, 2])


def test_zero_rhs_converges_immediately():
    result = solve_conjugate_gradient(np.eye(2).dot, np.zeros(2), max_iterations=9)
    assert result.converged
    assert not result.x.any()
