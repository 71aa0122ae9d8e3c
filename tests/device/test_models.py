"""A device array gives the model and the results of a NumPy array, and stays on its device."""

import pickle
import sys

import numpy as np
import pytest
from batches import assert_same_fit
from models import NAMES, make_model, make_sample
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import ConvergenceWarning

import fastml
from fastml import (
    PCA,
    FactorAnalysis,
    Lasso,
    LinearDiscriminantAnalysis,
    LinearRegression,
    LogisticRegression,
    PoissonRegressor,
    Ridge,
    StandardScaler,
    TruncatedSVD,
    TweedieRegressor,
    make_pipeline,
)
from fastml._data.input_types import get_input_type
from fastml._matrix import arrays
from fastml.objectives import LOSSES

STREAMING_MODELS = [
    LinearRegression(),
    Ridge(3.0, fit_intercept=False),
    PCA(),
    LinearDiscriminantAnalysis(),
    StandardScaler(),
]
MODELS = [
    *STREAMING_MODELS,
    Lasso(0.05),
    PCA(2, whiten=True),
    TruncatedSVD(2),
    fastml.PLSRegression(2),
    FactorAnalysis(1),
    PoissonRegressor(alpha=0, tol=1e-8),
    TweedieRegressor(power=1.5, alpha=0.1, l1_ratio=0.5, tol=1e-8),
    LogisticRegression(class_weight="balanced", tol=1e-8),
    make_pipeline(StandardScaler(), PCA(3), Ridge()),
    make_pipeline(StandardScaler(), LinearDiscriminantAnalysis()),
]
ROW_METHODS = [
    "predict",
    "predict_proba",
    "predict_log_proba",
    "decision_function",
    "score_samples",
    "transform",
]


def make_data(n=400, d=5, k=3):
    rng = np.random.default_rng(0)
    y = np.sort(np.arange(n) % k)
    X = (rng.normal(size=(n, d)) + rng.normal(size=(k, d))[y] / 2) * np.geomspace(1, 30, d) + 100
    return X, y, rng.integers(0, 4, n).astype(float)


def assert_same_array(actual, expected, tolerance):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert_allclose(actual, expected, rtol=0, atol=tolerance * np.nanmax(abs(expected)))


def assert_same_results(backend, model, expected, X, y, tolerance):
    X_device = backend.copy_array(X)
    for name in ROW_METHODS:
        if hasattr(model, name):
            actual = backend.read_result(getattr(model, name)(X_device))
            assert_same_array(actual, getattr(expected, name)(X), tolerance)
    if hasattr(model, "inverse_transform"):
        restored = backend.read_result(model.inverse_transform(model.transform(X_device)))
        assert_same_array(restored, expected.inverse_transform(expected.transform(X)), tolerance)
    if hasattr(model, "score"):
        for targets in y, backend.copy_array(y):
            assert model.score(X_device, targets) == pytest.approx(expected.score(X, y), tolerance)
    if is_regressor(model) or is_classifier(model):
        weights = np.arange(len(X)) % 3 / 2
        score = model.score(X_device, y, backend.copy_array(weights))
        assert score == pytest.approx(expected.score(X, y, weights), tolerance)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: " ".join(str(model).split()))
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_fit_and_results(backend, blocks, model, dtype):
    X, y, _ = make_data()
    X, tolerance = X.astype(dtype), 2e-5 if dtype == np.float32 else 1e-7
    y = y if is_classifier(model) else y.astype(dtype)
    fitted = clone(model).fit(backend.copy_array(X), backend.copy_array(y))
    expected = clone(model).fit(X, y)
    for name in "dual_gap_", "x_scores_", "y_scores_":  # rounding error, and values of each row
        vars(expected).pop(name, None)
    assert_same_fit(fitted, expected, tolerance)
    stored = pickle.dumps(fitted)
    assert backend.xp.__name__.encode() not in stored
    assert_same_results(backend, pickle.loads(stored), expected, X, y, tolerance)


@pytest.mark.parametrize("model", STREAMING_MODELS, ids=str)
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.uint8])
def test_weights_dependent_columns_and_partial_fit(backend, blocks, model, dtype):
    X, y, w = make_data()
    X = np.c_[X, X[:, 0], np.full(len(X), 7.1)].astype(dtype)
    copy, tolerance = backend.copy_array, 1e-5 if dtype == np.float32 else 1e-8
    assert_same_fit(clone(model).fit(copy(X), copy(y)), clone(model).fit(X, y), tolerance)
    expected = clone(model).fit(X, y, w)
    fitted = clone(model).fit(copy(X), y.tolist(), copy(w))
    assert_same_fit(fitted, expected, tolerance)
    resumed = clone(model).fit(X[::2], y[::2], w[::2]).partial_fit(copy(X[1::2]), y[1::2], w[1::2])
    assert_same_fit(resumed, expected, tolerance)
    assert resumed._streaming_state.statistics.dtype == expected._streaming_state.statistics.dtype
    if hasattr(model, "transform"):
        actual = backend.read_result(clone(model).fit_transform(copy(X), copy(y)))
        assert_same_array(actual, clone(model).fit_transform(X, y), tolerance)


