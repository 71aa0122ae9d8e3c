"""Every estimator compared with scikit-learn's of the same name, and in its meta-estimators."""

import inspect

import numpy as np
import pandas as pd
import polars as pl
import pytest
from models import ARGUMENTS, CROSS_DECOMPOSITIONS, NAMES, compute_output, make_model, make_sample
from numpy.testing import assert_allclose
from peers import PEERS
from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_html_repr

import fastml

pytestmark = [
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
    pytest.mark.filterwarnings("ignore::FutureWarning:sklearn"),
]

# As docs/differences.md lists them.
OTHER_DEFAULTS = {("SGDRegressor", "eta0"), ("TruncatedSVD", "algorithm")}

INDUCTIVE = [name for name in NAMES if name != "SpectralEmbedding"]
TRANSFORMERS = [
    name
    for name in NAMES
    if hasattr(make_model(name), "transform") and name not in CROSS_DECOMPOSITIONS
]
COLUMNS = list("abcd")


def get_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return {
        parameter.name: parameter
        for parameter in parameters
        if str(parameter.default) != "deprecated"
    }


def list_positional(parameters):
    return [
        name
        for name, parameter in parameters.items()
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]


@pytest.mark.parametrize("name", PEERS)
def test_parameters_and_defaults(name):
    actual, expected = get_parameters(getattr(fastml, name)), get_parameters(PEERS[name])
    assert expected.keys() - actual.keys() == set()
    assert list_positional(actual)[: len(list_positional(expected))] == list_positional(expected)
    differing = {key for key in expected if actual[key].default != expected[key].default}
    assert {(name, key) for key in differing} <= OTHER_DEFAULTS


@pytest.mark.parametrize("name", PEERS)
def test_methods_and_fitted_attributes(name):
    X, y = make_sample(make_model(name))
    X = pd.DataFrame(X, columns=COLUMNS)
    model, peer = make_model(name).fit(X, y), PEERS[name](**ARGUMENTS.get(name, {})).fit(X, y)
    mismatches = []
    for key in dir(peer):
        value = getattr(peer, key, None)
        is_public = not key.startswith("_") and (key.endswith("_") or inspect.ismethod(value))
        if not (is_public and hasattr(peer, key)):
            continue
        if not hasattr(model, key):
            mismatches.append((key, "missing"))
        elif inspect.ismethod(value):
            expected = list_positional(get_parameters(value))
            if list_positional(get_parameters(getattr(model, key)))[: len(expected)] != expected:
                mismatches.append((key, expected))
        elif isinstance(value, np.ndarray | np.number | int | float):
            actual, value = np.asarray(getattr(model, key)), np.asarray(value)
            if (actual.shape, actual.dtype) != (value.shape, value.dtype):
                mismatches.append((key, actual.shape, actual.dtype, value.shape, value.dtype))
    assert mismatches == []


@pytest.mark.parametrize(
    ("name", "attributes", "methods"),
    [
        ("LinearRegression", "coef intercept", "predict"),
        ("KMeans", "cluster_centers", "predict transform"),
        ("PCA", "components mean explained_variance noise_variance", "transform score_samples"),
        ("FactorAnalysis", "components mean noise_variance", "transform score_samples"),
        ("FastICA", "components mean", "transform"),
        ("LinearDiscriminantAnalysis", "coef intercept classes", "predict predict_proba"),
    ],
)
def test_attributes_assigned_without_a_fit_make_a_model(name, attributes, methods):
    X, y = make_sample(model := make_model(name))
    peer = PEERS[name](**ARGUMENTS.get(name, {})).fit(X, y)
    for key in attributes.split():
        setattr(model, f"{key}_", getattr(peer, f"{key}_"))
    for method in methods.split():
        assert_allclose(getattr(model, method)(X), getattr(peer, method)(X), atol=1e-9)
        with pytest.raises(ValueError, match=r"3 (columns|features)"):
            getattr(model, method)(X[:, :3])


