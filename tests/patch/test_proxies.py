"""Patched code behaves as it does under scikit-learn, for every name that fastml shares."""

import doctest
import pickle
import re
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
from joblib import Parallel, delayed
from models import ARGUMENTS, make_sample
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import (
    config_context,
    decomposition,
    feature_selection,
    linear_model,
    manifold,
    pipeline,
)
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.utils import estimator_html_repr, get_tags
from sklearn.utils.discovery import all_estimators, all_functions
from sklearn.utils.estimator_checks import check_estimator

import fastml
from fastml import patched
from fastml.estimators._base import check_option
from fastml.estimators._patch.installation import find_sklearn_modules

pytestmark = [
    pytest.mark.usefixtures("read_report"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
    pytest.mark.filterwarnings("ignore::FutureWarning:sklearn"),
]

MODULES = find_sklearn_modules()
ORIGINALS = {name: getattr(import_module(module), name) for name, module in MODULES.items()}
CLASS_NAMES = [name for name, original in ORIGINALS.items() if isinstance(original, type)]
X, y = make_sample(fastml.Ridge())


class RoundedOutputChecker(doctest.OutputChecker):
    """scikit-learn's examples show numbers truncated to two or three digits."""

    def check_output(self, want, got, optionflags):
        expected, actual = (
            np.array(re.findall(r"-?\d+\.?\d*(?:e[-+]?\d+)?", text), float) for text in (want, got)
        )
        is_close = len(actual) == len(expected) > 0 and np.allclose(actual, expected, 0.01, 0.01)
        return is_close or super().check_output(want, got, optionflags)


def make_patched_model(name):
    arguments = {
        "Pipeline": {"steps": [("pca", patched.PCA(2)), ("ridge", patched.Ridge())]},
        "SequentialFeatureSelector": {"estimator": patched.LinearRegression()},
    }
    model = getattr(patched, name)(**(ARGUMENTS | arguments).get(name, {}))
    return model.set_params(random_state=0) if "random_state" in model.get_params() else model


def make_positive_sample(model):
    X, y = make_sample(model)
    if type(model).__name__ == "CCA":
        y = np.c_[y, X[:, 0] ** 2]
    return X + 2, y + 5


def get_output(model, X):
    for name in "predict", "transform":
        if hasattr(model, name):
            return getattr(model, name)(X)
    return model.embedding_


def test_table_has_every_shared_name():
    fastml.unpatch_sklearn()
    assert MODULES.keys() == dict(all_estimators() + all_functions()).keys() & {*fastml.__all__}


@pytest.mark.parametrize("name", MODULES)
def test_name_is_patched_and_restored(name):
    module = import_module(MODULES[name])
    fastml.patch_sklearn()  # a second call changes nothing
    proxy = getattr(module, name)
    assert proxy is getattr(patched, name) is pickle.loads(pickle.dumps(proxy))
    assert proxy is not ORIGINALS[name]
    fastml.unpatch_sklearn()
    assert getattr(module, name) is ORIGINALS[name]


@pytest.mark.parametrize("name", CLASS_NAMES)
def test_interface_is_that_of_sklearn(name):
    model = make_patched_model(name)
    original = ORIGINALS[name](**model.get_params(deep=False))
    assert isinstance(model, type(original)) and isinstance(original, type(model))
    assert issubclass(getattr(fastml, name), type(model))
    assert not isinstance(KNeighborsRegressor(), type(model))
    assert repr(clone(model)) == repr(original)
    assert get_tags(model) == get_tags(original)
    with config_context(enable_metadata_routing=True):
        assert str(model.get_metadata_routing()) == str(original.get_metadata_routing())
    assert {key for key in dir(model) if key[0] != "_"} == {
        key for key in dir(original) if key[0] != "_"
    }


@pytest.mark.parametrize("name", CLASS_NAMES)
def test_fit_is_accelerated_and_pickles(name, read_report):
    model = make_patched_model(name)
    X, y = make_positive_sample(model)
    assert model.fit(X, y) is model
    expected = get_output(model, X)
    report = read_report()
    assert f"{name}.fit was accelerated" in report and "ran scikit-learn" not in report
    page = estimator_html_repr(model)
    assert "Not fitted" not in page and f"{MODULES[name]}.{name}.html" in page
    stored = pickle.dumps(model)
    assert b"fastml.estimators" not in stored
    assert_array_equal(get_output(pickle.loads(stored), X), expected)
    fastml.unpatch_sklearn()
    assert_array_equal(get_output(pickle.loads(stored), X), expected)


@pytest.mark.parametrize("name", CLASS_NAMES)
def test_numeric_categoricals_stay_numbers(name):
    model = make_patched_model(name)
    X, y = make_positive_sample(model)
    numbers = pd.DataFrame(X, columns=[*"abcd"]).assign(b=np.arange(len(X)) % 3 * 2)
    table = numbers.astype({"b": "category"})
    expected = get_output(clone(model).fit(numbers, y), numbers)
    assert_allclose(get_output(model.fit(table, y), table), expected)
    assert table["b"].dtype == "category"


@pytest.mark.parametrize("name", MODULES)
def test_sklearn_docstring_example(name):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    runner = doctest.DocTestRunner(RoundedOutputChecker(), verbose=False, optionflags=flags)
    # LassoCV's example shows an unconverged fit. scikit-learn gives this value with tol=1e-14.
    docstring = ORIGINALS[name].__doc__.replace("-79.4755331", "-78.48693102")
    test = doctest.DocTestParser().get_doctest(docstring, {}, name, None, 0)
    results = runner.run(test)
    assert results.attempted and not results.failed


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("name", ["LinearRegression", "PCA"])
def test_sklearn_estimator_checks(name):
    check_estimator(getattr(patched, name)())


def test_result_is_that_of_fastml():
    scaled = X * [1e-9, 1, 1, 1e9]
    model = linear_model.LinearRegression().fit(scaled, y)
    expected = fastml.LinearRegression().fit(scaled, y)
    assert_array_equal(model.coef_, expected.coef_)
    assert_array_equal(model.singular_, expected.singular_)
    assert_array_equal(model.summary().std_errors, expected.summary().std_errors)
    model.coef_ = np.zeros(4)
    assert_allclose(model.predict(X), model.intercept_)


def test_meta_estimators():
    ransac = linear_model.RANSACRegressor(linear_model.LinearRegression(), random_state=0)
    expected = linear_model.RANSACRegressor(random_state=0).fit(X, y)
    assert_allclose(ransac.fit(X, y).predict(X), expected.predict(X))
    assert isinstance(expected.estimator_, linear_model.LinearRegression)

    steps = decomposition.PCA(2), linear_model.Ridge()
    model = pipeline.make_pipeline(*steps).fit(X, y)
    assert model[0] is steps[0] and model[1] is steps[1]
    assert_allclose(steps[1].predict(steps[0].transform(X)), model.predict(X))
    search = GridSearchCV(model, {"ridge__alpha": [1e-3, 1e3]}, error_score="raise").fit(X, y)
    assert search.best_params_ == {"ridge__alpha": 1e-3}


def test_nested_estimator_is_not_modified():
    estimator = linear_model.Ridge()
    expected = vars(estimator).copy()
    selector = feature_selection.SequentialFeatureSelector(estimator).fit(X, y)
    assert selector.estimator is estimator and vars(estimator) == expected


def test_sklearn_subclasses_are_instances():
    assert isinstance(linear_model.LogisticRegressionCV(), linear_model.LogisticRegression)
    assert isinstance(linear_model.Lasso(), linear_model.ElasticNet)
    subclass = type("Subclass", (patched.PCA,), {"__module__": "sklearn.example"})
    assert subclass.__bases__ == (ORIGINALS["PCA"],)


def test_user_subclasses(read_report):
    class Preset(linear_model.Ridge):
        def __init__(self, strength=2.0):
            super().__init__(alpha=strength)
            self.strength = strength

    class Shifted(linear_model.Ridge):
        def predict(self, X):
            return super().predict(X) + 100

    expected = ORIGINALS["Ridge"](2.0).fit(X, y).predict(X)
    assert_allclose(clone(Preset()).fit(X, y).predict(X), expected)
    assert Shifted().fit(X, y).score(X, y) < -100
    assert isinstance(Shifted(), linear_model.Ridge)
    assert not isinstance(Preset(), Shifted)
    report = read_report()
    assert "Preset.fit was accelerated" in report
    assert "Shifted.fit ran scikit-learn: the subclass overrides predict" in report


def test_original_instance_pickles_under_the_patch():
    labels = y > 0
    model = LinearDiscriminantAnalysis().fit(X, labels)  # imported before the patch
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(X), model.predict_proba(X))


