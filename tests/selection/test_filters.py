import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn import feature_selection

from fastml import f_classif, f_regression, r_regression


def make_data(n, d):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 200, (n, d)).astype(float)
    return X, X[:, 0] + rng.integers(0, 300, n), np.arange(n) % 3


@pytest.mark.parametrize("shape", [(n, n - 6) for n in range(7, 42, 3)] + [(30_011, 9), (20, 3100)])
def test_shapes_and_formats_match_references(shape):
    X, y, labels = make_data(*shape)
    anova = stats.f_oneway(*(X[labels == k] for k in range(3)))
    for data in X, np.asfortranarray(X), X.astype("u1"), pd.DataFrame(X):
        assert_allclose(f_classif(data, labels), anova, rtol=1e-7, atol=1e-12)
        for center in True, False:
            expected = feature_selection.f_regression(X, y, center=center)
            assert_allclose(f_regression(data, y, center=center), expected, rtol=1e-7, atol=1e-12)
    assert_allclose(r_regression(X, y), stats.pearsonr(X.T, y, axis=1)[0], atol=1e-14)


@pytest.mark.parametrize(("scale", "offset"), [(1, 2.0**50), (2.0**600, 0), (2.0**-600, 0)])
def test_scale_and_offset_invariance(scale, offset):
    X, y, labels = make_data(99, 4)
    transformed = X * [scale, 1, scale, 1] + offset
    assert_allclose(f_regression(transformed, y * scale + offset), f_regression(X, y), rtol=1e-10)
    assert_allclose(f_classif(transformed, labels), f_classif(X, labels), rtol=1e-10)


def test_constant_and_perfect_columns():
    x, signs = np.repeat([-1.0, 1], 50), np.tile([-1.0, 1], 50)
    X = np.c_[np.full(100, 0.1), x, x + 2.0**-30 * signs]
    f, p = f_regression(X, x)
    assert_allclose(f, [0, np.finfo(float).max, 98 * 2.0**60], rtol=1e-6)
    assert p.tolist() == [1, 0, 0]
    assert np.isnan(r_regression(X, x, force_finite=False)[0])
    assert_allclose(f_classif(X, x)[0], [np.nan, np.inf, 98 * 2.0**60])


def test_works_in_select_k_best():
    X, y, _ = make_data(200, 5)
    assert feature_selection.SelectKBest(f_regression, k=1).fit(X, y).get_support()[0]


def test_invalid_input_raises():
    X, y, labels = make_data(300, 1500)
    with pytest.raises(ValueError, match="at least 2 classes"):
        f_classif(X, labels * 0)
    X[7, 1400] = np.nan
    for score in r_regression, f_classif:
        with pytest.raises(ValueError, match="column 1400, row 7"):
            score(X, y if score is r_regression else labels)


@pytest.mark.parametrize("n", [2, 7, 8, 9, 37, 2049])
@pytest.mark.parametrize("d", [1, 8, 19])
def test_correlations_at_every_remainder_and_layout(n, d):
    rng = np.random.default_rng(n)
    X, y = rng.integers(0, 256, (n, d)), rng.normal(size=n)
    X[0], X[1] = 0, 255
    expected = np.corrcoef(X.T, y)[-1, :-1]
    for dtype in np.float64, np.float32, np.uint8:
        for order in "CF":
            stored = X.astype(dtype, order)
            np.testing.assert_allclose(r_regression(stored, y), expected, atol=1e-13)
            np.testing.assert_allclose(r_regression(stored[:, ::-1], y), expected[::-1], atol=1e-13)
