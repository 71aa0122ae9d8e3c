"""Pipeline and cross-validation from moments, against the same steps run one by one."""

import pickle
import subprocess
import sys
import warnings

import mpmath
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn import config_context, model_selection, pipeline, preprocessing
from sklearn.base import clone
from sklearn.callback import FitCallback
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GroupKFold, KFold, RepeatedKFold, ShuffleSplit, TimeSeriesSplit
from sklearn.utils.estimator_checks import check_estimator

import fastml
from fastml import PCA, LinearRegression, Ridge, StandardScaler, make_pipeline
from fastml._matrix import DesignMatrix
from fastml._matrix.passes import single_task

STEPS = {
    "ridge": [StandardScaler(), Ridge(3.0)],
    "ols": [StandardScaler(), "passthrough", LinearRegression()],
    "pca": [StandardScaler(), PCA(3), LinearRegression()],
    "whiten": [PCA(0.99, whiten=True), Ridge()],
    "uncentered": [StandardScaler(with_mean=False), Ridge(fit_intercept=False, positive=True)],
    "transformers": [StandardScaler(), PCA(4), StandardScaler(with_std=False)],
}
REGRESSORS = list(STEPS)[:-1]
METRICS = ["r2", "neg_mean_squared_error", "neg_root_mean_squared_error"]
WEIGHTS = np.arange(120) % 4 / 2


def make_data(n=120, d=5, noise=0.5):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d)) @ (np.eye(d) + 0.3) * np.arange(1, d + 1) + 4
    return X, X @ rng.normal(size=d) + noise * rng.normal(size=n)


def make_pair(steps):
    """Return fastml's and scikit-learn's pipeline of fresh `steps`."""
    return clone(make_pipeline(*steps)), clone(pipeline.make_pipeline(*steps))


def assert_same_steps(actual, expected, tolerance=1e-11):
    for step, expected_step in zip(actual, expected, strict=True):
        names = {name for name in dir(expected_step) if name[-1] == "_" != name[0]}
        assert {name for name in dir(step) if name[-1] == "_" != name[0]} == names
        for name in names:
            values, expected_values = getattr(step, name), getattr(expected_step, name)
            assert type(values) is type(expected_values)
            if np.asarray(values).dtype.kind == "f":
                assert_allclose(values, expected_values, tolerance, tolerance, strict=True)
            else:
                assert_array_equal(values, expected_values, strict=True)


@pytest.fixture
def read_counts(monkeypatch):
    """The row count of each pass over a dense matrix of two or more rows and columns."""
    counts, map_blocks = [], DesignMatrix.map_blocks

    def record_pass(X, *args, **kwargs):
        if min(X.shape) > 1:
            counts.append(X.row_count)
        return map_blocks(X, *args, **kwargs)

    monkeypatch.setattr(DesignMatrix, "map_blocks", record_pass)
    monkeypatch.setattr(single_task, "compute_moments", lambda *_: None)  # which skips map_blocks
    return counts


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("form", ["array", "float32", "table", "set_output", "targets"])
def test_one_read_gives_the_steps_of_scikit_learns_pipeline(name, form, read_counts):
    (X, y), (model, expected) = make_data(), make_pair(STEPS[name])
    tolerance = 2e-5 if form == "float32" else 1e-11
    if form == "float32":
        X = X.astype(np.float32)
    elif form == "targets":
        y = np.c_[y, -y[::-1]]
    elif form != "array":
        X = pd.DataFrame(X, columns=list("abcde"))
    if form == "set_output":
        model.set_output(transform="pandas"), expected.set_output(transform="pandas")
    model.fit(X, y)
    assert read_counts == [120]
    assert_same_steps(model, expected.fit(X, y), tolerance)
    if name in REGRESSORS:
        read_counts.clear()
        predictions, score = model.predict(X), model.score(X, y, WEIGHTS)
        assert read_counts.count(120) == (3 if form == "targets" else 2)  # `score` copies y
        assert_allclose(predictions, expected.predict(X), tolerance, tolerance, strict=True)
        assert score == pytest.approx(expected.score(X, y, WEIGHTS), tolerance)


