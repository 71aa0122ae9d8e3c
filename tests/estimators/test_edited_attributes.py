"""No fitted attribute that a user assigns reaches a kernel unchecked."""

import copy
import inspect

import numpy as np
import pytest
from models import NAMES, make_model, make_sample
from numpy.testing import assert_allclose
from sklearn.utils import estimator_html_repr

import fastml

METHODS = "transform", "predict", "predict_proba", "inverse_transform", "score_samples"
ERRORS = ValueError, IndexError, TypeError


def fit_model(name):
    model = make_model(name)
    X, y = make_sample(model)
    return model.fit(X, y), X + 0.01


def call_method(model, method, X):
    try:
        return np.asarray(getattr(model, method)(X))
    except ERRORS:
        return None


def make_truncated_views(array, padding):
    """Yield prefixes of `array` along each axis, followed in memory by the value `padding`."""
    for axis, length in enumerate(array.shape):
        for prefix_length in sorted({0, 1, length - 1} - {length}):
            prefix = array.take(range(prefix_length), axis)
            buffer = np.full(2 * array.size, padding, array.dtype)
            buffer[: prefix.size] = prefix.ravel()
            yield buffer[: prefix.size].reshape(prefix.shape)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
def test_truncated_attribute_is_not_read_out_of_bounds(name):
    """A result that depends on the memory after the attribute proves an out-of-bounds read."""
    model, X = fit_model(name)
    inputs = {method: X for method in METHODS if hasattr(model, method)}
    if "inverse_transform" in inputs:
        inputs["inverse_transform"] = model.transform(X)
    for attribute, value in vars(model).items():
        if not (attribute.endswith("_") and isinstance(value, np.ndarray) and value.size):
            continue
        if value.dtype.kind != "f":
            continue
        for views in zip(*(make_truncated_views(value, p) for p in (0.5, -3)), strict=True):
            first, second = copy.copy(model), copy.copy(model)
            setattr(first, attribute, views[0])
            setattr(second, attribute, views[1])
            for method, data in inputs.items():
                results = call_method(first, method, data), call_method(second, method, data)
                np.testing.assert_array_equal(*results, err_msg=f"{attribute}, {method}")


EMBEDDINGS = [
    ("TSNE", "embedding_"),
    ("MDS", "embedding_"),
    ("LocallyLinearEmbedding", "embedding_"),
    ("Isomap", "dist_matrix_"),
]


@pytest.mark.parametrize(("name", "attribute"), EMBEDDINGS)
def test_error_names_attribute_of_wrong_shape(name, attribute):
    model, X = fit_model(name)
    value = getattr(model, attribute)
    for edited in value[:10], value[:, :1], np.r_[value, value], value.ravel(), None:
        setattr(model, attribute, edited)
        with pytest.raises(ValueError, match=f"{attribute} must be a real matrix of shape"):
            model.transform(X)


@pytest.mark.parametrize(("name", "attribute"), EMBEDDINGS)
def test_attribute_of_other_layout_gives_same_result(name, attribute):
    model, X = fit_model(name)
    value, expected = getattr(model, attribute), model.transform(X)
    for edited in value.tolist(), np.asfortranarray(value), value.astype(">f8"):
        setattr(model, attribute, edited)
        assert_allclose(model.transform(X), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["TSNE", "MDS"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nonfinite_embedding_is_rejected(name, value):
    model, X = fit_model(name)
    model.embedding_[3, 0] = value
    with pytest.raises(ValueError, match="embedding_ must be finite"):
        model.transform(X)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
def test_fitted_estimator_has_html_repr(name):
    model, _ = fit_model(name)
    assert "n_features_in_" in dict(inspect.getmembers(model))
    assert name in estimator_html_repr(model)


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis", "cosine", "jensenshannon"])
def test_isomap_has_html_repr_for_any_metric(metric):
    X = np.random.default_rng(0).uniform(size=(40, 3))
    model = fastml.Isomap(metric=metric, neighbors_algorithm="kd_tree").fit(X)
    assert "Isomap" in estimator_html_repr(model)
    if metric != "jensenshannon":  # which scikit-learn's NearestNeighbors lacks
        distances, indices = model.nbrs_.kneighbors(n_neighbors=1)
        assert_allclose(np.take_along_axis(model.dist_matrix_, indices, 1), distances)
