"""Any batching, merging or source of batches gives the same model as an in-memory fit."""

import pickle
from functools import reduce

import mpmath
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from batches import assert_same_fit, split_batches
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline

import fastml
from fastml import PCA, LinearDiscriminantAnalysis, LinearRegression, Ridge

MODELS = [
    LinearRegression(),
    LinearRegression(fit_intercept=False),
    LinearRegression(positive=True),
    Ridge(3.0),
    Ridge(3.0, fit_intercept=False),
    PCA(),
    PCA(2),
    LinearDiscriminantAnalysis(),
    LinearDiscriminantAnalysis(shrinkage=0.2),
    LinearDiscriminantAnalysis(priors=[0.2, 0.5, 0.3]),
]


def make_data(n=300, d=5, seed=0, is_rank_deficient=False):
    """Return X, y and weights sorted by class, so that classes first appear in late batches."""
    rng = np.random.default_rng(seed)
    y = np.sort(np.arange(n) % 3)
    X = (rng.normal(size=(n, d)) + rng.normal(size=(3, d))[y]) * np.geomspace(1, 30, d) + 100
    if is_rank_deficient:
        X = np.c_[X, X[:, 0], np.full(n, 0.1)]
    return X, y, rng.integers(0, 4, n).astype(float)


@given(
    model=st.sampled_from(MODELS),
    split_indices=st.sets(st.integers(1, 299), max_size=12).map(sorted),
    is_rank_deficient=st.booleans(),
    rng=st.randoms(use_true_random=False),
)
def test_fit_is_independent_of_split_and_merge_order(model, split_indices, is_rank_deficient, rng):
    X, y, weights = make_data(
        is_rank_deficient=is_rank_deficient and not getattr(model, "positive", False)
    )
    in_memory, batches = (
        clone(model).fit(X, y, weights),
        split_batches(split_indices, X, y, weights),
    )
    assert_same_fit(clone(model).fit(iter(batches)), in_memory)
    models = [pickle.loads(pickle.dumps(clone(model).partial_fit(*batch))) for batch in batches]
    while len(models) > 1:
        rng.shuffle(models)
        models.append(models.pop().merge(models.pop()))
    assert_same_fit(models[0], in_memory)


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_single_row_batches_and_partial_fit_after_fit(model):
    X, y, _ = make_data(120)
    in_memory, streamed = clone(model).fit(X, y), clone(model)
    for i in range(len(X)):
        streamed.partial_fit(X[i : i + 1], y[i : i + 1])
    assert_same_fit(streamed, in_memory)
    assert_same_fit(clone(model).fit(X[::2], y[::2]).partial_fit(X[1::2], y[1::2]), in_memory)
    assert_same_fit(streamed.fit(X[::2], y[::2]), clone(model).fit(X[::2], y[::2]))


@pytest.mark.parametrize("model", [LinearRegression(), Ridge(), PCA(3), PCA()], ids=str)
def test_more_columns_than_rows(model):
    X, y, _ = make_data(30, 400)
    assert_same_fit(clone(model).fit(split_batches([1, 12], X, y)), clone(model).fit(X, y))


@pytest.mark.parametrize("n", [370, 3700, 100_000])
def test_stream_is_as_accurate_as_qr(n):
    X = np.linspace(1, 2, n)[:, None] ** np.arange(1, 8)
    coef = np.arange(1.0, 8)
    batches = zip(np.array_split(X, 37), np.array_split(X @ coef + 1, 37), strict=True)
    assert_allclose(LinearRegression().fit(batches).coef_, coef, atol=2e-7, rtol=0)


def test_small_singular_values_and_large_offsets_stay_accurate():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 3)) * [1, 1e-5, 1e-9] @ np.linalg.qr(rng.normal(size=(3, 3))).Q
    with mpmath.workdps(50):
        exact = mpmath.matrix(X)
        exact -= mpmath.ones(200) * exact / 200
        singular_values = np.array(mpmath.svd_r(exact, compute_uv=False), float).ravel()
    assert_allclose(PCA().fit(np.split(X, 4)).singular_values_, singular_values, rtol=1e-5)
    X, y = rng.integers(100, size=(200, 3)) + 2.0**50, rng.normal(size=200)
    streamed = LinearRegression().fit(split_batches([1, 5, 90], X, y))
    assert_allclose(
        streamed.predict(X), LinearRegression().fit(X - 2**50, y).predict(X - 2**50), atol=1e-10
    )