@pytest.mark.parametrize("model", [PoissonRegressor(), LogisticRegression(alpha=0)], ids=str)
def test_glm_with_weights_and_offset(backend, blocks, model):
    (X, y, w), copy = make_data(k=2), backend.copy_array
    offset, model = np.sin(np.arange(len(X))), clone(model).set_params(tol=1e-8)
    w[:300] = 0
    y[::2] = 0
    expected = clone(model).fit(X, y, w, offset=offset)
    assert_same_fit(model.fit(copy(X), copy(y), copy(w), offset=copy(offset)), expected, 1e-7)
    for value in offset, copy(offset):
        actual = backend.read_result(model.predict(copy(X), offset=value))
        assert_same_array(actual, expected.predict(X, offset=offset), 1e-7)
        score = model.score(copy(X), copy(y), offset=value)
        assert score == pytest.approx(expected.score(X, y, offset=offset))


def test_multinomial_offset(backend, blocks):
    (X, y, w), copy = make_data(k=3), backend.copy_array
    offset, model = np.sin(np.arange(3 * len(X))).reshape(-1, 3), LogisticRegression(tol=1e-8)
    expected = clone(model).fit(X, y, w, offset=offset)
    assert_same_fit(model.fit(copy(X), copy(y), copy(w), offset=copy(offset)), expected, 1e-7)
    actual = backend.read_result(model.predict_proba(copy(X), offset=copy(offset)))
    assert_same_array(actual, expected.predict_proba(X, offset=offset), 1e-7)


def test_elastic_net_glm_with_more_nonzeros_than_rows(backend):
    X, y = np.random.default_rng(0).normal(size=(60, 300)), np.arange(60) % 2
    model = LogisticRegression(l1_ratio=0.01, tol=1e-8)
    assert_same_fit(clone(model).fit(backend.copy_array(X), y), clone(model).fit(X, y), 1e-6)


def test_glm_with_difficult_columns(backend):
    (X, y, _), copy = make_data(d=150, k=2), backend.copy_array
    y = y ^ (np.arange(400) % 5 == 0)
    for model, columns in [
        (LogisticRegression(alpha=50, l1_ratio=1, tol=1e-8), X),  # solved on working sets
        (LogisticRegression(alpha=0, tol=1e-8), np.c_[X[:, :3], X[:, 0] + X[:, 1], np.ones(400)]),
    ]:
        assert_same_fit(clone(model).fit(copy(columns), y), clone(model).fit(columns, y), 1e-6)
    with pytest.warns(ConvergenceWarning, match="Perfect separation.*'x1'"):
        LogisticRegression(alpha=0).fit(copy(X[:, :3]), copy(X[:, 1] > 100))


@pytest.mark.parametrize("model", [LinearDiscriminantAnalysis(), LogisticRegression()], ids=str)
@pytest.mark.parametrize(
    "labels",
    [
        ["b", "a"],
        [True, False],
        [2.0, -1.0],
        [2**62 + 1, 2**62],
        np.array([2**16 - 1, 1], np.uint16),
        np.array([2**64 - 1, 1], np.uint64),
    ],
)
def test_label_types(backend, blocks, model, labels):
    X, codes, _ = make_data(k=2)
    y, X_device = np.array(labels)[codes], backend.copy_array(X)
    is_text = y.dtype.kind == "U"
    targets, expected = y if is_text else backend.copy_array(y), clone(model).fit(X, y)
    fitted = clone(model).fit(X_device, targets)
    predicted = fitted.predict(X_device)
    predicted = predicted if is_text else backend.read_result(predicted)
    assert_array_equal(predicted, expected.predict(X), strict=True)
    assert fitted.score(X_device, targets) == pytest.approx(expected.score(X, y))
    probabilities = backend.read_result(expected.predict_proba(X_device))
    assert_same_array(probabilities, expected.predict_proba(X), 1e-12)


