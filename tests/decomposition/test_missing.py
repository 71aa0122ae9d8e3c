"""`missing="em"`, against the Gaussian likelihood of each row's observed values."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from incomplete_data import compute_scores, make_data, maximize_directly
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import check_estimator

import fastml
from fastml import PCA, FactorAnalysis
from fastml._threading import limit_to_one_thread

both_models = pytest.mark.parametrize("cls", [PCA, FactorAnalysis])


def get_ml_covariance(model, row_count):
    """Undo the n - 1 divisor of PCA."""
    return model.get_covariance() * (1 - isinstance(model, PCA) / row_count)


@both_models
@pytest.mark.parametrize(("k", "fraction"), [(0, 0.2), (1, 0.3), (2, 0.03), (2, 0.4), (6, 0.1)])
def test_fit_equals_direct_maximization(cls, k, fraction):
    X = make_data(300, fraction=fraction)[1]
    X = X[~np.isnan(X).all(axis=1)]
    model = cls(k, missing="em").fit(X)
    mean, covariance = maximize_directly(X, k, 1 if cls is PCA else 6)
    tolerance = 1e-5 if cls is PCA else 2e-3
    assert_allclose(model.mean_, mean, atol=tolerance)
    assert_allclose(get_ml_covariance(model, len(X)), covariance, atol=tolerance)
    if cls is FactorAnalysis:
        assert_allclose(model.loglike_[-1], compute_scores(X, mean, covariance)[0].sum(), atol=1e-4)
    else:
        assert_allclose(model.components_ @ model.components_.T, np.eye(k), atol=1e-12)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 70), st.integers(1, 11), st.sampled_from([1.0, 3e-3]), st.booleans())
def test_queries_equal_conditional_gaussian(row_count, k, noise, is_pca):
    complete, X = make_data(100, 11, k, 0.4, noise, seed=k)
    model = (
        PCA(k, whiten=k % 2 == 0, missing="em")
        if is_pca
        else FactorAnalysis(k, rotation="promax" if k < 4 else None, missing="em")
    )
    model.fit(complete)
    X, covariance = X[:row_count], model.get_covariance()
    scores, solved, _ = compute_scores(X, model.mean_, covariance)
    assert_allclose(model.score_samples(X), scores, rtol=1e-6, atol=1e-6)
    expected = model.transform(model.mean_ + solved @ covariance)
    assert_allclose(model.transform(X), expected, atol=1e-5)


@both_models
@pytest.mark.parametrize("offset", [0, 1e8])
def test_shared_patterns_give_the_scores_of_single_rows(cls, offset, monkeypatch):
    complete, scattered = (X + offset for X in make_data(2000, 70, 14, 0.3, 1.0, seed=0))
    model = cls(14, missing="em").fit(complete)
    masks = np.isnan(scattered[:4])
    masks[0], masks[1] = False, True
    X = np.where(np.tile(masks, (500, 1)), np.nan, complete)
    X[::7] = scattered[::7]
    expected = np.vstack([model.transform(rows) for rows in np.split(X, 10)])
    with monkeypatch.context() as patch:
        patch.delattr("fastml.decomposition.missing.queries._evaluate_rows")
        assert_allclose(model.transform(X), expected, atol=1e-11)
    X[1996, 3] = np.inf
    with pytest.raises(ValueError, match="column 3, row 1996"):
        model.transform(X)


@both_models
def test_complete_data_gives_default_result(cls):
    X = make_data()[0]
    expected = cls(2).fit(X)
    assert_array_equal(cls(2, missing="em").fit_transform(X), expected.transform(X))
    padded = np.vstack([X, np.full((3, 6), np.nan)])
    model = cls(2, missing="em").fit(padded)
    assert_allclose(model.transform(padded)[:-3], expected.transform(X), atol=1e-12)
    assert not model.transform(padded)[-3:].any()
    assert not model.score_samples(padded)[-3:].any()


@both_models
def test_inverse_transform_imputes(cls):
    complete, X = make_data(400, 30, 3, 0.3, noise=0.1)
    model = cls(3, missing="em").fit(X)
    errors = (model.inverse_transform(model.transform(X)) - complete)[np.isnan(X)]
    assert np.sqrt(np.mean(errors**2)) < 0.115


def test_values_missing_at_random_cause_no_bias():
    complete = make_data(5000, 4, 1, noise=0.3, seed=3)[0]
    X = complete.copy()
    X[complete[:, 0] > 0, 1:3] = np.nan
    assert np.abs(np.nanmean(X, axis=0) - complete.mean(axis=0)).max() > 0.1
    assert_allclose(PCA(1, missing="em").fit(X).mean_, complete.mean(axis=0), atol=0.03)


@pytest.mark.parametrize("k", [2, 3])
def test_exact_low_rank_matrix_is_completed(k):
    complete, X = make_data(200, 15, 2, 0.2, noise=0)
    model = PCA(k, missing="em").fit(X)
    assert_allclose(model.inverse_transform(model.transform(X)), complete, atol=1e-6)


@both_models
def test_integer_weights_repeat_rows(cls):
    X = make_data(fraction=0.05)[1]
    weights = np.arange(200) % 4
    expected = cls(2, missing="em", tol=1e-7).fit(X.repeat(weights, axis=0))
    actual = cls(2, missing="em", tol=1e-7).fit(X, sample_weight=weights)
    assert_allclose(actual.get_covariance(), expected.get_covariance(), atol=1e-5)
    assert_allclose(actual.mean_, expected.mean_, atol=1e-6)


@both_models
@pytest.mark.parametrize("unit", [1.0, 2.0**-300, 2.0**300])
def test_offset_and_unit_do_not_change_scores(cls, unit):
    X = np.round(make_data()[1] * 256) / 256
    shifted = (X + 2.0**40) * unit
    expected = cls(2, missing="em").fit_transform(X)
    actual = cls(2, missing="em").fit_transform(shifted)
    assert_allclose(actual / (unit if cls is PCA else 1), expected, atol=1e-7)


def test_mixed_units():
    X, units = make_data()[1], np.logspace(-4, 4, 6)
    for cls, k in (FactorAnalysis, 2), (PCA, 6):  # the models that are invariant to units
        expected = cls(k, missing="em").fit(X)
        actual = cls(k, missing="em").fit(X * units)
        assert_allclose(actual.mean_ / units, expected.mean_, atol=1e-5)
        covariance = actual.get_covariance() / units / units[:, None]
        assert_allclose(covariance, expected.get_covariance(), atol=1e-4)


@both_models
def test_constant_and_duplicate_columns(cls):
    complete, X = make_data()
    constant, duplicate = np.where(np.isnan(X[:, 0]), np.nan, 0.1), complete[:, 1]
    X = np.column_stack([X, constant, duplicate])
    model = cls(3, missing="em").fit(X)
    imputed = model.inverse_transform(model.transform(X))
    assert_allclose(imputed[:, 6], 0.1, atol=1e-9)
    assert_allclose(imputed[:, 1], duplicate, atol=1.5 if cls is PCA else 1e-4)
    constants = np.where(np.eye(5, 3), np.nan, 2.0)
    assert not cls(1, missing="em").fit_transform(constants).any()


@pytest.mark.parametrize("n_components", [0.9, "mle"])
def test_selected_component_count(n_components):
    complete, X = make_data(300, 8, 2, 0.1, noise=0.3)
    expected = PCA(n_components).fit(complete).n_components_
    assert PCA(n_components, missing="em").fit(X).n_components_ == expected


@both_models
def test_tables_and_layouts(cls):
    pd, pl, pa = map(pytest.importorskip, ("pandas", "polars", "pyarrow"))
    X = np.round(4 * make_data()[1])
    expected, names = cls(2, missing="em").fit_transform(X), list("abcdef")
    polars_table = pl.DataFrame(X, names, nan_to_null=True).fill_nan(None).cast(pl.Int16)
    inputs = [np.asfortranarray(X), X.astype(np.float32), polars_table, pa.table(polars_table)]
    inputs += [pd.DataFrame(X, columns=names).astype("Int64")]
    for data in inputs:
        model = pickle.loads(pickle.dumps(cls(2, missing="em").fit(data)))
        assert_allclose(model.transform(data), expected, atol=1e-4)


@both_models
def test_wide_data_is_stationary(cls):
    X = make_data(30, 70)[1]
    model = cls(2, missing="em", tol=1e-8).fit(X)
    _, solved, precisions = compute_scores(X, model.mean_, get_ml_covariance(model, 30))
    assert_allclose(solved.sum(axis=0), 0, atol=1e-3)
    assert_allclose(model.components_ @ (precisions.sum(0) - solved.T @ solved), 0, atol=1e-3)


def test_thread_count_does_not_change_bits():
    X = make_data(6000, 20)[1]
    with limit_to_one_thread():
        expected = PCA(2, missing="em").fit_transform(X)
    assert_array_equal(PCA(2, missing="em").fit_transform(X), expected)


def test_pipeline():
    X = make_data()[1]
    pipeline = fastml.make_pipeline(fastml.StandardScaler(), PCA(2, missing="em"))
    expected = PCA(2, missing="em").fit_transform((X - np.nanmean(X, 0)) / np.nanstd(X, 0))
    assert_allclose(pipeline.fit(X).transform(X), expected, atol=1e-5)


@both_models
def test_errors(cls):
    complete, X = make_data()
    default, model = cls(2).fit(complete), cls(2, missing="em")
    for method in default.fit, default.transform, default.score:
        with pytest.raises(ValueError, match=r'contains NaN.*missing="em"'):
            method(X)
    with pytest.raises(ValueError, match="'missing' parameter"):
        cls(2, missing="mean").fit(X)
    with pytest.raises(ValueError, match="column 4 has no observed value"):
        model.fit(np.where(np.arange(6) == 4, np.nan, X))
    with pytest.raises(ValueError, match="n_components to an integer of at most 3"):
        cls(missing="em").fit(make_data(5, 9, fraction=0.1)[1])
    with pytest.raises(TypeError, match="every row in memory"):
        model.fit(iter([X, X]))
    assert not hasattr(model, "partial_fit")
    model.fit(X)
    X[150, 1] = np.inf
    for method in model.fit, model.transform, model.score:
        with pytest.raises(ValueError, match=r"infinity.*column 1, row 150"):
            method(X)


def test_sparse_data_must_be_complete():
    with pytest.raises(ValueError, match=r"contains NaN.*needs a dense X"):
        PCA(2, missing="em").fit(sparse.csr_array(make_data()[1]))


@pytest.mark.parametrize("cls", [PCA, FactorAnalysis])
@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_masked_entries_are_missing(dtype, cls):
    X = (10 * make_data()[1]).round()
    masked = np.ma.masked_array(np.nan_to_num(X, nan=-999).astype(dtype), np.isnan(X))
    expected = cls(2, missing="em").fit_transform(X)
    assert_allclose(cls(2, missing="em").fit_transform(masked), expected, atol=1e-3)
    with pytest.raises(ValueError, match=r'masked entry.*missing="em"'):
        cls(2).fit(masked)


def test_max_iter_warns():
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        FactorAnalysis(2, missing="em", max_iter=2).fit(make_data()[1])


@both_models
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_scikit_learn_checks(cls):
    results = check_estimator(cls(1, missing="em"), on_fail=None)
    assert [r["check_name"] for r in results if r["status"] == "failed"] == []
