"""Lazy tables and re-iterable streams give what the same rows give in memory."""

import pickle

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import NAMES, make_model, make_sample
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone

import fastml
from fastml import (
    PCA,
    FastICA,
    GradientDescentRegressor,
    KMeans,
    LinearDiscriminantAnalysis,
    LinearRegression,
    Ridge,
    RidgeCV,
    SGDRegressor,
)
from fastml._data.sources import as_source, lazy_tables
from fastml.estimators._source_methods import _ROW_WISE_METHODS

ROW_COUNT, FEATURES = 1500, ["a", "b", "c"]

IN_MEMORY_ONLY = (
    "ClassicalMDS",
    "FourierBasis",
    "GaussianBasis",
    "Isomap",
    "KernelPCA",
    "LocallyLinearEmbedding",
    "MDS",
    "NMF",
    "NonlinearRegression",
    "SpectralEmbedding",
    "TSNE",
    "UMAP",
)


class ArrowStream:
    """Has no interface but Arrow's C stream."""

    def __init__(self, path):
        self.path = path

    def __arrow_c_stream__(self, requested_schema=None):
        return pq.read_table(self.path).to_reader(70).__arrow_c_stream__(requested_schema)


class Batches:
    """Yields `make_batches(pass_index)` in each iteration."""

    def __init__(self, make_batches):
        self.make_batches, self.pass_count = make_batches, 0

    def __iter__(self):
        self.pass_count += 1
        return iter(self.make_batches(self.pass_count - 1))


LAZY_TABLES = {
    "polars": pl.scan_parquet,
    "dataset": ds.dataset,
    "scanner": lambda path: ds.dataset(path).scanner(batch_size=50),
    "duckdb": lambda path: duckdb.connect().read_parquet(path),
}
REPEATABLE = LAZY_TABLES | {
    "c_stream": ArrowStream,
    "list": lambda path: list(pl.read_parquet(path).iter_slices(400)),
}
ONE_SHOT = {
    "reader": lambda path: pq.read_table(path).to_reader(70),
    "collect_batches": lambda path: pl.scan_parquet(path).collect_batches(chunk_size=400),
}
SOURCES = REPEATABLE | ONE_SHOT


def parametrize_sources(sources):
    return pytest.mark.parametrize("scan", sources.values(), ids=sources)


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(lazy_tables, "_MAX_BATCH_ROWS", 512)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    a, b = np.sort(rng.uniform(size=ROW_COUNT)), rng.laplace(size=ROW_COUNT) + 1e6
    c = rng.integers(9, size=ROW_COUNT)
    price = 4 * a**2 + (b - 1e6) - 0.1 * c + rng.standard_t(3, ROW_COUNT)
    weight = rng.integers(3, size=ROW_COUNT)
    return pl.DataFrame({"a": a, "b": b, "price": price, "c": c, "weight": weight})


@pytest.fixture(scope="module")
def path(table, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("lazy") / "rows.parquet")
    table.write_parquet(path, row_group_size=333)
    return path


@parametrize_sources(SOURCES)
def test_fit_score_and_predict(scan, table, path):
    expected = LinearRegression().fit(table, "price", "weight")
    model = LinearRegression().fit(scan(path), "price", "weight")
    assert_allclose(model.coef_, expected.coef_, rtol=1e-9)
    assert model.feature_names_in_.tolist() == FEATURES
    score = model.score(scan(path), "price", "weight")
    assert_allclose(score, expected.score(table, "price", "weight"), rtol=1e-9)
    predictions = model.predict(scan(path))
    assert type(predictions) is np.ndarray
    assert_allclose(predictions, expected.predict(table[FEATURES]), atol=1e-8)
    summary = model.summary(scan(path), "price", "weight", cov_type="HC3")
    expected_summary = expected.summary(table, "price", "weight", cov_type="HC3")
    assert_allclose(summary.std_errors, expected_summary.std_errors, rtol=1e-7)


@parametrize_sources(SOURCES)
def test_functions_and_classifier(scan, table, path):
    assert_allclose(fastml.covariance(scan(path)), np.cov(table.to_numpy().T), rtol=1e-8)
    expected = fastml.f_regression(table.drop("price"), table["price"])
    assert_allclose(fastml.f_regression(scan(path), "price")[0], expected[0], rtol=1e-7)
    model = LinearDiscriminantAnalysis().fit(scan(path), "weight")
    expected = LinearDiscriminantAnalysis().fit(table, "weight")
    assert_array_equal(model.predict(scan(path)), expected.predict(table.drop("weight")))
    assert_allclose(model.score(scan(path), "weight"), expected.score(table, "weight"))


