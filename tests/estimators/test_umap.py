"""UMAP, judged by measures that do not depend on its objective."""

import ast
import inspect
import pickle
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array, hstack
from scipy.spatial.distance import cdist, pdist
from scipy.special import softmax
from scipy.stats import entropy
from sklearn.datasets import load_digits, make_blobs, make_swiss_roll
from sklearn.manifold import trustworthiness
from sklearn.metrics.pairwise import haversine_distances, nan_euclidean_distances
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors, kneighbors_graph
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastml import UMAP, _threading
from fastml.manifold.umap.output_metrics import make_output_metric
from fastml.pairwise import Metric, compute_pairwise_matrix

DIGITS, LABELS = load_digits(return_X_y=True)
X = DIGITS[:400] + np.random.default_rng(0).uniform(0, 0.01, (400, 64))  # without ties
QUERIES, y = DIGITS[400:500], LABELS[:400]


def fit_umap(X, y=None, **parameters):
    return UMAP(**{"random_state": 0} | parameters).fit(X, y)


def compute_purity(embedding, labels):
    return (labels[NearestNeighbors().fit(embedding).kneighbors()[1]] == labels[:, None]).mean()


@pytest.mark.filterwarnings("ignore:n_neighbors")
@parametrize_with_checks([UMAP(n_epochs=12), UMAP(n_epochs=12, densmap=True)])
def test_sklearn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(("n_components", "minimum"), [(1, 0.94), (2, 0.98), (3, 0.98), (17, 0.98)])
def test_embedding_is_trustworthy(n_components, minimum):
    assert trustworthiness(X, fit_umap(X, n_components=n_components).embedding_) > minimum


@pytest.mark.parametrize("init", ["random", "pca", np.zeros((400, 2))])
def test_descent_improves_every_init(init):
    assert trustworthiness(X, fit_umap(X, init=init, n_epochs=0).embedding_) < 0.9
    assert trustworthiness(X, fit_umap(X, init=init).embedding_) > 0.975


def test_transform_classifies_new_rows_independently():
    model = fit_umap(DIGITS[::2])
    embedded = model.transform(DIGITS[1::2])
    assert (
        KNeighborsClassifier().fit(model.embedding_, LABELS[::2]).score(embedded, LABELS[1::2])
        > 0.96
    )
    assert_array_equal(model.transform(DIGITS[1::2][40:3:-1]), embedded[40:3:-1])
    assert_array_equal(model.transform(DIGITS[::2]), model.embedding_)


@pytest.mark.parametrize(
    "parameters",
    [
        {"neighbors": "exact"},
        {"neighbors": "approximate"},
        {"densmap": True},
        {"output_metric": "haversine"},
        {"umato": True},
    ],
    ids=str,
)
def test_seed_gives_the_same_bits_at_any_thread_count(parameters, monkeypatch):
    points, embeddings = make_swiss_roll(6000, random_state=0)[0], []
    for thread_count, seed in (1, 0), (3, 0), (3, 1):
        monkeypatch.setattr(_threading, "get_thread_count", lambda count=thread_count: count)
        model = fit_umap(points, n_epochs=20, random_state=seed, **parameters)
        embeddings.append(model.embedding_)
    assert_array_equal(embeddings[0], embeddings[1])
    assert (embeddings[0] != embeddings[2]).any()


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "cityblock"])
def test_all_input_forms_give_the_same_graphs(metric):
    def widen(rows):
        return hstack([csr_array(rows), csr_array((len(rows), 300))], "csr")

    expected = fit_umap(X, metric=metric, transform_mode="graph")
    search = NearestNeighbors(n_neighbors=20, metric=metric).fit(X)
    stored = [search.kneighbors_graph(rows, mode="distance") for rows in (X, QUERIES)]
    for parameters, rows, queries in [
        ({"metric": metric}, widen(X), widen(QUERIES)),
        ({"metric": "precomputed"}, cdist(X, X, metric), cdist(QUERIES, X, metric)),
        ({"metric": "precomputed"}, *stored),
        ({"metric": metric, "precomputed_knn": search.kneighbors(X)[::-1]}, X, QUERIES),
    ]:
        model = fit_umap(rows, transform_mode="graph", **parameters)
        assert abs(model.graph_ - expected.graph_).max() < 1e-4
        assert abs(model.transform(queries) - expected.transform(QUERIES)).max() < 1e-4
        model = fit_umap(rows, **parameters)
        assert trustworthiness(X, model.embedding_, metric=metric) > 0.975
        assert np.isfinite(model.transform(queries)).all()


