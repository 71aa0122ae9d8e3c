import pickle

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist, squareform
from sklearn import manifold
from sklearn.datasets import load_digits
from sklearn.manifold._t_sne import _joint_probabilities, _kl_divergence
from sklearn.neighbors import KNeighborsClassifier, kneighbors_graph
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastml import TSNE
from fastml.manifold.tsne import optimizer

DIGITS, LABELS = load_digits(return_X_y=True)
SMALL_DIGITS = DIGITS[:120] + np.random.default_rng(0).uniform(size=(120, 64))  # free of ties


@parametrize_with_checks([TSNE(perplexity=2, max_iter=250)])
def test_estimator_contract(estimator, check):
    check(estimator)


def compute_divergence(X, Y, perplexity=30):
    """Return the exact KL divergence, computed by scikit-learn."""
    P = _joint_probabilities(cdist(X, X, "sqeuclidean"), perplexity, 0)
    n, n_components = Y.shape
    return _kl_divergence(Y.astype(float).ravel(), P, max(n_components - 1, 1), n, n_components)[0]


@pytest.fixture(scope="module")
def digits_model():
    return TSNE().fit(DIGITS[:900])


def test_neighbors_are_preserved_unlike_in_a_control(digits_model):
    X, Y = DIGITS[:900], digits_model.embedding_
    control = TSNE(max_iter=300).fit_transform(np.random.default_rng(0).permuted(X, axis=0))
    assert manifold.trustworthiness(X, Y) > 0.99 and manifold.trustworthiness(X, control) < 0.6
    assert compute_divergence(X, Y) < 0.55 and compute_divergence(X, control) > 3


def test_transform_preserves_classes_independently_of_batching(digits_model):
    queries, before = DIGITS[900:1200], digits_model.embedding_.copy()
    coordinates = pickle.loads(pickle.dumps(digits_model)).transform(queries)
    classifier = KNeighborsClassifier().fit(before, LABELS[:900])
    assert classifier.score(coordinates, LABELS[900:1200]) > 0.92
    np.testing.assert_array_equal(digits_model.transform(queries[7:8]), coordinates[7:8])
    np.testing.assert_array_equal(digits_model.embedding_, before)


def test_transform_is_continuous_at_fitted_points(digits_model):
    Y = digits_model.embedding_
    np.testing.assert_array_equal(digits_model.transform(DIGITS[:900]), Y)
    displacements = np.linalg.norm(digits_model.transform(DIGITS[:900] + 1e-6) - Y, axis=1)
    assert np.median(displacements) < 0.02 * Y.std()


@pytest.mark.parametrize("n_components", [1, 2, 3, 4])
def test_exact_method_reports_the_divergence_of_its_embedding(n_components):
    model = TSNE(n_components, method="exact", perplexity=15).fit(SMALL_DIGITS)
    assert model.embedding_.shape == (120, n_components) and model.embedding_.dtype == np.float32
    assert model.kl_divergence_ == pytest.approx(
        compute_divergence(SMALL_DIGITS, model.embedding_, 15), rel=1e-3
    )
    assert manifold.trustworthiness(SMALL_DIGITS, model.embedding_) > 0.94


def test_no_worse_than_scikit_learn():
    reference, model = (cls(perplexity=15).fit(SMALL_DIGITS) for cls in (manifold.TSNE, TSNE))
    assert compute_divergence(SMALL_DIGITS, model.embedding_, 15) < 1.03 * compute_divergence(
        SMALL_DIGITS, reference.embedding_, 15
    )
    assert model.learning_rate_ == 120 / 48
    assert reference.get_params().items() <= model.get_params().items()


@pytest.mark.parametrize("scales", [(0, 0), (1e-4, 0), (100, 100), (1e7, 1e7)])
def test_constant_or_large_init_gives_a_similar_divergence(scales):
    initial_embedding = 5 + np.random.default_rng(0).normal(size=(120, 2)) * scales
    actual, expected = (
        TSNE(perplexity=15, init=init).fit(SMALL_DIGITS) for init in (initial_embedding, "pca")
    )
    assert actual.kl_divergence_ < 1.25 * expected.kl_divergence_


def test_converged_init_is_not_rescaled():
    initial_embedding = 5 * TSNE(perplexity=15).fit_transform(SMALL_DIGITS)
    actual = TSNE(
        perplexity=15, init=initial_embedding, early_exaggeration=1, max_iter=250
    ).fit_transform(SMALL_DIGITS)
    assert actual.std() > 0.5 * initial_embedding.std()


def test_small_steps_match_a_reference_implementation():
    initial_embedding = np.random.default_rng(0).normal(size=(120, 2))
    options = {"method": "exact", "learning_rate": 0.01, "max_iter": 250, "init": initial_embedding}
    P = squareform(_joint_probabilities(cdist(SMALL_DIGITS, SMALL_DIGITS, "sqeuclidean"), 30, 0))
    Y, velocity, gains = initial_embedding.copy(), 0, 1
    for _ in range(250):
        w = 1 / (1 + cdist(Y, Y, "sqeuclidean")) - np.eye(120)
        strengths = 4 * (12 * P - w / w.sum()) * w
        gradient = strengths.sum(axis=1)[:, None] * Y - strengths @ Y
        gains = np.where(velocity * gradient < 0, gains + 0.2, np.maximum(gains * 0.8, 0.01))
        velocity = 0.5 * velocity - 0.01 * gains * gradient
        Y += velocity
    actual = TSNE(**options).fit_transform(SMALL_DIGITS)
    assert np.median(abs(actual - actual.mean(0) - Y + Y.mean(0))) < 0.02 * np.median(
        abs(Y - initial_embedding)
    )


