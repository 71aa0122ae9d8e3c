"""Raw tables in the linear models, against fits to columns that pandas expands."""

import pickle
from datetime import date, timedelta
from itertools import pairwise

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.model_selection import GroupKFold
from sklearn.utils.estimator_checks import parametrize_with_checks

import fastml
from fastml import GradientDescentRegressor, LinearRegression, Ridge, RidgeCV, SGDRegressor
from fastml._data.schema.categories import read_categories
from fastml.estimators._methods import wrap_public_methods

CUTS = ["Fair", "Good", "Ideal", "Premium"]
LIBRARIES = {
    "pandas": lambda table: table,
    "object": lambda table: table.astype({"cut": object}),
    "category": lambda table: table.astype({"cut": "category"}),
    "pandas_arrow": lambda table: pa.table(table).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_pandas,
    "polars_category": lambda table: pl.from_pandas(table).cast({"cut": pl.Categorical}),
    "polars_enum": lambda table: pl.from_pandas(table).cast({"cut": pl.Enum(["Bad", *CUTS])}),
    "arrow": lambda table: pa.Table.from_pandas(table, preserve_index=False),
    "arrow_chunks": lambda table: pa.concat_tables(
        pa.Table.from_pandas(part.astype({"cut": "category"}), preserve_index=False)
        for part in (table[:7], table[7:])
    ),
}


def make_table(n=200, *, has_missing=False):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "carat": rng.normal(1e6, 1, n),
            "cut": rng.choice(CUTS, n),
            "sold": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 9999, n), "h"),
            "shop": rng.choice(["x", "y", "z"], n),
            "is_new": rng.random(n) < 0.5,
        }
    )
    table["price"] = table.carat - 1e6 + 2 * (table.cut == "Ideal") + rng.normal(size=n)
    if has_missing:
        for name in "carat", "cut", "sold":
            table[name] = table[name].mask(rng.random(n) < 0.1)
    return table


def expand_table(table, *, drop_first):
    columns = []
    for name, column in table.drop(columns="price").items():
        if name in ("cut", "shop"):
            dummies = pd.get_dummies(column, dummy_na=column.hasnans, drop_first=drop_first)
            labels = dummies.columns.fillna("<missing>")
            columns.append(dummies.set_axis([f"{name}[{level}]" for level in labels], axis=1))
        else:
            if name == "sold":
                column = (column - pd.Timestamp(0)) / pd.Timedelta(days=1)
            columns.append(column.fillna(column.mean()))
    return pd.concat(columns, axis=1).astype(float)


def assert_same_model(actual, expected):
    assert actual.coef_names_.tolist() == expected.coef_names_.tolist()
    assert_allclose(actual.coef_, expected.coef_, rtol=1e-7, atol=1e-9)
    assert_allclose(actual.intercept_, expected.intercept_, rtol=1e-7)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("missing", ["raise", "drop", "mean"])
def test_fit_equals_that_of_the_expanded_table(library, missing):
    table = make_table(has_missing=missing != "raise")
    rows = table.dropna() if missing == "drop" else table
    X, raw = expand_table(rows, drop_first=True), LIBRARIES[library](table)
    model = pickle.loads(pickle.dumps(LinearRegression(missing=missing).fit(raw, "price")))
    expected = LinearRegression().fit(X, rows.price)
    assert_same_model(model, expected)
    assert model.n_features_in_ == 5 and model.n_samples_dropped_ == len(table) - len(rows)
    predictions = pd.Series(expected.predict(X), rows.index).reindex(table.index)
    assert_allclose(model.predict(raw), predictions, atol=1e-7)
    assert_allclose(model.predict(table.drop(columns="price")), predictions, atol=1e-7)
    assert_allclose(model.score(raw, "price"), expected.score(X, rows.price))
    assert_allclose(
        model.predict_interval(raw)[rows.index], expected.predict_interval(X), atol=1e-6
    )
    summary = model.summary(raw, "price", cov_type="HC3")
    assert summary.n_dropped == len(table) - len(rows)
    assert summary.names == ["intercept", *X.columns]
    assert_allclose(summary.std_errors, expected.summary(X, rows.price, cov_type="HC3").std_errors)