def test_joblib_workers():
    models = Parallel(n_jobs=2)(delayed(linear_model.Ridge(alpha).fit)(X, y) for alpha in (1, 2))
    assert_array_equal(models[1].coef_, fastml.Ridge(2).fit(X, y).coef_)


def test_numbers_stored_as_text_in_y_are_parsed_by_sklearn():
    assert_allclose(
        linear_model.Ridge().fit(X, y.astype(str)).coef_, fastml.Ridge().fit(X, y).coef_
    )


def test_unsupported_input_runs_sklearn_then_fastml_again(read_report):
    model = manifold.Isomap(n_neighbors=8).fit(X).fit(X.astype(object))
    assert_allclose(model.transform(X), ORIGINALS["Isomap"](n_neighbors=8).fit(X).transform(X))
    assert "Isomap.fit ran scikit-learn: X has the dtype object" in read_report()
    assert_array_equal(model.fit(X).embedding_, fastml.Isomap(n_neighbors=8).fit(X).embedding_)


class LimitedRidge(fastml.Ridge):
    """A replacement that lacks most parameters, the solver "svd" and sparse input."""

    _accepts_sparse = False

    def __init__(self, alpha=1.0, solver="auto"):
        super().__init__(alpha, solver=solver)

    def fit(self, X, y):
        self.__init__(self.alpha, self.solver)
        check_option("solver", self.solver, ["auto"])
        return super().fit(X, y)


