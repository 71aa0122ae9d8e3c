"""`LinearRegression(absorb=...)` on sparse matrices and sources, against the fit in memory."""

import itertools
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone

from fastml import LinearRegression, _threading
from tests.estimators.test_fixed_effects import EFFECTS, make_panel

SUMMARY_FIELDS = "coef", "conf_int", "df_resid", "n_observations", "n_clusters", "r_squared", "aic"
COVARIANCES = [
    {},
    {"cov_type": "HC1"},
    {"cov_type": "HAC", "maxlags": 2},
    {"cov_type": "cluster", "groups": "worker"},
    {"cov_type": "cluster", "groups": ["firm", "year"], "weight_type": "frequency"},
]


def make_table():
    """Return a panel with singletons, two components, strings, offsets and zero weights."""
    X, y, _ = make_panel(level_counts=(200, 6, 5))
    X["firm"] = "f" + (X.firm + 10 * (X.worker % 2)).astype(str)
    kind, weights = np.resize([*"uvwvvuu"], len(y)), np.resize([1.0, 2, 1, 0, 3], len(y))
    return X.assign(a=X.a + 1e9, kind=kind, y=y, w=weights)


def split_table(table, bounds):
    return [table[start:stop] for start, stop in zip([0, *bounds], [*bounds, None], strict=True)]


def make_source(table, form):
    if form == "stream":
        return split_table(table, [1, 1, 3, 4, 250])
    if form == "dask":
        return pytest.importorskip("dask.dataframe").from_pandas(table, npartitions=3)
    arrow_table = pytest.importorskip("pyarrow").table(table)
    if form == "polars":
        return pytest.importorskip("polars").from_arrow(arrow_table).lazy()
    if form == "duckdb":
        return pytest.importorskip("duckdb").connect().from_arrow(arrow_table)
    return pytest.importorskip("pyarrow.dataset").dataset(arrow_table)