@pytest.mark.parametrize(
    ("model", "drop_first"),
    [
        (Ridge(3.0), False),
        (Ridge(0.0), True),
        (LinearRegression(fit_intercept=False), False),
        (RidgeCV(), False),
        (RidgeCV(cv=3), False),
        (RidgeCV(cv=3, scoring=lambda model, X, y, **params: model.score(X, y, **params)), False),
        (GradientDescentRegressor(tol=1e-12), True),
        (SGDRegressor(tol=1e-7), False),
        (SGDRegressor(eta0=1e-14, max_iter=2, tol=None, random_state=0), False),
    ],
)
def test_every_linear_model_takes_a_table(model, drop_first):
    table = make_table(has_missing=True).assign(carat=lambda t: t.carat - 1e6)
    rows, weights = table.dropna(), pd.Series(np.arange(len(table)) % 3 + 1.0)
    X = expand_table(rows, drop_first=drop_first)
    expected = type(model)(**model.get_params()).fit(
        X, rows.price, sample_weight=weights[rows.index]
    )
    model.set_params(missing="drop").fit(table.assign(w=weights), "price", sample_weight="w")
    assert model.coef_names_.tolist() == X.columns.tolist()
    assert_allclose(model.predict(rows), expected.predict(X), atol=1e-5)


def test_groups_lose_the_dropped_rows():
    table = make_table(has_missing=True).assign(group=np.arange(200) % 7)
    model = RidgeCV(cv=GroupKFold(3), missing="drop").fit(table, "price", groups="group")
    expected = RidgeCV(cv=GroupKFold(3)).fit(table.dropna(), "price", groups="group")
    assert model.best_score_ == pytest.approx(expected.best_score_)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    st.sets(st.integers(1, 199), max_size=3),
    st.sampled_from(["raise", "drop", "mean"]),
    st.sampled_from([(0.0, True), (2.0, True), (2.0, False)]),
    st.booleans(),
)
def test_any_batching_gives_the_model_of_one_fit(boundaries, missing, parameters, is_weighted):
    # The reference level comes last, and the first rows have only missing values of `cut`.
    table = make_table(has_missing=missing != "raise")
    table = table.sort_values("cut", ascending=False, na_position="first", ignore_index=True)
    table, weights = (table.assign(w=1 + table.index % 3), "w") if is_weighted else (table, None)
    bounds = sorted({0, 1, 2, 200, *boundaries})
    batches = [table[start:stop] for start, stop in pairwise(bounds)]

    def make_model():
        return Ridge(parameters[0], fit_intercept=parameters[1], missing=missing)

    expected, incremental, merged = (
        make_model().fit(table, "price", weights),
        *[make_model() for _ in range(2)],
    )
    for batch in batches:
        incremental.partial_fit(batch, "price", weights)
    for batch in batches[::-1]:
        other = make_model().partial_fit(pl.from_pandas(batch), "price", weights)
        merged.merge(pickle.loads(pickle.dumps(other)))
    for model in incremental, merged, make_model().fit(iter(batches), "price", weights):
        assert_same_model(model, expected)
        assert model.n_samples_dropped_ == expected.n_samples_dropped_


@pytest.mark.parametrize("model", [LinearRegression(), Ridge(), Ridge(fit_intercept=False)])
def test_partial_fit_continues_a_fit_with_a_new_reference(model):
    table = make_table().assign(carat=lambda t: t.carat - 1e6)
    expected, is_late = type(model)(**model.get_params()).fit(table, "price"), table.cut == "Fair"
    model.fit(table[~is_late], "price").partial_fit(table[is_late], "price")
    assert_same_model(model, expected)


def test_imputed_fit_does_not_continue():
    model = Ridge(missing="mean").fit(table := make_table(has_missing=True), "price")
    with pytest.raises(ValueError, match="Pass the first batch to partial_fit too"):
        model.partial_fit(table, "price")


