"""Samples of every stored format, and the outputs that a loaded sample must reproduce.

To record the fixture of a release, run ``python tests/stored_samples.py OUTPUT_PATH`` with that
release installed. A recorded fixture is never regenerated.
"""

import copy
import dataclasses
import lzma
import pickle
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from models import NAMES, make_model, make_sample, make_streaming_models
from scipy import sparse
from sklearn.base import BaseEstimator

import fastml

ROW_METHODS = ("predict", "predict_proba", "decision_function", "transform", "score_samples")
INPUT_FORMATS = {
    "array": np.asarray,
    "sparse": sparse.csr_array,
    "table": lambda X: pd.DataFrame(X).add_prefix("column_"),
}


def make_data(row_count, column_count):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(row_count, column_count))
    return X, X[:, :3] @ [1.0, -2.0, 0.5] + 0.1 * rng.normal(size=row_count)


def make_one_hot_data(row_count, level_count):
    rng = np.random.default_rng(2)
    codes = rng.permutation(row_count) % level_count
    y = rng.normal(size=level_count)[codes] + rng.normal(size=row_count)
    return np.eye(level_count, dtype=np.uint8)[codes], y


def fit_sample(model, X, y, input_format="array", **fit_parameters):
    """Return the fitted model, with the last rows of X and y as its test data."""
    model.fit(INPUT_FORMATS[input_format](X[:-6]), y[:-6], **fit_parameters)
    return model, X[-6:], y[-6:], input_format


def generate_input_samples():
    """Yield every estimator on each input format and dtype that it accepts."""
    for name in NAMES:
        X, y = make_sample(make_model(name))
        yield name, fit_sample(make_model(name), X, y)
        yield f"{name} float32", fit_sample(make_model(name), X.astype(np.float32), y)
        if name != "NonlinearRegression":  # its sample model indexes an array
            yield f"{name} table", fit_sample(make_model(name), X, y, "table")
        if make_model(name).__sklearn_tags__().input_tags.sparse:
            yield f"{name} sparse", fit_sample(make_model(name), X * (X > 0), y, "sparse")
    for name in ("LinearRegression", "Ridge", "RidgeCV", "PCA", "FactorAnalysis"):
        yield f"{name} wide", fit_sample(make_model(name), *make_data(26, 150))
    for name in ("LinearRegression", "Ridge"):
        yield (
            f"{name} one-hot",
            fit_sample(make_model(name), *make_one_hot_data(1566, 520), "sparse"),
        )


def generate_option_samples():
    """Yield the options and data that store state of their own."""
    X, y = make_data(46, 4)
    models = {
        "degrees": fastml.PolynomialRegression([1, 2]),
        "penalized polynomial": fastml.PolynomialRegression(3, alpha=0.1),
        "Fourier basis": fastml.BasisRegression(fastml.FourierBasis()),
        "no intercept": fastml.LinearRegression(fit_intercept=False),
        "positive": fastml.LinearRegression(positive=True),
        "k-fold": fastml.RidgeCV(cv=3),
        "schedule": make_model("SGDRegressor", eta0=0.01, average=True),
        "huber": make_model("GradientDescentRegressor", loss="huber"),
        "whiten": make_model("PCA", whiten=True),
        "rotation": make_model("FactorAnalysis", n_components=2, rotation="promax"),
        "Isomap landmarks": make_model("Isomap", n_landmarks=10),
        "Isomap radius": make_model("Isomap", n_neighbors=None, radius=4.0),
        "linear kernel": fastml.KernelPCA(2),
        "MDS nonmetric": make_model("MDS", metric_mds=False),
        "cityblock": make_model("ClassicalMDS", metric="cityblock"),
    }
    for label, model in models.items():
        yield label, fit_sample(model, X, y)
    yield "targets", fit_sample(fastml.LinearRegression(), X, np.c_[y, X[:, 0] ** 2])
    yield "dependent", fit_sample(fastml.LinearRegression(), np.c_[X, X[:, 0], np.ones(46)], y)
    for name in ("LinearRegression", "Ridge", "PCA", "PolynomialRegression", "KMeans"):
        yield f"{name} offset", fit_sample(make_model(name), X + 1e6, y)
    weights = np.random.default_rng(3).uniform(0.5, 3, 30)
    for model in make_streaming_models():
        X, y = make_sample(model)
        label = f"{type(model).__name__}(cv={getattr(model, 'cv', None)})"
        weighted = copy.deepcopy(model)
        yield f"{label} weighted", fit_sample(weighted, X, y, sample_weight=weights)
        model.partial_fit(X[:15], y[:15]).partial_fit(X[15:30], y[15:30])
        yield f"{label} between batches", (model, X[30:], y[30:], "array")