def test_offset_units_and_redundant_columns_do_not_change_the_graph():
    shifted = np.c_[X, X, np.full(400, 7)] * 1e-6 + 1e3
    assert abs(fit_umap(shifted).graph_ - fit_umap(X).graph_).max() < 1e-3


def test_disconnected_components_are_separated_and_unfolded():
    points, labels = make_blobs(900, 2, centers=100 * np.c_[range(6), [0, 1] * 3], random_state=0)
    embedding = fit_umap(points).embedding_
    assert compute_purity(embedding, labels) == 1
    assert (
        min(trustworthiness(points[labels == i], embedding[labels == i]) for i in range(6)) > 0.97
    )


def test_components_that_overlap_in_pca_do_not_mix():
    rng, labels = np.random.default_rng(0), np.arange(12_000) % 6
    points = np.c_[rng.uniform(0, 50, (len(labels), 2)), 10 * np.eye(6)[labels]]
    assert compute_purity(fit_umap(points, n_epochs=100).embedding_, labels) > 0.99


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "precomputed"])
def test_duplicates_share_coordinates_and_keep_the_graph_connected(metric):
    rows = np.r_[np.arange(150), np.arange(20).repeat(30)]
    data = cdist(X[rows], X[rows]) if metric == "precomputed" else X[rows]
    model = fit_umap(data, metric=metric)
    distinct = fit_umap(data[:150, :150], metric=metric)
    assert_array_equal(model.embedding_, model.embedding_[rows])
    assert abs(model.graph_[:150, :150] - distinct.graph_).max() < 1e-5
    assert_array_equal(model.graph_[150:].toarray(), np.eye(750)[rows[150:]])


@pytest.mark.parametrize("distinct_count", [1, 2, 3])
def test_few_distinct_rows_are_embedded(distinct_count):
    embedding = fit_umap(X[:distinct_count].repeat(20, axis=0), n_components=4).embedding_
    assert np.isfinite(embedding).all() and len(np.unique(embedding, axis=0)) == distinct_count


def test_targets_separate_classes():
    points = np.random.default_rng(0).normal(size=(400, 3))
    labels = np.arange(400) % 2
    assert compute_purity(fit_umap(points).embedding_, labels) < 0.6
    assert compute_purity(fit_umap(points, np.array(["a", "b"])[labels]).embedding_, labels) > 0.9
    values = labels + np.linspace(0, 0.1, 400)
    numeric = fit_umap(points, values, target_metric="l2", target_weight=0.9)
    assert compute_purity(numeric.embedding_, labels) > 0.9


def test_precomputed_target_distances_match_their_values():
    values = np.random.default_rng(0).normal(size=(400, 1))
    actual, expected = (
        fit_umap(X, targets, target_metric=name, transform_mode="graph").graph_
        for targets, name in [(cdist(values, values), "precomputed"), (values, "l2")]
    )
    assert abs(actual - expected).max() < 1e-5


def test_unknown_labels_do_not_form_a_class():
    labels = np.where(np.arange(400) % 2, y, -1)
    assert compute_purity(fit_umap(X, labels).embedding_, y) > 0.95


def test_min_dist_spreads_neighbors():
    tight, loose = (
        kneighbors_graph(fit_umap(X, min_dist=value).embedding_, 1, mode="distance").mean()
        for value in (0, 0.8)
    )
    assert loose > 3 * tight