def test_sgd_gains_a_coefficient_for_a_late_level():
    table = make_table()[["cut", "price"]]
    model = SGDRegressor(eta0=0.1, shuffle=False).partial_fit(table[table.cut != "Fair"], "price")
    earlier = model.coef_.copy()
    model.set_params(penalty="l2", alpha=1e-12).partial_fit(table[table.cut == "Fair"], "price")
    assert model.coef_names_.tolist() == [f"cut[{level}]" for level in CUTS]
    assert model.coef_[0] != 0
    assert_allclose(model.coef_[1:], earlier)


@pytest.mark.parametrize("source", ["dask", "lazy", "list"])
@pytest.mark.parametrize("missing", ["drop", "mean"])
def test_sources_give_the_results_of_memory(source, missing):
    table = make_table(has_missing=True).sort_values("cut", ascending=False, ignore_index=True)
    if source == "dask":
        X = pytest.importorskip("dask.dataframe").from_pandas(table, 3)
    else:
        X = pl.from_pandas(table).lazy() if source == "lazy" else [table[:60], table[60:]]
    model = LinearRegression(missing=missing).fit(X, "price")
    expected = LinearRegression(missing=missing).fit(table, "price")
    assert_same_model(model, expected)
    assert_allclose(np.asarray(model.predict(X)), expected.predict(table), atol=1e-7)
    assert model.score(X, "price") == pytest.approx(expected.score(table, "price"))
    assert_allclose(
        model.summary(X, "price", cov_type="HC1").std_errors,
        expected.summary(table, "price", cov_type="HC1").std_errors,
    )
    descent = GradientDescentRegressor(missing=missing).fit(X, "price")
    assert_allclose(descent.predict(table), expected.predict(table), atol=1e-4)
    assert RidgeCV(cv=3, missing=missing).fit(X, "price").coef_names_[1] == "cut[Fair]"


def test_batches_of_too_many_levels_are_rejected():
    table = pd.DataFrame({"id": pd.Categorical(range(5000)), "y": 1.0})
    with pytest.raises(ValueError, match=r"5,000 of them in X, column 'id'.*up to 4,096"):
        Ridge().partial_fit(table, "y")


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(pd.Categorical(["low", "high", "mid"] * 2, ["unused", "low", "mid", "high"])),
        pl.Series(["low", "high", "mid"] * 2, dtype=pl.Enum(["unused", "low", "mid", "high"])),
    ],
)
def test_declared_order_gives_the_reference(column):
    table = (pl if isinstance(column, pl.Series) else pd).DataFrame({"size": column})
    y = np.array([1.0, 7, 3] * 2)
    for model in (
        LinearRegression().fit(table, y),
        LinearRegression().fit([table[1:2], table[2:], table[:1]], np.roll(y, -1)),
    ):
        assert model.coef_names_.tolist() == ["size[mid]", "size[high]"]
        assert_allclose(model.coef_, [2, 6])


def test_unknown_levels():
    model = Ridge().fit(table := make_table(), "price")
    query = table[:3].assign(cut=["Good", "Poor", "Good"])
    with pytest.raises(ValueError, match="column 'cut' has the level 'Poor' in row 1"):
        model.predict(query)
    X = expand_table(table, drop_first=False)[:3]
    X.loc[:, X.columns.str.startswith("cut")] = 0.0
    X.loc[[0, 2], "cut[Good]"] = 1.0
    expected = X @ model.coef_ + model.intercept_
    assert_allclose(model.set_params(handle_unknown="ignore").predict(query), expected, atol=1e-7)


@pytest.mark.parametrize("features", [[1], [-1], [False, True]])
@pytest.mark.parametrize("dtype", [float, np.int16, object])
def test_categorical_features_of_an_array(features, dtype):
    X, y = np.array([[0, 10], [1, 2], [3, 10], [5, 2], [2, 7]], dtype), [5, 1, 8, 5, 1]
    model = LinearRegression(categorical_features=features).fit(X, y)
    assert model.coef_names_.tolist() == ["x0", "x1[7]", "x1[10]"]
    assert_allclose(model.coef_, [1, -1, 5])
    assert_allclose(model.predict([[1.0, 7.0]]), [0], atol=1e-12)
    assert model.set_params(categorical_features=None).fit(X, y).coef_.shape == (2,)


