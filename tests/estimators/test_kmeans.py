"""k-means against its defining equations, plain Lloyd steps and scikit-learn."""

import pickle
from fractions import Fraction

import numpy as np
import pytest
from forms import FORMS, make_integer_matrix
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn import cluster
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastml import KMeans
from fastml._data import as_matrix
from fastml.cluster import compute_cluster_sums

EXPECTED_FAILURES = {
    f"check_sample_weight_equivalence_on_{form}_data": "shuffled rows give other starts"
    for form in ("dense", "sparse")
}


def make_blobs(n=600, d=5, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n, d)) + 2 * rng.normal(size=(7, d))[rng.integers(7, size=n)]


def compute_exact_means(X, labels, weights):
    def compute_mean(values, group_weights):
        group_weights = [*map(Fraction, group_weights)]
        return float(
            sum(Fraction(x) * w for x, w in zip(values, group_weights, strict=True))
            / sum(group_weights)
        )

    groups = [labels == label for label in range(labels.max() + 1)]
    return np.array(
        [[compute_mean(column, weights[group]) for column in X[group].T] for group in groups]
    )


def assert_consistent(model, X, weights=1):
    squared_distances = cdist(X, model.cluster_centers_, "sqeuclidean")
    assert_allclose(
        squared_distances[np.arange(len(X)), model.labels_],
        squared_distances.min(axis=1),
        rtol=1e-14,
    )
    assert_array_equal(model.predict(X), model.labels_)
    assert_allclose(model.inertia_, (squared_distances.min(axis=1) * weights).sum(), rtol=1e-11)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks([KMeans()], expected_failed_checks=lambda _: EXPECTED_FAILURES)
def test_contract(estimator, check):
    check(estimator)


def sample_initial_centers(X, k, random_state):
    return X[random_state.permutation(len(X))[:k]]


@pytest.mark.parametrize("init", ["k-means++", "random", sample_initial_centers])
@pytest.mark.parametrize("options", [{}, {"tol": 0}, {"tol": 0.05}, {"max_iter": 3, "n_init": 3}])
@pytest.mark.parametrize(
    ("n", "d", "k"), [(300, 1, 4), (1500, 9, 13), (700, 40, 53), (9000, 30, 5)]
)
def test_same_steps_as_scikit_learn(init, options, n, d, k):
    X, options = make_blobs(n, d), {"init": init, "random_state": 3, "n_init": 1, **options}
    model, reference = KMeans(k, **options).fit(X), cluster.KMeans(k, **options).fit(X)
    assert_array_equal(model.labels_, reference.labels_)
    assert model.n_iter_ == reference.n_iter_
    assert_allclose(model.cluster_centers_, reference.cluster_centers_, atol=1e-12)
    assert_allclose(model.transform(X), cdist(X, reference.cluster_centers_), atol=1e-11)
    assert_allclose([model.inertia_, -model.score(X)], reference.inertia_)


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_weighted_seeding_matches_scikit_learn(init):
    X, weights = make_blobs(1300), np.arange(1300) % 4
    model, reference = (
        estimator_class(9, init=init, tol=0, random_state=0).fit(X, sample_weight=weights)
        for estimator_class in (KMeans, cluster.KMeans)
    )
    assert_array_equal(model.labels_, reference.labels_)
    assert_allclose(model.score(X, sample_weight=weights), -reference.inertia_)


