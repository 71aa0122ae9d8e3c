"""Fitted estimators apply to Dask collections lazily."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import SplineTransformer

import fastml
from fastml import PCA, LinearDiscriminantAnalysis, Ridge
from fastml.estimators._source_methods import _ROW_WISE_METHODS

MODELS = [
    fastml.LinearRegression(),
    fastml.PolynomialRegression(2),
    fastml.BasisRegression([lambda X: np.log(X - 900)]),
    fastml.BasisRegression(SplineTransformer(extrapolation="error")),
    fastml.SequentialFeatureSelector(Ridge(), n_features_to_select=2),
    fastml.FactorAnalysis(1),
    fastml.FastICA(random_state=0),
    fastml.KMeans(3, random_state=0),
    fastml.KernelPCA(2, kernel="rbf"),
    PCA(2),
    LinearDiscriminantAnalysis(),
]


@pytest.fixture(params=["array", "table"])
def matrix_pair(request, data):
    """X in memory and under Dask, with an empty partition."""
    X = data[0].astype(np.float32)
    if request.param == "array":
        return X, da.from_array(X, ((250, 0, 349, 1), (3, 1)))
    table = pd.DataFrame(X, columns=list("abcd"), index=np.arange(600) * 2)
    return table, dd.from_pandas(table, 1).repartition(divisions=[0, 499, 500, 1198])


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_every_method_is_lazy_and_matches_in_memory(model, matrix_pair, data, forbid_compute):
    (X, lazy), y = matrix_pair, data[2]
    model.fit(X, y)
    for name in set(_ROW_WISE_METHODS) - {"inverse_transform"}:
        if hasattr(model, name):
            with forbid_compute():
                result = getattr(model, name)(lazy)
            expected, actual = getattr(model, name)(X), result.compute()
            assert result.dtype == actual.dtype == expected.dtype
            assert result.shape[1:] == expected.shape[1:]
            assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
    if hasattr(model, "score"):
        assert model.score(lazy, y) == pytest.approx(model.score(X, y), rel=1e-6)


def test_set_output(matrix_pair, forbid_compute):
    X, lazy = matrix_pair
    model = PCA(2).fit(X)
    with forbid_compute(), config_context(transform_output="pandas"):
        result = model.transform(lazy)
    expected = model.set_output(transform="pandas").transform(X)
    pd.testing.assert_frame_equal(result.compute(), expected, atol=1e-5)
    assert isinstance(model.fit_transform(lazy), dd.DataFrame)
    with pytest.raises(TypeError, match="pandas"):
        model.set_output(transform="polars").transform(lazy)


def test_pipeline_and_inverse(matrix_pair, data):
    (X, lazy), y = matrix_pair, data[1]
    pipeline = make_pipeline(PCA(), Ridge()).fit(lazy, y)
    assert_allclose(pipeline.predict(lazy).compute(), Ridge().fit(X, y).predict(X), rtol=1e-5)
    restored = pipeline[0].inverse_transform(pipeline[0].transform(lazy))
    assert_allclose(restored.compute(), X, rtol=1e-6)


def test_refit_does_not_change_a_lazy_result(matrix_pair, data):
    (X, lazy), labels = matrix_pair, np.array(["p", "q", "r"])[data[2]]
    model = LinearDiscriminantAnalysis().fit(X, labels)
    expected, result = model.predict(X), model.predict(lazy)
    model.fit(X, labels[::-1])
    assert_array_equal(result.compute(), expected)


def test_errors(data, forbid_compute):
    X, y, *_ = data
    X_with_nan = X.copy()
    X_with_nan[205, 1] = np.nan
    with forbid_compute():
        with pytest.raises(NotFittedError):
            Ridge().predict(da.from_array(X))
        with pytest.raises(ValueError, match="X has 3 features"):
            Ridge().fit(X, y).predict(da.from_array(X[:, :3]))
    with pytest.raises(ValueError, match=r"row 5.*partition 2"):
        Ridge().fit(X, y).predict(da.from_array(X_with_nan, 100)).compute()


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("categories", ["known", "unknown"])
@pytest.mark.parametrize(
    "model",
    [PCA(2), fastml.KMeans(2), fastml.SequentialFeatureSelector(Ridge(), n_features_to_select=2)],
    ids=lambda model: type(model).__name__,
)
def test_output_metadata_equals_the_computed_result(data, model, categories):
    index = pd.date_range("2020", periods=600, freq="h", name="time")
    X = pd.DataFrame(data[0][:, :3], index, list("abc")).assign(c=data[2]).astype(np.float32)
    lazy = dd.from_pandas(X, 3).astype({"c": "category"})
    lazy = lazy.categorize("c", index=False) if categories == "known" else lazy
    result = model.set_output(transform="default").fit(X, data[2]).transform(lazy)
    assert result.dtype == result.blocks[0].compute().dtype
    result = model.set_output(transform="pandas").transform(lazy)
    dd.assert_eq(result, result.compute(), check_categorical=False)
    assert (result.index.name, result.index.dtype) == ("time", index.dtype)
    assert len(result.loc["2020-01-05"].compute()) == 24