def test_numeric_categorical_is_numeric_only_in_a_model_fitted_to_numbers():
    numbers, y = pd.DataFrame({"a": [1, 2, 4, 1]}), [1, 2, 4, 1]
    categories = numbers.astype("category")
    assert LinearRegression().fit(categories, y).coef_names_.tolist() == ["a[2]", "a[4]"]
    model = LinearRegression().fit(numbers, y).partial_fit(categories, y)
    assert_allclose(model.predict(categories), y)
    assert model.coef_names_.tolist() == ["a"]


def test_dates_and_durations_count_in_days():
    days = [19000, 19001, 19005]
    dates = [date(1970, 1, 1) + timedelta(count) for count in days]
    stamps = pd.Series(pd.to_datetime(dates, utc=True)).dt.tz_convert("Asia/Tokyo")
    durations = [timedelta(count) for count in days]
    for column in dates, stamps, stamps.dt.as_unit("ns"), durations:
        table = pd.DataFrame({"t": column})
        for X in table, pl.from_pandas(table), pa.table(table):
            model = LinearRegression().fit(X, days)
            assert_allclose([model.coef_[0], model.intercept_], [1, 0], atol=1e-9)
    with pytest.raises(ValueError, match="'t' has the type number, but fit saw duration"):
        model.predict(pd.DataFrame({"t": days}))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["1.5", "n/a", "1,234", "7"] * 10, "numbers stored as strings, such as .* beside 'n/a'"),
        ([1.5, 2, "?", 4] * 10, "numbers stored as strings"),
        (["2024-01-05", "2024-02-11 10:00", "3 Jan 2021"] * 10, "dates stored as strings"),
        ([f"user{k}" for k in range(40)], "an identifier: 40 rows hold 40 distinct strings"),
    ],
)
def test_misread_strings_are_rejected_unless_declared(values, message):
    table = pd.DataFrame({"a": values, "y": np.arange(len(values))})
    for X in table, [table[:3], table[3:]]:
        with pytest.raises(ValueError, match=f"X, column 'a' looks like {message}"):
            Ridge().fit(X, "y")
        assert len(Ridge(categorical_features=["a"]).fit(X, "y").coef_) == len(set(values))


@pytest.mark.parametrize(
    ("parameters", "column", "message"),
    [
        ({}, ["u", None, "v"], "NaN .*X, column 'a', row 1"),
        ({"missing": "drop"}, [np.nan] * 3, "leaves no rows"),
        ({"missing": "mean"}, [np.nan] * 3, "'a' has only missing values"),
        ({"missing": "mean"}, [np.nan, np.inf, 1], "infinity: X, column 'a', row 1"),
        ({"missing": "drop"}, [np.nan, np.inf, 1], "infinity: X, column 'a', row 1"),
        ({"missing": "zero"}, [1, 2, 3], "'missing' parameter of Ridge"),
        ({"handle_unknown": "skip"}, [1, 2, 3], "'handle_unknown' parameter"),
        ({"categorical_features": "a"}, [1, 2, 3], "'categorical_features' parameter"),
        ({"categorical_features": ["b"]}, [1, 2, 3], "categorical_features holds 'b'"),
    ],
)
def test_invalid_input(parameters, column, message):
    model = Ridge(**parameters)
    with pytest.raises(ValueError, match=message):
        model.fit(pd.DataFrame({"a": column}), [1, 2, 3])
    assert not hasattr(model, "coef_names_")


def test_missing_target_drops_its_row():
    table = make_table()
    table.loc[::9, "price"] = np.nan
    expected = Ridge().fit(table.dropna(), "price")
    for X in table, pl.from_pandas(table), pa.table(table), [table[:1], table[1:]]:
        assert_same_model(Ridge(missing="drop").fit(X, "price"), expected)


@pytest.mark.parametrize("dtype", [pa.string(), pa.large_string(), pa.string_view(), "polars"])
@pytest.mark.parametrize("max_length", [12, 15, 16])
def test_string_encoding_is_exact(dtype, max_length):
    words = [letter * k for k in range(max_length + 1) for letter in "a\0"] + ["é", None]
    words += ["a" * k + "b" for k in range(max_length)]
    values = [words[k] for k in np.random.default_rng(0).integers(len(words), size=5000)]
    if dtype == "polars":
        column = pl.Series(values)[3:]
    else:
        column = pa.chunked_array([values[:2500], values[2500:]], dtype)[3:]
    codes, levels, _ = read_categories(column)
    assert [[*levels, None][code] for code in codes] == values[3:]