def test_inference_and_several_targets():
    X, y, weights = make_data()
    Y = np.c_[y, X @ np.arange(5) + np.sin(X[:, 0])]
    in_memory = LinearRegression().fit(X, Y, weights)
    resumed = (
        LinearRegression()
        .fit(X[:150], Y[:150], weights[:150])
        .partial_fit(X[150:], Y[150:], weights[150:])
    )
    for model in (LinearRegression().fit(split_batches([7, 200], X, Y, weights)), resumed):
        assert_allclose(model.summary().std_errors, in_memory.summary().std_errors, rtol=1e-9)
        assert_allclose(model.predict_interval(X[:3]), in_memory.predict_interval(X[:3]), rtol=1e-9)


def test_functions_accept_streams():
    X, y, weights = make_data()
    batches = split_batches([0, 3, 3, 150], X, y, weights)
    for function in (fastml.gram, fastml.covariance):
        assert_allclose(function(batches), function(X, sample_weight=weights), rtol=1e-11)
    for actual, expected in zip(
        fastml.scatter(batches), fastml.scatter(X, y, sample_weight=weights), strict=True
    ):
        assert_allclose(actual, expected, rtol=1e-9)
    assert_allclose(
        fastml.linear_fit(batches).rss, fastml.linear_fit(X, y, sample_weight=weights).rss
    )
    assert_allclose(fastml.pca(batches).components, fastml.pca(X, sample_weight=weights).components)
    assert_allclose(fastml.lda(batches).coef, fastml.lda(X, y, sample_weight=weights).coef)
    expected = fastml.loss_gradient(X, y, np.ones(5), sample_weight=weights)
    assert_allclose(np.hstack(fastml.loss_gradient(batches, None, np.ones(5))), np.hstack(expected))


def test_target_and_weight_formats(tmp_path):
    X, y, weights = make_data()
    frame = pd.DataFrame(X, columns=list("abcde"))
    in_memory, full_frame = Ridge().fit(frame, y, weights), frame.assign(target=y, weight=weights)
    pq.write_table(pa.table(full_frame), tmp_path / "rows.parquet")
    full_frame.to_csv(tmp_path / "rows.csv", index=False)
    with pd.read_csv(tmp_path / "rows.csv", chunksize=70) as chunks:
        parquet = pq.ParquetFile(tmp_path / "rows.parquet").iter_batches(70)
        for reader in (parquet, chunks, pl.from_pandas(full_frame).iter_slices(70)):
            model = Ridge().fit(reader, "target", "weight")
            assert_same_fit(model, in_memory)
            assert_array_equal(model.feature_names_in_, list("abcde"))
    from_arrow = Ridge().fit(pa.table(frame).to_batches(70), pd.Series(y), weights)
    assert_array_equal(from_arrow.feature_names_in_, list("abcde"))
    assert_same_fit(from_arrow, in_memory)
    assert_same_fit(Ridge().fit(np.split(X, 3), iter(np.split(y, 3)), weights), in_memory)
    assert_same_fit(Ridge().fit(np.split(X, 3), np.split(y, 3), weights), in_memory)
    assert_same_fit(PCA().fit([full_frame], "target", "weight"), PCA().fit(X, None, weights))
    labels = np.array(["a", "b", "c"])[y].tolist()
    assert LinearDiscriminantAnalysis().fit(np.split(X, 3), labels).classes_.tolist() == list("abc")


def test_float32_batches_and_memory_maps(tmp_path):
    X, y, _ = make_data(40_000, 12)
    np.save(tmp_path / "X.npy", X.astype(np.float32))
    X = np.load(tmp_path / "X.npy", mmap_mode="r")
    model = Ridge().fit(np.split(X, 2), y)
    assert model.coef_.dtype == np.float32
    assert_same_fit(model, Ridge().fit(X.astype(float), y), rtol=1e-5)


