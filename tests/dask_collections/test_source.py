"""One-pass fits to Dask collections give what the same rows give in memory."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info

import fastml
from fastml import PCA, LinearDiscriminantAnalysis, LinearRegression, Ridge, _threading
from fastml._data.sources import as_source


def draw_chunk_sizes(length):
    """Return a strategy for chunk sizes that sum to `length`, zeros included."""
    boundaries = st.lists(st.integers(0, length) | st.sampled_from([0, 1, length]), max_size=11)
    return boundaries.map(lambda indices: tuple(np.diff([0, *sorted(indices), length]).tolist()))


def hide_sizes(array):
    return array.map_blocks(np.copy, chunks=((np.nan,) * array.numblocks[0], *array.chunks[1:]))


@st.composite
def draw_input_form(draw, values, in_memory=True):
    kind = draw(st.sampled_from(["known", "unknown", "table", "memory"][: 3 + in_memory]))
    if kind == "memory":
        return values
    column_chunks = [draw(st.sampled_from([(4,), (1, 3), (2, 1, 1)]))] if values.ndim == 2 else []
    array = da.from_array(values, (draw(draw_chunk_sizes(len(values))), *column_chunks))
    if kind == "table":
        return dd.from_dask_array(hide_sizes(array.rechunk({1: -1}) if column_chunks else array))
    return hide_sizes(array) if kind == "unknown" else array


@settings(max_examples=30)
@given(st.data())
def test_any_chunking_gives_the_fit_in_memory(data, draws):
    X, y, labels, weights = data
    lazy = draws.draw(draw_input_form(X, in_memory=False))
    lazy_y, lazy_labels, lazy_weights = (
        draws.draw(draw_input_form(values)) for values in (y, labels, weights)
    )
    with dask.config.set(scheduler="sync"):
        actual, expected = Ridge().fit(lazy, lazy_y, lazy_weights), Ridge().fit(X, y, weights)
        assert_allclose(actual.coef_, expected.coef_, rtol=1e-10)
        assert_allclose(actual.predict(lazy).compute(), expected.predict(X), rtol=1e-12)
        assert actual.score(lazy, lazy_y, lazy_weights) == pytest.approx(
            expected.score(X, y, weights)
        )
        within = fastml.scatter(lazy, lazy_labels).within
        assert_allclose(within, fastml.scatter(X, labels).within, rtol=1e-10)


def test_functions_and_estimators(data):
    X, y, labels, weights = data
    lazy, options = da.from_array(X, (70, 3)), {"sample_weight": weights}
    for call in (
        lambda X: fastml.gram(X, **options),
        lambda X: fastml.covariance(X, **options),
        lambda X: fastml.loss_gradient(X, y, np.ones(4), loss="huber", **options)[1],
        lambda X: fastml.linear_fit(X, np.c_[y, -y], **options).coef,
        lambda X: fastml.pca(X).components,
        lambda X: fastml.lda(X, labels).scalings,
        lambda X: PCA(2).fit(X, sample_weight=2.0).explained_variance_,
        lambda X: LinearRegression().fit(X, list(y)).summary().std_errors,
        lambda X: LinearRegression().partial_fit(X, y).partial_fit(X[:100], y[:100]).coef_,
    ):
        assert_allclose(call(lazy), call(X), rtol=1e-8)


@pytest.mark.parametrize(
    ("model", "result"),
    [
        (fastml.RidgeCV([1, 1e2, 1e4], cv=4), "best_score_"),
        (fastml.PolynomialRegression(2), "coef_"),
        (fastml.PolynomialRegression([1, 2, 3]), "coef_"),
        (fastml.BasisRegression([np.sin, np.cos]), "coef_"),
        (fastml.SequentialFeatureSelector(Ridge(), n_features_to_select=2), "support_"),
        (fastml.FactorAnalysis(1), "noise_variance_"),
    ],
)
def test_models_on_folds_bases_and_factors(data, model, result):
    X, y = data[0] - 1e3, data[1]
    expected = getattr(model.fit(X, y), result)
    lazy = hide_sizes(da.from_array(X, ((250, 0, 349, 1), 4)))
    assert_allclose(getattr(model.fit(lazy, y), result), expected, rtol=1e-6)


def test_robust_errors_and_filters(data):
    X, y, labels, _ = data
    lazy, model = hide_sizes(da.from_array(X, (70, 4))), LinearRegression().fit(X, y)
    for call in (
        lambda X: model.summary(X, y, cov_type="HC3").std_errors,
        lambda X: fastml.f_regression(X, y)[0],
        lambda X: fastml.f_classif(X, labels)[0],
    ):
        assert_allclose(call(lazy), call(X), rtol=1e-8)


def test_columns_of_a_table_by_name(data):
    X, y, labels, weights = data
    features, class_names = pd.DataFrame(X, columns=list("abcd")), np.array(["p", "q", "r"])[labels]
    table = dd.from_pandas(features.assign(kind=class_names, w=weights), npartitions=7)
    actual = LinearDiscriminantAnalysis().fit(table, "kind", "w")
    expected = LinearDiscriminantAnalysis().fit(features, class_names, weights)
    assert_array_equal(actual.feature_names_in_, list("abcd"))
    assert_array_equal(actual.classes_, ["p", "q", "r"])
    assert_allclose(actual.coef_, expected.coef_, rtol=1e-9)
    assert actual.score(table, "kind", "w") == pytest.approx(
        expected.score(features, class_names, weights)
    )
    projected = actual.fit_transform(table, "kind", sample_weight="w")
    assert_allclose(projected.compute(), expected.transform(features), atol=1e-8)
    table = dd.from_pandas(features.assign(u=y, v=-y), npartitions=3)
    assert Ridge().fit(table[table.a > 1e3], ["u", "v"]).coef_.shape == (2, 4)


def test_equal_partition_counts_with_different_sizes(data):
    X, y, *_ = data
    lazy = hide_sizes(da.from_array(X, ((200, 100, 300), 4)))
    actual = Ridge().fit(lazy, hide_sizes(da.from_array(y, 200)))
    assert_allclose(actual.coef_, Ridge().fit(X, y).coef_, rtol=1e-10)


def test_rows_are_counted_only_on_request(data):
    reads = []

    def load_partition(index):
        reads.append(index)
        return pd.DataFrame(data[0][100 * index : 100 * index + 100], columns=list("abcd"))

    table = dd.from_map(load_partition, range(6), meta=load_partition(0)[:0])
    reads.clear()
    Ridge().fit(table[["a", "b"]], table["c"], table["d"])
    assert sorted(reads) == list(range(6))
    source = as_source(table)
    assert source.count_rows() == 600
    assert source.reduce_batches(lambda batch: [batch.start]).summary == list(range(0, 600, 100))


def test_ill_conditioned_sorted_partitions():
    X = np.linspace(1, 2, 3700)[:, None] ** np.arange(1, 8)
    lazy = da.from_array(X, (100, 7))
    assert_allclose(LinearRegression().fit(lazy, X @ np.arange(1.0, 8)).coef_, range(1, 8), 1e-6)


def test_a_task_runs_on_one_thread(data):
    def get_thread_counts(_batch):
        blas = [library for library in threadpool_info() if library["user_api"] == "blas"]
        libraries = [
            library for library in blas if "faiss" not in library["filepath"]
        ]  # other tests load it
        return [_threading.get_thread_count(), *(library["num_threads"] for library in libraries)]

    before = get_thread_counts(None)
    assert set(
        as_source(da.from_array(data[0], 300)).reduce_batches(get_thread_counts).summary
    ) == {1}
    assert get_thread_counts(None) == before


def test_errors(data):
    X, y, *_ = data
    X_with_nan, lazy = X.copy(), da.from_array(X, 100)
    X_with_nan[205, 1] = np.nan
    with pytest.raises(ValueError, match=r"column 1, row 5.*partition 2, which starts at row 200"):
        PCA().fit(da.from_array(X_with_nan, 100))
    with pytest.raises(ValueError, match="X has 600 rows, but y has 599"):
        Ridge().fit(hide_sizes(lazy), hide_sizes(da.from_array(y[1:], 100)))
    with pytest.raises(ValueError, match="no rows"):
        PCA().fit(lazy[lazy[:, 0] < 0])
    with pytest.raises(ValueError, match=r"Dask declared \(100, 4\)"):
        PCA().fit(lazy.map_blocks(lambda block: block[1:], dtype=float))
    with pytest.raises(ValueError, match="no column named 'price'"):
        Ridge().fit(lazy, "price")
    with pytest.raises(ValueError, match="must be 2-D"):
        PCA().fit(lazy[:, 0])
    with pytest.raises(TypeError, match="only arrays and DataFrames"):
        PCA().fit(dask.delayed(X))


def test_unsupported_combinations_raise_without_computing(data, forbid_compute):
    X, y, *_ = data
    lazy, lazy_y = da.from_array(X, 100), da.from_array(y, 100)
    names = ["KernelPCA", "TSNE"]
    calls = [lambda name=name: getattr(fastml, name)().fit(lazy, y) for name in names]
    calls += [
        lambda: fastml.SGDRegressor(eta0=0.1).fit(lazy, y),
        lambda: Ridge().fit(X, lazy_y),
        lambda: Ridge().fit(X, y, lazy_y),
        lambda: Ridge().fit(lazy, iter([y])),
        lambda: Ridge().fit([lazy, lazy], y),
        lambda: Ridge().fit(X, y).score(X, lazy_y),
        lambda: LinearDiscriminantAnalysis().fit(X, lazy_y),
        lambda: fastml.SequentialFeatureSelector(fastml.SGDRegressor()).fit(X, lazy_y),
        lambda: fastml.KernelPCA().fit_transform(dd.from_dask_array(lazy)),
        lambda: fastml.NonlinearRegression(lambda X, a: a * X[:, 0], [1.0]).fit(lazy, y),
        lambda: fastml.curve_fit(lambda x, a: a * x, lazy_y, y),
        lambda: fastml.curve_fit(lambda x, a: a * x, y, lazy_y),
        lambda: fastml.SequentialFeatureSelector(PCA(1)).fit(lazy),
    ]
    with forbid_compute():
        for call in calls:
            with pytest.raises(TypeError, match="Dask"):
                call()