def test_rows_without_edges_get_nan_and_a_warning():
    with pytest.warns(UserWarning, match="starting with row 400"):
        model = fit_umap(np.r_[X, X[:1] + 1e3], disconnection_distance=200)
    assert_array_equal(np.isnan(model.embedding_).any(axis=1), np.arange(401) == 400)
    with pytest.warns(UserWarning, match="starting with row 1"):
        embedded = model.transform(QUERIES[:2] + np.array([[0], [1e3]]))
    assert_array_equal(np.isnan(embedded), [[False] * 2, [True] * 2])


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"n_neighbors": 1}, "n_neighbors"),
        ({"min_dist": 2}, "min_dist"),
        ({"init": np.zeros((3, 2))}, "init must have the shape"),
        ({"densmap": True, "output_metric": "haversine"}, "'euclidean' for densMAP"),
        ({"dens_frac": 2}, "dens_frac"),
        ({"output_metric": "jaccard"}, "output_metric"),
        ({"output_metric": "mahalanobis", "output_metric_kwds": {"vinv": -np.eye(2)}}, "definite"),
        ({"output_metric": "minkowski", "output_metric_kwds": {"p": "a"}}, "at least 1"),
        ({"output_metric": "haversine", "n_components": 3}, "needs n_components=2"),
        ({"output_metric_kwds": {"p": 3}}, "takes the output_metric_kwds"),
        ({"output_metric": "seuclidean", "output_metric_kwds": {"sigma": [1]}}, r"shape \(2,\)"),
        ({"output_metric": lambda x, y: cdist([x], [y])}, "Numba can compile"),
        ({"n_epochs": [5, -1]}, "n_epochs"),
        ({"n_epochs": []}, "n_epochs"),
        ({"n_epochs": [[1], 2]}, "n_epochs"),
        ({"n_neighbors": "a"}, "'n_neighbors'"),
        ({"metric": "poincare"}, "norm below 1"),
        ({"metric": "poincare", "metric_kwds": {"z": 1}}, "cannot take the metric_params"),
        ({"metric": "symmetric_kl", "metric_kwds": {"z": 0}}, "positive z"),
        ({"tqdm_kwds": 3}, "tqdm_kwds"),
        ({"umato": True, "densmap": True}, "cannot be combined with densmap"),
        ({"umato": True, "umato_n_hubs": 400}, "umato_n_hubs must be less than the 400"),
        ({"metric_kwds": 3}, "metric_kwds"),
        ({"precomputed_knn": (np.full((400, 15), 400), np.ones((400, 15)))}, "from -1 to 399"),
        ({"precomputed_knn": (np.ones((400, 5), int), np.ones((400, 5)))}, "at least 15 columns"),
    ],
)
def test_invalid_parameters_raise(parameters, message):
    with pytest.raises(ValueError, match=message):
        fit_umap(X, **parameters)


def test_fit_transform_passes_y_and_keeps_the_dtype():
    embedding = UMAP(random_state=0, n_epochs=9).fit_transform(X, y)
    assert embedding.dtype == np.float64
    assert_allclose(embedding, fit_umap(X, y, n_epochs=9).embedding_)


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [2, 3, 1, 0]])
@pytest.mark.parametrize("target_metric", ["categorical", "l2"])
def test_duplicate_rows_pool_their_targets(target_metric, order):
    targets, options = y[:100], {"target_metric": target_metric, "transform_mode": "graph"}
    if target_metric == "categorical":
        copies = np.array([np.full(100, -1), targets, targets[::-1], targets])
    else:
        targets = np.random.default_rng(0).normal(size=100)
        copies = targets + np.outer([1, -1, 2, -2], y[:100])
    expected = fit_umap(X[:100], targets, **options).graph_.toarray()
    actual = fit_umap(np.tile(X[:100], (4, 1)), copies[order].ravel(), **options).graph_
    assert_allclose(actual[:100, :100].toarray(), expected, atol=1e-5)


def test_signature_is_that_of_umap_learn():
    if not (spec := find_spec("umap")):  # whose import would compile for many seconds
        pytest.skip("umap-learn is not installed")
    module = ast.parse(Path(spec.origin).with_name("umap_.py").read_text(encoding="utf-8"))
    peer = next(node for node in module.body if getattr(node, "name", None) == "UMAP")
    for method in peer.body:
        if getattr(method, "name", None) in ("__init__", "fit", "transform", "update"):
            actual = [*inspect.signature(getattr(UMAP, method.name)).parameters.values()]
            actual = [p for p in actual if p.kind != p.KEYWORD_ONLY]
            assert [p.name for p in actual] == [argument.arg for argument in method.args.args]
            defaults = [p.default for p in actual if p.default is not p.empty]
            assert defaults == [*map(ast.literal_eval, method.args.defaults)]


def correlate_radii(points, embedding):
    radii = (
        np.square(NearestNeighbors(n_neighbors=15).fit(rows).kneighbors()[0]).mean(axis=1)
        for rows in (points, embedding)
    )
    return np.corrcoef(*map(np.log, radii))[0, 1]


def test_densmap_preserves_local_radii():
    # umap-learn 0.6.1 has 0.26, 0.88 and 0.967.
    assert correlate_radii(DIGITS, fit_umap(DIGITS).embedding_) < 0.45
    embedding = fit_umap(DIGITS, densmap=True).embedding_
    assert correlate_radii(DIGITS, embedding) > 0.85
    assert trustworthiness(DIGITS, embedding, n_neighbors=15) > 0.96