@parametrize_sources(SOURCES)
def test_tables_have_consecutive_folds_and_streams_interleaved_ones(scan, table, path):
    indices = np.arange(ROW_COUNT)
    interleaved = [(indices[indices % 4 != k], indices[k::4]) for k in range(4)]
    cv = 4 if scan in LAZY_TABLES.values() else interleaved
    expected = RidgeCV(cv=cv).fit(table, "price")
    assert_allclose(RidgeCV(cv=4).fit(scan(path), "price").best_score_, expected.best_score_)


@parametrize_sources(REPEATABLE)
@pytest.mark.parametrize(
    "model",
    [
        GradientDescentRegressor(loss="huber", epsilon=1.0, tol=1e-9),
        SGDRegressor(penalty="elasticnet", alpha=0.05, tol=1e-8),
        SGDRegressor(loss="epsilon_insensitive", tol=1e-5),
    ],
    ids=["huber", "elasticnet", "epsilon_insensitive"],
)
def test_descent(scan, model, table, path):
    expected = clone(model).fit(table, "price", sample_weight="weight")
    actual = clone(model).fit(scan(path), "price", sample_weight="weight")
    assert_allclose(actual.coef_, expected.coef_, rtol=1e-5)
    assert actual.feature_names_in_.tolist() == FEATURES


@parametrize_sources(REPEATABLE)
def test_kmeans_and_ica(scan, table, path):
    model = KMeans(3, init=table[FEATURES][:3].to_numpy())
    expected = clone(model).fit(table, "price", "weight")
    labels = model.fit_predict(scan(path), "price", "weight")
    assert_array_equal(labels, expected.labels_)
    assert_allclose(model.cluster_centers_, expected.cluster_centers_, rtol=1e-12)
    assert_allclose(model.score(scan(path), "price", "weight"), -expected.inertia_, rtol=1e-8)
    assert_array_equal(pickle.loads(pickle.dumps(model)).labels_, labels)
    expected = FastICA(random_state=0).fit_transform(table, "weight")
    assert_allclose(
        FastICA(random_state=0).fit_transform(scan(path), "weight"), expected, atol=1e-5
    )


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 200), max_size=4), st.sampled_from([np.array, sparse.csr_array]))
def test_iterative_fits_do_not_depend_on_batching(splits, convert):
    rng = np.random.default_rng(1)
    X, weights = rng.normal(size=(200, 3)) * (rng.random((200, 3)) < 0.6), rng.random(200)
    y = X @ [1, 2, 3] + rng.normal(size=200)
    parts = (np.split(values, sorted(splits)) for values in (X, y, weights))
    batches = [(convert(X), *others) for X, *others in zip(*parts, strict=True)]
    model = SGDRegressor(alpha=0.1, tol=1e-8)
    expected = clone(model).fit(X, y, sample_weight=weights)
    assert_allclose(model.fit(batches).coef_, expected.coef_, rtol=1e-6)
    assert model.t_ == 1 + 200 * model.n_iter_
    assert_allclose(model.score(batches), expected.score(X, y, weights), rtol=1e-6)
    centers = KMeans(3, random_state=0).fit([(X, y, weights)]).cluster_centers_
    assert_allclose(KMeans(3, random_state=0).fit(batches).cluster_centers_, centers, atol=1e-12)


def test_sgd_on_dask(table):
    dd = pytest.importorskip("dask.dataframe")
    model = SGDRegressor(alpha=0.1, tol=1e-8)
    expected = clone(model).fit(table, "price", sample_weight="weight")
    model.fit(dd.from_pandas(table.to_pandas(), 3), "price", sample_weight="weight")
    assert_allclose(model.coef_, expected.coef_, rtol=1e-6)


def test_target_in_memory(table, path):
    features = pl.scan_parquet(path).select(FEATURES)
    for model in Ridge(), SGDRegressor():
        expected = clone(model).fit(table[FEATURES], table["price"]).predict(table[FEATURES])
        assert_allclose(model.fit(features, table["price"]).predict(features), expected, atol=1e-7)
        with pytest.raises(TypeError, match=r"y is a lazy table.*column name"):
            model.fit(features, pl.scan_parquet(path).select("price"))


@pytest.mark.parametrize("output", ["pandas", "polars"])
@parametrize_sources({name: SOURCES[name] for name in ("polars", "duckdb")})
def test_set_output(scan, output, table, path):
    model = PCA(2).set_output(transform=output)
    result, expected = model.fit_transform(scan(path)), clone(model).fit_transform(table)
    assert type(result) is type(expected)
    assert list(result.columns) == ["pca0", "pca1"]
    assert_allclose(result.to_numpy(), expected.to_numpy(), atol=1e-8)
    if output == "pandas":
        assert result.index.equals(pd.RangeIndex(ROW_COUNT))