def test_rows_distances_and_graphs_give_one_embedding():
    options = {"perplexity": 8, "init": "random", "random_state": 0, "max_iter": 300}
    X, queries = np.round(SMALL_DIGITS[:100] * 2**16), np.round(SMALL_DIGITS[100:] * 2**16)
    direct = TSNE(metric="cityblock", **options).fit(X)
    for form in np.array, csr_array, lambda D: csr_array(np.where(np.sort(D)[:, [30]] > D, D, 0)):
        model = TSNE(metric="precomputed", **options).fit(form(cdist(X, X, "cityblock")))
        np.testing.assert_array_equal(model.embedding_, direct.embedding_)
        coordinates = model.transform(form(cdist(queries, X, "cityblock")))
        np.testing.assert_array_equal(coordinates, direct.transform(queries))


def test_precomputed_defaults_and_graphs_with_uneven_rows():
    graph = kneighbors_graph(SMALL_DIGITS, 12, mode="distance", include_self=True)
    for X, init in (cdist(SMALL_DIGITS, SMALL_DIGITS), "pca"), (graph.maximum(graph.T), "random"):
        model = TSNE(metric="precomputed", perplexity=8, init=init, random_state=0)
        assert manifold.trustworthiness(SMALL_DIGITS, model.fit_transform(X)) > 0.97


@pytest.mark.parametrize(
    "X",
    [
        SMALL_DIGITS + 1e12,
        SMALL_DIGITS * 1e-100,
        SMALL_DIGITS * 1e100,
        np.r_[SMALL_DIGITS, SMALL_DIGITS[:1] * 1e15],
        np.r_[SMALL_DIGITS, SMALL_DIGITS[[0] * 50]],
    ],
    ids=["offset", "tiny", "huge", "outlier", "duplicates"],
)
def test_ill_conditioned_data(X):
    assert manifold.trustworthiness(SMALL_DIGITS, TSNE(perplexity=15).fit_transform(X)[:120]) > 0.96


@pytest.mark.parametrize("X", [np.ones((20, 3)), np.eye(20), np.eye(2), np.arange(9.0)[:, None]])
def test_degenerate_data_gives_finite_coordinates(X):
    model = TSNE(perplexity=1).fit(X)
    assert np.isfinite(model.embedding_).all() and np.isfinite(model.transform(X + 0.3)).all()


def test_data_without_clusters_recovers_from_exaggeration():
    X = np.random.default_rng(0).normal(size=(1200, 20))
    assert manifold.trustworthiness(X, TSNE(learning_rate=20).fit_transform(X)) > 0.8


def test_result_is_independent_of_thread_count(monkeypatch):
    monkeypatch.setattr(optimizer, "_CACHED_POINTS", 0)
    threaded = TSNE(max_iter=350).fit_transform(DIGITS)
    assert KNeighborsClassifier().fit(threaded, LABELS).score(threaded, LABELS) > 0.98
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    np.testing.assert_array_equal(TSNE(max_iter=350).fit_transform(DIGITS), threaded)


def test_stopping_rules():
    assert TSNE(max_iter=260).fit(SMALL_DIGITS).n_iter_ == 259
    assert TSNE(min_grad_norm=1e3).fit(SMALL_DIGITS).n_iter_ == 99
    assert (
        TSNE(
            learning_rate=1e-9,
            n_iter_without_progress=-1,
            min_grad_norm=0,
            init=SMALL_DIGITS[:, :2],
        )
        .fit(SMALL_DIGITS)
        .n_iter_
        < 500
    )


def test_progress_bar_only_when_verbose(capsys):
    for verbose in 0, 1:
        TSNE(max_iter=250, verbose=verbose).fit(SMALL_DIGITS)
        assert ("250/250" in capsys.readouterr().err) == verbose


def test_an_interrupted_fit_changes_nothing(monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    model = TSNE(max_iter=250).fit(SMALL_DIGITS)
    before = pickle.dumps(model)
    monkeypatch.setattr(optimizer, "apply_gradient_step", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(DIGITS[:50, :9])
    assert pickle.dumps(model) == before


GRAPH = {"metric": "precomputed", "init": "random"}


@pytest.mark.parametrize(
    ("options", "X", "message"),
    [
        ({"perplexity": 120}, SMALL_DIGITS, "less than n_samples"),
        ({"n_components": 4}, SMALL_DIGITS, "n_components"),
        ({"init": np.zeros((120, 3))}, SMALL_DIGITS, "shape"),
        ({"init": np.full((120, 2), np.nan)}, SMALL_DIGITS, "finite"),
        ({"learning_rate": 0}, SMALL_DIGITS, "learning_rate"),
        ({"neighbors": "near"}, SMALL_DIGITS, "neighbors"),
        (GRAPH, SMALL_DIGITS, "square"),
        (GRAPH, -np.ones((40, 40)), "negative"),
        (GRAPH, csr_array(-np.ones((40, 40))), "negative"),
        (GRAPH, kneighbors_graph(SMALL_DIGITS, 5, mode="distance"), "row 0 of the graph has 5"),
        (GRAPH, csr_array(([1.0], [77], [0] + [1] * 40), (40, 40)), "< 40"),
        ({"metric": "precomputed"}, csr_array(np.ones((40, 40))), "init"),
    ],
)
def test_invalid_input_raises(options, X, message):
    with pytest.raises(ValueError, match=message):
        TSNE(**options).fit(X)


def test_oversize_exact_method_raises_memory_error():
    with pytest.raises(MemoryError, match="barnes_hut"):
        TSNE(method="exact").fit(np.zeros((10**6, 1)))