def assert_same_summary(actual, expected):
    for name in SUMMARY_FIELDS:
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-9, err_msg=name)


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("form", ["stream", "polars", "dataset", "duckdb", "dask"])
def test_sources_match_memory(form, weights):
    table = make_table() if weights else make_table().drop(columns="w")
    source, model = make_source(table, form), LinearRegression(absorb=EFFECTS)
    expected = clone(model).set_params(handle_unknown="ignore").fit(table, "y", weights)
    model = pickle.loads(pickle.dumps(model.fit(source, "y", weights)))
    assert expected.summary().n_singletons > 10
    assert_array_equal(model.coef_names_, expected.coef_names_)
    assert_array_equal(model.feature_names_in_, expected.feature_names_in_)
    for name, levels in expected.fixed_effect_levels_.items():
        assert_array_equal(model.fixed_effect_levels_[name], levels)
    for options in COVARIANCES:
        actual = model.summary(source, "y", weights, **options)
        assert_same_summary(actual, expected.summary(table, "y", weights, **options))
    assert_allclose(model.score(source, "y", weights), expected.score(table, "y", weights))
    is_used = table.w > 0 if weights else slice(None)
    model.set_params(handle_unknown="ignore")
    for method in "predict", "predict_interval":
        actual = np.asarray(getattr(model, method)(source))[is_used]
        assert_allclose(actual, getattr(expected, method)(table)[is_used], atol=1e-9)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(0, 600), max_size=6).map(sorted),
    st.sampled_from([*EFFECTS, "a", "kind", "w"]),
    st.sampled_from(["drop", "mean"]),
)
def test_batching_and_order_do_not_matter(bounds, sort_key, missing):
    table = make_table().assign(region=lambda table: table.worker // 20)
    table.loc[::41, "a"], table.loc[::53, "worker"], table.loc[::67, "kind"] = np.nan, np.nan, None
    model = LinearRegression(absorb=[*EFFECTS, "region"], missing=missing)
    options = {"cov_type": "cluster", "groups": "region"}
    expected = model.fit(table, "y", "w").summary(table, "y", "w", **options)
    batches = split_table(table.sort_values(sort_key), bounds)
    actual = model.fit(batches, "y", "w").summary(iter(batches), "y", "w", **options)
    # An imputed mean of values near 1e9 is rounded differently in each batching.
    assert_allclose(actual.coef, expected.coef, rtol=1e-9 if missing == "drop" else 1e-6)
    assert_allclose(actual.std_errors, expected.std_errors, rtol=1e-6)
    for name in "df_resid", "n_singletons", "n_dropped", "n_clusters":
        assert getattr(actual, name) == getattr(expected, name)


@pytest.mark.parametrize("form", ["csr", "coo", "sparse batches", "batches", "dask"])
def test_arrays_match_memory(form):
    X, y, weights = make_panel()
    X, y = X.to_numpy(), np.column_stack([y, np.sin(y)])
    X = np.column_stack([X, np.sin(X[:, 1]) * (X[:, 4] > 3), np.cos(X[:, 0])])
    if form == "dask":
        data = pytest.importorskip("dask.array").from_array(X, chunks=(250, 4))
    elif "batches" in form:
        data = split_table(X if form == "batches" else sparse.csr_array(X), [7, 300])
    else:
        data = sparse.csr_array(X).asformat(form)
    expected = LinearRegression(absorb=[0, 2, 3]).fit(X, y, weights)
    model = clone(expected).fit(data, y, weights)
    assert_allclose(np.asarray(model.predict(data)), expected.predict(X), atol=1e-10)
    assert_allclose(model.score(data, y, weights), expected.score(X, y, weights))
    for options in {"cov_type": "HC3"}, {"cov_type": "cluster", "groups": X[:, [0, 3]]}:
        actual = model.summary(data, y, weights, **options)
        assert_same_summary(actual, expected.summary(X, y, weights, **options))
    assert actual.estimable.tolist() == [True, True, True, False]


class PanelStream:
    """Generates `batch_count` batches, of 30 columns and 500 combinations of levels."""

    def __init__(self, batch_count):
        self.batch_count, self.pass_count = batch_count, 0

    def __iter__(self):
        self.pass_count += 1
        for rng in map(np.random.default_rng, range(self.batch_count)):
            X = np.c_[rng.integers([50, 10], size=(2000, 2)), rng.normal(size=(2000, 30))]
            yield X, X[:, 2] + np.sin(X[:, :2]).sum(axis=1) + rng.normal(size=2000)


def measure_peak_bytes(call):
    call()  # which loads the kernels
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_stream_takes_three_passes_in_bounded_memory():
    stream, model = PanelStream(40), LinearRegression(absorb=[0, 1])
    assert measure_peak_bytes(lambda: model.fit(stream)) < 40 * 2000 * 30 * 8 / 4
    assert stream.pass_count == 2 * 3
    assert_allclose(model.coef_, np.arange(30) == 0, atol=0.02)


def test_sparse_matrix_is_not_densified():
    rng, (n, d) = np.random.default_rng(0), (50_000, 200)
    X = sparse.hstack([rng.integers(50, size=(n, 1)), sparse.random_array((n, d), rng=rng)], "csr")
    y, model = X @ np.ones(d + 1) + rng.normal(size=n), LinearRegression(absorb=[0])
    with _threading.limit_to_one_thread():
        assert measure_peak_bytes(lambda: model.fit(X, y).summary(X, y, cov_type="HC1")) < 2 * n * d
    assert_allclose(model.coef_, 1, atol=0.4)


def test_few_rows_match_many_string_levels():
    names = pd.Series(np.arange(3000) // 3).astype(str).where(lambda names: names != "7")
    X = pd.DataFrame({"name": names, "x": np.sin(np.arange(3000.0))})
    model = LinearRegression(absorb=["name"], missing="mean").fit(X, np.cos(X.index))
    assert_array_equal(model.predict(X[18:30]), model.predict(X)[18:30])
    with pytest.raises(ValueError, match="level 'other'"):
        model.predict(X[:5].assign(name="other"))


@pytest.mark.parametrize("level_step", [0, 1])
def test_source_that_changes_between_passes_raises(level_step):
    rng, first_levels = np.random.default_rng(0), itertools.count(0, level_step)

    class RandomStream:
        def __iter__(self):
            levels = np.arange(100) % 5 + next(first_levels)
            yield np.c_[levels, rng.normal(size=100)], rng.normal(size=100)

    with pytest.raises(ValueError, match="changed between two passes"):
        LinearRegression(absorb=[0]).fit(RandomStream())


@pytest.mark.parametrize("dtype", [int, float])
def test_level_stored_as_number_and_as_string_raises(dtype):
    table = make_table().drop(columns="w").astype({"worker": dtype})
    batches = [table[:200], table[200:].astype({"worker": str})]
    for X in batches, pd.concat(batches):
        with pytest.raises(ValueError, match=r"both the number [\d.]+ and the string '[\d.]+'"):
            LinearRegression(absorb=EFFECTS).fit(X, "y")
    groups = [batch[["a", "y", "worker"]] for batch in batches]
    model = LinearRegression().fit(table[["a", "y"]], "y")
    with pytest.raises(ValueError, match="both the number"):
        model.summary(groups, "y", cov_type="cluster", groups="worker")


def test_distinct_number_and_string_levels_are_accepted():
    table = make_table().drop(columns="w")
    mixed = table.assign(worker=[level if level % 2 else f"w{level}" for level in table.worker])
    model = LinearRegression(absorb=EFFECTS)
    assert_allclose(clone(model).fit(mixed, "y").coef_, model.fit(table, "y").coef_)