def test_plots_take_a_raw_table(request):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    request.addfinalizer(lambda: pyplot.close("all"))
    model = LinearRegression(missing="drop").fit(table := make_table(has_missing=True), "price")
    rows = table.dropna()
    ax = fastml.plot.residuals(model, table, "price")
    assert ax.get_xlabel() == "predicted price"
    line = fastml.plot.fitted_curve(model, table, "price", feature="carat").lines[-1]
    x, y = line.get_data()
    assert (x[0], x[-1]) == (rows.carat.min(), rows.carat.max())
    assert (y[-1] - y[0]) / (x[-1] - x[0]) == pytest.approx(model.coef_[0])
    ax = fastml.plot.fitted_curve(model, table, "price", feature="cut")
    assert [label.get_text() for label in ax.get_xticklabels()] == CUTS
    assert_allclose(ax.lines[-1].get_ydata()[1:] - ax.lines[-1].get_ydata()[0], model.coef_[1:4])
    x, y = fastml.plot.fitted_curve(model, table, "price", feature="sold").lines[-1].get_data()
    assert (y[-1] - y[0]) / (x[-1] - x[0]) == pytest.approx(model.coef_[4])


def test_pipeline_and_cross_validation_take_a_raw_table():
    table = make_table().astype({"is_new": "category"})
    for columns in ["is_new", "carat"], ["cut", "carat"]:
        X, y = table[columns], table.price
        expected = Ridge().fit(X[100:], y[100:]).score(X[:100], y[:100])
        for model in Ridge(), fastml.make_pipeline(Ridge()):
            assert fastml.cross_val_score(model, X, y, cv=2)[0] == pytest.approx(expected)
            assert model.fit(X[100:], y[100:]).score(X[:100], y[:100]) == pytest.approx(expected)


@pytest.mark.parametrize("penalty", ["l2", None])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_automatic_sgd_keeps_earlier_batches_when_levels_are_added(penalty, fit_intercept):
    table = make_table()[["cut", "is_new", "price"]].sort_values("cut", ascending=False)
    model = SGDRegressor(penalty=penalty, alpha=0.01, fit_intercept=fit_intercept, tol=1e-7)
    expected = clone(model).fit(table, "price")
    for start in range(0, 200, 40):
        model.partial_fit(table[start : start + 40], "price")
    assert model.coef_names_.tolist() == expected.coef_names_.tolist()
    assert_allclose(model.coef_, expected.coef_, atol=1e-3)


def test_explicit_splits_are_rejected_if_rows_are_dropped():
    model = RidgeCV(cv=[(np.arange(50), np.arange(50, 99))], missing="drop")
    with pytest.raises(ValueError, match="cv lists row indices"):
        model.fit(make_table(has_missing=True), "price")


def test_decorated_subclass_encodes_once():
    @wrap_public_methods
    class Subclass(Ridge):
        pass

    model = Subclass().fit(table := make_table(), "price")
    assert_allclose(model.predict(table), Ridge().fit(table, "price").predict(table))


@parametrize_with_checks([Ridge(missing="mean")])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", ["date", "datetime", "zoned"])
@pytest.mark.parametrize("is_categorical", [False, True])
def test_date_levels_match_across_libraries_and_time_zones(kind, is_categorical):
    times = pd.Series(pd.date_range("2024-01-01", periods=3, freq="D" if kind == "date" else "5h"))
    zoned = times.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    table = pd.DataFrame({"day": {"date": times.dt.date, "datetime": times, "zoned": zoned}[kind]})
    model = LinearRegression(categorical_features=["day"], handle_unknown="ignore")
    model.fit(table.astype("category") if is_categorical else table, [1, 5, 2])
    for query in table, pa.table(table), pl.from_pandas(table), pd.DataFrame({"day": times}):
        assert_allclose(model.predict(query), [1, 5, 2])
