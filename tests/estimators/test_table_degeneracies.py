"""Raw tables with a narrow range of times, or with levels of zero weight."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from fastml import LinearRegression, PoissonRegressor

START = pd.Timestamp("2024-03-01 12:00")


def make_times(step, start=START):
    return pd.DataFrame({"t": start + pd.to_timedelta(np.arange(200) * step, "ns")})


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
@pytest.mark.parametrize("step", [1, 1000, 50_000])
@pytest.mark.parametrize("start", [START, pd.Timedelta(days=20_000)])
def test_narrow_time_range_raises(convert, step, start):
    table, y = make_times(step, start), np.arange(200.0)
    with pytest.raises(ValueError, match=r"'t' spans only.*Subtract an offset"):
        LinearRegression().fit(convert(table), y)
    model = LinearRegression().fit(convert(table - start), y)
    assert_allclose(model.coef_, 86_400e9 / step, rtol=1e-12)


def test_narrow_time_range_raises_in_every_kind_of_fit():
    table, y = make_times(1000), np.arange(200.0)
    batches = [(table[i : i + 1], y[i : i + 1]) for i in range(5)]
    outlier = table.copy()
    outlier.loc[0, "t"] = pd.Timestamp("2020-01-01")
    for fit in (
        lambda: LinearRegression().fit(iter(batches)),
        lambda: LinearRegression().partial_fit(table, y).predict(table),
        lambda: PoissonRegressor().fit(batches),
        lambda: LinearRegression(absorb=["g"]).fit(table.assign(g=y % 2), y),
        lambda: LinearRegression(missing="mean").fit(table.mask(table == START), y),
        lambda: LinearRegression(missing="drop").fit(outlier, np.where(y, y, np.nan)),
        lambda: LinearRegression().fit(outlier, y, sample_weight=y),
    ):
        with pytest.raises(ValueError, match="'t' spans only"):
            fit()


def test_narrow_batches_of_a_wide_range_and_constant_times_are_accepted():
    table, y = make_times(10**7), np.arange(200.0)
    model = LinearRegression().fit((table[i : i + 4], y[i : i + 4]) for i in range(0, 200, 4))
    assert_allclose(model.coef_, 8_640_000, rtol=1e-6)
    assert LinearRegression().fit(make_times(0), y).coef_ == 0


@pytest.mark.parametrize("method", ["fit", "batches", "poisson", "absorb"])
def test_reference_level_has_positive_weight(method):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"g": np.repeat(list("abcd"), 30), "x": rng.normal(size=120)})
    table["h"] = np.arange(120) % 3
    y, weights = rng.poisson(3, 120), np.r_[np.zeros(30), rng.uniform(1, 2, 90)]

    def summarize(rows):
        X, target, w = table[rows], y[rows], weights[rows]
        model = LinearRegression(absorb=["h"] if method == "absorb" else None)
        model = PoissonRegressor(alpha=0) if method == "poisson" else model
        if method == "batches":
            for start in range(0, len(X), 20):
                model.partial_fit(X[start : start + 20], target[start:][:20], w[start:][:20])
            return model.summary().to_frame()
        return model.fit(X, target, w).summary(X, target, sample_weight=w).to_frame()

    actual, expected = summarize(slice(None)), summarize(slice(30, None))
    assert np.isnan(actual.loc["g[a]", "std_error"])
    assert np.isfinite(expected.to_numpy()).all()
    assert_allclose(actual.loc[expected.index], expected, rtol=1e-6)
