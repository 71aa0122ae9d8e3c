"""Lazy attributes, method wrapping and the stored form of estimator state."""

import inspect
import pickle

import numpy as np
import pytest
from models import NAMES, compute_output, make_model, make_sample, make_streaming_models
from numpy.testing import assert_array_equal

import fastml
from fastml.estimators._streaming import StreamingMixin

FEATURE_ATTRIBUTES = {"n_features_in_", "feature_names_in_"}
SUMMARY_MODELS = [model for model in make_streaming_models() if isinstance(model, StreamingMixin)]


class RidgeSubclass(fastml.Ridge):
    def __init__(self, strength=1.0):
        super().__init__(alpha=strength)
        self.strength = strength


def list_fitted_attributes(model):
    return {name for name in vars(model) if name.endswith("_")}


def restore_model(model_class, state):
    model = model_class.__new__(model_class)
    model.__setstate__(state)
    return model


@pytest.mark.parametrize("model", SUMMARY_MODELS, ids=str)
def test_partial_fit_invalidates_every_result_and_reading_any_solves(model):
    X, y = make_sample(model)
    results = list_fitted_attributes(model.fit(X, y)) - FEATURE_ATTRIBUTES
    results -= {"x_scores_", "y_scores_"}  # which need the rows
    assert results
    for name in results:
        assert list_fitted_attributes(model.partial_fit(X, y)) <= FEATURE_ATTRIBUTES
        assert hasattr(model, name)
        assert list_fitted_attributes(model) >= results


@pytest.mark.parametrize("name", NAMES)
def test_unfitted_model_has_no_fitted_attributes(name):
    model = pickle.loads(pickle.dumps(make_model(name)))
    class_attributes = [key for key in dir(type(model)) if key.endswith("_") and key[0] != "_"]
    assert not [key for key in class_attributes if hasattr(model, key) or key in dir(model)]


def test_lazy_attribute_can_be_assigned_and_deleted():
    model = make_model("Isomap")
    model.fit(make_sample(model)[0])
    assert "nbrs_" not in dir(model)
    model.nbrs_ = "assigned"
    assert model.nbrs_ == "assigned" and "nbrs_" in dir(model)
    del model.nbrs_
    assert model.nbrs_.n_neighbors == model.n_neighbors


@pytest.mark.parametrize("name", NAMES)
def test_interrupted_fit_restores_the_attributes(name, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    model = make_model(name)
    X, y = make_sample(model)
    expected = pickle.dumps(model.fit(X, y))
    monkeypatch.setattr(type(model), "_store_features", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X[3:, :3], y[3:])
    assert pickle.dumps(model) == expected


def test_unbound_partial_fit_checks_the_parameters():
    with pytest.raises(AttributeError, match="leave-one-out"):
        fastml.RidgeCV.partial_fit(fastml.RidgeCV(), np.eye(6), np.arange(6))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("version", [0, 1])
def test_missing_parameters_get_their_defaults(name, version):
    model_class = getattr(fastml, name)
    parameters = inspect.signature(model_class).parameters
    required = {key: None for key, value in parameters.items() if value.default is value.empty}
    model = restore_model(model_class, required | {"_format_version": version})
    assert model.get_params() == model_class(**required).get_params()


def test_subclass_keeps_its_attributes_and_gets_missing_parameters():
    X, y = make_sample(model := RidgeSubclass(3.0))
    model.fit(X + 1e6, y)._custom = {"key": (1, 2)}
    state = model.__getstate__()
    del state["verbose"]
    restored = restore_model(RidgeSubclass, state)
    assert (restored.strength, restored.verbose, restored._custom) == (3.0, False, model._custom)
    assert_array_equal(compute_output(restored, X + 1e6), compute_output(model, X + 1e6))
