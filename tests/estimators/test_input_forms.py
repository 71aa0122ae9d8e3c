"""Each penalized, generalized and robust linear model gives one result for every form of input."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone, is_classifier

import fastml

MODELS = [
    fastml.Lasso(0.01),
    fastml.ElasticNet(0.01),
    fastml.LassoCV(alphas=[0.01], cv=3),  # a stream has other folds
    fastml.ElasticNetCV(alphas=[0.01], cv=3),
    fastml.LogisticRegression(alpha=0),
    fastml.PoissonRegressor(alpha=0),
    fastml.GammaRegressor(alpha=0),
    fastml.TweedieRegressor(power=1.5, alpha=0),
    fastml.HuberRegressor(),
    fastml.QuantileRegressor(alpha=0.001),
]


def compute_results(model, X, y, weights):
    model = clone(model).fit(X, y, weights)
    results = [model.coef_, getattr(model, "predict_proba", model.predict)(X)]
    if hasattr(model, "summary"):
        groups = np.arange(len(results[1])) % 20
        results.append(model.summary(X, y, weights, cov_type="cluster", groups=groups).std_errors)
    return np.concatenate([np.ravel(values) for values in (*results, model.score(X, y, weights))])


@pytest.mark.parametrize("form", ["sparse", "sparse batches", "table batches", "dask"])
@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_matches_rows_in_memory(model, form):
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(200, 3)) * (rng.random((200, 3)) < 0.7), np.arange(1, 201) % 5 / 2
    y = rng.gamma(2, np.exp(X @ [0.5, -0.3, 0.2]))
    y = y > 2 if is_classifier(model) else y
    if form == "table batches":
        X = pd.DataFrame(X, columns=[*"abc"]).assign(kind=rng.choice([*"uvw"], 200))
    data = sparse.csr_array(X) if "sparse" in form else X
    if "batches" in form:
        data = [data[:1], data[1:90], data[90:]]
    elif form == "dask":
        data = pytest.importorskip("dask.array").from_array(X, chunks=(120, 3))
    expected = compute_results(model, X, y, weights)
    assert_allclose(compute_results(model, data, y, weights), expected, rtol=1e-5, atol=1e-6)


def test_batch_without_weight_may_have_other_levels():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.normal(size=200), "kind": [*"vw" * 50, *"uv" * 50]})
    y, weights = rng.normal(size=200), np.repeat([0.0, 1.0], 100)
    model = fastml.Lasso(0.01)
    expected = clone(model).fit(X, y, weights).coef_
    assert_allclose(model.fit([X[:100], X[100:]], y, weights).coef_, expected, atol=1e-9)