@pytest.mark.parametrize(
    ("parameters", "arguments", "reason"),
    [
        ({"positive": True}, {}, "fastml has no parameter 'positive'"),
        ({"solver": "svd"}, {}, "The 'solver' parameter"),
        ({}, {"sample_weight": y**2}, "fastml has no parameter 'sample_weight'"),
        ({}, {"X": sparse.csr_array(X)}, "X is sparse"),
    ],
)
def test_unsupported_call_runs_sklearn(parameters, arguments, reason, read_report, monkeypatch):
    monkeypatch.setattr(fastml, "Ridge", LimitedRidge)
    arguments = {"X": X, "y": y} | arguments
    model = linear_model.Ridge().fit(X, -y).set_params(**parameters).fit(**arguments)
    expected = ORIGINALS["Ridge"](**parameters).fit(**arguments)
    # `LimitedRidge.fit` assigns the parameters that only its base class declares.
    hidden_parameters = vars(LimitedRidge()).keys() - expected.get_params().keys()
    assert vars(model).keys() - hidden_parameters == vars(expected).keys()
    assert_array_equal(model.predict(X), expected.predict(X))
    assert f"accelerated\nfastml: Ridge.fit ran scikit-learn: {reason}" in read_report()


def test_unsupported_nested_estimator_runs_sklearn(read_report):
    feature_selection.SequentialFeatureSelector(KNeighborsRegressor(), cv=2).fit(X, y)
    assert "KNeighborsRegressor is not a patched class" in read_report()


def test_numeric_strings_are_parsed():
    table = pd.DataFrame(X, columns=[*"abcd"])
    expected = ORIGINALS["Ridge"]().fit(table, y).predict(table)
    text = table.astype(str)
    assert_allclose(linear_model.Ridge().fit(text, y).predict(table), expected)
    assert_allclose(linear_model.Ridge().fit(table, y).predict(text), expected)


@pytest.mark.parametrize(
    ("alpha", "data", "message"),
    [
        (-1, X, "'alpha' parameter of Ridge must be"),
        (1, X * np.nan, "contains NaN"),
        (1, pd.DataFrame({"a": ["p", "q"] * 18}), "could not convert string to float"),
    ],
)
def test_errors_propagate_and_keep_the_model(alpha, data, message):
    model = linear_model.Ridge().fit(X, y)
    expected = model.predict(X)
    with pytest.raises(ValueError, match=message) as raised:
        model.set_params(alpha=alpha).fit(data, y)
    assert "UnsupportedCallError" not in repr(raised.value.__context__)
    assert_array_equal(model.predict(X), expected)


def test_partial_fit_continues_across_libraries():
    model = linear_model.SGDRegressor(shuffle=False)
    expected = ORIGINALS["SGDRegressor"](shuffle=False)
    for batch in X, X.astype(object), X:
        model.partial_fit(batch, y)
        expected.partial_fit(batch, y)
    assert_allclose(model.coef_, expected.coef_)


def test_function_reads_sparse_input(read_report):
    actual = feature_selection.f_regression(sparse.csr_array(X), y)
    assert_allclose(actual, ORIGINALS["f_regression"](X, y))
    assert "f_regression was accelerated" in read_report()


@pytest.mark.parametrize("C", [0.05, 20, np.inf])
def test_deprecated_inverse_penalty_is_converted(C, read_report):
    labels = (y + np.random.default_rng(0).normal(0, y.std(), len(y)) > y.mean()).astype(int)
    expected = ORIGINALS["LogisticRegression"](C=C, solver="newton-cholesky", tol=1e-12)
    model = patched.LogisticRegression(C=C)
    parameters = model.get_params()
    model = pickle.loads(pickle.dumps(model.fit(X, labels)))
    assert model.get_params() == parameters
    assert_allclose(model.coef_, expected.fit(X, labels).coef_, 1e-6, 1e-8)
    steps = patched.make_pipeline(patched.StandardScaler(), model).fit(X, labels)
    assert steps[-1].get_params() == parameters
    assert_allclose(
        patched.cross_val_score(model, X, labels, scoring="neg_log_loss"),
        patched.cross_val_score(
            patched.LogisticRegression(alpha=1 / C), X, labels, scoring="neg_log_loss"
        ),
    )
    assert "ran scikit-learn" not in read_report()


@pytest.mark.parametrize("parameters", [{"C": 0}, {"C": np.nan}, {"C": 2, "alpha": 3}])
def test_invalid_inverse_penalty_raises_the_error_of_scikit_learn(parameters):
    with pytest.raises(ValueError, match="'C'"):
        patched.LogisticRegression(**parameters).fit(X, y > y.mean())