def generate_edited_samples():
    """Yield models whose fitted attributes the user changed, or assigned without a fit."""
    X, y = make_data(46, 4)
    attributes = {"Ridge": "coef_", "PCA": "components_", "KMeans": "cluster_centers_"}
    for name, attribute in attributes.items():
        model, *data = fit_sample(make_model(name), X + 1e3, y)
        setattr(model, attribute, 2 * getattr(model, attribute))
        model.user_note = 7
        yield f"{name} edited", (model, *data)
    model = fastml.LinearRegression()
    model.coef_, model.intercept_ = np.arange(4.0), 1.5
    yield "assigned", (model, X[:6], None, "array")
    model = fastml.Ridge().partial_fit(X, y)
    model.intercept_ = 3.0
    yield "edited between batches", (model, X[:6], y[:6], "array")


def generate_result_samples():
    X, y = make_data(46, 4)
    results = {
        "Moments": fastml.Moments.of(X[:40]),
        "weighted Moments": fastml.Moments.of(X[:40], sample_weight=np.linspace(0.5, 2, 40)),
        "linear_fit": fastml.linear_fit(X, y),
        "penalized linear_fit": fastml.linear_fit(X, y, alpha=1.0),
        "summary": fastml.LinearRegression().fit(X, y).summary(),
        "pca": fastml.pca(X),
        "lda": fastml.lda(X, y > 0),
        "scatter": fastml.scatter(X, y > 0),
    }
    for label, result in results.items():
        yield label, (result, X[40:], None, "array")


def generate_samples():
    """Yield a label and ``(object, X, y, input_format)``, where X and y are test data."""
    yield from generate_input_samples()
    yield from generate_option_samples()
    yield from generate_edited_samples()
    yield from generate_result_samples()


def predict_rows(model, X):
    return model.transform(X) if hasattr(model, "transform") else model.predict(X)


def list_operations(stored, X, y):
    """Return the documented uses of `stored`, by name. Some of them modify it."""
    if isinstance(stored, BaseEstimator):
        hasattr(stored, "coef_"), hasattr(stored, "components_")  # solves pending batches
        names = [name for name in dir(stored) if name.endswith("_") and name[0] != "_"]
    elif dataclasses.is_dataclass(stored):
        names = [field.name for field in dataclasses.fields(stored)]
    else:
        names = stored._fields
    operations = {name: lambda each, name=name: getattr(each, name) for name in names}
    for name in ROW_METHODS:
        operations[name] = lambda each, name=name: getattr(each, name)(X)
    return operations | {
        "inverse_transform": lambda each: each.inverse_transform(each.transform(X)),
        "score": lambda each: each.score(X, y),
        "summary()": lambda each: each.summary().std_errors,
        "predict_interval": lambda each: each.predict_interval(X),
        "partial_fit": lambda each: predict_rows(each.partial_fit(X, y), X),
        "merge": lambda each: predict_rows(each.merge(copy.deepcopy(each)), X),
        "covariance()": lambda each: each.covariance(),
        "add": lambda each: (each + fastml.Moments.of(X)).covariance(),
    }


def record_outputs(load, X, y):
    """Return the numeric result of each operation that the stored object supports."""
    outputs = {}
    for name, operation in list_operations(load(), X, y).items():
        try:
            output = np.asarray(operation(load()))
        except (AttributeError, TypeError, ValueError):
            continue
        if output.dtype.kind in "biuf" and output.size <= 10_000:
            outputs[name] = output
    return outputs


def record_samples():
    """Return ``{label: (pickle, X, y, input_format, outputs)}``."""
    records = {}
    for label, (stored, X, y, input_format) in generate_samples():
        content = pickle.dumps(stored)
        outputs = record_outputs(partial(pickle.loads, content), INPUT_FORMATS[input_format](X), y)
        records[label] = content, X, y, input_format, outputs
    return records


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(lzma.compress(pickle.dumps(record_samples())))
