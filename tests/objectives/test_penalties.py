"""Penalties satisfy the equations that define their methods."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from optimality import compute_violations
from sklearn.linear_model import ElasticNet

from fastml.objectives import ElasticNetPenalty, L2Penalty
from fastml.solvers.lasso.quadratic import QuadraticPath

WEIGHTS = np.array([0.0, 0.5, 1.0, 2.0, 1.0, 1.0])
PENALTIES = [
    L2Penalty(0.3),
    L2Penalty(0.3, feature_weights=WEIGHTS, positive=True),
    ElasticNetPenalty(0.8, 0.6, feature_weights=WEIGHTS),
    ElasticNetPenalty(0.8, 1.0, positive=True),
]


def test_values():
    coef, weights = np.array([3.0, -4.0]), np.array([1.0, 0.5])
    assert L2Penalty(2.0).compute_value(coef) == 50
    assert ElasticNetPenalty(4.0, 0.5, feature_weights=weights).compute_value(coef) == 17 + 10
    assert L2Penalty(0.0, positive=True).compute_value(coef) == math.inf


@pytest.mark.parametrize("penalty", PENALTIES)
def test_proximal_step_minimizes_its_objective(penalty):
    rng = np.random.default_rng(0)
    center, step = np.array([-1.0, 0.1, -0.2, 2.0, -3.0, 0.3]), 0.7

    def compute_objective(x):
        return ((x - center) ** 2).sum() / (2 * step) + penalty.compute_value(x)

    solver = QuadraticPath(np.eye(6) / step, np.zeros(6), penalty)
    x = solver.minimize_model(-center / step, np.zeros(6))
    neighbors = x + 1e-3 * rng.normal(size=(200, 6)) * (rng.random((200, 6)) < 0.3)
    assert compute_objective(x) <= min(map(compute_objective, neighbors)) < math.inf
    assert_allclose(compute_violations(penalty, x, (x - center) / step), 0, atol=1e-14)
    assert compute_violations(penalty, x + 0.1, (x + 0.1 - center) / step).min() > 0.1


@pytest.mark.parametrize("positive", [False, True])
def test_alpha_max_is_where_scikit_learn_selects_its_first_feature(positive):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(50, 3))
    y = X @ [1, -3, 0] + rng.normal(size=50)
    gradient = (y.mean() - y) @ X / 50
    alpha = ElasticNetPenalty(1.0, 0.6, positive=positive).compute_alpha_max(gradient)
    options = {"l1_ratio": 0.6, "positive": positive, "tol": 1e-12}
    models = (ElasticNet(alpha * factor, **options) for factor in (0.999, 1.001))
    assert [np.count_nonzero(model.fit(X, y).coef_) for model in models] == [1, 0]
    assert L2Penalty(1.0).compute_alpha_max(gradient) == math.inf
