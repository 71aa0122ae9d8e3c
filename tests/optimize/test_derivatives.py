"""Traced values against NumPy's, and traced derivatives against differences of them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from fastml.optimize.residuals import Curve, TracedProblem

UNARY = [np.exp, np.exp2, np.expm1, np.log, np.log2, np.log10, np.log1p, np.sqrt, np.square]
UNARY += [np.sin, np.cos, np.tan, np.arctan, np.sinh, np.cosh, np.tanh, np.reciprocal, np.radians]
UNARY += [special.erf, special.erfc, special.expit, np.negative, np.positive]
MODELS = [lambda x, a, b, f=f: b * f(a * x) for f in UNARY] + [
    lambda x, a, b: (a * x) ** 5 / (b + x) ** -2 - x**a + (b * x) ** a + b**0.5 + 2**a,
    lambda x, a, b: np.fabs(x - a) * np.sign(x - b) + np.hypot(x, b),
    lambda x, a, b: np.maximum(a * x, 0.3) - np.minimum(x, b) + np.clip(x, b, a),
    lambda x, a, b: np.where((x >= b) & (x <= a), a * x, b) + np.where(x > 0.5, a, 1) * x,
    lambda x, a, b: np.where((a < x) | (b > x), a, b * x),
    lambda x, a, b: a,
]


def compute_traced_matrix(curve, params):
    return TracedProblem(curve, params).make_matrix(params).copy_rows(slice(0, len(curve.y)))


@pytest.mark.parametrize("model", MODELS)
def test_values_and_derivatives(model):
    x, params = np.linspace(0.1, 1, 37), np.array([0.81, 0.41])
    curve = Curve(model, x, x * x, 1 + x)
    differences = [
        (curve.compute_residuals(params + h) - curve.compute_residuals(params - h)) / 2e-6
        for h in 1e-6 * np.eye(2)
    ]
    traced = compute_traced_matrix(curve, params)
    assert_allclose(traced[:, 2], curve.compute_residuals(params), rtol=1e-14, atol=1e-14)
    assert_allclose(traced[:, :2].T, differences, rtol=1e-7, atol=1e-8)


def test_huge_angles():
    x = np.geomspace(1, 1e18, 300)
    traced = compute_traced_matrix(Curve(lambda x, a: np.sin(a * x), x, 0 * x), np.ones(1))
    assert_allclose(traced, np.c_[x * np.cos(x), np.sin(x)], rtol=1e-14)


@pytest.mark.parametrize("p", range(1, 11))
def test_every_remainder(p):
    rng = np.random.default_rng(p)
    for n in [*range(2, 20), 127, 128, 129, 300]:
        x, y = rng.integers(-9, 9, (p, n)).astype(float), rng.integers(-9, 9, n).astype(float)
        curve = Curve(lambda x, *w: sum(map(np.multiply, w, x)), x, y)
        expected = np.vstack([x, x.sum(0) - y])
        assert np.array_equal(
            TracedProblem(curve, np.ones(p)).compute_gram(np.ones(p)), expected @ expected.T
        )


@pytest.mark.parametrize("function", [np.arctan, np.expm1, np.log1p])
def test_functions_over_their_whole_range(function):
    magnitudes = np.r_[0, np.geomspace(1e-300, 1e300, 999), np.linspace(0, 3, 3001), np.inf, np.nan]
    x = np.r_[magnitudes, -magnitudes]
    traced = compute_traced_matrix(
        Curve(lambda x, a: function(a * x), x, np.zeros_like(x)), np.ones(1)
    )
    with np.errstate(all="ignore"):
        assert_allclose(traced[:, 1], function(x), rtol=1.5e-15)
