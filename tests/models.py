"""Every estimator, set up for a small data set, for the tests that treat them all alike."""

import numpy as np
from sklearn.base import is_classifier

import fastml
from fastml.estimators._base import Estimator


def growth(x, rate):
    return np.exp(rate * x[:, 0])


ARGUMENTS = {
    "BasisRegression": {"basis": fastml.GaussianBasis(3)},
    "CCA": {"n_components": 1},
    "FactorAnalysis": {"n_components": 1},
    "Isomap": {"n_neighbors": 8},
    "KMeans": {"n_clusters": 3},
    "KernelPCA": {"n_components": 2, "kernel": "rbf", "fit_inverse_transform": True},
    "LinearDiscriminantAnalysis": {"store_covariance": True},
    "LocallyLinearEmbedding": {"n_neighbors": 8},
    "NMF": {"n_components": 2},
    "NonlinearRegression": {"model": growth, "p0": [0.1]},
    "PCA": {"n_components": 2},
    "RidgeCV": {"store_cv_results": True},
    "SequentialFeatureSelector": {"estimator": fastml.LinearRegression()},
    "SpectralEmbedding": {"n_neighbors": 8},
    "TSNE": {"perplexity": 5, "max_iter": 250},
    "UMAP": {"n_epochs": 12},
}
# As in scikit-learn, their `fit_transform` returns the scores of X and of y.
CROSS_DECOMPOSITIONS = ("CCA", "PLSRegression")
NAMES = [
    name
    for name in fastml.__all__
    if isinstance(public := getattr(fastml, name), type) and issubclass(public, Estimator)
]


def make_model(name, **changes):
    model = getattr(fastml, name)(**ARGUMENTS.get(name, {}) | changes)
    return model.set_params(random_state=0) if "random_state" in model.get_params() else model


def make_streaming_models():
    """Return the models that have `partial_fit`. RidgeCV needs an integer `cv` for it."""
    models = (make_model(name) for name in NAMES)
    return [*(model for model in models if hasattr(model, "partial_fit")), fastml.RidgeCV(cv=3)]


def make_sample(model, n=36, d=4):
    """Return X of shape (n, d), and labels or targets for `model`."""
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (n, d)) + rng.uniform(-1, 1, (n, 1))
    if model.__sklearn_tags__().input_tags.positive_only:
        X = abs(X)
    y = X @ np.linspace(1, -0.5, d) + 0.1 * rng.normal(size=n)
    if model.__sklearn_tags__().target_tags.positive_only:
        y = np.exp(y)
    return X, y.argsort().argsort() * 3 // n if is_classifier(model) else y


def compute_output(model, X):
    if isinstance(model, fastml.SpectralEmbedding):  # which cannot embed new rows
        return model.fit_transform(X)
    return model.transform(X) if hasattr(model, "transform") else model.predict(X)
