"""PCA as a drop-in for scikit-learn's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import datasets, decomposition
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastml import PCA

DIGITS = datasets.load_digits().data
DATA = {"digits": DIGITS, "wide": DIGITS[:40], "cancer": datasets.load_breast_cancer().data}


@parametrize_with_checks([PCA(), PCA(2, whiten=True)])
def test_estimator_contract(estimator, check):
    check(estimator)


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("n_components", [1, 20, 0.9])
@pytest.mark.parametrize("name", DATA)
def test_matches_scikit_learn(name, n_components, whiten):
    X = DATA[name]
    model = PCA(n_components, whiten=whiten).fit(X)
    reference = decomposition.PCA(n_components, whiten=whiten, svd_solver="full").fit(X)
    for attribute in (key for key in vars(reference) if key.endswith("_")):
        assert_allclose(getattr(model, attribute), getattr(reference, attribute), atol=1e-9)
    Z = reference.transform(X)
    assert_allclose(model.transform(X), Z, atol=1e-7)
    assert_allclose(model.inverse_transform(Z), reference.inverse_transform(Z), atol=1e-7)
    reference.whiten = False  # with it, scikit-learn counts each variance twice
    assert_allclose(model.get_covariance(), reference.get_covariance(), atol=1e-8)
    assert_allclose(model.get_precision(), reference.get_precision(), rtol=1e-5, atol=1e-7)
    assert_allclose(model.score(X), reference.score(X), rtol=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_mle_matches_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(40, 12)) * (1 + 4 * rng.random(12) ** 3)
    assert PCA("mle").fit(X).n_components_ == decomposition.PCA("mle").fit(X).n_components_


def test_tables_keep_their_names_and_dtype():
    X = datasets.load_wine(as_frame=True).data.astype(np.float32)
    model = PCA(2).set_output(transform="pandas")
    Z = model.fit_transform(X)
    assert list(Z) == ["pca0", "pca1"]
    assert set(Z.dtypes) == {model.components_.dtype, model.mean_.dtype} == {np.dtype("float32")}
    assert_allclose(model.inverse_transform(Z).mean(axis=0), X.mean(), rtol=1e-5)


def test_zero_components_give_zero_columns():
    model = PCA(0).fit(DIGITS)
    assert model.transform(DIGITS).shape == (len(DIGITS), 0)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_edited_attributes_are_used(dtype):
    X = np.random.default_rng(0).normal(size=(50, 4)).astype(dtype)
    model = PCA(3, whiten=True).fit(X)
    model.components_ = -model.components_[:2]
    model.explained_variance_ = np.array([4, 9])
    model.mean_ += 1
    expected = (X - model.mean_) @ model.components_.T / [2, 3]
    np.testing.assert_allclose(model.transform(X), expected, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_transform_onto_many_long_axes(dtype):
    X = (np.random.default_rng(0).normal(size=(101, 1500)) + 1000).astype(dtype)
    model = PCA(100).fit(X)
    scores = model.transform(X)
    centered = X - X.mean(axis=0, dtype=float)
    assert scores.dtype == dtype
    np.testing.assert_allclose(scores @ model.components_, centered, atol=1e-5)
    X[70, 9] = np.inf
    with pytest.raises(ValueError, match="column 9, row 70"):
        model.transform(X)


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("offset", [0, 1e3])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_null_axes_give_zero_instead_of_rounding_error(dtype, offset, whiten):
    rng = np.random.default_rng(0)
    A = rng.normal(size=(500, 3)) * [1, 10, 100] + offset
    dependent = A[:, 0] + A[:, 1], 0.3 * A[:, 2], np.full(500, 0.1)
    X = np.column_stack([A, np.eye(3)[rng.integers(3, size=500)], *dependent]).astype(dtype)
    coordinates = PCA(whiten=whiten).fit_transform(X)
    assert coordinates[:, :5].all()
    assert not coordinates[:, 5:].any()


def test_rows_outside_the_training_span_keep_their_null_coordinates():
    x = np.arange(10.0)
    model, X_new = PCA().fit(np.column_stack([x, 2 * x])), [[1, 2 + 1e-9], [5, -3]]
    np.testing.assert_allclose(model.inverse_transform(model.transform(X_new)), X_new, rtol=1e-13)
