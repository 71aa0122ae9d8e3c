"""LinearDiscriminantAnalysis as a drop-in for scikit-learn's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets
from sklearn.covariance import OAS, ledoit_wolf
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis as Reference
from sklearn.metrics import accuracy_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastml import LinearDiscriminantAnalysis as LDA

DATA = {
    name: getattr(datasets, f"load_{name}")(return_X_y=True)
    for name in ("digits", "wine", "breast_cancer")
}
DATA["wide"] = DATA["digits"][0][:50], DATA["digits"][1][:50]


class StandardizedLedoitWolf:
    """scikit-learn's `shrinkage="auto"`, with `default_std` instead of 1 for a constant column."""

    def __init__(self, default_std):
        self.default_std = default_std

    def fit(self, X):
        std = np.where(X.std(axis=0) > 0, X.std(axis=0), self.default_std)
        self.covariance_ = ledoit_wolf(X / std)[0] * np.outer(std, std)


def make_uneven_priors(y):
    priors = np.arange(1.0, y.max() + 2)
    return priors / priors.sum()


@parametrize_with_checks([LDA(), LDA(solver="lsqr", shrinkage="auto")])
def test_estimator_contract(estimator, check):
    check(estimator)


@pytest.mark.parametrize("solver", ["svd", "eigen", "lsqr"])
@pytest.mark.parametrize("has_priors", [False, True])
@pytest.mark.parametrize("name", ["digits", "wine", "breast_cancer"])
def test_every_solver_matches_the_default_of_scikit_learn(name, has_priors, solver):
    X, y = DATA[name]
    priors = make_uneven_priors(y) if has_priors else None
    model, reference = LDA(solver, priors=priors).fit(X, y), Reference(priors=priors).fit(X, y)
    for attribute in ("coef_", "intercept_", "means_", "xbar_", "explained_variance_ratio_"):
        assert_allclose(getattr(model, attribute), getattr(reference, attribute), atol=1e-8)
    signs = np.sign(np.sum(model.scalings_ * reference.scalings_, axis=0))
    assert_allclose(model.transform(X) * signs, reference.transform(X), atol=1e-8)
    assert_allclose(model.decision_function(X), reference.decision_function(X), atol=1e-7)
    assert_allclose(model.predict_proba(X), reference.predict_proba(X), atol=1e-8)
    assert_array_equal(model.predict(X), reference.predict(X))
    assert hasattr(model, "covariance_") == (solver != "svd")


@pytest.mark.parametrize(
    "option",
    [{"shrinkage": s} for s in (0.2, 1.0, "auto")] + [{"covariance_estimator": OAS()}],
    ids=str,
)
@pytest.mark.parametrize("has_priors", [False, True])
@pytest.mark.parametrize("name", DATA)
def test_regularization_matches_scikit_learn(name, has_priors, option):
    X, y = DATA[name]
    option = option | {"priors": make_uneven_priors(y) if has_priors else None}
    model = LDA(store_covariance=True, **option).fit(X, y)
    if option.get("shrinkage") == "auto":
        variances = np.mean([X[y == k].var(axis=0) for k in np.unique(y)], axis=0)
        estimator = StandardizedLedoitWolf(np.sqrt(np.where(variances > 0, variances, 1)))
        option = option | {"shrinkage": None, "covariance_estimator": estimator}
    reference = Reference("lsqr", **option).fit(X, y)
    assert_allclose(model.covariance_, reference.covariance_, atol=1e-11)
    assert_allclose(model.predict_proba(X), reference.predict_proba(X), atol=1e-6)


def test_tables_and_text_labels():
    X, y = datasets.load_wine(return_X_y=True, as_frame=True)
    y = y.map({0: "c", 1: "a", 2: "b"})
    model = LDA(n_components=1).set_output(transform="pandas").fit(X.astype(np.float32), y)
    assert list(model.transform(X)) == ["lineardiscriminantanalysis0"]
    assert model.coef_.dtype == np.float32
    assert_array_equal(model.predict(X), y)


def test_priors_are_rescaled_with_a_warning():
    with pytest.warns(UserWarning, match="do not sum to 1"):
        assert_allclose(LDA(priors=[1, 1, 2]).fit(*DATA["wine"]).priors_, [0.25, 0.25, 0.5])


def test_a_covariance_estimator_excludes_shrinkage_and_weights():
    X, y = DATA["wine"]
    with pytest.raises(ValueError, match="not both"):
        LDA(shrinkage=0.1, covariance_estimator=OAS()).fit(X, y)
    with pytest.raises(ValueError, match="sample_weight"):
        LDA(covariance_estimator=OAS()).fit(X, y, np.ones(len(y)))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("n_classes", [3, 40])
def test_edited_attributes_are_used(dtype, n_classes):
    X = np.random.default_rng(0).normal(2, size=(200, 4)).astype(dtype)
    model = LDA().fit(X, np.arange(200) % n_classes)
    model.intercept_[0] += 0.5
    model.scalings_ = -model.scalings_
    model.xbar_ = np.zeros(4)
    model.classes_ = model.classes_ + 10
    scores = X.astype(float) @ model.coef_.T + model.intercept_
    np.testing.assert_allclose(model.decision_function(X), scores, atol=1e-5)
    np.testing.assert_array_equal(model.predict(X), scores.argmax(axis=1) + 10)
    np.testing.assert_allclose(model.transform(X), X @ model.scalings_, atol=1e-5)


@pytest.mark.parametrize("names", [[3, 5, 8], [3.0, 5.0, 8.0], ["a", "b", "c"]])
def test_score_is_the_weighted_accuracy(names):
    X, y = datasets.load_wine(return_X_y=True)
    X, labels, weights = X[:, :2], np.array(names)[y], X[:, 2]
    model = LDA().fit(X[y < 2], labels[y < 2])
    expected = accuracy_score(labels, model.predict(X), sample_weight=weights)
    assert model.score(X, labels.tolist(), weights) == pytest.approx(expected)
    with pytest.raises(ValueError, match="strings and numbers"):
        model.score(X, y if names[0] == "a" else y.astype(str))
