"""Ridge penalty selection and feature selection."""

from functools import cache, partial
from importlib import import_module

import numpy as np
from scipy import stats
from sklearn import feature_selection
from sklearn.linear_model import LinearRegression

import fastml
from bench import data as datasets
from bench.case import (
    Case,
    Implementation,
    PeerReference,
    Shape,
    Target,
    make_fastml_implementation,
)
from bench.cases.estimators import SKLEARN, make_implementations
from bench.cases.fits import SMALL_SHAPE, compute_coef_error, compute_reference_coef
from bench.cases.one_pass import STANDARD_SHAPES, TYPICAL_SHAPE

ALPHAS = np.logspace(-3, 3, 20)
SELECTION_SHAPE = Shape(50_000, 40)


def make_shape_targets(shape, ratio):
    return lambda other_shape: [Target(ratio if other_shape.n >= shape.n else 2.5, against=SKLEARN)]


def make_ridge_case(name, shape, cv):
    # Adjacent alphas tie within rounding error, so each model is checked at its own `alpha_`.
    return Case(
        name,
        datasets.make_regression,
        make_implementations("linear_model", "RidgeCV", intelex=False, alphas=ALPHAS, cv=cv),
        {"targets": [shape, SMALL_SHAPE]},
        long_shapes={"targets": [TYPICAL_SHAPE], "memory": [TYPICAL_SHAPE]},
        get_targets=make_shape_targets(shape, 50),
        compute_reference=lambda data: cache(partial(compute_reference_coef, data)),
        compute_error=lambda model, get_coef: compute_coef_error(model, get_coef(model.alpha_)),
        tolerance=1e-8,
    )


def make_filter_case(name, make_data, compute_reference):
    def make_call(package):
        return lambda data: getattr(import_module(package), name)(data.X, data.y)[0]

    return Case(
        name,
        make_data,
        [
            make_fastml_implementation(make_call("fastml")),
            Implementation(SKLEARN, make_call("sklearn.feature_selection")),
        ],
        {"targets": [TYPICAL_SHAPE, SMALL_SHAPE]},
        long_shapes={"targets": STANDARD_SHAPES, "memory": [TYPICAL_SHAPE]},
        get_targets=lambda shape: [Target(2)],
        compute_reference=compute_reference,
        tolerance=1e-6,
        count_flops=lambda shape: 0,
    )


def compute_reference_f_regression(data):
    r = stats.pearsonr(data.X_float64.T, data.y, axis=1)[0]
    return r**2 / (1 - r**2) * (len(data.y) - 2)


def compute_reference_f_classif(data):
    return stats.f_oneway(*(data.X_float64[data.y == k] for k in np.unique(data.y)))[0]


def select_features(package, data):
    selected_count = data.X_float64.shape[1] // 4
    selector = package.SequentialFeatureSelector(
        LinearRegression(), n_features_to_select=selected_count
    )
    return selector.fit(data.X, data.y).get_support()


SELECTOR_PEER = Implementation(SKLEARN, partial(select_features, feature_selection))

CASES = [
    make_ridge_case("RidgeCV", TYPICAL_SHAPE, None),
    make_ridge_case("RidgeCV_5_fold", Shape(100_000, 64), 5),
    make_filter_case("f_regression", datasets.make_regression, compute_reference_f_regression),
    make_filter_case("f_classif", datasets.make_classification, compute_reference_f_classif),
    Case(
        "SequentialFeatureSelector",
        datasets.make_regression,
        [
            make_fastml_implementation(lambda data: select_features(fastml, data)),
            SELECTOR_PEER,
        ],
        {"targets": [SELECTION_SHAPE, SMALL_SHAPE]},
        get_targets=make_shape_targets(SELECTION_SHAPE, 1_000),
        compute_reference=PeerReference(SELECTOR_PEER),
    ),
]
