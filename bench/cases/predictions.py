"""Methods of fitted models, checked against formulas of their fitted attributes."""

import numpy as np
from scipy.special import softmax
from scipy.stats import multivariate_normal
from sklearn.metrics import r2_score

from bench import data as datasets
from bench.case import Case, compute_relative_error
from bench.cases.estimators import make_implementations
from bench.cases.fits import SMALL_SHAPE
from bench.cases.one_pass import (
    LONG_VARIANT_SHAPES,
    STANDARD_SHAPES,
    TYPICAL_SHAPE,
    VARIANT_SHAPES,
    make_width_targets,
)

TRAINING_ROW_COUNT = 5_000
CHECKED_ROWS = slice(None, None, 97)


def fit_first_rows(make_model, data):
    return make_model().fit(data.X[:TRAINING_ROW_COUNT], data.y[:TRAINING_ROW_COUNT])


def make_method_case(name, make_data, method, compute_expected, *estimator, **options):
    """Return a case that times `method`, whose result must equal `compute_expected(model, X)`."""

    def call_method(model, data):
        return model, getattr(model, method)(data.X)

    def compute_error(result, X):
        model, values = result
        return compute_relative_error(
            values[CHECKED_ROWS], compute_expected(model, X[CHECKED_ROWS])
        )

    return Case(
        f"{name}_{method}",
        make_data,
        make_implementations(
            *estimator, intelex=False, setup=fit_first_rows, call=call_method, **options
        ),
        {"targets": [TYPICAL_SHAPE, SMALL_SHAPE]},
        long_shapes={"targets": [*STANDARD_SHAPES, *VARIANT_SHAPES, *LONG_VARIANT_SHAPES[::2]]},
        quick_shapes={"targets": [TYPICAL_SHAPE]},
        get_targets=make_width_targets(1.5, 1.5),
        compute_reference=lambda data: data.X_float64,
        compute_error=compute_error,
    )


def make_score_case(name, make_data, compute_expected, *estimator, **options):
    """Return a case that times `score`, which must equal `compute_expected(model, X, y)`."""

    def call_method(model, data):
        return model, model.score(data.X, data.y)

    return Case(
        f"{name}_score",
        make_data,
        make_implementations(
            *estimator, intelex=False, setup=fit_first_rows, call=call_method, **options
        ),
        {"targets": [TYPICAL_SHAPE, SMALL_SHAPE]},
        get_targets=make_width_targets(1.5, 1.5),
        compute_reference=lambda data: data,
        compute_error=lambda result, data: compute_relative_error(
            result[1], compute_expected(result[0], data.X_float64, data.y)
        ),
    )


def compute_linear_scores(model, X):
    return X @ model.coef_.T + model.intercept_


def predict_classes(model, X):
    scores = compute_linear_scores(model, X)
    return model.classes_[np.argmax(np.c_[-scores, scores][:, -len(model.classes_) :], axis=1)]


def compute_posteriors(model, X):
    scores = compute_linear_scores(model, X)
    return softmax(np.c_[np.zeros(len(X)), scores][:, -len(model.classes_) :], axis=1)


def reconstruct_rows(model, X):
    return X @ model.components_ + model.mean_


def compute_log_likelihood(model, X, _y):
    covariance = model.get_covariance().astype(float)
    return multivariate_normal(model.mean_, covariance).logpdf(X).mean()


def compute_r_squared(model, X, y):
    return r2_score(y, compute_linear_scores(model, X))


def compute_accuracy(model, X, y):
    return np.mean(predict_classes(model, X) == y)


def compute_principal_scores(model, X):
    return (X - model.mean_) @ model.components_.T


def compute_discriminant_scores(model, X):
    return (X - model.xbar_) @ model.scalings_[:, :2]


LINEAR = ("linear_model", "LinearRegression")
PCA = ("decomposition", "PCA")
LDA = ("discriminant_analysis", "LinearDiscriminantAnalysis")

CASES = [
    make_method_case("linear", datasets.make_regression, "predict", compute_linear_scores, *LINEAR),
    make_method_case(
        "PCA", datasets.make_regression, "transform", compute_principal_scores, *PCA, n_components=2
    ),
    make_method_case("LDA", datasets.make_classification, "predict", predict_classes, *LDA),
    make_method_case(
        "LDA",
        datasets.make_classification,
        "transform",
        compute_discriminant_scores,
        *LDA,
        n_components=2,
    ),
    make_method_case(
        "LDA", datasets.make_classification, "predict_proba", compute_posteriors, *LDA
    ),
    make_method_case(
        "PCA_all", datasets.make_regression, "transform", compute_principal_scores, *PCA
    ),
    make_method_case("PCA", datasets.make_regression, "inverse_transform", reconstruct_rows, *PCA),
    make_score_case("linear", datasets.make_regression, compute_r_squared, *LINEAR),
    make_score_case("PCA", datasets.make_regression, compute_log_likelihood, *PCA, n_components=2),
    make_score_case("LDA", datasets.make_classification, compute_accuracy, *LDA),
]
