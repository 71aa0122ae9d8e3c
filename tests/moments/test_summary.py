import pickle
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastml
from fastml import Moments


def compute_exact_scatter(X, weights):
    rational = np.vectorize(Fraction, otypes=[object])
    X, weights = rational(X), rational(weights)
    centered = X - weights @ X / weights.sum()
    return (centered.T * weights @ centered).astype(float)


def assert_scatter(actual, expected, tolerance=1e-13):
    """Compare each entry relative to the norms of its two columns, whatever their scales."""
    norms = np.sqrt(expected.diagonal())
    assert (abs(actual - expected) <= tolerance * np.outer(norms, norms)).all()


@st.composite
def make_ill_scaled_data(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n, d = draw(st.integers(3, 80)), draw(st.integers(1, 4))
    X = rng.normal(size=(n, d)) + 10.0 ** rng.integers(0, 13, d)
    X *= 10.0 ** rng.integers(-30, 30, d)
    if draw(st.booleans()):
        X.sort(axis=0)
    weights = rng.choice([0, 1e-6, 0.3, 1, 1e4], n)
    weights[-1] = 1
    X[weights == 0] *= 1e20
    return X, weights


@given(make_ill_scaled_data())
def test_scatter_is_accurate_under_offsets_scales_and_weights(data):
    X, weights = data
    assert_scatter(Moments.of(X, sample_weight=weights).scatter, compute_exact_scatter(X, weights))


@given(make_ill_scaled_data(), st.randoms(use_true_random=False))
def test_merging_is_independent_of_split_and_order(data, random):
    X, weights = data
    bounds = sorted(random.sample(range(1, len(X)), min(len(X) - 1, 6)))
    batches = zip(np.split(X, bounds), np.split(weights, bounds), strict=True)
    parts = [Moments.of(batch, sample_weight=w) for batch, w in batches]
    random.shuffle(parts)
    merged = sum(parts[:3]) + sum(parts[3:]) if len(parts) > 3 else sum(parts)
    assert_scatter(merged.scatter, compute_exact_scatter(X, weights))
    assert_allclose(merged.mean, np.average(X, axis=0, weights=weights), rtol=1e-10)
    assert merged.count == np.count_nonzero(weights)


@given(make_ill_scaled_data(), st.integers(1, 9))
def test_within_plus_between_is_the_total(data, n_classes):
    X, weights = data
    labels = np.arange(len(X)) % n_classes
    actual = fastml.scatter(X, labels, sample_weight=weights)
    groups = [labels == k for k in actual.classes if weights[labels == k].any()]
    assert_scatter(actual.within, sum(compute_exact_scatter(X[g], weights[g]) for g in groups))
    assert_scatter(actual.within + actual.between, compute_exact_scatter(X, weights))


@pytest.mark.parametrize("name", ["NumAcc1", "NumAcc2", "NumAcc3", "NumAcc4"])
def test_nist_univariate(nist, name):
    data = nist("univariate", name)
    X = np.array(data["y"], float)[:, None]
    moments = Moments.of(X)
    assert_scatter(moments.scatter, compute_exact_scatter(X, np.ones(len(X))))
    assert_allclose(moments.mean, float(data["certified_mean"]), rtol=1e-15)
    assert_allclose(np.sqrt(moments.covariance()), float(data["certified_std"]), rtol=1e-8)


def test_classes_far_apart_keep_their_within_scatter():
    labels = np.arange(3000) % 1000
    X = (labels * 1e10 + np.repeat([-1, 0, 1], 1000))[:, None]
    assert_allclose(fastml.scatter(X, labels).within, [[2000]], rtol=1e-15)


def test_constant_columns_are_exactly_zero():
    X = np.c_[np.full(1000, 0.1), np.random.default_rng(0).normal(size=1000)]
    assert not fastml.covariance(X)[0].any()


def test_weights_count_as_repeated_rows():
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(30, 3)), rng.integers(0, 4, 30)
    assert_allclose(fastml.covariance(X, sample_weight=weights), np.cov(X.repeat(weights, 0).T))


@pytest.mark.parametrize("scale", [1.0, 1e-30, 1e30])
def test_float32_is_accurate_to_float32_precision(scale):
    X = ((np.random.default_rng(0).normal(size=(300_000, 3)) + 1e4) * scale).astype(np.float32)
    assert_scatter(fastml.covariance(X), np.cov(X.astype(float).T), 4 * 2.0**-23)


def test_too_few_rows_and_overflow_raise():
    with pytest.raises(ValueError, match="more rows"):
        fastml.covariance([[1.0]])
    with pytest.raises(ValueError, match="too large"):
        fastml.covariance([[1e200], [-1e200]])
    with pytest.raises(ValueError, match="1 and 2 columns"):
        Moments.of([[1]]) + Moments.of([[1, 2]])


def test_moments_survive_pickling():
    stored = pickle.dumps(Moments.of([[1.0], [3.0]]))
    assert (pickle.loads(stored) + Moments.of([[5.0]])).covariance() == 4
