"""A new loss or penalty is fitted by the shared solvers, with no loop of its own."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import xlogy
from sklearn.linear_model import ElasticNet, Lasso

from fastml._data import as_matrix, as_targets
from fastml.objectives import ElasticNetPenalty, HuberLoss, Loss, get_loss
from fastml.solvers import LinearProblem, select_solvers, solve_linear_problem
from fastml.solvers.descent import DescentOptions
from fastml.solvers.newton.objective import RowObjective

pytestmark = pytest.mark.filterwarnings("error")


class LogLink:
    compute_predictor, compute_mean = np.log, np.exp


class PoissonLoss(Loss):
    """Half the Poisson deviance."""

    link = LogLink()

    def compute_value(self, y, predictor, xp=np):
        return xp.exp(predictor) - y * predictor + xlogy(y, y) - y

    def compute_gradient_hessian(self, y, predictor, xp=np):
        mean = xp.exp(predictor)
        return mean - y, mean

    def validate_target(self, y):
        if y.min() < 0:
            raise ValueError(f"y must be nonnegative, got {y.min()}.")


def make_problem(X, y, alpha=0.0, weights=None, fit_intercept=True, **fields):
    matrices = as_matrix(X, sparse=True), as_targets(y, len(y))
    return LinearProblem(*matrices, weights, np.array([alpha]), fit_intercept, **fields)


def make_data(row_count=300, column_count=6):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, column_count)) + rng.normal(size=(row_count, 1))
    X *= rng.random(X.shape) < 0.7
    y = X[:, :3] @ [1, -2, 0.5] + 3 + rng.normal(size=row_count)
    return X, y, rng.uniform(0.5, 2, row_count)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("has_offset", [False, True])
@pytest.mark.parametrize("fit_intercept", [False, True])
def test_poisson_loss_matches_statsmodels(convert, has_offset, fit_intercept):
    X, predictor, weights = make_data()
    rng = np.random.default_rng(1)
    offset = rng.uniform(4, 5, len(X)) if has_offset else None
    y = rng.poisson(np.exp(predictor / 4 + (offset if has_offset else 0))).astype(float)
    X *= np.geomspace(1e-3, 1e3, 6)
    design = np.c_[X, np.ones(len(X))] if fit_intercept else X
    expected = sm.GLM(y, design, sm.families.Poisson(), offset, var_weights=weights).fit(tol=1e-12)
    problem = make_problem(
        convert(X), y, 0.0, weights, fit_intercept, loss=PoissonLoss(), offset=offset
    )
    solution = solve_linear_problem(problem).solution
    actual = np.append(solution.coef, solution.intercept)[: design.shape[1]]
    assert_allclose((actual - expected.params) / expected.bse, 0, atol=1e-3)


def test_loss_validates_the_target():
    X, y, _ = make_data()
    for initial_coef in None, np.zeros((6, 1)):
        with pytest.raises(ValueError, match="y must be nonnegative"):
            solve_linear_problem(make_problem(X, y, loss=PoissonLoss()), initial_coef)


@pytest.mark.parametrize("shape", [(300, 6), (40, 300)])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("positive", [False, True])
def test_elastic_net_matches_scikit_learn(shape, convert, positive):
    X, y, weights = make_data(*shape)
    expected = ElasticNet(0.2, l1_ratio=0.7, positive=positive, tol=1e-12, max_iter=10**5)
    expected.fit(X, y, weights)
    penalty = ElasticNetPenalty(0.2, 0.7, positive=positive)
    problem = make_problem(convert(X), y, 2 * weights.sum(), weights, penalty=penalty)
    solution = solve_linear_problem(problem).solution
    assert_allclose(solution.coef[:, 0], expected.coef_, atol=1e-4)
    assert_allclose(solution.intercept, expected.intercept_, atol=1e-4)
    assert_array_equal(solution.coef[:, 0] == 0, expected.coef_ == 0)


def test_feature_weights_are_equivalent_to_scaling_the_columns():
    X, y, _ = make_data()
    feature_weights = np.geomspace(0.1, 10, 6)
    expected = Lasso(0.2, tol=1e-12).fit(X / feature_weights, y).coef_ / feature_weights
    penalty = ElasticNetPenalty(0.2, 1.0, feature_weights=feature_weights)
    solution = solve_linear_problem(make_problem(X, y, 2 * len(y), penalty=penalty)).solution
    assert_allclose(solution.coef[:, 0], expected, atol=1e-5)


def test_offset_of_a_residual_loss_is_subtracted_from_the_target():
    X, y, offset = make_data()
    actual = solve_linear_problem(make_problem(X, y, loss=HuberLoss(1.0), offset=offset))
    expected = solve_linear_problem(
        make_problem(X, y - offset, loss=HuberLoss(1.0), offset=0 * offset)
    )
    assert_allclose(actual.solution.coef, expected.solution.coef)


@pytest.mark.parametrize(
    ("loss", "options", "expected"),
    [
        ("squared_error", None, "normal_equations"),
        ("squared_error", DescentOptions(), "lbfgs"),
        ("huber", None, "lbfgs"),
        ("epsilon_insensitive", None, "interior_point"),
    ],
)
def test_solver_selection(loss, options, expected):
    problem = make_problem(*make_data()[:2], loss=get_loss(loss, 0.1))
    assert [solver.name for solver in select_solvers(problem, options)] == [expected]


def test_intercept_estimate_is_the_weighted_mean():
    problem = make_problem(np.eye(2), np.array([1.0, 5.0]), weights=np.array([3.0, 1.0]))
    assert RowObjective(problem).make_null_parameters()[0, -1] == 2