def test_densmap_parameters_set_its_strength():
    expected = fit_umap(X).embedding_
    for parameters in {"dens_lambda": 0}, {"dens_frac": 0}:
        assert_array_equal(fit_umap(X, densmap=True, **parameters).embedding_, expected)
    strong = correlate_radii(X, fit_umap(X, densmap=True).embedding_)
    for parameters in {"dens_lambda": 0.02}, {"dens_frac": 0.01}, {"dens_var_shift": 1e4}:
        assert correlate_radii(X, fit_umap(X, densmap=True, **parameters).embedding_) < strong - 0.1


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_densmap_ignores_units_duplicates_and_isolated_rows(scale):
    points = np.r_[X, X[:50], X[:1] + 1e3] * scale
    with pytest.warns(UserWarning, match="starting with row 450"):
        model = fit_umap(points, densmap=True, output_dens=True, disconnection_distance=200 * scale)
    assert correlate_radii(X, model.embedding_[:400]) > 0.8
    for radii in model.rad_orig_, model.rad_emb_:
        assert_array_equal(np.isnan(radii), np.arange(451) == 450)
    embedded = model.transform(QUERIES * scale)
    classifier = KNeighborsClassifier().fit(model.embedding_[:400], y)
    assert classifier.score(embedded, LABELS[400:500]) > 0.8


def test_output_dens_returns_the_weighted_log_radii():
    model = UMAP(random_state=0, output_dens=True)
    embedding, original, embedded = model.fit_transform(X)
    for points, radii, power in (X, original, 2), (embedding, embedded, 1):
        weights = fit_umap(points, transform_mode="graph").graph_.toarray()
        expected = (weights * cdist(points, points) ** power).sum(axis=1) / weights.sum(axis=1)
        assert_allclose(radii, np.log(expected), atol=1e-5)
    assert not hasattr(model.set_params(output_dens=False).fit(X), "rad_orig_")


def measure_sphere(a, b):
    return haversine_distances(*(points - [np.pi / 2, 0] for points in (a, b)))


def measure_hyperboloid(a, b):
    a, b = a.astype(float), b.astype(float)
    heights = [np.sqrt(1 + np.square(points).sum(axis=1)) for points in (a, b)]
    return np.arccosh((np.outer(*heights) - a @ b.T).clip(1))


@pytest.mark.parametrize(
    ("name", "measure"), [("haversine", measure_sphere), ("hyperboloid", measure_hyperboloid)]
)
def test_output_metric_keeps_neighbors_in_its_own_space(name, measure):
    X, y, queries = DIGITS[:1000], LABELS[:1000], DIGITS[1000:1200]

    def compute_recall(embedding):
        actual = measure(embedding, embedding).argsort()[:, 1:11]
        return (actual[:, :, None] == cdist(X, X).argsort()[:, None, 1:11]).sum() / actual.size

    model = pickle.loads(pickle.dumps(fit_umap(X, output_metric=name, n_epochs=150)))
    control = fit_umap(X, n_epochs=150).embedding_  # a layout for the plane
    assert compute_recall(model.embedding_) > max(compute_recall(control), 0.48)
    embedded = model.transform(queries)
    assert (y[measure(embedded, model.embedding_).argmin(axis=1)] == LABELS[1000:1200]).mean() > 0.9
    assert_array_equal(model.transform(queries[40:3:-1]), embedded[40:3:-1])
    assert np.square(model.inverse_transform(embedded) - queries).mean() < 0.6 * X.var(0).mean()


@pytest.mark.parametrize(
    ("name", "n_components"),
    [
        *((name, 2) for name in ["manhattan", "chebyshev", "braycurtis", "canberra"]),
        *((name, 3) for name in ["cosine", "hellinger", "softmax_hellinger", "symmetric_kl"]),
        ("correlation", 4),
        ("spherical_gaussian_energy", 3),
        ("diagonal_gaussian_energy", 4),
        ("gaussian_energy", 5),
    ],
)
def test_every_output_metric_groups_classes(name, n_components):
    is_bounded = not (name in ("manhattan", "chebyshev") or name.endswith("energy"))
    options = {"spread": 0.1, "min_dist": 0, "learning_rate": 0.2} if is_bounded else {}
    model = fit_umap(
        X, output_metric=name, n_components=n_components, n_epochs=100, init="random", **options
    )
    metric = make_output_metric(name, {}, n_components)
    distances = metric.measure_pairs(model.embedding_, model.embedding_)[..., 0]
    assert (y[distances.argsort()[:, 1:6]] == y[:, None]).mean() > 0.7  # 0.1 by chance