def test_predictions_have_the_widest_dtype():
    X = np.arange(12, dtype=np.float32).reshape(6, 2)
    model = PCA(1).fit(X)
    assert model.transform([X, X]).dtype == np.float32
    assert_allclose(
        model.transform([X, X + np.float64(0.1)])[6:],
        model.transform(X + np.float64(0.1)),
        rtol=1e-14,
    )


def test_small_record_batches_are_coalesced(table):
    def reuse_buffer():
        buffer = np.empty(10)
        for buffer[:] in table["price"].to_numpy().reshape(-1, 10):
            yield pa.record_batch({"price": buffer})

    source = as_source(reuse_buffer())
    parts = source.reduce_batches(lambda batch: [np.array(batch.table)]).summary
    assert [len(part) for part in parts] == [130] * 11 + [70]
    assert_array_equal(np.concatenate(parts), table[["price"]])
    batches, targets = (
        table[FEATURES].to_arrow().to_batches(10),
        np.split(table["price"].to_numpy(), 150),
    )
    expected = Ridge().fit(table[FEATURES], table["price"])
    assert_allclose(Ridge().fit(batches, targets).coef_, expected.coef_, rtol=1e-9)


@parametrize_sources(ONE_SHOT)
def test_one_shot_stream_raises_before_it_is_read(scan, path):
    stream = scan(path)
    for method in SGDRegressor().fit, KMeans().fit, FastICA().fit, PCA().fit_transform:
        with pytest.raises(TypeError, match=r"X is .* read only once.*list of batches"):
            method(stream, "price")
    assert sum(map(len, stream)) == ROW_COUNT


@pytest.mark.parametrize("model", [SGDRegressor(), KMeans(2)], ids=str)
@pytest.mark.parametrize(
    "change",
    [
        lambda X, y: [(X + 1e-3, y)],
        lambda X, y: [(X, y + 1e-3)],
        lambda X, y: [(X[::-1], y[::-1])],
        lambda X, y: [(X[:50], y[:50]), (X[50:], y[50:])],
        lambda X, y: [(X, y), (X, y)],
        lambda X, y: [],
    ],
    ids=["X", "y", "order", "sizes", "appended", "exhausted"],
)
def test_changed_stream_raises(model, change):
    rows = np.random.default_rng(0).normal(size=(200, 3))
    X, y = rows[:, :2], rows[:, 2]
    with pytest.raises(ValueError, match="changed between two passes"):
        model.fit(Batches(lambda index: change(X, y) if index > 1 else [(X, y)]))
    assert not hasattr(model, "n_features_in_")


def test_nondeterministic_query_raises():
    query = duckdb.connect().sql("select random() as a, random() as y from range(100)")
    with pytest.raises(ValueError, match=r"changed between two passes.*Parquet"):
        SGDRegressor("huber").fit(query, "y")


@parametrize_sources(LAZY_TABLES)
def test_invalid_tables_raise(scan, table, path, tmp_path):
    with pytest.raises(ValueError, match="no column named 'z'"):
        Ridge().fit(scan(path), "z")
    with pytest.raises(TypeError, match="X is a lazy table"):
        fastml.TSNE().fit(scan(path))
    with pytest.raises(TypeError, match="partial_fit on each batch"):
        SGDRegressor(eta0=0.1).fit(scan(path), "price")
    with pytest.raises(ValueError, match="feature names"):
        Ridge().fit(table.rename({"a": "z"}), "price").predict(scan(path))
    table[:0].write_parquet(empty := str(tmp_path / "empty.parquet"))
    fitted = Ridge().fit(table, "price")
    for method in PCA().fit, KMeans().fit, fitted.predict:
        with pytest.raises(ValueError, match="lazy table with no rows"):
            method(scan(empty))


def test_duckdb_connection_is_usable_after_an_error():
    connection = duckdb.connect()
    query = connection.sql("select 'nan'::double as a, range as y from range(1000000)")
    with pytest.raises(ValueError, match=r"NaN.*batch 0") as error:
        Ridge().fit(query, "y")
    assert connection.sql("select 1").fetchall() == [(1,)], error


@pytest.mark.filterwarnings("ignore:Arrow output on a DB-API result")
def test_duckdb_cursor_is_a_one_shot_stream():
    cursor = duckdb.connect().execute("select range as a, 2 * range as y from range(1000)")
    with pytest.raises(TypeError, match="read only once"):
        SGDRegressor().fit(cursor, "y")
    assert_allclose(LinearRegression().fit(cursor, "y").coef_, [2])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", NAMES)
