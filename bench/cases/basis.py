"""Polynomial and basis regression, against scikit-learn's pipelines."""

import numpy as np
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, PolynomialFeatures

import fastml
from bench.case import (
    Case,
    Implementation,
    PeerReference,
    Shape,
    Target,
    compute_relative_error,
    make_fastml_implementation,
)
from bench.cases.estimators import SKLEARN
from bench.data import build_dataset

LARGE_SHAPE, SMALL_SHAPE = Shape(500_000, 6), Shape(1_000, 2)
DEGREES = [1, 2, 3, 4]
FUNCTIONS = [np.sin, np.tanh, lambda X: X * X[:, :1]]


def make_nonlinear_regression(shape):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(shape.n, shape.d))
    return build_dataset(
        X, shape, y=X[:, 0] ** 3 + np.sin(X.sum(axis=1)) + rng.normal(size=shape.n)
    )


def make_polynomial_pipeline(regressor=None):
    return make_pipeline(PolynomialFeatures(3, include_bias=False), regressor or LinearRegression())


class InterleavedKFold:
    """The default folds of `PolynomialRegression`: row i is in fold i mod 5."""

    def get_n_splits(self, X=None, y=None, groups=None):
        return 5

    def split(self, X, y=None, groups=None):
        return PredefinedSplit(np.arange(len(X)) % self.get_n_splits()).split()


def make_degree_search():
    grid = {"polynomialfeatures__degree": DEGREES}
    return GridSearchCV(
        make_polynomial_pipeline(), grid, scoring="neg_mean_squared_error", cv=InterleavedKFold()
    )


def make_function_pipeline():
    transformer = FunctionTransformer(
        lambda X: np.hstack([function(np.asarray(X)) for function in FUNCTIONS])
    )
    return make_pipeline(transformer, LinearRegression())


def get_coef(model):
    model = getattr(model, "best_estimator_", model)
    return (model[-1] if hasattr(model, "steps") else model).coef_


def make_basis_case(name, make_fastml_model, make_peer_model, shapes, large_ratio):
    """The first of `shapes` is in the full run, and the others in the long run."""
    peer = Implementation(SKLEARN, lambda data: make_peer_model().fit(data.X, data.y))
    return Case(
        name,
        make_data=make_nonlinear_regression,
        implementations=[
            make_fastml_implementation(lambda data: make_fastml_model().fit(data.X, data.y)),
            peer,
        ],
        shapes={"targets": [shapes[0], SMALL_SHAPE], "memory": shapes[:1]},
        long_shapes={"targets": shapes[1:]},
        get_targets=lambda shape: [Target(2.5 if shape == SMALL_SHAPE else large_ratio)],
        compute_reference=PeerReference(peer, lambda model, data: get_coef(model)),
        compute_error=lambda model, expected: compute_relative_error(get_coef(model), expected),
    )


CASES = [
    make_basis_case(
        "PolynomialRegression",
        lambda: fastml.PolynomialRegression(3),
        make_polynomial_pipeline,
        [LARGE_SHAPE, LARGE_SHAPE._replace(form="pandas")],
        15,
    ),
    make_basis_case(
        "PolynomialRegression_ridge",
        lambda: fastml.PolynomialRegression(3, alpha=1.0),
        lambda: make_polynomial_pipeline(Ridge()),
        [LARGE_SHAPE],
        2,
    ),
    make_basis_case(
        "PolynomialRegression_degree",
        lambda: fastml.PolynomialRegression(DEGREES),
        make_degree_search,
        [Shape(100_000, 3)],
        15,
    ),
    make_basis_case(
        "BasisRegression",
        lambda: fastml.BasisRegression(FUNCTIONS),
        make_function_pipeline,
        [LARGE_SHAPE],
        2,
    ),
]