def measure_scaled(x, y, scale):
    distance = np.sqrt(((x - y) ** 2).sum())
    return scale * distance, scale * (x - y) / distance


def test_function_as_output_metric_is_compiled_with_its_options():
    actual, expected = (
        fit_umap(
            X, output_metric=metric, output_metric_kwds=options, n_epochs=1, learning_rate=0.01
        )
        for metric, options in [(measure_scaled, {"scale": 2}), ("minkowski", {"w": [4, 4]})]
    )
    assert np.median(abs(actual.embedding_ - expected.embedding_)) < 1e-5
    assert np.median(abs(actual.embedding_ - fit_umap(X, n_epochs=0).embedding_)) > 1e-3


def measure_until_far(x, y):
    if abs(x[0] - y[0]) > 9:
        raise OverflowError
    return np.abs(x - y).sum(), np.sign(x - y)


def test_exception_of_an_output_metric_stops_the_fit():
    with pytest.raises(ValueError, match="output_metric raised an exception"):
        fit_umap(X, output_metric=measure_until_far)


def test_euclidean_distance_as_another_output_metric_gives_the_same_step():
    actual, expected = (
        fit_umap(X, output_metric=name, n_epochs=1, learning_rate=0.01).embedding_
        for name in ("seuclidean", "euclidean")
    )
    assert np.median(abs(actual - expected)) < 1e-5


def test_list_of_epochs_keeps_the_intermediate_embeddings():
    model = fit_umap(X, n_epochs=[60, 0, 40])
    first, middle, last = model.embedding_list_
    assert_array_equal(first, fit_umap(X, n_epochs=0).embedding_)
    assert_array_equal(last, fit_umap(X, n_epochs=60).embedding_)
    assert_array_equal(last, model.embedding_)
    assert 0 < abs(middle - last).mean() < abs(first - last).mean()
    assert not hasattr(model.set_params(n_epochs=5).fit(X), "embedding_list_")


def test_tqdm_kwds_configure_the_progress_bar(capsys):
    fit_umap(X, n_epochs=3, verbose=True, tqdm_kwds={"desc": "layout"})
    assert "layout" in capsys.readouterr().err
    fit_umap(X, n_epochs=3, verbose=True, tqdm_kwds={"disable": True})
    assert not capsys.readouterr().err


WEIGHTS = np.linspace(1, 9, 64)


@pytest.mark.parametrize(
    ("name", "options", "scipy_name", "scipy_options"),
    [
        ("taxicab", None, "cityblock", {}),
        ("linf", None, "chebyshev", {}),
        ("wminkowski", {"w": WEIGHTS, "p": 3}, "minkowski", {"w": WEIGHTS, "p": 3}),
        ("standardised_euclidean", {"sigma": WEIGHTS}, "seuclidean", {"V": WEIGHTS}),
        ("mahalanobis", {"vinv": np.diag(WEIGHTS)}, "seuclidean", {"V": 1 / WEIGHTS}),
        ("jensen_shannon", None, "jensenshannon", {}),
    ],
)
def test_metric_takes_the_names_of_umap_learn(name, options, scipy_name, scipy_options):
    actual = fit_umap(X[:80], metric=name, metric_kwds=options, n_epochs=0)
    distances = cdist(X[:80], X[:80], scipy_name, **scipy_options)
    assert abs(actual.graph_ - fit_umap(distances, metric="precomputed").graph_).max() < 1e-5


def measure_poincare(x, y):
    return np.arccosh(1 + 2 * np.square(x - y).sum() / ((1 - x @ x) * (1 - y @ y)))


def measure_symmetric_kl(x, y):
    return (entropy(x + 1e-11, y + 1e-11) + entropy(y + 1e-11, x + 1e-11)) / 2