def test_functions_many_classes_and_wide_rows(backend, blocks):
    (X, y, w), copy = make_data(k=130), backend.copy_array
    for function in fastml.gram, fastml.covariance:
        assert_allclose(function(copy(X), sample_weight=copy(w)), function(X, sample_weight=w))
    for function in fastml.scatter, fastml.f_classif, fastml.f_regression:
        for actual, expected in zip(function(copy(X), copy(y)), function(X, y), strict=True):
            assert_allclose(actual, expected)
    for loss in LOSSES:
        options = {"coef": np.full(5, 0.1), "loss": loss, "epsilon": 9.0, "sample_weight": w}
        actual = fastml.loss_gradient(copy(X), copy(y), **options)
        assert_allclose(np.hstack(actual), np.hstack(fastml.loss_gradient(X, y, **options)))
    X, y, w = make_data(30, 400)
    assert_same_fit(Ridge().fit(copy(X), copy(y), copy(w)), Ridge().fit(X, y, w))


@pytest.mark.parametrize("model", [fastml.PLSRegression(), fastml.CCA()], ids=str)
def test_scores_of_both_blocks(backend, blocks, model):
    X, y = np.split(make_data(d=6)[0], 2, axis=1)
    fitted, expected = clone(model), clone(model)
    scores = fitted.fit_transform(backend.copy_array(X), backend.copy_array(y))
    expected_scores = expected.fit_transform(X, y)
    for actual, values in zip(
        [*scores, *fitted.inverse_transform(*scores)],
        [*expected_scores, *expected.inverse_transform(*expected_scores)],
        strict=True,
    ):
        assert_same_array(backend.read_result(actual), values, 1e-9)


def test_scaler_ignores_nan(backend, blocks):
    X, _, w = make_data()
    X[::3, 1] = X[:350, 2] = np.nan
    fitted = StandardScaler().fit(backend.copy_array(X), sample_weight=w)
    assert_same_fit(fitted, expected := StandardScaler().fit(X, sample_weight=w))
    actual = backend.read_result(fitted.transform(backend.copy_array(X)))
    assert_same_array(actual, expected.transform(X), 1e-12)


def test_input_is_not_modified_in_any_layout(backend, blocks):
    X, y, _ = make_data()
    for X_device in backend.copy_array(X.T).T, backend.copy_array(X.repeat(2, axis=1))[:, ::2]:
        for model in PCA(2), StandardScaler(), Ridge():
            fitted = clone(model).fit(X_device, y)
            assert_same_results(backend, fitted, clone(model).fit(X, y), X, y, 1e-9)
        assert_array_equal(backend.read_result(X_device), X)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: " ".join(str(model).split()))
def test_only_summaries_are_copied_to_the_host(backend, model, monkeypatch):
    X, y, _ = map(backend.copy_array, make_data(2000))
    sizes, copy_array = [], arrays.copy_array_to_host

    def record_copy(array):
        sizes.append((result := copy_array(array)).size)
        return result

    for name, module in list(sys.modules.items()):
        if name.startswith("fastml.") and vars(module).get("copy_array_to_host") is copy_array:
            monkeypatch.setattr(module, "copy_array_to_host", record_copy)
    fitted = clone(model).fit(X, y)
    for name in ROW_METHODS:
        if hasattr(fitted, name):
            getattr(fitted, name)(X)
    if hasattr(fitted, "score"):
        fitted.score(X, y)
    assert 0 < max(sizes) <= (5 + 3) ** 2  # the columns, and an indicator for each class


@pytest.mark.parametrize("name", NAMES)
def test_every_method_works_or_names_the_argument(backend, name):
    model = make_model(name)
    X, y = make_sample(model)
    for method in (
        "fit",
        "partial_fit",
        "inverse_transform",
        "predict_interval",
        "score",
        *ROW_METHODS,
    ):
        if hasattr(model, method):
            arguments = (y,) if method in ("fit", "partial_fit", "score") else ()
            fitted = model if hasattr(model, "n_features_in_") else model.fit(X, y)
            values = fitted.transform(X) if method == "inverse_transform" else X
            fitted = clone(model) if "fit" in method else fitted
            try:
                result = getattr(fitted, method)(backend.copy_array(values), *arguments)
            except TypeError as error:
                assert "X is an array on a GPU" in str(error), method
            else:
                if not arguments:
                    expected = getattr(fitted, method)(values)
                    assert_same_array(backend.read_result(result), expected, 1e-9)


def test_arrays_in_host_memory_are_read_in_place():
    assert get_input_type(pytest.importorskip("array_api_strict").ones((3, 2))) is None