@pytest.mark.parametrize("weighted", [[2], [0], [0, 2], [0, 1, 2]])
def test_each_step_has_its_own_weights(weighted, read_counts):
    (X, y), (model, expected) = make_data(), make_pair(STEPS["pca"])
    params = {f"{model.steps[k][0]}__sample_weight": WEIGHTS for k in weighted}
    model.fit(X, y, **params)
    assert len(read_counts) == (1 if len(weighted) == 3 else 2)
    assert_same_steps(model, expected.fit(X, y, **params))
    assert_allclose(model[-1].summary().std_errors, expected[-1].summary().std_errors)
    streamed = clone(model).fit(iter([X[:50], X[50:]]), y, **params)
    assert_same_steps(streamed, expected)


def test_routed_weights(read_counts):
    (X, y), (model, expected) = make_data(), make_pair(STEPS["pca"])
    with config_context(enable_metadata_routing=True):
        model.fit(X, y, sample_weight=WEIGHTS)
        assert len(read_counts) == 2
        assert_same_steps(model, expected.fit(X, y, sample_weight=WEIGHTS))


def test_inference_and_partial_fit_continue_from_a_stored_pipeline():
    (X, y), (model, expected) = make_data(), make_pair(STEPS["pca"])
    model, _ = pickle.loads(pickle.dumps(model.fit(X, y))), expected.fit(X, y)
    assert type(model) is fastml.Pipeline
    Z = expected[:-1].transform(X)
    errors = [m[-1].summary(Z, y, cov_type="HC3").std_errors for m in (model, expected)]
    assert_allclose(*errors)
    for steps in model, expected:
        for step in steps:
            step.partial_fit(X[:40, : step.n_features_in_], y[:40])
    assert_same_steps(model, expected)


def test_sources_are_read_once():
    da = pytest.importorskip("dask.array")
    (X, y), (model, expected) = make_data(), make_pair(STEPS["pca"])
    expected.fit(X, y)
    batches = zip(np.split(X, [1, 7, 60]), np.split(y, [1, 7, 60]), strict=True)
    assert_same_steps(model.fit(batches), expected)
    X_lazy, y_lazy = da.from_array(X, (50, 5)), da.from_array(y, 50)
    assert_same_steps(model.fit(X_lazy, y_lazy), expected)
    assert_allclose(model.predict(X_lazy).compute(), expected.predict(X))
    assert model.score(X_lazy, y_lazy) == pytest.approx(expected.score(X, y))
    with pytest.raises(ValueError, match="n_components=9"):
        model.set_params(pca__n_components=9).fit([(2 * X, y)])
    assert_same_steps(model, expected)


def test_a_lazy_table_is_fitted_scored_and_predicted_in_batches():
    pl = pytest.importorskip("polars")
    (X, y), (model, expected) = make_data(), make_pair(STEPS["pca"])
    table = pl.DataFrame(X, schema=list("abcde")).with_columns(price=y).lazy()
    model.fit(table, "price"), expected.fit(X, y)
    assert_allclose(model.predict(table), expected.predict(X))
    assert model.score(table, "price") == pytest.approx(expected.score(X, y))


def test_patched_names_read_each_fold_once(read_counts):
    fastml.patch_sklearn()
    try:
        from sklearn.linear_model import Ridge

        model = pipeline.make_pipeline(preprocessing.StandardScaler(), Ridge())
        model.fit(*make_data()).predict(make_data()[0])
        model_selection.cross_val_score(model, *make_data(), cv=3)
    finally:
        fastml.unpatch_sklearn()
    assert read_counts == [120, 120, 40, 40, 40]


def test_the_target_may_name_a_column():
    (X, y), (model, expected) = make_data(), make_pair(STEPS["ridge"])
    table = pd.DataFrame(X, columns=list("abcde")).assign(price=y)
    assert model.fit(table, "price").score(table, "price") == pytest.approx(
        expected.fit(X, y).score(X, y)
    )
    assert_allclose(
        fastml.cross_val_score(model, table, "price"),
        model_selection.cross_val_score(expected, X, y),
    )