def test_every_estimator_matches_in_memory_or_raises(name):
    model = make_model(name)
    X, y = make_sample(model, n=120)
    rows = pl.DataFrame(X, list("abcd")).with_columns(y=y)
    overrides = {
        "BasisRegression": {"basis": [np.sin]},
        "KMeans": {"init": X[:3]},
        "RidgeCV": {"cv": 3, "store_cv_results": False},
    }
    model.set_params(**overrides.get(name, {}))
    expected = clone(model).fit(rows, "y")
    try:
        model.fit(rows.lazy(), "y")
    except TypeError as error:
        assert "X is a lazy table" in str(error)
        assert name in IN_MEMORY_ONLY
        model = expected
    for method in _ROW_WISE_METHODS:
        if method != "inverse_transform" and hasattr(model, method):
            result = getattr(model, method)(rows.lazy())
            assert_allclose(result, getattr(expected, method)(rows.drop("y")), rtol=1e-5, atol=1e-6)
    if hasattr(model, "score"):
        assert_allclose(model.score(rows.lazy(), "y"), expected.score(rows, "y"), rtol=1e-6)


@parametrize_sources({name: SOURCES[name] for name in ("polars", "duckdb", "reader")})
def test_pipeline(scan, table, path):
    model = fastml.make_pipeline(fastml.StandardScaler(), PCA(2), Ridge())
    expected = clone(model).fit(table.drop("price"), table["price"])
    predictions = model.fit(scan(path), "price").predict(scan(path))
    assert_allclose(predictions, expected.predict(table.drop("price")), atol=1e-7)
    score = expected.score(table.drop("price"), table["price"])
    assert_allclose(model.score(scan(path), "price"), score, rtol=1e-7)


@pytest.fixture(scope="module")
def raw_table(table):
    """The first level and all missing values occur only in late batches."""
    rng, index = np.random.default_rng(2), pl.int_range(pl.len())
    cities = np.r_[rng.choice(["Oslo", "Rome"], 1200), rng.choice(["Bern", "Oslo"], 300)]
    return table.with_columns(
        city=cities,
        size=pl.Series(rng.choice(["S", "M", "L"], ROW_COUNT), dtype=pl.Categorical),
        day=pl.Series(rng.integers(19_000, 20_000, ROW_COUNT)).cast(pl.Date),
        is_new=rng.random(ROW_COUNT) < 0.3,
        tax=pl.Series(rng.random(ROW_COUNT)).cast(pl.Decimal(9, 2)),
        c=pl.when((index < 700) | (index % 7 > 0)).then("c"),
    ).with_columns(size=pl.when((index < 900) | (index % 11 > 0)).then("size"))


@pytest.fixture(scope="module")
def raw_path(raw_table, path):
    raw_table.write_parquet(raw_path := path.replace("rows.", "raw."), row_group_size=333)
    return raw_path


@parametrize_sources(SOURCES)
@pytest.mark.parametrize("missing", ["drop", "mean"])
def test_categorical_date_and_missing_values(scan, missing, raw_table, raw_path):
    models = [LinearRegression(), Ridge()]
    models += [SGDRegressor(tol=1e-8)] * (scan in REPEATABLE.values())
    models += [RidgeCV(cv=3)] * (scan in LAZY_TABLES.values())
    for model in models:
        expected = clone(model.set_params(missing=missing)).fit(
            raw_table, "price", sample_weight="weight"
        )
        model.fit(scan(raw_path), "price", sample_weight="weight")
        assert_array_equal(model.coef_names_, expected.coef_names_)
        assert_allclose(model.coef_, expected.coef_, rtol=1e-6, atol=1e-9)
        predictions = expected.predict(raw_table.drop("price", "weight"))
        assert_allclose(model.predict(scan(raw_path)), predictions, atol=1e-6)
        score = expected.score(raw_table, "price", "weight")
        assert_allclose(model.score(scan(raw_path), "price", "weight"), score, rtol=1e-6)


@pytest.mark.parametrize("convert", ["to_arrow_table", "pl"])
def test_decimal_columns(convert):
    query = (
        "select (range / 100)::decimal(9, 2) as a, nullif(range, {})::hugeint as b from range(9000)"
    )
    table, missing = (getattr(duckdb.connect().sql(query.format(k)), convert)() for k in (-1, 5))
    expected = np.cov([np.arange(9000) / 100, np.arange(9000)])
    assert_allclose(fastml.covariance(table), expected, rtol=1e-13)
    with pytest.raises(ValueError, match=r"NaN.*'b', row 5"):
        fastml.covariance(missing)