def test_invalid_input_raises(backend, blocks):
    (X, y, w), copy = make_data(), backend.copy_array
    with_nan, on_device, negative_y = X.copy(), copy(X), np.where(np.arange(400) == 390, -1, y)
    with_nan[305, 1] = with_nan[399, 2] = np.nan
    with_infinity = copy(np.nan_to_num(with_nan, nan=np.inf))
    ridge, lda, scaler = Ridge().fit(X, y), LinearDiscriminantAnalysis().fit(X, y), StandardScaler()
    least_squares, poisson = LinearRegression().fit(X, y), PoissonRegressor(alpha=0).fit(X, y)
    for message, call in [
        ("NaN.*X, column 1, row 305", lambda: PCA().fit(copy(with_nan))),
        ("NaN.*X, column 1, row 305", lambda: PoissonRegressor().fit(copy(with_nan), y)),
        ("NaN.*X, column 1, row 305", lambda: ridge.predict(copy(with_nan))),
        ("NaN.*X, column 1, row 305", lambda: ridge.score(copy(with_nan), y)),
        ("NaN.*X, column 1, row 305", lambda: lda.predict_proba(copy(with_nan))),
        ("infinity.*X, column 1, row 305", lambda: PCA(2).fit(X).score_samples(with_infinity)),
        ("infinity.*X, column 1, row 305", lambda: scaler.fit(with_infinity)),
        ("infinity.*X, column 1, row 305", lambda: scaler.fit(X).transform(with_infinity)),
        ("NaN.*y, row 399", lambda: Ridge().fit(on_device, copy(with_nan[:, 2]))),
        ("NaN.*y, row 399", lambda: ridge.score(on_device, with_nan[:, 2])),
        ("NaN.*y, row 305", lambda: fastml.lda(on_device, copy(with_nan[:, 1]))),
        ("NaN.*row 305", lambda: fastml.loss_gradient(copy(with_nan), y, np.ones(5))),
        ("row 390 is -1", lambda: PoissonRegressor().fit(on_device, copy(negative_y))),
        ("Negative", lambda: Ridge().fit(on_device, y, copy(-w))),
        ("too large", lambda: PCA().fit(copy(X * 1e200))),
        ("too small", lambda: PCA().fit(copy(X * 1e-200))),
        ("real numbers", lambda: PCA().fit(copy(X * 1j))),
        ("must be 2-D", lambda: PCA().fit(copy(y))),
        ("must be 2-D", lambda: ridge.predict(copy(y))),
        ("X has 4 features", lambda: ridge.predict(copy(X[:, 1:]))),
        ("y has 399", lambda: Ridge().fit(on_device, copy(y[1:]))),
        ("label type", lambda: LinearDiscriminantAnalysis().fit(on_device, copy(X[:, 0]))),
        ("y is an array on a GPU", lambda: Ridge().fit(X, copy(y))),
        ("y is an array on a GPU", lambda: ridge.score(X, copy(y))),
        (
            "X is .* set_output",
            lambda: PCA().set_output(transform="pandas").fit_transform(on_device),
        ),
        ("X is an array on a GPU", lambda: least_squares.compute_influence(on_device, y)),
        ("X is an array on a GPU", lambda: poisson.compute_influence(on_device, copy(y))),
        ("on a GPU", lambda: PCA().fit([on_device])),
        ("X is an array on a GPU", lambda: fastml.RidgeCV(cv=3).fit(on_device, y)),
        ("X is an array on a GPU", lambda: least_squares.summary(on_device, y)),
        (
            "X is an array on a GPU",
            lambda: poisson.summary(on_device, y),
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_other_devices_raise(backend):
    xp, (X, y, _) = pytest.importorskip("array_api_strict"), make_data()
    other, X_device = xp.asarray(y, device=xp.Device("device2")), backend.copy_array(X)
    model, pls = PoissonRegressor().fit(X, y), fastml.PLSRegression(1).fit(X, y)
    with pytest.raises(TypeError, match=r"^y is an array on a GPU"):
        pls.inverse_transform(X[:, :1], X_device[:, :1])
    for name, call in [
        ("y", lambda: pls.inverse_transform(X_device[:, :1], other[:, None])),
        ("y", lambda: Ridge().fit(X_device, other)),
        ("sample_weight", lambda: model.score(X_device, y, other)),
        ("offset", lambda: model.predict(X_device, offset=other)),
    ]:
        with pytest.raises(TypeError, match=f"^{name} is .*device2.* like X"):
            call()
    with pytest.raises(TypeError, match="float64"):
        PCA().fit(xp.asarray(X.astype("f"), device=xp.Device("no_float64")))