@pytest.mark.parametrize("name", INDUCTIVE)
def test_in_a_searched_pipeline(name):
    X, y = make_sample(make_model(name))
    last = [("ridge", fastml.Ridge())] * (name in TRANSFORMERS)
    scaler = StandardScaler(
        with_mean=not make_model(name).__sklearn_tags__().input_tags.positive_only
    )
    pipeline = Pipeline([("scale", scaler), ("model", make_model(name)), *last])
    grid = {"scale__with_std": [False, True], "model": [make_model(name)]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(X, y)
    assert np.isfinite(search.cv_results_["mean_test_score"]).all()
    chosen = clone(pipeline).set_params(**search.best_params_)
    assert_allclose(search.predict(X), chosen.fit(X, y).predict(X))


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("name", INDUCTIVE)
def test_column_names(name, table):
    X, y = make_sample(make_model(name))
    columns = dict(zip(COLUMNS, X.T, strict=True))
    model = make_model(name).fit(table(columns), y)
    assert model.feature_names_in_.tolist() == COLUMNS
    assert_allclose(
        compute_output(model, table(columns)),
        compute_output(make_model(name).fit(X, y), X),
        atol=1e-9,
    )
    with pytest.raises(ValueError, match="feature names"):
        compute_output(model, table(columns)[COLUMNS[::-1]])


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_set_output_in_a_column_transformer(name, library):
    X, y = make_sample(make_model(name), d=5)
    table = library.DataFrame(dict(zip("abcde", X.T, strict=True)))
    if library is pd:
        table.index = table.index[::-1] + 100
    transformer = ColumnTransformer([("model", make_model(name), COLUMNS)], remainder="passthrough")
    transformer.set_output(transform=library.__name__)
    model = make_model(name)
    expected = model.fit_transform(table[COLUMNS], y), model.transform(table[COLUMNS])
    names = [f"model__{column}" for column in model.get_feature_names_out()]
    results = transformer.fit_transform(table, y), transformer.transform(table)
    for actual, values in zip(results, expected, strict=True):
        assert isinstance(actual, library.DataFrame)
        assert list(actual.columns) == [*names, "remainder__e"]
        assert library is pl or actual.index.equals(table.index)
        assert_allclose(actual.to_numpy(), np.c_[values, X[:, 4]], atol=1e-9)


@pytest.mark.parametrize("name", NAMES)
def test_html_repr(name):
    model = make_model(name)
    X, y = make_sample(model)
    assert "Not fitted" in estimator_html_repr(model)
    states = [clone(model).fit(X, y)]
    if hasattr(model, "partial_fit"):
        states.append(clone(model).partial_fit(X, y))
    for fitted in states:
        for estimator in (fitted, make_pipeline(fitted)):
            page = estimator_html_repr(estimator)
            assert name in page and "Not fitted" not in page


@pytest.mark.parametrize("name", ["PCA", "FactorAnalysis", "LinearDiscriminantAnalysis"])
def test_routed_weights_pass_by_a_step_that_takes_none_in_scikit_learn(name):
    X, y = make_sample(make_model(name))
    with config_context(enable_metadata_routing=True):
        last = fastml.Ridge().set_fit_request(sample_weight=True)
        for weights in None, np.arange(len(X)):
            first = make_model(name)
            if weights is not None:
                first.set_fit_request(sample_weight=True)
            make_pipeline(first, last).fit(X, y, sample_weight=np.arange(len(X)))
            assert_allclose(first.transform(X), make_model(name).fit(X, y, weights).transform(X))


@pytest.mark.parametrize("cv", [3, GroupKFold(2)])
def test_routed_metadata_reaches_inner_folds(cv):
    X, y = make_sample(fastml.Ridge())
    params = {"groups": np.arange(len(X)) % 6, "sample_weight": np.arange(len(X)) % 5 + 1.0}

    def compute_scores(classes):
        def request_weights(model):
            return model.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)

        selector = classes["SequentialFeatureSelector"](request_weights(classes["Ridge"]()), cv=cv)
        pipeline = make_pipeline(selector, request_weights(classes["RidgeCV"](cv=cv)))
        return cross_val_score(pipeline, X, y, cv=GroupKFold(3), params=params, error_score="raise")

    with config_context(enable_metadata_routing=True):
        assert_allclose(
            compute_scores({name: getattr(fastml, name) for name in PEERS}), compute_scores(PEERS)
        )