def test_weights_are_repeated_rows():
    X, weights = make_blobs(), np.arange(600) % 3
    X[weights == 0] *= 1e9
    model = KMeans(6, init=X[1:18:3], tol=0.01)
    repeated = pickle.loads(pickle.dumps(model.fit(X.repeat(weights, axis=0))))
    model.fit(X, sample_weight=weights)
    assert_allclose(model.cluster_centers_, repeated.cluster_centers_)
    assert model.n_iter_ == repeated.n_iter_


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@given(
    st.integers(8, 150),
    st.integers(1, 9),
    st.integers(1, 8),
    st.sampled_from([0, 1e4, 1e12]),
    st.sampled_from([1e-100, 1, 1e30, 1e100]),
    st.sampled_from(["blobs", "grid", "outlier", "distant halves"]),
    st.sampled_from(["k-means++", "random"]),
)
def test_fit_is_a_fixed_point(n, d, k, offset, scale, estimator_class, init):
    X = make_integer_matrix(n, d) % 3 if estimator_class == "grid" else make_blobs(n, d)
    X[: {"outlier": 1, "distant halves": n // 2}.get(estimator_class, 0)] += 1e9
    X, weights = (X + offset) * scale, np.random.default_rng(n).lognormal(0, 6, n)
    model = KMeans(k, init=init, n_init=1, tol=0, random_state=k).fit(X, sample_weight=weights)
    assert model.n_iter_ < model.max_iter
    assert_consistent(model, X, weights)
    used_labels, labels = np.unique(model.labels_, return_inverse=True)
    assert len(used_labels) == min(k, len(np.unique(X, axis=0)))
    means = compute_exact_means(X, labels, weights)
    assert_allclose(model.cluster_centers_[used_labels], means, rtol=1e-12, atol=1e-12 * scale)


def test_sums_are_accurate_after_an_outlier_and_distant_init():
    X = np.r_[make_blobs(200, 2), [[1e13, 0]]]
    model = KMeans(3, init=[[-1e15, 0], [1e3, 0], [-1e3, 0]], tol=0).fit(X)
    assert_allclose(
        model.cluster_centers_, compute_exact_means(X, model.labels_, np.ones(201)), atol=1e-13
    )
    assert_consistent(model, X)


def test_empty_clusters_take_the_farthest_rows():
    X = make_blobs()
    init = np.r_[X[:3], X[:2] + 1e3]
    model, reference = (
        estimator_class(5, init=init, tol=0).fit(X) for estimator_class in (KMeans, cluster.KMeans)
    )
    assert_allclose(np.sort(model.cluster_centers_, 0), np.sort(reference.cluster_centers_, 0))


@pytest.mark.parametrize("init", ["k-means++", "random"])
def test_too_few_distinct_rows(init):
    X = make_blobs(3).repeat(50, axis=0)
    with pytest.warns(ConvergenceWarning, match=r"distinct clusters \(3\)"):
        model = KMeans(5, init=init, random_state=0).fit(X)
    assert_array_equal(model.cluster_centers_[model.labels_], X)
    assert model.inertia_ == 0


def test_tol_leaves_no_cluster_empty():
    X = np.r_[make_blobs(20).repeat(100, axis=0), np.full((1, 5), 1e6)]  # the outlier inflates tol
    model = KMeans(20, init="random", n_init=1, random_state=0).fit(X)
    assert len(set(model.labels_)) == 20


def test_values_too_small_to_square():
    with pytest.raises(ValueError, match="rescale"):
        KMeans(2, init=np.zeros((2, 5))).fit(make_blobs() * 1e-170)


def test_float32_labels_match_the_rounded_centers():
    X = (make_blobs(2000, 2) * 1e-4 + [48.85, 122.35]).astype(np.float32)
    model = KMeans(12, random_state=0).fit(X)
    assert model.cluster_centers_.dtype == model.transform(X).dtype == np.float32
    assert_consistent(model, X)


@pytest.mark.parametrize("form", FORMS)
def test_every_input_format_gives_identical_results(form):
    X = make_integer_matrix(300, 7)
    expected, actual = (KMeans(5, random_state=0).fit(data) for data in (X, FORMS[form](X)))
    centers = actual.cluster_centers_
    assert_array_equal(expected.cluster_centers_.astype(centers.dtype), centers)
    assert_array_equal(actual.predict(FORMS[form](X)), expected.labels_)


def test_result_is_independent_of_thread_count(monkeypatch):
    X = make_blobs(30_000, 12)
    model = KMeans(20, max_iter=15, random_state=0)
    centers = model.fit(X).cluster_centers_
    assert_consistent(model, X)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert_array_equal(model.fit(X).cluster_centers_, centers)


def test_sums_of_blocks_add_up():
    X, weights = make_blobs(), np.arange(600.0)
    all_sums, head_sums, tail_sums = (
        compute_cluster_sums(as_matrix(X[selection]), weights[selection], X[:4])
        for selection in (slice(600), slice(77), slice(77, 600))
    )
    assert_allclose((head_sums + tail_sums).table, all_sums.table)


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, 1e200])
@pytest.mark.parametrize("k", [1, 4])
def test_invalid_values_raise(invalid_value, k):
    X = make_blobs(100)
    model = KMeans(k).fit(X)
    centers, X[70, 3] = model.cluster_centers_, invalid_value
    fit_methods = [KMeans(k, init=init).fit for init in ("random", sample_initial_centers, centers)]
    for call in model.fit, model.predict, model.transform, model.score, *fit_methods:
        with pytest.raises(
            ValueError, match="rescale" if invalid_value == 1e200 else "X, column 3, row 70"
        ):
            call(X)
    assert model.cluster_centers_ is centers


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_clusters": 21}, "n_samples=20"),
        ({"init": "best"}, "'init' parameter"),
        ({"init": np.ones((8, 4))}, "shape of the initial"),
        ({"init": np.full((8, 5), np.nan)}, "init, column 0"),
        ({"n_init": 0}, "n_init"),
    ],
)
def test_invalid_parameters_raise(options, message):
    with pytest.raises(ValueError, match=message):
        KMeans(**options).fit(make_blobs(20))


def test_reaching_max_iter_warns_unless_tol_is_zero(recwarn):
    X = make_blobs()
    with pytest.warns(ConvergenceWarning, match="max_iter=1"):
        KMeans(12, max_iter=1, random_state=0).fit(X)
    KMeans(12, max_iter=1, tol=0, random_state=0).fit(X)
    iteration_count = KMeans(12, random_state=0).fit(X).n_iter_
    KMeans(12, max_iter=iteration_count, random_state=0).fit(X)
    assert not recwarn
