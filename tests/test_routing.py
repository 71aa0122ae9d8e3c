"""Metadata routing gives what scikit-learn's gives."""

import numpy as np
import pytest
from models import NAMES, make_model
from numpy.testing import assert_allclose, assert_array_equal
from peers import PEERS
from sklearn import config_context
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.metrics import make_scorer, mean_squared_error
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.validation import has_fit_parameter

import fastml

RNG = np.random.default_rng(0)
X, IS_HEAVY, GROUPS = RNG.normal(size=(60, 3)), np.arange(60) % 3 == 0, np.arange(60) % 4
# Column 0 is the best predictor with WEIGHTS, and column 1 without.
y = np.where(IS_HEAVY, X[:, 0], 3 * X[:, 1]) + 0.1 * RNG.normal(size=60)
WEIGHTS = np.where(IS_HEAVY, 100.0, 0.01)
REQUESTS = [True, False, "other_weight"]


@pytest.fixture(autouse=True)
def enable_routing():
    with config_context(enable_metadata_routing=True):
        yield


def list_consumed(model, method):
    return get_routing_for_object(model).consumes(method, ["sample_weight", "groups"])


def make_metadata(*requests):
    metadata = {True: ("sample_weight", WEIGHTS), "other_weight": ("other_weight", WEIGHTS[::-1])}
    return dict(metadata[request] for request in requests if request)


@pytest.mark.parametrize("auto_requests", [True, False])
@pytest.mark.parametrize("name", PEERS)
def test_default_requests_match_scikit_learn(name, auto_requests):
    model = make_model(name)
    expected = PEERS[name](*([model.estimator] if hasattr(model, "estimator") else []))
    with config_context(enable_metadata_auto_requests=auto_requests):
        assert list_consumed(model, "score") == list_consumed(expected, "score")
        if auto_requests or name != "RidgeCV":  # its default scorer requests weights explicitly
            assert list_consumed(model, "fit") == list_consumed(expected, "fit")


@pytest.mark.parametrize("name", sorted(set(NAMES) - set(PEERS)))
def test_estimators_without_a_peer_request_weights(name):
    model = make_model(name)
    assert bool(list_consumed(model, "fit")) == has_fit_parameter(model, "sample_weight")


@pytest.mark.parametrize("score_request", REQUESTS)
@pytest.mark.parametrize("fit_request", REQUESTS)
def test_selector_routes_fit_and_score_weights(fit_request, score_request):
    estimator = fastml.Ridge().set_fit_request(sample_weight=fit_request)
    estimator.set_score_request(sample_weight=score_request)
    metadata = make_metadata(fit_request, score_request) | {"groups": GROUPS}
    options = {"n_features_to_select": 1, "cv": GroupKFold(2)}
    actual = fastml.SequentialFeatureSelector(estimator, **options)
    make_pipeline(actual, "passthrough").fit(X, y, **metadata)
    expected = PEERS["SequentialFeatureSelector"](estimator, **options).fit(X, y, **metadata)
    assert_array_equal(actual.support_, expected.support_)
    scores = cross_val_score(estimator, X[:, actual.support_], y, cv=actual.cv, params=metadata)
    assert_allclose(actual.scores_, scores.mean())


@pytest.mark.parametrize("cv", [None, 3, GroupKFold(2)])
@pytest.mark.parametrize("score_request", REQUESTS)
def test_ridge_cv_routes_score_weights(cv, score_request):
    scorer = make_scorer(mean_squared_error, greater_is_better=False)
    scorer.set_score_request(sample_weight=score_request)
    metadata = make_metadata(True, score_request)
    metadata |= {"groups": GROUPS} if isinstance(cv, GroupKFold) else {}
    actual, expected = (
        make_pipeline(cls(scoring=scorer, cv=cv)).fit(X, y, **metadata)[0]
        for cls in (fastml.RidgeCV, PEERS["RidgeCV"])
    )
    assert_allclose(actual.best_score_, expected.best_score_)
    assert_allclose(actual.coef_, expected.coef_)


def test_polynomial_regression_routes_aliased_groups():
    cv = GroupKFold(2).set_split_request(groups="site")
    actual = make_pipeline(fastml.PolynomialRegression([1, 2], cv=cv)).fit(X, y, site=GROUPS)[0]
    expected = fastml.PolynomialRegression([1, 2], cv=list(cv.split(X, y, GROUPS))).fit(X, y)
    assert_allclose(actual.validation_errors_, expected.validation_errors_)


def test_unset_request_raises():
    estimator = fastml.Ridge().set_fit_request(sample_weight=None)
    with pytest.raises(UnsetMetadataPassedError, match=r"Ridge\.fit"):
        fastml.SequentialFeatureSelector(estimator).fit(X, y, sample_weight=WEIGHTS)


@pytest.mark.parametrize("name", ["RidgeCV", "PolynomialRegression", "SequentialFeatureSelector"])
def test_unrequested_metadata_raises(name):
    with pytest.raises(TypeError, match="not routed to any object"):
        make_model(name).fit(X, y, site=GROUPS)
    disabled = config_context(enable_metadata_routing=False)
    with disabled, pytest.raises(ValueError, match="enable_metadata_routing=True"):
        make_model(name).fit(X, y, site=GROUPS)


def test_source_with_different_fit_and_score_weights_raises():
    selector = fastml.SequentialFeatureSelector(
        fastml.Ridge().set_score_request(sample_weight=False)
    )
    with pytest.raises(TypeError, match="same sample_weight"):
        selector.fit(iter([(X, y)]), sample_weight=WEIGHTS)