@pytest.mark.parametrize("model", [Ridge(), PCA(), LinearDiscriminantAnalysis()], ids=str)
@pytest.mark.parametrize("n", [3, 100])
def test_invalid_batch_changes_nothing(model, n):
    X, y, _ = make_data()
    model = clone(model).partial_fit(X, y)
    expected_pickle, X_with_nan = pickle.dumps(model), X[:n].copy()
    X_with_nan[2, 1] = np.nan
    for message, batch in [
        ("NaN.*column 1, row 2", (X_with_nan, y[:n])),
        ("4 features", (X[:n, 1:], y[:n])),
        ("Negative", (X[:n], y[:n], -np.ones(n))),
        ("rescale", (X[:n] * 1e200, y[:n])),
        ("row 2.*batch 1, which starts at row 300", ([(X, y), (X_with_nan, y[:n])],)),
    ]:
        with pytest.raises(ValueError, match=message):
            model.partial_fit(*batch)
    assert pickle.dumps(model) == expected_pickle


def test_solve_is_deferred_until_a_result_is_read():
    model = PCA(2).partial_fit([[1.0, 2.0]])
    assert not hasattr(model, "components_")
    with pytest.raises(NotFittedError, match="at least 2 rows"):
        model.transform([[1.0, 2.0]])
    model.partial_fit([[4.0, 6.0]])
    assert "components_" not in vars(model)
    assert model.get_feature_names_out().tolist() == ["pca0", "pca1"]
    assert_allclose(model.components_[0], [0.6, 0.8])


def test_changes_between_a_batch_and_its_solve():
    X, y, _ = make_data()
    model = Ridge(1.0).partial_fit(X, y).set_params(alpha=1e6)
    assert_same_fit(model, Ridge(1.0).fit(X, y))
    model.partial_fit(X, y).intercept_ = 5.0
    assert model.predict(np.zeros((1, 5))) == 5.0
    assert_same_fit(model.partial_fit(X, y), Ridge(1e6).fit(X, y, 3.0))


def test_summary_size_is_constant_for_duplicate_rows():
    model = PCA()
    sizes = [len(pickle.dumps(model.partial_fit([[1.0, 2.0]]))) for _ in range(40)]
    assert sizes[-1] == sizes[5]


def test_pipeline_raises_before_it_consumes_a_stream():
    batches = iter([make_data()[:2]])
    with pytest.raises(TypeError, match="stream of batches"):
        make_pipeline(PCA(), Ridge()).fit(batches)
    assert len(list(batches)) == 1


def test_invalid_sources_raise():
    X, y, _ = make_data()
    frame = pd.DataFrame(X, columns=list("abcde"))
    for message, call in [
        ("only once", lambda: Ridge().fit(iter([]))),
        ("requires y", lambda: Ridge().fit([X])),
        ("no column named 'z'", lambda: Ridge().fit([frame], "z")),
        ("has more rows than", lambda: Ridge().fit([X[:9]], y)),
        ("fewer batches", lambda: Ridge().fit([X, X], iter([y]))),
        ("both", lambda: Ridge().fit([(X, y)], y)),
        ("has the columns", lambda: PCA().fit([frame, frame[list("bacde")]])),
        ("targets included", lambda: Ridge().fit([(X, y), (X, np.c_[y, y])])),
        ("non-zero weight", lambda: Ridge().fit([(X, y, 0 * y)])),
        ("pooled", lambda: LinearDiscriminantAnalysis(shrinkage="auto").fit([(X, y)])),
        ("mix text", lambda: fastml.scatter([(X, y), (X, y.astype(str))])),
        ("no summary", lambda: Ridge().fit(X.T, y[:5]).partial_fit(X.T, y[:5])),
        ("4 features.*batch 1", lambda: Ridge().fit(X, y).predict(iter([X, X[:, 1:]]))),
        ("Cannot merge a PCA", lambda: reduce(Ridge.merge, [Ridge(), PCA()])),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_progress_bar(capsys):
    PCA(verbose=True).fit(np.split(make_data()[0], 3))
    assert "3/3" in capsys.readouterr().err