@pytest.mark.parametrize(
    ("name", "measure"),
    [
        ("poincare", measure_poincare),
        ("symmetric_kl", measure_symmetric_kl),
        ("softmax_hellinger", lambda x, y: np.linalg.norm(softmax(x) ** 0.5 - softmax(y) ** 0.5)),
        ("matching", lambda x, y: np.mean((x != 0) != (y != 0))),
    ],
)
def test_metric_of_umap_learn_matches_its_definition(name, measure):
    points = DIGITS[np.arange(25) % 24] / 80  # with a duplicate
    expected = cdist(points, points, measure) * (0.5**0.5 if name == "softmax_hellinger" else 1)
    assert_allclose(compute_pairwise_matrix(Metric(name), points), expected, rtol=1e-9)
    wide = csr_array(np.c_[points, np.zeros((25, 2000))])
    for matrix in points, wide:
        model = fit_umap(matrix, metric=name, n_epochs=5)
        assert_array_equal(model.transform(matrix[-1:]), model.embedding_[:1])


def test_ordinal_target_weakens_edges_by_their_rank_difference():
    def fit_graph(targets, target_metric):
        return fit_umap(X, targets, target_metric=target_metric, transform_mode="graph").graph_

    edges = fit_graph(None, "ordinal").toarray()
    edges = edges * np.exp(-5 * abs(y - y[:, None]) / 4.5)
    edges /= edges.max(axis=1, keepdims=True)
    assert_allclose(fit_graph(y, "ordinal").toarray(), edges + edges.T - edges * edges.T, atol=1e-5)
    with pytest.raises(ValueError, match="'target_metric'"):
        fit_graph(y, "count")


def measure_observed(x, y):
    differences = (x - y)[np.isfinite(x - y)]
    return np.sqrt(len(x) * np.square(differences).mean())


@pytest.mark.parametrize("metric", ["euclidean", measure_observed])
def test_ensure_all_finite_admits_missing_values(metric):
    points = np.where(np.random.default_rng(0).random((60, 64)) < 0.1, np.nan, X[:60])
    with pytest.raises(ValueError, match="NaN"):
        fit_umap(points, metric=metric)
    model = UMAP(metric=metric, random_state=0).fit(points, ensure_all_finite="allow-nan")
    expected = fit_umap(nan_euclidean_distances(points), metric="precomputed")
    assert abs(model.graph_ - expected.graph_).max() < 1e-4
    model = pickle.loads(pickle.dumps(model))
    assert_array_equal(model.transform(points, ensure_all_finite=False), model.embedding_)
    assert np.isfinite(model.inverse_transform(model.embedding_ + 0.01)).all()
    complete = fit_umap(X[:60], metric=metric)
    assert_array_equal(complete.transform(points, ensure_all_finite=False), complete.embedding_)
    with pytest.raises(ValueError, match="inf"):
        model.fit(np.nan_to_num(points, nan=np.inf), ensure_all_finite="allow-nan")


def test_ensure_all_finite_admits_infinite_distances():
    distances = np.where(y[:, None] == y, cdist(X, X), np.inf)
    model = UMAP(metric="precomputed", random_state=0).fit(distances, ensure_all_finite=False)
    assert compute_purity(model.embedding_, y) == 1


@pytest.mark.parametrize("is_sparse", [False, True])
def test_inverse_transform_reconstructs_new_rows(is_sparse):
    points = np.c_[DIGITS, np.zeros((len(DIGITS), 300))]
    rows = csr_array(points) if is_sparse else points
    model = fit_umap(rows[::2])
    errors = np.square(model.inverse_transform(model.transform(rows[1::2])) - points[1::2])
    assert errors[:, :64].mean() < 7  # umap-learn 0.6.1 has 9.7, and the mean row 18.8
    assert_array_equal(model.inverse_transform(model.embedding_), points[::2])
    with pytest.raises(ValueError, match="2"):
        model.inverse_transform(points)


def test_inverse_transform_averages_longitudes_across_the_date_line():
    points = np.random.default_rng(0).normal([0, np.pi], 0.1, (200, 2))
    points[:, 1] = (points[:, 1] + np.pi) % (2 * np.pi) - np.pi
    model = fit_umap(points, metric="haversine")
    assert (
        haversine_distances(model.inverse_transform(model.embedding_ + 0.01), points)
        .diagonal()
        .max()
        < 0.3
    )


