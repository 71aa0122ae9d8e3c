"""Nonlinear fits leave the saddle points of symmetric starts."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastml import NonlinearRegression, curve_fit

X = np.linspace(0, 6, 60)


def sum_decays(x, *params):
    return sum(a * np.exp(-b * x) for a, b in zip(params[::2], params[1::2], strict=True))


def compute_jacobian(x, a, b, c, d):
    return np.c_[np.exp(-b * x), -a * x * np.exp(-b * x), np.exp(-d * x), -c * x * np.exp(-d * x)]


def make_untraceable(model):
    return lambda x, *params: model(x, *map(np.float64, params))


traced_and_untraced = pytest.mark.parametrize(
    "wrap", [lambda f: f, make_untraceable], ids=["traced", "called"]
)


@traced_and_untraced
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"jac": compute_jacobian},
        {"bounds": (0, np.inf)},
        {"bounds": (0, 10)},
        {"loss": "soft_l1"},
        {"loss": "cauchy", "bounds": (0, 10)},
        {"sigma": 1 + X},
    ],
)
def test_identical_terms_separate(wrap, options):
    for seed in range(10):
        expected = np.random.default_rng(seed).uniform([1, 0.2, 1, 2], [4, 0.6, 4, 5])
        params, _ = curve_fit(wrap(sum_decays), X, sum_decays(X, *expected), np.ones(4), **options)
        assert_allclose(np.roll(params, 2 * (params[1] > params[3])), expected, rtol=1e-6)


@traced_and_untraced
@pytest.mark.parametrize(
    "term", [lambda x, b: np.exp(-x / b), lambda x, b: x / (b + x), lambda x, b: (1 + x) ** b]
)
@pytest.mark.parametrize("amplitude", [4, 300])
def test_identical_terms_far_smaller_than_data(wrap, term, amplitude):
    def evaluate_sum(x, a, b, c, d):
        return a * term(x, b) + c * term(x, d)

    y = evaluate_sum(X, amplitude, 0.3, amplitude / 2, 2.2)
    params, _ = curve_fit(wrap(evaluate_sum), X, y, np.ones(4))
    assert_allclose(np.sort(params[1::2]), [0.3, 2.2], rtol=1e-6)


@traced_and_untraced
@pytest.mark.parametrize("start", [0, 1])
def test_estimator_separates_three_identical_terms(wrap, start):
    model = NonlinearRegression(wrap(lambda X, *w: sum_decays(X[:, 0], *w)), np.full(6, start))
    model.fit(X[:, None], sum_decays(X, 1, 0.2, 2, 1.5, 3, 6))
    assert_allclose(np.sort(model.params_[1::2]), [0.2, 1.5, 6], rtol=1e-6)


@traced_and_untraced
@pytest.mark.parametrize("method", ["lm", "gd"])
def test_start_with_zero_jacobian(wrap, method):
    params, _ = curve_fit(wrap(lambda x, a: a * a * x), X, 4 * X, [0], method=method)
    assert_allclose(abs(params), 2, rtol=1e-6)


@traced_and_untraced
def test_maximum_with_full_rank_jacobian(wrap):
    def evaluate_peak(x, center):
        return np.exp(-((x - center) ** 2))

    y = evaluate_peak(X, 1.5) + evaluate_peak(X, 4.5)
    params, _ = curve_fit(wrap(evaluate_peak), X, y, [3])
    assert abs(params[0] - 3) == pytest.approx(1.5, abs=0.1)


@traced_and_untraced
def test_column_magnitude_is_fitted_or_rejected(wrap):
    model = NonlinearRegression(wrap(lambda X, a, b: a + b * X[:, 0]), [1, 1])
    for scale in (1e-20, 1e-100):
        assert_allclose(model.fit(X[:, None] * scale, 1 + 3 * X).params_, [1, 3 / scale], 1e-6)
    for scale in (1e-160, 1e-300):
        with pytest.raises(ValueError, match=r"parameter 1 underflows.*Rescale"):
            model.fit(X[:, None] * scale, 1 + 3 * X)
