"""`NonlinearRegression`: scikit-learn's contract, and its own options."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastml import NonlinearRegression

RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, (80, 2))


def evaluate_model(X, w0, w1, w2):
    return w0 + np.exp(w1 * X[:, 0]) + np.sin(w2 * X[:, 1])


Y = evaluate_model(X, 3, 0.5, 2) + 0.05 * RNG.standard_normal(80)


@dataclass(frozen=True)  # its repr has no address, so the test IDs agree between processes
class SinhModel:
    def __call__(self, X, intercept, *params):
        terms = (np.sinh(param) * X[:, j % X.shape[1]] for j, param in enumerate(params))
        return intercept + sum(terms)


@parametrize_with_checks([NonlinearRegression(SinhModel(), (0.0,) * 6)])
def test_contract(estimator, check):
    check(estimator)


def test_weights_repeat_rows_in_the_fit_and_are_precisions_in_the_covariance():
    counts = np.arange(80) % 4
    weighted = NonlinearRegression(evaluate_model).fit(pd.DataFrame(X), Y, counts)
    repeated = NonlinearRegression(evaluate_model).fit(X.repeat(counts, 0), Y.repeat(counts))
    assert_allclose(weighted.params_, repeated.params_)
    df_ratio = (counts.sum() - 3) / (np.count_nonzero(counts) - 3)
    assert_allclose(weighted.covariance_, df_ratio * repeated.covariance_, rtol=1e-6)
    normalized = NonlinearRegression(evaluate_model).fit(X, Y, counts / counts.sum())
    assert_allclose(normalized.covariance_, weighted.covariance_, rtol=1e-6)
    assert_allclose(weighted.rss_, counts @ (weighted.predict(X) - Y) ** 2)


def test_fixed_learning_rate_follows_gradient():
    w = np.ones(3)
    for _ in range(5):
        jacobian = np.c_[np.ones(80), X * np.c_[np.exp(w[1] * X[:, 0]), np.cos(w[2] * X[:, 1])]]
        w = w - 1e-3 * 2 * (evaluate_model(X, *w) - Y) @ jacobian
    with pytest.warns(ConvergenceWarning, match="gradient norm"):
        fitted = NonlinearRegression(
            evaluate_model, solver="gd", learning_rate=1e-3, max_iter=5
        ).fit(X, Y)
    assert_allclose(fitted.params_, w, rtol=1e-13)


def test_divergence_raises_and_leaves_estimator_unfitted():
    estimator = NonlinearRegression(evaluate_model, solver="gd", learning_rate=1.0)
    with pytest.raises(ValueError, match="diverged"):
        estimator.fit(X, Y)
    assert not [name for name in vars(estimator) if name.endswith("_")]


def test_best_of_several_starts_is_selected():
    assert NonlinearRegression(evaluate_model, [0, 1, 30]).fit(X, Y).score(X, Y) < 0.5
    fitted = NonlinearRegression(evaluate_model, [[0, 1, 30], [0, 1, 1], [0, 1, -20]]).fit(X, Y)
    assert_allclose(fitted.params_, [3, 0.5, 2], atol=0.1)
