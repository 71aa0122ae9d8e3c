"""Plots of pipelines with text columns, and of missing or ordered labels."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import fastml

AREA, CODES = np.linspace(1, 4, 12), np.array([0, 1, 1, 2] * 3)
CITY, PRICE = np.array(["x", "y", "z"])[CODES].tolist(), 2 * AREA + 10.0 * CODES**2
COLUMNS = {"$area_$": AREA, "city": CITY}
TABLES = {
    "pandas": pd.DataFrame(COLUMNS, index=range(12, 0, -1)),
    "pandas_categorical": pd.DataFrame(COLUMNS).astype({"city": "category"}),
    "pandas_unnamed": pd.DataFrame({0: AREA, 1: CITY}),
    "pandas_codes": pd.DataFrame(COLUMNS | {"city": CODES**2}),
    "polars": pl.DataFrame(COLUMNS),
    "polars_enum": pl.DataFrame(COLUMNS).cast({"city": pl.Enum(["z", "y", "x"])}),
    "arrow": pa.table(COLUMNS),
    "objects": pd.DataFrame(COLUMNS).to_numpy(),
    "codes": np.c_[AREA, CODES**2],
}
LEVELS, LABELS = ["low", "_medium", "$high_$", "unused"], ["$high_$", None, "low", "_medium"]
ARROW_LABELS = pa.DictionaryArray.from_arrays(pa.array([2, None, 0, 1]), LEVELS, ordered=True)
Y = np.arange(8.0).reshape(4, 2)


def fit_pipeline(X):
    identity = StandardScaler(with_mean=False, with_std=False)  # "passthrough" rejects Arrow
    encoder = make_column_transformer((OneHotEncoder(drop="first"), [1]), remainder=identity)
    return make_pipeline(encoder, fastml.LinearRegression()).fit(X, PRICE)


def draw_embedding(labels):
    ax = fastml.plot.embedding(Y, labels, ax=Figure().subplots())
    ax.figure.draw_without_rendering()
    assert_array_equal(np.sort(ax.collections[0].get_offsets().filled(np.nan), axis=0), Y)
    return ax


def get_row_colors(ax):
    points = ax.collections[0]
    return points.get_facecolors()[points.get_offsets()[:, 0].argsort()]


@pytest.mark.parametrize("X", TABLES.values(), ids=TABLES)
def test_pipeline_with_categorical_column(X):
    pipeline, (left, right) = fit_pipeline(X), Figure().subplots(1, 2)
    fastml.plot.residuals(pipeline, X, PRICE + CODES, feature=0, ax=left)
    assert_allclose(left.collections[0].get_offsets(), np.c_[AREA, CODES], atol=1e-9)
    grid, curve = (
        fastml.plot.fitted_curve(pipeline, X, PRICE, feature=0, ax=right).lines[0].get_data()
    )
    assert_allclose(curve, 2 * grid + 10)


def test_text_feature_is_drawn_by_level():
    X = TABLES["pandas"]
    ax = fastml.plot.fitted_curve(fit_pipeline(X), X, PRICE, feature="city", ax=Figure().subplots())
    assert [label.get_text() for label in ax.get_xticklabels()] == sorted(set(X["city"]))


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (LABELS, sorted(LEVELS[:3])),
        (pd.Series(LABELS, dtype="string"), sorted(LEVELS[:3])),
        (pl.Series(LABELS), sorted(LEVELS[:3])),
        (pd.Categorical(LABELS, LEVELS, ordered=True), LEVELS[:3]),
        (pd.Series(pd.Categorical(LABELS, LEVELS, ordered=True)), LEVELS[:3]),
        (pl.Series(LABELS, dtype=pl.Enum(LEVELS)), LEVELS[:3]),
        (ARROW_LABELS, LEVELS[:3]),
        (pa.chunked_array([ARROW_LABELS]), LEVELS[:3]),
    ],
)
def test_legend_has_declared_order_and_missing_entry(labels, expected):
    ax = draw_embedding(labels)
    names = [text.get_text() for text in ax.get_legend().get_texts()]
    assert names == [*expected, "(missing)"]
    colors = [handle.get_color() for handle in ax.get_legend().legend_handles]
    expected_colors = [colors[names.index(label or "(missing)")] for label in LABELS]
    assert_allclose(get_row_colors(ax), expected_colors)


@pytest.mark.parametrize("make_labels", [list, pl.Series, pa.array, pd.array])
def test_missing_numeric_labels(make_labels):
    legend = draw_embedding(make_labels([1, None, 2, 1])).get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["1", "2", "(missing)"]
    colors = get_row_colors(draw_embedding(make_labels([0.5, None, 1.5, 2.5])))
    assert_allclose(colors[1], [0.88, 0.88, 0.88, 1])
