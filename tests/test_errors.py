"""Errors have the type and the key phrase of scikit-learn's for the same condition."""

import re

import numpy as np
import pandas as pd
import pytest
from models import ARGUMENTS, CROSS_DECOMPOSITIONS, NAMES, compute_output, make_model, make_sample
from peers import PEERS
from scipy.sparse import csr_array
from sklearn.utils.validation import has_fit_parameter

pytestmark = pytest.mark.filterwarnings("ignore")

ONES = np.ones(36)
ALL = list(PEERS)
REGRESSORS = ["LinearRegression", "Ridge", "RidgeCV", "SGDRegressor"]
LDA, LLE = "LinearDiscriminantAnalysis", "LocallyLinearEmbedding"
SELECTOR = "SequentialFeatureSelector"
SUPERVISED = [*REGRESSORS, LDA]
WEIGHTED = [name for name in PEERS if has_fit_parameter(PEERS[name], "sample_weight")]
INDUCTIVE = [
    name for name in PEERS if name not in ("ClassicalMDS", "MDS", "SpectralEmbedding", "TSNE")
]
DENSE = ["FastICA", "FactorAnalysis", LDA, "ClassicalMDS", "MDS", LLE]
NOT_TSNE = [name for name in PEERS if name != "TSNE"]  # scikit-learn's checks perplexity first


def drop_nan_tolerant(names):
    return [name for name in names if name != "StandardScaler"]


def replace_row(array, value):
    array = array.astype(object if isinstance(value, str) else type(value))
    array[3] = value
    return array


def fit_with_X(convert):
    return lambda model, X, y: model.fit(convert(X), y)


def fit_with_y(convert):
    return lambda model, X, y: model.fit(X, convert(y))


def fit_with_rows(row_count):
    return lambda model, X, y: model.fit(X[:row_count], y[:row_count])


def fit_with_weights(weights):
    return lambda model, X, y: model.fit(X, y, sample_weight=weights)


def fit_with_params(**params):
    return lambda model, X, y: model.set_params(**params).fit(X, y)


def predict_with_X(convert):
    return lambda model, X, y: compute_output(model.fit(X, y), convert(X))


def predict_reordered_columns(model, X, y):
    table = pd.DataFrame(X, columns=list("abcd"))
    compute_output(model.fit(table, y), table[list("abdc")])


# The key phrase, the estimators, and a call that raises it.
CASES = [
    ("Input X contains NaN", drop_nan_tolerant(ALL), fit_with_X(lambda X: replace_row(X, np.nan))),
    ("Input X contains infinity", ALL, fit_with_X(lambda X: replace_row(X, np.inf))),
    ("Input X contains NaN", REGRESSORS, fit_with_X(lambda X: csr_array(replace_row(X, np.nan)))),
    (
        "Input X contains NaN",
        drop_nan_tolerant(INDUCTIVE),
        predict_with_X(lambda X: replace_row(X, np.nan)),
    ),
    ("Input y contains NaN", SUPERVISED, fit_with_y(lambda y: replace_row(y, np.nan))),
    ("Input y contains infinity", SUPERVISED, fit_with_y(lambda y: replace_row(y, np.inf))),
    ("could not convert string to float: 'a'", ALL, fit_with_X(lambda X: replace_row(X, "a"))),
    ("Complex data not supported", ALL, fit_with_X(lambda X: X * 1j)),
    ("Sparse data was passed for X, but dense data is required", DENSE, fit_with_X(csr_array)),
    ("Expected 2D array, got 1D array instead", ALL, fit_with_X(lambda X: X[:, 0])),
    (
        "Expected 2D array, got scalar array instead",
        sorted(set(NOT_TSNE) - set(CROSS_DECOMPOSITIONS)),
        fit_with_X(np.sum),
    ),
    ("Found array with dim 3, while dim <= 2", ALL, fit_with_X(lambda X: X[..., None])),
    ("Found array with 0 feature(s) (shape=(36, 0))", ALL, fit_with_X(lambda X: X[:, :0])),
    ("Found array with 1 feature(s) (shape=(36, 1))", [SELECTOR], fit_with_X(lambda X: X[:, :1])),
    ("Found array with 0 sample(s) (shape=(0, 4))", NOT_TSNE, fit_with_rows(0)),
    ("Found array with 1 sample(s) (shape=(1, 4))", ["FastICA", LDA], fit_with_rows(1)),
    (
        "Found input variables with inconsistent numbers of samples: [36, 35]",
        [*SUPERVISED, SELECTOR],
        fit_with_y(lambda y: y[1:]),
    ),
    ("estimator requires y to be passed", SUPERVISED, fit_with_y(lambda y: None)),
    ("y should be a 1d array", ["SGDRegressor", LDA], fit_with_y(lambda y: np.c_[y, y])),
    ("Unknown label type", [LDA], fit_with_y(lambda y: y + 0.5)),
    ("sample_weight.shape == (35,), expected (36,)", WEIGHTED, fit_with_weights(ONES[1:])),
    ("Sample weights must be 1D array or scalar", WEIGHTED, fit_with_weights(np.c_[ONES, ONES])),
    ("must contain at least one non-zero number", WEIGHTED, fit_with_weights(0 * ONES)),
    ("Input sample_weight contains NaN", WEIGHTED, fit_with_weights(np.nan * ONES)),
    (
        "Negative values in data passed to `sample_weight`",
        ["LinearRegression"],
        fit_with_weights(-ONES),
    ),
    ("instance is not fitted yet", INDUCTIVE, lambda model, X, y: compute_output(model, X)),
    ("X has 3 features, but", INDUCTIVE, predict_with_X(lambda X: X[:, :3])),
    (
        "Feature names must be in the same order",
        [name for name in INDUCTIVE if name != "Isomap"],  # scikit-learn's Isomap only warns
        predict_reordered_columns,
    ),
    ("n_components=5 must be between 0 and min(", ["PCA"], fit_with_params(n_components=5)),
    ("n_components cannot be larger than min(", [LDA], fit_with_params(n_components=3)),
    ("output dimension must be less than or equal", [LLE], fit_with_params(n_components=5)),
    ("'n_components' should be inferior to 4", ["TSNE"], fit_with_params(n_components=4)),
    ("n_samples=36 should be >= n_clusters=50", ["KMeans"], fit_with_params(n_clusters=50)),
    ("Expected n_neighbors < n_samples", ["Isomap", LLE], fit_with_params(n_neighbors=50)),
    ("must be less than n_samples (36)", ["TSNE"], fit_with_params(perplexity=50)),
    ("Cannot have number of splits n_splits=50", [SELECTOR], fit_with_params(cv=50)),
    ("must be < n_features", [SELECTOR], fit_with_params(n_features_to_select=4)),
    ("tol must be strictly positive", [SELECTOR], fit_with_params(tol=-1)),
    ("number of penalties do not correspond", ["Ridge"], fit_with_params(alpha=ONES)),
    ("alphas[0] == -1.0, must be > 0.0", ["RidgeCV"], fit_with_params(alphas=[-1.0, 1])),
    ("priors must be non-negative", [LDA], fit_with_params(priors=[-1, 1, 1])),
    ("w_init has invalid shape -- should be", ["FastICA"], fit_with_params(w_init=np.eye(2))),
    ("2-dimensional and square", ["ClassicalMDS", "MDS"], fit_with_params(metric="precomputed")),
    ("Cannot fit_inverse_transform with", ["KernelPCA"], fit_with_params(kernel="precomputed")),
    ("modified LLE requires", [LLE], fit_with_params(method="modified", n_neighbors=1)),
    ("n_neighbors must be greater than", [LLE], fit_with_params(method="hessian", n_neighbors=3)),
    (
        "alpha must be > 0 since learning_rate is 'optimal'",
        ["SGDRegressor"],
        fit_with_params(learning_rate="optimal", alpha=0),
    ),
]
# These are validated only where they have an effect.
UNCHECKED_PARAMETERS = {"n_jobs", "random_state", "verbose", "l1_ratio"}
# Without these, a check of two parameters together would raise first.
COMPATIBLE_PARAMS = {"cv": {"store_cv_results": False}, "radius": {"n_neighbors": None}}


