"""Heteroscedasticity-consistent, clustered and Newey-West errors of least squares."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse, stats

from fastml import LinearRegression
from fastml.regression.inference import clusters


@pytest.fixture(scope="module")
def panel():
    return sm.datasets.grunfeld.load_pandas().data


def make_data(row_count=300, column_count=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, column_count)) * (rng.random((row_count, column_count)) < 0.6)
    y = X.sum(axis=1) + rng.normal(size=row_count) * (1 + abs(X[:, 0]))
    return X, y, rng.uniform(0.5, 2, row_count), rng


def compute_two_way_errors(X, y, first, second):
    A = sm.add_constant(X)
    scores, bread = A * sm.OLS(y, A).fit().resid[:, None], np.linalg.inv(A.T @ A)
    sums = [
        pd.DataFrame(scores).groupby(by).sum().values for by in (first, second, [first, second])
    ]
    middle = sums[0].T @ sums[0] + sums[1].T @ sums[1] - sums[2].T @ sums[2]
    count, (n, p) = min(len(sums[0]), len(sums[1])), A.shape
    return np.sqrt(np.diag(bread @ middle @ bread) * count / (count - 1) * (n - 1) / (n - p))


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("cov_type", ["HC0", "HC1", "HC2", "HC3", "cluster", "HAC"])
def test_matches_statsmodels_on_a_real_panel(panel, cov_type, is_weighted):
    X, y = panel[["value", "capital"]], panel["invest"]
    weights = 1 / panel["value"] if is_weighted else None
    options = {"cluster": {"groups": panel["firm"]}, "HAC": {"maxlags": 4}}.get(cov_type, {})
    peer_options = {"groups": panel["firm"].factorize()[0]} if cov_type == "cluster" else options
    expected = sm.WLS(y, sm.add_constant(X), 1.0 if weights is None else weights).fit(
        cov_type=cov_type, cov_kwds=peer_options, use_t=True
    )
    model = LinearRegression().fit(X, y, weights)
    summary = model.summary(X, y, weights, cov_type=cov_type, **options)
    assert_allclose(summary.std_errors, expected.bse, 1e-10)
    assert_allclose(summary.p_values, expected.pvalues, 1e-8)
    assert_allclose(summary.conf_int, expected.conf_int(), 1e-9)
    assert_allclose(summary.f_statistic, expected.fvalue, 1e-9)
    assert_allclose(summary.f_p_value, expected.f_pvalue, 1e-8)


def test_two_way_clusters_use_the_smaller_count(panel):
    X, y = panel[["value", "capital"]], panel["invest"]
    expected = compute_two_way_errors(X.values, y.values, panel["firm"], panel["year"])
    model, pair = LinearRegression().fit(X, y), panel[["firm", "year"]]
    for groups in pair, pair.to_numpy(), (pair["firm"], pair["year"]), pair.astype("category"):
        summary = model.summary(X, y, cov_type="cluster", groups=groups)
        assert_allclose(summary.std_errors, expected, 1e-10)
        assert_allclose(summary.p_values, 2 * stats.t.sf(abs(summary.t_values), 10))


@pytest.mark.parametrize("to_matrix", [np.asarray, np.asfortranarray, sparse.csr_array])
@pytest.mark.parametrize("counts", [(7, 9), (40, 50), (3, 2000)])
def test_clusters_of_any_size_are_summed_in_bounded_memory(monkeypatch, to_matrix, counts):
    X, y, _, rng = make_data(1500)
    first, second = (rng.integers(count, size=len(y)) for count in counts)
    model, expected = LinearRegression().fit(X, y), compute_two_way_errors(X, y, first, second)
    for limit in 2**22, 2**10:
        monkeypatch.setattr(clusters, "_MAX_SUM_VALUES", limit)
        summary = model.summary(to_matrix(X), y, cov_type="cluster", groups=(first, second))
        assert_allclose(summary.std_errors, expected, 1e-10)


@pytest.mark.parametrize("column_count", range(1, 19))
def test_every_remainder_size(column_count):
    X, y, _, rng = make_data(121 + column_count, column_count)
    model, peer = LinearRegression().fit(X, y), sm.OLS(y, sm.add_constant(X))
    for cov_type, options in [
        ("cluster", {"groups": rng.integers(25, size=len(y))}),
        ("HAC", {"maxlags": column_count - 1}),
    ]:
        expected = peer.fit(cov_type=cov_type, cov_kwds=options).bse
        assert_allclose(model.summary(X, y, cov_type=cov_type, **options).std_errors, expected)


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("cov_type", ["HC1", "cluster", "HAC"])
def test_many_blocks_with_an_offset_and_mixed_units(cov_type, to_matrix):
    X, y, weights, rng = make_data(30_000, 5)
    X = np.round(X * 1024) / 1024  # so that adding the offset is exact
    options = {"cluster": {"groups": rng.integers(90, size=len(y))}, "HAC": {"maxlags": 40}}
    expected = sm.WLS(y, sm.add_constant(X), weights).fit(
        cov_type=cov_type, cov_kwds=options.get(cov_type)
    )
    units = np.array([1, 1e-9, 1e9, 1, 1])
    Z = to_matrix(X * units + [1e9, 0, 0, 0, 0])
    model = LinearRegression().fit(Z, y, weights)
    summary = model.summary(Z, y, weights, cov_type=cov_type, **options.get(cov_type, {}))
    assert_allclose(summary.std_errors[1:] * units, expected.bse[1:], 1e-9)
    assert_allclose(summary.wald_test(np.eye(6)[1:]).statistic, expected.fvalue, 1e-8)


@given(st.lists(st.integers(1, 59), max_size=8), st.integers(0, 59))
def test_batching_does_not_change_newey_west_errors(boundaries, maxlags):
    X, y, *_ = make_data(60)
    model, options = LinearRegression().fit(X, y), {"cov_type": "HAC", "maxlags": maxlags}
    batches = zip(np.split(X, sorted(boundaries)), np.split(y, sorted(boundaries)), strict=True)
    expected = model.summary(X, y, **options).std_errors
    assert_allclose(model.summary(batches, **options).std_errors, expected)


def test_labels_of_every_table_library(panel):
    pl, pa = pytest.importorskip("polars"), pytest.importorskip("pyarrow")
    X, y, firms = panel[["value"]], panel["invest"], panel["firm"].tolist()
    summarize = partial(LinearRegression().fit(X, y).summary, X, y, cov_type="cluster")
    for convert in [
        lambda labels: pd.Series(labels, dtype="category"),
        lambda labels: pl.Series(labels, dtype=pl.Categorical),
        lambda labels: pa.table({"firm": labels}),
        lambda labels: pa.chunked_array([labels[:50], labels[50:]]).dictionary_encode(),
    ]:
        assert_allclose(summarize(groups=convert(firms)).conf_int, summarize(groups=firms).conf_int)
        with pytest.raises(ValueError, match="groups, row 219"):
            summarize(groups=convert([*firms[:-1], None]))