@pytest.mark.parametrize("is_sparse", [False, True])
def test_update_embeds_classes_that_the_fit_lacked(is_sparse):
    points, labels = np.c_[X, np.zeros((400, 300))][y.argsort()], np.sort(y)
    rows = csr_array(points) if is_sparse else points
    model = fit_umap(rows[:200])
    assert trustworthiness(points, model.transform(rows)) < 0.95
    model.update(rows[200:])
    assert abs(model.graph_ - fit_umap(points).graph_).max() < 1e-5
    assert trustworthiness(points, model.embedding_) > 0.98
    assert compute_purity(model.embedding_, labels) > 0.95
    assert_array_equal(pickle.loads(pickle.dumps(model)).transform(rows), model.embedding_)


def test_update_keeps_the_arrangement_and_survives_an_error():
    model = fit_umap(X, init="random")
    embedding = model.embedding_
    with pytest.raises(ValueError, match="min_dist"):
        model.set_params(min_dist=2).update(QUERIES)
    assert model.embedding_ is embedding
    updated = model.set_params(min_dist=0.1, random_state=1).update(QUERIES).embedding_
    assert np.corrcoef(embedding.ravel(), updated[:400].ravel())[0, 1] > 0.85


def test_combinations_follow_their_operands():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=(2, 600))
    first, second = (fit_umap(10 * np.eye(3)[row] + rng.normal(size=(600, 3))) for row in labels)

    def compute_agreement(model):
        """Return the weight of the edges within the classes of each operand."""
        graph = model.graph_.toarray()
        return [graph[row[:, None] == row].sum() / graph.sum() for row in labels]

    union = (first + second).graph_.toarray()
    strongest = first.graph_.maximum(second.graph_).toarray()
    assert not union[strongest == 0].any() and (union[strongest == 1] == 1).all()
    assert max(compute_agreement(first + second)) < 0.8
    assert compute_agreement(first - second)[0] == 1
    u, v = first.graph_.toarray(), second.graph_.toarray()
    shared, own = (u > 0.5) & (v > 0.5), (u > 0.5) & (v == 0)
    product, difference = (first * second).graph_.toarray(), (first - second).graph_.toarray()
    assert product[shared].mean() > product[own].mean() + 0.3
    assert difference[shared].mean() < difference[own].mean() - 0.3


def test_intersection_with_a_discrete_view_separates_its_duplicates():
    points, labels = np.random.default_rng(0).normal(size=(400, 3)), np.arange(400) % 2
    continuous = fit_umap(points)
    assert compute_purity(continuous.embedding_, labels) < 0.6
    discrete = UMAP(metric="jaccard", random_state=0)
    with pytest.warns(UserWarning, match="no edge"):
        discrete.fit(np.eye(2)[labels])
    assert compute_purity((continuous * discrete).embedding_, labels) > 0.8


def test_umato_preserves_global_distances():
    def correlate_distances(model):
        return np.corrcoef(pdist(points), pdist(model.embedding_))[0, 1]

    points = make_blobs(900, 10, centers=12, cluster_std=2, random_state=0)[0]
    model = fit_umap(points, umato=True, umato_n_hubs=100)
    assert correlate_distances(model) > correlate_distances(fit_umap(points)) + 0.05
    unoptimized = fit_umap(points, umato=True, umato_global_epochs=0, init="random")
    assert correlate_distances(fit_umap(points, umato=True, init="random")) > 0.7
    assert correlate_distances(unoptimized) < 0.5
    assert trustworthiness(points, model.embedding_) > 0.93
    assert_array_equal(np.flatnonzero(model.umato_hub_info_ == 2), np.sort(model.umato_hubs_))
    assert len(set(model.umato_hubs_)) == 100
    precomputed = fit_umap(
        cdist(points, points), metric="precomputed", umato=True, umato_n_hubs=100
    )
    assert_array_equal(precomputed.umato_hub_info_, model.umato_hub_info_)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit_umap(X, y, n_epochs=0).update(X), "with a target y"),
        (lambda: fit_umap(cdist(X, X), metric="precomputed").update(X), "precomputed"),
        (lambda: fit_umap(X, umato=True).transform(X), "umato=True"),
        (lambda: fit_umap(X, transform_mode="graph").inverse_transform(X), "transform_mode"),
        (lambda: (fit_umap(X) * fit_umap(X)).transform(X), "combination of models"),
        (lambda: fit_umap(X) + fit_umap(QUERIES), "got 400 and 100 rows"),
        (lambda: fit_umap(X) - UMAP(), "not fitted"),
        (lambda: UMAP().fit(X, ensure_all_finite="no"), "ensure_all_finite"),
    ],
)
def test_undefined_calls_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()