@pytest.mark.parametrize(
    ("offset", "gap", "noise"), [(1e12, 1, 1), (0, 5e-3, 1), (0, 1e-6, 1e-3), (0, 1, 1e-9)]
)
def test_accuracy_against_exact_least_squares(offset, gap, noise):
    X, y = make_data(noise=noise)
    X[:, 1] = X[:, 0] + gap * X[:, 1]
    X += offset
    with mpmath.workdps(80):
        A = mpmath.matrix(np.c_[np.ones(len(X)), X].tolist())
        solution = mpmath.lu_solve(A.T * A, A.T * mpmath.matrix(y))
        coef, predictions = (np.array(v.tolist(), float)[:, 0] for v in (solution, A * solution))
        rss = float(mpmath.norm(A * solution - mpmath.matrix(y)) ** 2)
    model = make_pipeline(StandardScaler(), LinearRegression()).fit(X, y)
    tolerance = 1e-14 / gap
    assert_allclose(
        model[1].coef_ / model[0].scale_, coef[1:], atol=tolerance * abs(coef[1:]).max()
    )
    assert_allclose(model.predict(X), predictions, atol=tolerance * abs(y).max())
    expected_error = (rss / (120 - 6) / 120) ** 0.5  # of the intercept of centered columns
    assert model[1].summary().std_errors[0] == pytest.approx(expected_error, 1e-5)


@pytest.mark.parametrize("middle", [[], [PCA()], [PCA(whiten=True)]])
def test_rounding_error_is_not_fitted(middle):
    X, y = make_data()
    constant = np.where(y > 0, 0.3, 0.1 + 0.2)
    extended = np.c_[X, X[:, 0], X[:, 1] + 1e6, constant]
    model = clone(make_pipeline(StandardScaler(), *middle, LinearRegression())).fit(extended, y)
    assert model[-1].rank_ == 5
    assert_allclose(model.predict(extended), LinearRegression().fit(X, y).predict(X), atol=1e-8)


def test_predict_follows_edited_attributes():
    (X, y), (model, _) = make_data(), make_pair(STEPS["pca"])
    model.fit(X + 1e3, y)
    model[0].mean_ -= 1e3
    model[1].components_[0] *= 2
    model[2].coef_[1] = 0
    assert_allclose(model.predict(X), model[2].predict(model[1].transform(model[0].transform(X))))


class ClippingScaler(StandardScaler):
    def transform(self, X):
        return super().transform(X).clip(-1, 1)


class ShiftedRidge(Ridge):
    def predict(self, X):
        return super().predict(X) + 1


@pytest.mark.parametrize(
    ("steps", "convert"),
    [
        ([ClippingScaler(), Ridge()], np.asarray),
        ([StandardScaler(), ShiftedRidge()], np.asarray),
        ([preprocessing.MinMaxScaler(), Ridge()], np.asarray),
        ([StandardScaler(with_mean=False), Ridge()], csr_array),
        ([StandardScaler(), Ridge()], lambda X: 1e200 * X),
        ([StandardScaler(), Ridge()], lambda X: np.tile(X, 30)),
    ],
)
def test_other_steps_and_inputs_run_one_by_one(steps, convert):
    (X, y), (model, expected) = make_data(), make_pair(steps)
    X = convert(X)
    assert_allclose(model.fit(X, y).predict(X), expected.fit(X, y).predict(X), 1e-12)
    assert_allclose(
        fastml.cross_val_score(model, X, y, scoring=METRICS[1]),
        model_selection.cross_val_score(expected, X, y, scoring=METRICS[1]),
    )


@pytest.mark.parametrize(
    ("model", "convert"),
    [
        (Ridge(), lambda X: pd.DataFrame(X).astype({0: "category"}).rename(columns=str)),
        (Ridge(categorical_features=[0]), np.asarray),
        (make_pipeline(StandardScaler(), Ridge(missing="mean")), lambda X: np.where(X, X, np.nan)),
    ],
)
def test_categorical_and_missing_values_are_cross_validated_from_the_rows(model, convert):
    X, y = make_data()
    X[:, 0] = np.arange(120) % 3
    X, y = convert(X), y + 9 * (X[:, 0] == 1)
    assert_array_equal(
        fastml.cross_val_score(model, X, y),
        model_selection.cross_val_score(model, X, y, error_score="raise"),
    )


def test_a_grid_search_reads_each_split_once(read_counts):
    model, _ = make_pair(STEPS["ridge"])
    model_selection.GridSearchCV(model, {"ridge__alpha": [1]}, cv=3).fit(*make_data())
    assert read_counts == [80, 40] * 3 + [120]


class RecordingCallback(FitCallback):
    def __init__(self):
        self.events = []

    def setup(self, estimator, context):
        self.events.append("setup")

    def on_fit_task_begin(self, estimator, context):
        self.events.append("begin")

    def on_fit_task_end(self, estimator, context):
        self.events.append("end")

    def teardown(self, estimator, context):
        self.events.append("teardown")


