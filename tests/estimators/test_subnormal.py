"""Subnormal X gives the correct result if float64 can represent it, else raises ValueError."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from fastml import PCA, FastICA, LinearDiscriminantAnalysis, LinearRegression

pytestmark = pytest.mark.filterwarnings("error")
SHAPES, TINY = [(60, 3), (8, 20), (8, 200)], 1e-315


def make_data(shape):
    X = np.random.default_rng(0).laplace(size=shape)
    return X, X[:, 0] + X[:, 1]


@pytest.mark.parametrize(
    ("shape", "convert"),
    [*((shape, np.asarray) for shape in SHAPES), (SHAPES[0], sparse.csr_array)],
)
def test_coefficients_are_correct_or_overflow_raises(shape, convert):
    X, y = make_data(shape)
    actual = LinearRegression().fit(convert(X * TINY), y * TINY)
    assert_allclose(actual.coef_, LinearRegression().fit(X, y).coef_, atol=1e-7)
    for x_scale, y_scale in (TINY, 1), (1e-100, 1e300):
        with pytest.raises(ValueError, match="coefficients overflow"):
            LinearRegression().fit(convert(X * x_scale), y * y_scale)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("model", [LinearDiscriminantAnalysis(), FastICA(2, random_state=0)])
def test_overflowing_axes_raise(shape, model):
    X, y = make_data(shape)
    with pytest.raises(ValueError, match="X varies so little"):
        model.fit(X * TINY, y > np.median(y))


@pytest.mark.parametrize("shape", SHAPES)
def test_principal_axes_are_scale_invariant(shape):
    X = make_data(shape)[0]
    assert_allclose(PCA(2).fit(X * TINY).components_, PCA(2).fit(X).components_, atol=1e-6)
