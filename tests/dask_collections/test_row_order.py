"""X, y and the weights stay aligned when Dask changes the row order between computations."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

import fastml
from fastml import PCA, FastICA, GradientDescentRegressor, KMeans, Ridge

FEATURES = ["a", "b"]


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.laplace(size=(400, 2)), columns=FEATURES)
    y = 2 * table.a - 3 * table.b + rng.normal(size=400)
    return table.assign(y=y, w=rng.integers(1, 4, 400), key=rng.integers(20, size=400), unused=0)


def shuffle_table(table):
    return table.shuffle("key", shuffle_method="disk")


def merge_table(table):
    lookup = dd.from_pandas(pd.DataFrame({"key": range(20), "group": 1}), 2)
    return table.merge(lookup, on="key", shuffle_method="disk", broadcast=False)


@pytest.fixture(params=[shuffle_table, merge_table])
def shuffled(request, frame):
    return request.param(dd.from_pandas(frame, 3))


def test_one_pass_methods_align_shuffled_arguments(frame, shuffled):
    for compute_result in (
        lambda X, y, w: Ridge().fit(X, y, w).coef_,
        lambda X, y, w: Ridge().fit(frame[FEATURES], frame.y).score(X, y, w),
        lambda X, y, w: Ridge().fit(2 * X.fillna(0) + 1, y.clip(-3, 3), w.astype(float)).coef_,
        lambda X, y, w: fastml.scatter(X, y > 0, sample_weight=w).within,
        lambda X, y, w: make_pipeline(PCA(), Ridge()).fit(X, y)[-1].coef_,
    ):
        actual = compute_result(shuffled[FEATURES], shuffled.y, shuffled.w)
        assert_allclose(actual, compute_result(frame[FEATURES], frame.y, frame.w), rtol=1e-9)


def test_iterative_methods_fit_shuffled_rows(frame, shuffled):
    for model, attribute in (
        (GradientDescentRegressor(1e-4, loss="huber", max_iter=2, tol=None), "coef_"),
        (KMeans(3, init=frame[FEATURES][:3].to_numpy(), max_iter=2), "cluster_centers_"),
        (FastICA(random_state=0, tol=1e-2), "components_"),
    ):
        names = ["y"] if isinstance(model, FastICA) else ["y", "w"]
        actual, expected = (
            getattr(clone(model).fit(table[FEATURES], *(table[name] for name in names)), attribute)
            for table in (shuffled, frame)
        )
        assert_allclose(actual, expected, rtol=1e-7)


def test_argument_from_another_computation_raises(frame, shuffled, forbid_compute):
    X, unshuffled = shuffled[FEATURES], dd.from_pandas(frame, 3)
    with forbid_compute():
        for y in shuffled.y.to_dask_array(), frame.y, unshuffled.y:
            with pytest.raises(ValueError, match=r"X and y .* same Dask shuffle.*persist"):
                Ridge().fit(X, y)
        with pytest.raises(ValueError, match="X and sample_weight"):
            KMeans().fit(unshuffled[FEATURES], sample_weight=shuffled.w)


def test_persisted_shuffle_accepts_any_form_of_y(frame, shuffled):
    persisted, expected = shuffled.persist(), Ridge().fit(frame[FEATURES], frame.y).coef_
    for y in persisted.y.to_dask_array(), persisted.y.compute():
        assert_allclose(Ridge().fit(persisted[FEATURES], y).coef_, expected)


def test_shuffle_of_a_lookup_table_is_accepted(frame):
    table = dd.from_pandas(frame, 3)
    weights = table.key.map(shuffle_table(table).groupby("key").size(), meta=("w", int))
    expected = Ridge().fit(frame[FEATURES], frame.y, frame.key.map(frame.key.value_counts()))
    assert_allclose(Ridge().fit(table[FEATURES], table.y, weights).coef_, expected.coef_)


@pytest.mark.parametrize(
    "model", [GradientDescentRegressor(loss="huber"), KMeans(3), FastICA(tol=1e-12)], ids=repr
)
@pytest.mark.parametrize("change", ["order", "values"])
def test_partition_that_changes_between_passes_raises(frame, model, change):
    rng = np.random.default_rng(0)

    def change_block(block):
        return rng.permutation(block) if change == "order" else rng.normal(block)

    X = da.from_array(frame[FEATURES].to_numpy(), (200, 2))
    X = X.map_blocks(change_block, meta=np.empty((0, 2)), name=f"changed-{change}")
    with dask.config.set(scheduler="sync"), pytest.raises(ValueError, match="between two passes"):
        model.fit(X, frame.y)


@pytest.mark.parametrize("transform", [lambda table: table, shuffle_table])
def test_only_selected_columns_are_read_once(frame, transform):
    reads = []

    def load_partition(index, columns=frame.columns):
        reads.append((index, set(columns) - {"key"}))
        return frame[200 * index : 200 * (index + 1)][columns]

    table = transform(dd.from_map(load_partition, range(2), meta=frame[:0]))
    Ridge().fit(table[FEATURES], table.y, table.w)
    assert_array_equal(sorted(index for index, _ in reads), [0, 1])
    assert [columns for _, columns in reads] == [{"a", "b", "y", "w"}] * 2


@pytest.mark.parametrize("method", ["score", "summary"])
@pytest.mark.parametrize(("x_step", "y_step"), [(-1, 1), (1, -1)])
def test_reordered_columns_raise(frame, method, x_step, y_step):
    table, targets = dd.from_pandas(frame, 2), ["y", "w"]
    model = fastml.LinearRegression().fit(table[FEATURES], table[targets])
    options = {"cov_type": "HC1"} if method == "summary" else {}
    with pytest.raises(ValueError, match="same order"):
        getattr(model, method)(table[FEATURES[::x_step]], table[targets[::y_step]], **options)