@pytest.mark.parametrize("select", [lambda model: model, lambda model: model[0]])
def test_callbacks_are_called(select):
    peer = pipeline.make_pipeline(preprocessing.StandardScaler(), Ridge())
    actual, expected = RecordingCallback(), RecordingCallback()
    for model, callback in (make_pair(STEPS["ridge"])[0], actual), (peer, expected):
        select(model).set_callbacks(callback)
        model.fit(*make_data())
    assert actual.events == expected.events != []


def record_outcome(call, *args, **kwargs):
    """Return the result or the exception's type and first line, and the warnings' categories."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            result = call(*args, **kwargs)
        except (ValueError, TypeError, KeyError, IndexError) as error:
            result = type(error), str(error).strip().splitlines()[0]
    return result, [warning.category for warning in caught]


@pytest.mark.parametrize(
    "call",
    [
        lambda model, X, y: model.fit(np.where(X > 9, np.nan, X), y),
        lambda model, X, y: model.fit(X, y[1:]),
        lambda model, X, y: model.fit(X),
        lambda model, X, y: model.fit(X, y, sample_weight=WEIGHTS),
        lambda model, X, y: model.fit(X, y, other__sample_weight=WEIGHTS),
        lambda model, X, y: model.fit(X, y, ridge__sample_weight=-WEIGHTS),
        lambda model, X, y: model.set_params(ridge__alpha=-1).fit(X, y),
        lambda model, X, y: model.set_params(verbose="yes").fit(X, y),
        lambda model, X, y: model.fit(X, y).predict(X[:, 1:]),
        lambda model, X, y: model.fit(X, y).predict(np.where(X > 9, np.nan, X)),
        lambda model, X, y: model.fit(X, y).predict(csr_array(X)),
    ],
)
def test_errors_are_those_of_scikit_learns_pipeline(call):
    actual, expected = (record_outcome(call, m, *make_data()) for m in make_pair(STEPS["ridge"]))
    assert actual == expected


def test_method_availability_and_estimator_checks():
    assert not hasattr(make_pipeline(StandardScaler(), PCA()), "predict")
    with pytest.raises(NotFittedError):
        make_pipeline(StandardScaler(), Ridge()).predict([[1.0]])
    actual, expected = (
        {r["check_name"] for r in check_estimator(m, on_fail=None, on_skip=None) if r["exception"]}
        for m in make_pair(STEPS["ridge"])
    )
    assert actual <= expected  # scikit-learn's Pipeline fails those that forbid fitting `steps`


@pytest.mark.parametrize("name", ["bare", *REGRESSORS])
@pytest.mark.parametrize(
    ("cv", "read_count"),
    [
        (3, 120),
        (KFold(3, shuffle=True, random_state=0), 120),
        (GroupKFold(3), 120),
        (RepeatedKFold(n_splits=2, n_repeats=2, random_state=0), 240),
        (ShuffleSplit(2, test_size=40, train_size=60, random_state=0), 200),
        (TimeSeriesSplit(2), 200),
    ],
)
def test_cross_validation_matches_refitting(name, cv, read_count, read_counts):
    X, y = make_data()
    model, peer = (Ridge(), Ridge()) if name == "bare" else make_pair(STEPS[name])
    options = {"cv": cv, "scoring": METRICS, "return_train_score": True, "return_estimator": True}
    if isinstance(cv, GroupKFold):
        options |= {"groups": np.arange(120) % 6, "return_indices": True}
    actual = fastml.cross_validate(model, X, y, **options)
    assert sum(read_counts) == read_count
    expected = model_selection.cross_validate(peer, X, y, **options)
    assert list(actual) == list(expected)
    np.testing.assert_equal(actual.get("indices"), expected.get("indices"))
    for key in actual:
        if key.startswith(("test", "train")):
            assert_allclose(actual[key], expected[key], 1e-10, strict=True)
    for pair in zip(actual["estimator"], expected["estimator"], strict=True):
        assert_same_steps(*([m] if name == "bare" else m for m in pair))
    assert not hasattr(model, "n_features_in_")


def test_validation_rows_do_not_affect_their_model():
    (X, y), (_, model) = make_data(), make_pair(STEPS["pca"])
    first = fastml.cross_validate(model, X, y, cv=3, return_estimator=True)["estimator"][0]
    X[:40] *= 1e12
    second = fastml.cross_validate(model, X, y, cv=3, return_estimator=True)["estimator"][0]
    assert_same_steps(second, first, 0)


def test_weighted_fits_and_near_perfect_scores(read_counts):
    (X, y), (model, peer) = make_data(noise=1e-8), make_pair(STEPS["ols"])
    options = {"scoring": METRICS[1], "params": {"linearregression__sample_weight": WEIGHTS}}
    actual = fastml.cross_val_score(model, X + 1e3, y, cv=3, **options)
    assert max(read_counts) == 40
    assert_allclose(
        actual, model_selection.cross_val_score(peer, X + 1e3, y, cv=3, **options), 1e-5
    )


@pytest.mark.parametrize(
    "options",
    [
        {"scoring": "neg_mean_absolute_error"},
        {"scoring": "unknown"},
        {"scoring": METRICS},
        {"cv": 1},
        {"cv": 200},
        {"cv": GroupKFold(2)},
        {"cv": [(np.arange(9), np.array([200]))]},
        {"cv": [(np.arange(9), np.array([20]))]},
        {"cv": [(np.arange(2), np.arange(9, 20)), (np.arange(20), np.arange(20, 30))]},
        {"cv": [(np.arange(2), np.arange(9, 20))], "error_score": "raise"},
        {"error_score": "ignore"},
        {"n_jobs": 0},
        {"groups": np.arange(120)},
        {"groups": np.arange(7)},
        {"params": {"pca__sample_weight": np.arange(120) < 24}, "error_score": -7},
    ],
)
def test_other_calls_behave_as_in_scikit_learn(options):
    (X, y), (model, peer) = make_data(), make_pair(STEPS["pca"])
    actual, actual_warnings = record_outcome(fastml.cross_val_score, model, X, y, **options)
    expected, expected_warnings = record_outcome(
        model_selection.cross_val_score, peer, X, y, **options
    )
    assert actual_warnings == expected_warnings
    if isinstance(expected, np.ndarray):
        assert_allclose(actual, expected)
    else:
        assert actual[0] is expected[0]


def test_a_generator_of_splits_survives_a_failed_fit():
    X, y = make_data()
    X[0, 0] = np.nan
    with pytest.warns(UserWarning), pytest.warns(RuntimeWarning, match="2 fits failed"):
        scores = fastml.cross_val_score(Ridge(), X, y, cv=KFold(3).split(X), error_score=-7)
    assert_array_equal(scores, [-7, -7, -7])


def test_a_model_does_not_import_the_pipeline_modules():
    code = "import sys; from fastml import PCA, Ridge, StandardScaler; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"sklearn.pipeline", "sklearn.model_selection"}.isdisjoint(modules)


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_queries_may_hold_the_target_column(library):
    X, y = make_data()
    columns = {f"x{j}": column for j, column in enumerate(X.T)}
    module = pytest.importorskip(library)
    make_table = module.table if library == "pyarrow" else module.DataFrame
    features, table = make_table(columns), make_table(columns | {"y": (y > np.median(y)) * 1})
    for steps, method in [
        ([Ridge()], "predict"),
        ([StandardScaler(), Ridge()], "predict"),
        ([StandardScaler(), PCA()], "transform"),
        ([preprocessing.MinMaxScaler(), fastml.LinearDiscriminantAnalysis()], "predict_proba"),
    ]:
        model = pickle.loads(pickle.dumps(make_pipeline(*steps).fit(table, "y")))
        assert_array_equal(getattr(model, method)(table), getattr(model, method)(features))
    assert model.score(table, np.asarray(table["y"])) == model.score(table, "y")
    assert not hasattr(make_pipeline(Ridge()), "predict_proba")


@pytest.mark.parametrize("is_constant", [False, True])  # a constant y runs scikit-learn's code
def test_shuffled_folds_consume_a_random_state_as_in_scikit_learn(is_constant):
    X, y = make_data(n=123)
    scores, draws = [], []
    for library in fastml, model_selection:
        cv = KFold(shuffle=True, random_state=np.random.RandomState(0))
        scores.append(library.cross_val_score(Ridge(), X, y * (not is_constant), cv=cv))
        draws.append(cv.random_state.random())
    assert_allclose(*scores)
    assert draws[0] == draws[1]
