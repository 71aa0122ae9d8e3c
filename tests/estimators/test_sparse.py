"""Each estimator gives the same results for a sparse matrix and its dense array."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone

import fastml
from fastml import PCA, LinearRegression, Ridge, RidgeCV, SGDRegressor


def make_problem(n, d, per_row=6, timestamp=False):
    rng = np.random.default_rng(0)
    frequencies = 1 / np.arange(3, d + 3)
    indices = (
        np.arange(n).repeat(per_row),
        rng.choice(d, n * per_row, p=frequencies / frequencies.sum()),
    )
    X = sparse.coo_array((rng.uniform(0.5, 2, n * per_row), indices), (n, d)).tocsr()
    y = X @ rng.normal(size=d) + rng.normal(size=n)
    if timestamp:
        time = rng.integers(10**7, size=(n, 1))
        X, y = sparse.hstack([X, sparse.csr_array(1.7e9 + time)], "csr"), y + time[:, 0] * 1e-7
    return X, y, rng.integers(4, size=n)


def make_one_hot(n, n_variables, levels):
    rng = np.random.default_rng(0)
    columns = rng.integers(levels, size=(n, n_variables)) + levels * np.arange(n_variables)
    X = sparse.csr_array((np.ones(columns.size), columns.ravel(), n_variables * np.arange(n + 1)))
    return X, X @ rng.normal(size=X.shape[1]) + rng.normal(size=n)


def assert_same_model(actual, expected, X, atol=1e-8):
    assert_allclose(actual.coef_, expected.coef_, atol=atol)
    assert_allclose(actual.predict(X), expected.predict(X.toarray()), atol=atol)


@pytest.mark.parametrize("timestamp", [False, True])
@pytest.mark.parametrize("shape", [(900, 60), (50, 400)])
@pytest.mark.parametrize(
    "model",
    [
        LinearRegression(),
        LinearRegression(fit_intercept=False),
        Ridge(0.3),
        Ridge(positive=True),
        RidgeCV(),
        RidgeCV(cv=3),
    ],
    ids=str,
)
def test_least_squares(model, shape, timestamp):
    X, y, w = make_problem(*shape, timestamp=timestamp)
    actual, expected = clone(model).fit(X, y, w), clone(model).fit(X.toarray(), y, w)
    assert_same_model(actual, expected, X, 1e-6 if timestamp else 1e-8)
    assert actual.score(X, y) == pytest.approx(expected.score(X.toarray(), y))


@pytest.mark.parametrize("timestamp", [False, True])
@pytest.mark.parametrize(
    ("model", "shape"),
    [(Ridge(), (1300, 1000)), (Ridge(), (1000, 1500)), (LinearRegression(), (2000, 1000, 20))],
    ids=str,
)
def test_iterative_solution_matches_the_direct_one(model, shape, timestamp):
    X, y, w = make_problem(*shape, timestamp=timestamp)
    actual = clone(model).fit(X, y, w)
    assert_same_model(actual, clone(model).fit(X.toarray(), y, w), X, 1e-7)
    if isinstance(model, Ridge) and not timestamp:
        assert actual.solver_ == "sparse_cg"


def test_iterative_solution_has_minimum_norm():
    X, y = make_one_hot(20_000, 3, 600)
    model = LinearRegression().fit(X, y)
    assert not hasattr(model, "rank_")
    assert_allclose(model.coef_.reshape(3, 600).sum(axis=1), 0, atol=1e-9)
    assert_allclose(X.T @ (model.predict(X) - y), 0, atol=1e-7)


@pytest.mark.parametrize("value", [1.0, 0.1])
def test_one_hot_solution_has_minimum_norm(value):
    X, y = make_one_hot(100_000, 4, 25)
    model = LinearRegression().fit(X * value, y)
    assert model.rank_ == 96
    assert_allclose(model.coef_.reshape(4, 25).sum(axis=1), 0, atol=1e-11)
    assert_allclose(X.T @ (model.predict(X * value) - y), 0, atol=1e-9)


@pytest.mark.parametrize("model", [Ridge(), LinearRegression(), PCA(2), SGDRegressor()], ids=str)
def test_a_very_wide_matrix_stays_sparse(model):
    X, y, _ = make_problem(9000, 50_000, 20)
    clone(model).fit(X[:300, :3000], y[:300])
    tracemalloc.start()
    clone(model).fit(X, y).score(X[:9], y[:9])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 9000 * 50_000 / 50


@pytest.mark.parametrize("timestamp", [False, True])
@pytest.mark.parametrize("shape", [(500, 40), (40, 300), (1300, 1200), (600, 2500)])
def test_pca(shape, timestamp):
    X, _, w = make_problem(*shape, timestamp=timestamp)
    actual, expected = (PCA(3).fit(data, sample_weight=w) for data in (X, X.toarray()))
    assert_allclose(actual.explained_variance_, expected.explained_variance_, rtol=1e-8)
    assert_allclose(actual.noise_variance_, expected.noise_variance_, rtol=1e-7)
    assert_allclose(actual.transform(X), expected.transform(X.toarray()), rtol=1e-9, atol=1e-6)


@pytest.mark.parametrize("model", [LinearRegression(), Ridge(), PCA(3)], ids=str)
def test_sparse_batches_stream(model):
    X, y, _ = make_problem(900, 60, timestamp=True)
    batches = [(X[a:b], y[a:b]) for a, b in [(0, 1), (1, 400), (400, 900)]]
    expected, incremental = clone(model).fit(X.toarray(), y), clone(model)
    for batch in batches:
        incremental.partial_fit(*batch)
    name = "components_" if isinstance(model, PCA) else "coef_"
    for actual in incremental, clone(model).fit(iter(batches)):
        assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-9)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"eta0": 0.01},
        {"eta0": 0.05, "learning_rate": "constant", "alpha": 1.0, "average": 700},
        {"eta0": 0.01, "average": True, "fit_intercept": False, "loss": "huber"},
        {"learning_rate": "pa1", "loss": "epsilon_insensitive"},
        {"eta0": 0.01, "early_stopping": True},
    ],
    ids=str,
)
def test_sgd(options):
    X, y, w = make_problem(500, 40)
    model = SGDRegressor(max_iter=4, tol=None, random_state=0, **options)
    actual, expected = (clone(model).fit(data, y, sample_weight=w) for data in (X, X.toarray()))
    assert_same_model(actual, expected, X)
    if not model.early_stopping:
        assert_same_model(actual.partial_fit(X, y), expected.partial_fit(X.toarray(), y), X)


def test_sgd_l1_penalty_matches_dense_updates():
    X, y, _ = make_problem(200, 40)
    full = sparse.csr_array(X.toarray() + 0.01)
    model = SGDRegressor(penalty="elasticnet", alpha=0.1, eta0=0.01, tol=None, max_iter=3)
    model.set_params(random_state=0)
    actual, expected = (clone(model).fit(data, y) for data in (full, full.toarray()))
    assert_same_model(actual, expected, full)
    assert_array_equal(actual.coef_ == 0, expected.coef_ == 0)


def test_wide_sgd_reaches_the_optimum():
    X, y, _ = make_problem(800, 2000, timestamp=True)
    assert_same_model(SGDRegressor(alpha=0.01).fit(X, y), Ridge(8.0).fit(X, y), X, 1e-3)


def test_leave_one_out_errors():
    X, y, w = make_problem(300, 40, timestamp=True)
    model, Y = RidgeCV(store_cv_results=True), np.c_[y, y**2]
    actual, expected = (clone(model).fit(data, Y, w).cv_results_ for data in (X, X.toarray()))
    assert_allclose(actual, expected, rtol=1e-8, atol=1e-10)


def test_large_ridge_cv_refits():
    X, y, _ = make_problem(330, 400)
    actual, expected = (RidgeCV(cv=2).fit(data, y) for data in (X, X.toarray()))
    assert actual.best_score_ == pytest.approx(expected.best_score_)
    assert_same_model(actual, expected, X)


def test_filters():
    X, y, labels = make_problem(300, 500, timestamp=True)
    X = sparse.hstack([X, sparse.csr_array(np.c_[np.full(300, 0.1), 0.1 * labels])])
    for center in True, False:
        actual, expected = (
            fastml.f_regression(data, y, center=center) for data in (X, X.toarray())
        )
        assert_allclose(actual, expected, rtol=1e-9, atol=1e-12)
    assert_allclose(fastml.f_classif(X, labels), fastml.f_classif(X.toarray(), labels), rtol=1e-9)


@pytest.mark.parametrize("timestamp", [False, True])
@pytest.mark.parametrize("k", [1, 5, 9])
def test_kmeans(k, timestamp):
    X, _, w = make_problem(700, 90, timestamp=timestamp)
    model = fastml.KMeans(k, random_state=0)
    actual, expected = (clone(model).fit(data, sample_weight=w) for data in (X, X.toarray()))
    assert_array_equal(actual.labels_, expected.labels_)
    assert_array_equal(actual.predict(X), expected.labels_)
    assert_allclose(actual.cluster_centers_, expected.cluster_centers_, rtol=1e-14, atol=1e-12)
    assert actual.inertia_ == pytest.approx(expected.inertia_, rel=1e-11)
    assert_allclose(actual.transform(X), actual.transform(X.toarray()), rtol=1e-12)
    assert actual.score(X) == pytest.approx(expected.score(X.toarray()))


def test_kmeans_distances_are_accurate_with_large_values():
    X = make_problem(60, 30)[0].toarray()
    X[:20, 4], X[20:40, 9] = 1e9 + 0.1, 3e11
    actual = fastml.KMeans(3, random_state=0).fit(sparse.csr_array(X))
    exact = np.linalg.norm(X[:, None] - actual.cluster_centers_, axis=2)
    assert_allclose(actual.transform(sparse.csr_array(X)), exact, rtol=1e-8)


@pytest.mark.parametrize("d", [30, 400])
@pytest.mark.parametrize(
    "model",
    [
        *(fastml.KernelPCA(3, kernel=k) for k in ("linear", "rbf", "poly", "sigmoid", "cosine")),
        fastml.KernelPCA(3, kernel="rbf", n_landmarks=30),
        *(fastml.Isomap(n_neighbors=9, metric=m) for m in ("minkowski", "cosine", "manhattan")),
        fastml.Isomap(n_neighbors=None, radius=50.0),
    ],
    ids=str,
)
def test_pairwise_methods(model, d):
    X = make_problem(120, d, 25)[0]
    X_train, X_test = X[:100], X[100:]
    expected = clone(model).fit(X_train.toarray()).transform(X_test.toarray())
    for X_fit, X_query in (
        (X_train, X_test),
        (X_train, X_test.toarray()),
        (X_train.toarray(), X_test),
    ):
        actual = pickle.loads(pickle.dumps(clone(model).fit(X_fit)))
        assert_allclose(actual.transform(X_query), expected, atol=1e-7)


@pytest.mark.filterwarnings("ignore:.*connected")
def test_duplicate_rows_and_distant_clusters():
    X = make_problem(40, 400, 25)[0].toarray()
    X[1], X[:, 5] = X[0], 1e9 + 100 * (np.arange(40) > 20)
    actual, expected = (fastml.Isomap().fit(data) for data in (sparse.csr_array(X), X))
    assert actual.dist_matrix_[0, 1] == 0
    assert_allclose(actual.dist_matrix_, expected.dist_matrix_, rtol=1e-12)


def test_tsne():
    X = make_problem(80, 400, 25)[0]
    model = fastml.TSNE(perplexity=8, max_iter=300)
    actual, expected = (clone(model).fit(data) for data in (X, X.toarray()))
    assert actual.kl_divergence_ == pytest.approx(expected.kl_divergence_, rel=0.2)
    assert_array_equal(actual.transform(X[:5]), actual.embedding_[:5])


@pytest.mark.parametrize("shape", [(400, 30), (15, 20)])
def test_feature_selection(shape):
    X, y, _ = make_problem(*shape)
    model = fastml.SequentialFeatureSelector(Ridge(), n_features_to_select=2, cv=2)
    assert_array_equal(clone(model).fit(X, y).order_, clone(model).fit(X.toarray(), y).order_)


def test_inference():
    X, y, _ = make_problem(300, 20, timestamp=True)
    actual, expected = (LinearRegression().fit(data, y) for data in (X, X.toarray()))
    assert_allclose(actual.summary().std_errors, expected.summary().std_errors)
    assert_allclose(actual.predict_interval(X), expected.predict_interval(X.toarray()))


@pytest.mark.filterwarnings("ignore:Number of distinct")
@pytest.mark.parametrize("shape", [(3, 3), (40, 300), (3000, 3000)])
@pytest.mark.parametrize(
    "model", [LinearRegression(), Ridge(), SGDRegressor(), PCA(1), fastml.KMeans(2)], ids=str
)
def test_a_matrix_of_zeros(model, shape):
    X, y = sparse.csr_array(shape), np.arange(shape[0])
    model = clone(model).fit(X, y)
    if hasattr(model, "transform"):
        assert not model.transform(X).any()
    else:
        assert_allclose(model.predict(X), y.mean())


def insert_empty_columns(X, column_count):
    """Return X padded with empty columns to `column_count`, and the new column indices."""
    indices = np.sort(np.random.default_rng(0).choice(column_count, X.shape[1], replace=False))
    return sparse.csr_array(
        (X.data, indices[X.indices], X.indptr), (X.shape[0], column_count)
    ), indices


@pytest.mark.parametrize("d", [20, 300])
def test_empty_columns_change_nothing(d):
    X, y, w = make_problem(60, d, timestamp=True)
    wide, indices = insert_empty_columns(X, 50_000)
    for model, name in (LinearRegression(), "coef_"), (Ridge(), "coef_"), (PCA(3), "components_"):
        actual = getattr(clone(model).fit(wide, y, w), name)
        expected = np.zeros_like(actual)
        expected[..., indices] = getattr(clone(model).fit(X.toarray(), y, w), name)
        assert_allclose(actual, expected, atol=1e-7)


@pytest.mark.parametrize("kernel", ["linear", "cosine", "rbf"])
def test_kernel_pca_keeps_no_empty_column(kernel):
    X = make_problem(60, 300)[0]
    wide, model = insert_empty_columns(X, 20_000)[0], fastml.KernelPCA(3, kernel=kernel, gamma=0.1)
    expected = clone(model).fit(X[:40].toarray()).transform(X[40:].toarray())
    assert len(pickle.dumps(model.fit(wide[:40]))) < 50_000
    for X_test in wide[40:], wide[40:].toarray():  # some of their columns were empty
        assert_allclose(model.transform(X_test), expected, atol=1e-9)


def test_f_classif_with_more_class_means_than_entries():
    X, _, labels = make_problem(80, 500, timestamp=True)
    X = sparse.hstack(
        [X, np.c_[np.full(80, 0.1), 0.1 * labels, 1e12 * (labels > 0) + X.sum(axis=1)]], "csr"
    )
    actual, expected = fastml.f_classif(X, labels)[0], fastml.f_classif(X.toarray(), labels)[0]
    assert_allclose(actual, expected, rtol=1e-9)
    assert np.isnan(actual[-3])
    assert np.isinf(actual[-2])


def test_oversized_wide_batch_raises_memory_error():
    with pytest.raises(MemoryError, match="the sparse matrix whole"):
        Ridge().partial_fit(sparse.eye_array(100_000, 1_000_000), np.ones(100_000))


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(("n_variables", "levels"), [(10, 52), (1, 520)])
def test_even_levels_are_factored_only_when_that_is_needed(n_variables, levels, fit_intercept):
    X, y = make_one_hot(20_000, n_variables, levels)
    model = LinearRegression(fit_intercept=fit_intercept)
    actual, expected = clone(model).fit(X, y), clone(model).partial_fit(X, y)
    assert "rank_" not in vars(actual)
    assert_allclose(actual.coef_, expected.coef_, atol=1e-12)
    assert actual.intercept_ == pytest.approx(expected.intercept_, abs=1e-12)
    stored = pickle.dumps(actual)
    assert actual.rank_ == 520 - n_variables + (not fit_intercept)
    assert_allclose(pickle.loads(stored).predict_interval(X[:5]), expected.predict_interval(X[:5]))
    resumed = pickle.loads(stored).partial_fit(X[:300], y[:300] + 1)
    assert_allclose(resumed.coef_, expected.partial_fit(X[:300], y[:300] + 1).coef_, atol=1e-10)
    assert resumed.rank_ == actual.rank_
    ridge = Ridge([0.5, 9.0], fit_intercept=fit_intercept).fit(X, np.c_[y, -y])
    C = X.toarray() - X.mean(axis=0) * fit_intercept
    gradient = (np.c_[y, -y] - ridge.predict(X)).T @ C
    assert_allclose(gradient, np.c_[[0.5, 9.0]] * ridge.coef_, atol=1e-9)
