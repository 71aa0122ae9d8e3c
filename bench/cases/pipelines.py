"""Whole jobs: scaling, PCA and ridge regression in a pipeline, and its cross-validation."""

from functools import partial
from types import SimpleNamespace

import numpy as np
from sklearn import decomposition, linear_model, model_selection, pipeline, preprocessing

import fastml
from bench import data as datasets
from bench.case import (
    Case,
    Implementation,
    Shape,
    Target,
    compute_relative_error,
    make_fastml_implementation,
)
from bench.cases.estimators import SKLEARN, make_implementations
from bench.cases.fits import SMALL_SHAPE, make_fit_targets
from bench.cases.predictions import make_method_case

JOB_SHAPE = Shape(400_000, 50)
SHAPES = {"targets": [JOB_SHAPE, Shape(1_000, 12)]}
LONG_SHAPES = {"targets": [Shape(200_000, 33, "pandas")]}
SKLEARN_NAMES = SimpleNamespace(
    StandardScaler=preprocessing.StandardScaler,
    PCA=partial(decomposition.PCA, svd_solver="covariance_eigh"),
    Ridge=linear_model.Ridge,
    make_pipeline=pipeline.make_pipeline,
    cross_val_score=model_selection.cross_val_score,
)


def build_pipeline(library, component_count=None):
    reduction = [library.PCA(component_count)] if component_count else []
    return library.make_pipeline(library.StandardScaler(), *reduction, library.Ridge())


def predict_reference(X, y, X_new, component_count=None):
    """Return the predictions of `build_pipeline` from the SVD of the standardized X."""
    mean, std = X.mean(axis=0), X.std(axis=0)
    std[std == 0] = 1
    U, singular_values, axes = np.linalg.svd((X - mean) / std, full_matrices=False)
    scores = singular_values / (singular_values**2 + 1) * ((y - y.mean()) @ U)
    return (X_new - mean) / std @ (scores[:component_count] @ axes[:component_count]) + y.mean()


def compute_reference_scores(data):
    X, y, scores = data.X_float64, data.y.astype(float), []
    for train, test in model_selection.KFold().split(X):
        residuals = y[test] - predict_reference(X[train], y[train], X[test])
        scores.append(1 - np.mean(residuals**2) / y[test].var())
    return scores


def make_job_case(name, run_job, ratio, **options):
    """Return a case that times ``run_job(library, data)``, with the target `ratio` at JOB_SHAPE."""
    implementations = [
        make_fastml_implementation(partial(run_job, fastml)),
        Implementation(SKLEARN, partial(run_job, SKLEARN_NAMES)),
    ]
    return Case(
        name,
        datasets.make_regression,
        implementations,
        SHAPES,
        long_shapes=LONG_SHAPES,
        get_targets=lambda shape: [Target(ratio if shape == JOB_SHAPE else 2.5)],
        **options,
    )


def make_fit_case(name, component_count=None, **options):
    def compute_reference(data):
        X = data.X_float64
        return data.X, predict_reference(X, data.y.astype(float), X, component_count)

    return make_job_case(
        name,
        lambda library, data: build_pipeline(library, component_count).fit(data.X, data.y),
        12,
        compute_reference=compute_reference,
        compute_error=lambda model, expected: compute_relative_error(
            model.predict(expected[0]), expected[1]
        ),
        **options,
    )


CASES = [
    Case(
        "StandardScaler",
        datasets.make_regression,
        make_implementations("preprocessing", "StandardScaler", intelex=False),
        {"targets": [JOB_SHAPE, SMALL_SHAPE]},
        long_shapes={"targets": [Shape(4_000_000, 4), Shape(500, 20_000)]},
        get_targets=make_fit_targets(lambda shape: [Target(2)]),
        compute_reference=lambda data: [data.X_float64.mean(axis=0), data.X_float64.var(axis=0)],
        compute_error=lambda model, expected: compute_relative_error(
            [model.mean_, model.var_], expected
        ),
    ),
    make_method_case(
        "StandardScaler",
        datasets.make_regression,
        "transform",
        lambda model, X: (X - model.mean_) / model.scale_,
        "preprocessing",
        "StandardScaler",
    ),
    make_fit_case("pipeline", quick_shapes={"targets": [Shape(100_000, 20)]}),
    make_fit_case("pipeline_PCA", 10, tiny_shape=Shape(300, 12)),
    make_job_case(
        "pipeline_cross_val_score",
        lambda library, data: library.cross_val_score(build_pipeline(library), data.X, data.y),
        40,
        compute_reference=compute_reference_scores,
    ),
]
