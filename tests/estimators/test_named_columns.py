"""Targets and weights given as column names, and checks of the feature names."""

import inspect

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from models import CROSS_DECOMPOSITIONS, NAMES, compute_output, make_model, make_sample
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.model_selection import GroupKFold
from sklearn.utils import get_tags

import fastml

TABLE_FACTORIES = [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch]
SUPERVISED = [
    name
    for name in NAMES
    if get_tags(make_model(name)).target_tags.required or name == "SequentialFeatureSelector"
]


def make_columns(model):
    X, y = make_sample(model)
    return dict(zip("abcd", X.T.copy(), strict=True)), y, np.arange(len(y)) % 3 + 1.0


@pytest.mark.parametrize("make_table", TABLE_FACTORIES)
@pytest.mark.parametrize("name", SUPERVISED)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_named_columns_equal_separate_arguments(name, make_table):
    model = make_model(name)
    features, y, weights = make_columns(model)
    if hasattr(model, "summary") and hasattr(model, "alpha"):
        model, y = model.set_params(alpha=0), np.sort(y)  # without a penalty or separation
    X, table = make_table(features), make_table({"y": y, **features, "w": weights})
    for method in filter(lambda item: hasattr(model, item), ["partial_fit", "fit"]):
        expected = getattr(clone(model), method)(X, y, sample_weight=weights)
        actual = getattr(clone(model), method)(table, "y", sample_weight="w")
        assert actual.feature_names_in_.tolist() == [*"abcd"]
        assert_allclose(compute_output(actual, X), compute_output(expected, X), atol=1e-9)
    if hasattr(model, "score"):
        assert actual.score(table, "y", "w") == pytest.approx(expected.score(X, y, weights))
    if hasattr(model, "summary"):
        assert_allclose(
            actual.summary(X=table, y="y", sample_weight="w", cov_type="HC1").std_errors,
            expected.summary(X, y, weights, cov_type="HC1").std_errors,
        )
    if hasattr(model, "fit_transform"):
        assert_allclose(
            model.fit_transform(table, "y", sample_weight="w"),
            expected.transform(X, y) if name in CROSS_DECOMPOSITIONS else expected.transform(X),
        )


@pytest.mark.parametrize("row_count", [2, 5])
def test_list_of_names_gives_several_targets(row_count):
    x = np.arange(row_count)
    table = pd.DataFrame({"u": 2 * x, "x": x, "v": 3 * x})
    assert_allclose(fastml.LinearRegression().fit(table, ["v", "u"]).coef_, [[3], [2]])
    assert table.columns.tolist() == ["u", "x", "v"]


def test_labels_that_equal_column_names_stay_labels():
    model = fastml.LinearDiscriminantAnalysis()
    for label, count in [("spam", 5), ("ham", 0), ("spam", 7), ("ham", 1)]:
        model.partial_fit(pd.DataFrame({"spam": [count]}), [label])
    assert model.predict(pd.DataFrame({"spam": [0, 6]})).tolist() == ["ham", "spam"]


def test_groups_may_name_a_column():
    features, y, groups = make_columns(model := fastml.RidgeCV(cv=GroupKFold(3)))
    expected = clone(model).fit(pd.DataFrame(features), y, groups=list(map(str, groups)))
    model.fit(pd.DataFrame({**features, "y": y, "g": groups}), "y", groups="g")
    assert model.best_score_ == pytest.approx(expected.best_score_)


def test_unknown_column_name_is_reported():
    table = pd.DataFrame(np.eye(3), columns=[*"abc"])
    with pytest.raises(ValueError, match="sample_weight names the column 'w'"):
        fastml.Ridge().fit(table, "a", "w")
    with pytest.raises(ValueError, match=r"y is the string 'a'.*not a table"):
        fastml.Ridge().fit(table.to_numpy(), "a")
    assert "sample_weight" in inspect.signature(fastml.Ridge.fit).parameters


@pytest.mark.parametrize(
    ("make_table", "label"), [*((item, "b") for item in TABLE_FACTORIES), (pd.DataFrame, 0)]
)
def test_reordered_columns_are_rejected(make_table, label):
    a, b = np.random.default_rng(0).normal(size=(2, 9))
    table, reordered = make_table({"a": a, label: b}), make_table({label: b, "a": a})
    model = fastml.LinearRegression().fit(table, a + 5 * b)
    assert_allclose(model.predict(table), a + 5 * b)
    with pytest.raises((TypeError, ValueError), match=r"[Ff]eature names"):
        model.predict(reordered)
    with pytest.raises((TypeError, ValueError), match=r"[Ff]eature names"):
        model.partial_fit(reordered, a)


def test_selector_rejects_a_reordered_record_batch():
    features, y, _ = make_columns(model := make_model("SequentialFeatureSelector"))
    model.fit(pa.record_batch(features), y)
    with pytest.raises(ValueError, match="feature names"):
        model.transform(pa.record_batch(dict(reversed(features.items()))))


def test_warning_points_at_the_caller_of_a_wrapped_method():
    model = fastml.LinearRegression().fit([[0], [1]], [0, 1])
    with pytest.warns(UserWarning, match="fewer than two") as records:
        model.score([[0]], [0])
    assert records[0].filename == __file__
