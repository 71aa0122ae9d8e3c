"""NMF against its optimality conditions, SciPy's NNLS and scikit-learn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse, special
from sklearn import decomposition
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastml import NMF
from fastml._data import as_matrix
from fastml._kernels.optimize.factorization import sweep_coordinates
from fastml._kernels.optimize.multistart import LANE_COUNT, update_lanes
from fastml._threading import limit_to_one_thread
from fastml.decomposition.nmf.operands import make_operand
from fastml.decomposition.nmf.updates import Penalty

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
FORMATS = [np.asarray, np.asfortranarray, sparse.csr_array]


@parametrize_with_checks([NMF(2)])
def test_estimator_checks(estimator, check):
    check(estimator)


def make_counts(n=60, d=25, k=3):
    rng = np.random.default_rng(0)
    return rng.poisson(rng.gamma(0.7, size=(n, k)) @ rng.gamma(0.7, 3, size=(k, d))).astype(float)


def make_model(beta, k=3, cls=NMF, **options):
    return cls(k, beta_loss=beta, solver="cd" if beta == 2 else "mu", random_state=0, **options)


def compute_divergence(X, Y, beta):
    if beta == 1:
        return special.kl_div(X, Y).sum()
    if beta == 0:
        return (X / Y - np.log(X / Y) - 1).sum()
    return (X**beta + (beta - 1) * Y**beta - beta * X * Y ** (beta - 1)).sum() / beta / (beta - 1)


@pytest.mark.parametrize("convert", FORMATS)
@pytest.mark.parametrize("alpha", [0, 0.02])
@pytest.mark.parametrize("beta", [2, 1, 0, 1.5, 3])
def test_fit_is_stationary(beta, alpha, convert):
    X = make_counts() + (beta == 0)
    model = make_model(
        beta, alpha_W=alpha, alpha_H=2 * alpha, l1_ratio=0.3, tol=1e-12, max_iter=999
    )
    W, H = model.fit_transform(convert(X)), model.components_
    Y = W @ H + 1e-30
    assert_allclose(model.reconstruction_err_**2 / 2, compute_divergence(X, Y, beta), rtol=1e-8)
    positive, negative = Y ** (beta - 1), X * Y ** (beta - 2)
    for factor, increase, decrease, strength in (
        (W, positive @ H.T, negative @ H.T, alpha * X.shape[1]),
        (H, W.T @ positive, W.T @ negative, 2 * alpha * len(X)),
    ):
        gradient = increase - decrease + strength * (0.3 + 0.7 * factor)
        assert factor.min() >= 0
        assert abs(factor * gradient).sum() < 1e-4 * (factor * increase).sum()
        assert beta != 2 or gradient.min() > -1e-5 * increase.max()


@pytest.mark.parametrize("beta", [2, 1, 0.5])
@pytest.mark.parametrize("init", ["random", "nndsvda", "nndsvdar"])
def test_error_is_at_most_scikit_learns(init, beta):
    X = make_counts()
    peer = make_model(beta, cls=decomposition.NMF, init=init).fit(X)
    model = make_model(beta, init=init).fit(X)
    assert model.reconstruction_err_ <= peer.reconstruction_err_ * (1 + 1e-6)


@pytest.mark.parametrize(("row_count", "k", "seed"), [(163, 10, 0), (75, 8, 1), (77, 7, 2)])
def test_search_is_no_worse_than_most_single_starts(row_count, k, seed):
    rng = np.random.default_rng(seed)
    X = rng.permutation(load_digits().data)[:row_count]
    errors = [
        NMF(init="custom").fit(X, W=rng.random((row_count, k)), H=rng.random((k, 64)))
        for _ in range(12)
    ]
    errors = np.sort([model.reconstruction_err_ for model in errors])
    assert errors[-1] > 1.003 * errors[0]  # there are local minima
    assert NMF(k).fit(X).reconstruction_err_ < 1.0005 * errors[3]


@pytest.mark.parametrize("beta", [2, 1])
@pytest.mark.parametrize("seed", range(3))
def test_row_and_column_order_do_not_change_the_components(beta, seed):
    X, rng = make_counts(120, 25, 8), np.random.default_rng(seed)
    rows, columns = rng.permutation(120), rng.permutation(25)
    model = NMF(5, solver="cd" if beta == 2 else "mu", beta_loss=beta)
    expected = model.fit(X).components_[:, columns]
    assert_allclose(model.fit(X[rows][:, columns]).components_, expected, atol=1e-3)


@pytest.mark.parametrize("beta", [2, 1])
def test_error_is_rarely_above_scikit_learns(beta):
    ratios = []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        n, d, k = rng.integers([20, 20, 5], [120, 60, 13])
        X = rng.poisson(rng.gamma(0.5, size=(n, 10)) @ rng.gamma(0.5, size=(10, d)))
        model, peer = (make_model(beta, k, cls).fit(X) for cls in (NMF, decomposition.NMF))
        ratios.append(model.reconstruction_err_ / peer.reconstruction_err_)
    assert np.mean(np.greater(ratios, 1 + 1e-4)) < 0.05  # either can find the better local minimum
    assert max(ratios) < 1.003


@pytest.mark.parametrize("k", [1, 2, 5, 9])
@pytest.mark.parametrize("penalty", [(0.0, 0.0), (0.5, 2.0)])
def test_each_lane_matches_the_single_update(k, penalty):
    rng = np.random.default_rng(k)
    X = make_counts(12, 20).astype(np.float32)
    W, H = (rng.random((count, k, LANE_COUNT), np.float32) for count in X.shape)
    momenta, losses = rng.random((2, LANE_COUNT), np.float32)
    actual, previous = W.copy(), W.copy()
    update_lanes(H, np.tensordot(X, H, 1), penalty, 2, momenta, actual, previous, losses)
    for lane in range(LANE_COUNT):
        expected, other = W[..., lane].astype(float), H[..., lane].astype(float)
        sweep_coordinates(other.T @ other, X @ other, penalty, 2, 0.0, expected)
        assert_allclose(previous[..., lane], expected, atol=1e-4)
        extended = expected + momenta[lane] * (expected - W[..., lane])
        assert_allclose(actual[..., lane], extended.clip(0), atol=1e-4)
        loss = compute_divergence(X, expected @ other.T, 2) - np.vdot(X, X) / 2
        assert_allclose(losses[lane], loss + Penalty(*penalty).compute_value(expected), rtol=1e-4)


@pytest.mark.parametrize("beta", [2, 1])
@pytest.mark.parametrize("scale", [2.0**-100, 2.0**60])
def test_units_do_not_matter(scale, beta):
    X = make_counts()
    expected = make_model(beta).fit(X).components_ * scale**0.5
    assert_allclose(make_model(beta).fit(X * scale).components_, expected, atol=1e-6 * scale**0.5)


@pytest.mark.parametrize("convert", FORMATS)
@pytest.mark.parametrize("beta", [2, 1])
def test_recovers_exact_factors_with_degenerate_columns(beta, convert):
    rng = np.random.default_rng(0)
    W = np.vstack([np.eye(3), np.zeros(3), rng.dirichlet([1, 1, 1], 40)])
    H = np.column_stack([np.eye(3), np.eye(3)[0], np.ones(3), np.zeros(3), [1e-3, 0, 1e-4]])
    model = make_model(beta, tol=1e-8, max_iter=2000)
    assert_allclose(model.inverse_transform(model.fit_transform(convert(W @ H))), W @ H, atol=1e-3)
    assert_array_equal(make_model(beta).fit_transform(convert(0 * W)), 0)


@pytest.mark.parametrize("convert", FORMATS)
def test_transform_solves_nnls(convert):
    X = load_digits().data[:300]
    model = NMF(12).fit(X[40:])
    expected = [optimize.nnls(model.components_.T, row)[0] for row in X[:40]]
    assert_allclose(model.transform(convert(X[:40])), expected, atol=1e-7)


@pytest.mark.parametrize("offset", [100, 1000])
def test_offset_does_not_stop_the_fit_early(offset):
    X = np.random.default_rng(0).random((50, 6)) + offset
    expected = np.linalg.norm(np.linalg.svd(X, compute_uv=False)[3:])  # a lower bound
    assert_allclose(NMF(3, max_iter=2000).fit(X).reconstruction_err_, expected, rtol=5e-3)


def test_transform_minimizes_kullback_leibler():
    X, model = make_counts(), make_model(1)
    W, H = model.fit_transform(X), model.components_
    loss = compute_divergence(X, model.transform(X) @ H, 1)
    assert loss <= compute_divergence(X, W @ H, 1) * (1 + 1e-5)


@pytest.mark.parametrize("beta", [2, 1])
def test_multiplicative_updates_keep_custom_zeros(beta):
    X, W, H = make_counts(), np.ones((60, 3)), 1 - np.eye(3, 25)
    model = NMF(init="custom", solver="mu", beta_loss=beta).fit(X, W=W, H=H)
    assert_array_equal(model.components_.diagonal(), 0)
    assert_array_equal(W, 1)
    assert model.reconstruction_err_**2 < compute_divergence(X, W @ H, beta)


@pytest.mark.parametrize("beta", [2, 1])
@pytest.mark.parametrize("convert", [np.float32, sparse.csr_array])
def test_result_is_independent_of_thread_count(convert, beta):
    X = convert(make_counts(1500, 400))
    model = make_model(beta, 8, max_iter=5).fit(X)
    with limit_to_one_thread():
        assert_array_equal(make_model(beta, 8, max_iter=5).fit(X).components_, model.components_)


@pytest.mark.parametrize("k", range(1, 19))
def test_kernels_at_every_remainder(k):
    rng = np.random.default_rng(k)
    X, H = make_counts(k + 23, 30 + k), rng.random((30 + k, k))
    W = np.zeros((len(X), k))
    total = sweep_coordinates(H.T @ H, X @ H, (0.0, 0.0), 9999, 1e-12, W)
    assert_allclose(W, [optimize.nnls(H, row)[0] for row in X], atol=1e-7)
    assert_allclose(total, np.vdot(W, X @ H))
    W += 1
    for convert in (*FORMATS, np.float32):
        operand, span = make_operand(as_matrix(convert(X), sparse=True), 1), slice(2, len(X))
        rtol = 100 * np.finfo(operand.dtype).eps
        actual = operand.compute_gradient_terms(span, W[span], H, 1)[0]
        assert_allclose(actual, (X / (W @ H.T) @ H)[span], rtol=rtol)
        actual = operand.compute_divergence(span, W[span], H, 1)
        assert_allclose(actual, compute_divergence(X[span], W[span] @ H.T, 1), rtol=rtol)


def test_warns_at_max_iter():
    with pytest.warns(ConvergenceWarning, match="Maximum number of iterations 3"):
        assert NMF(3, max_iter=3).fit(make_counts()).n_iter_ == 3


@pytest.mark.parametrize("convert", FORMATS)
@pytest.mark.parametrize(
    ("value", "beta", "message"),
    [
        (-1, 2, "Negative values in data.* X, column 2, row 1"),
        (0, 0, "X contains zeros.* X, column 2, row 1"),
        (np.nan, 1, "NaN"),
        (1e200, 2, "X, column 2"),
    ],
)
def test_invalid_value_raises(value, beta, message, convert):
    X = np.ones((4, 3))
    X[1, 2] = value
    with pytest.raises(ValueError, match=message):
        make_model(beta).fit(convert(X))


@pytest.mark.parametrize(
    ("H", "message"),
    [
        (None, "needs the argument H"),
        (np.ones((3, 3)), "wrong first dimension.*input H"),
        (np.ones((2, 4)), "wrong second dimension.*input H"),
        (np.zeros((2, 3)), "full of zeros"),
        (-np.ones((2, 3)), "Negative values"),
    ],
)
def test_invalid_custom_factor_raises(H, message):
    with pytest.raises(ValueError, match=message):
        NMF(2, init="custom").fit(np.ones((4, 3)), W=np.ones((4, 2)), H=H)


@pytest.mark.parametrize("edit", [np.negative, lambda H: H[:, :2], lambda H: H * np.nan])
def test_invalid_components_are_named_in_the_error(edit):
    model = NMF(2).fit(np.eye(3) + 1)
    model.components_ = edit(model.components_)
    with pytest.raises(ValueError, match="components_"):
        model.transform(np.eye(3))