def make_peer(name):
    return PEERS[name](**ARGUMENTS.get(name, {}))


def capture_error(call, model, phrase):
    with pytest.raises((ValueError, TypeError), match=re.escape(phrase)) as raised:
        call(model, *make_sample(model))
    return raised.value


@pytest.mark.parametrize(
    ("phrase", "name", "call"),
    [(phrase, name, call) for phrase, names, call in CASES for name in names],
)
def test_error_matches_scikit_learn(phrase, name, call):
    expected = capture_error(call, make_peer(name), phrase)
    assert type(capture_error(call, make_model(name), phrase)) is type(expected)


@pytest.mark.parametrize("value", ["invalid", object()], ids=["text", "object"])
@pytest.mark.parametrize("name", PEERS)
def test_invalid_parameter_matches_scikit_learn(name, value):
    parameters = make_peer(name).get_params(deep=False)
    deprecated = {key for key, default in parameters.items() if str(default) == "deprecated"}
    for parameter in parameters.keys() - UNCHECKED_PARAMETERS - deprecated:
        compatible = COMPATIBLE_PARAMS.get(parameter, {})
        params = {key: compatible[key] for key in compatible.keys() & parameters.keys()}
        call = fit_with_params(**params, **{parameter: value})
        phrase = f"The {parameter!r} parameter of {name} must be"
        if (parameter, value) == ("metric", "invalid") and name.endswith("MDS"):
            continue  # scikit-learn's raises it for another function
        for model in make_peer(name), make_model(name):
            error = capture_error(call, model, phrase)
            assert isinstance(error, ValueError) and isinstance(error, TypeError), parameter


@pytest.mark.parametrize("name", ["KMeans", "FastICA", "SGDRegressor"])
def test_invalid_random_state_is_named(name):
    phrase = f"The 'random_state' parameter of {name} must be"
    assert "Got -1" in str(
        capture_error(fit_with_params(random_state=-1), make_model(name), phrase)
    )


@pytest.mark.parametrize("name", drop_nan_tolerant(NAMES))
def test_nan_error_names_the_column_and_row(name):
    X, y = make_sample(make_model(name))
    X[5, 0] = np.nan
    with pytest.raises(ValueError, match=r"Input X contains NaN.*column 'a', row 5"):
        make_model(name).fit(pd.DataFrame(X, columns=list("abcd")), y)
