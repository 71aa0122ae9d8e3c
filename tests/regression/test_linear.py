"""linear_fit against exact arithmetic, for every solver and fallback."""

from collections import Counter

import mpmath as mp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import nnls

from fastml import linear_fit, loss_gradient
from fastml._matrix import DesignMatrix
from fastml.solvers import equations

NIST = ["Filip", "Longley", "NoInt1", "NoInt2", "Norris", "Pontius"]
NIST += [f"Wampler{k}" for k in range(1, 6)]


def solve_exactly(X, y, alpha=0.0, w=None, fit_intercept=True):
    """Return (coef, intercept, rss). A vanishing penalty gives the minimum norm."""
    n, d = X.shape
    with mp.workdps(250):
        to_mpf = np.vectorize(lambda value: mp.mpf(float(value)), otypes=[object])
        w = to_mpf(np.ones(n) if w is None else w)
        Z = to_mpf(np.c_[X, y])
        mean = w @ Z / w.sum() * int(fit_intercept)
        A, b = (Z - mean)[:, :d], (Z - mean)[:, d]
        weighted, ridge = A.T * w, mp.mpf(alpha) + mp.mpf("1e-100")
        matrix, right = (weighted @ A, weighted @ b) if d <= n else (A @ weighted, b)
        solved = mp.lu_solve(mp.matrix(matrix.tolist()) + ridge * mp.eye(len(right)), list(right))
        coef = np.array(list(solved)) if d <= n else weighted @ np.array(list(solved))
        return coef.astype(float), float(mean[d] - mean[:d] @ coef), float(w @ (b - A @ coef) ** 2)


def make_conditioned(rng, n, d, condition):
    k = min(n, d)
    left, right = (np.linalg.qr(rng.normal(size=(size, k)))[0] for size in (n, d))
    return left * np.geomspace(1, 1 / condition, k) @ right.T


def make_integers(rng, *shape):
    """Return integers, whose sums and multiples are exact."""
    return rng.integers(-99, 100, shape).astype(float)


def make_one_hot(rng):
    return np.c_[
        np.eye(3)[np.arange(60) % 3], np.eye(4)[np.arange(60) % 4], make_integers(rng, 60, 2)
    ]


def make_powers(rng, degree):
    return rng.uniform(1, 2, (60, 1)) ** np.arange(1, degree + 1)


TALL_CASES = {
    "plain": lambda rng: rng.normal(size=(60, 5)),
    "offsets": lambda rng: rng.normal(size=(60, 3)) * [1e3, 1, 1e-3] + [1.7e12, 0, 48.85],
    "units": lambda rng: rng.normal(size=(60, 3)) * [1e12, 1, 1e-12],
    "constant": lambda rng: np.c_[np.full(60, 0.1), rng.normal(size=(60, 2)), np.zeros(60)],
    "condition 1e4": lambda rng: make_conditioned(rng, 60, 6, 1e4),
    "condition 1e7": lambda rng: make_conditioned(rng, 60, 6, 1e7),
    "powers": lambda rng: make_powers(rng, 8),
    "one-hot": make_one_hot,
    "huge duplicates beside tiny": lambda rng: (
        rng.normal(size=(60, 3))[:, [0, 0, 1, 2]] * [1e8, 1e8, 1e-8, 1]
    ),
    "duplicates in two units": lambda rng: (
        make_integers(rng, 60, 2)[:, [0, 0, 1]] * [2.0**27, 2.0**-27, 1]
    ),
    "sum in a tiny unit": lambda rng: (
        make_integers(rng, 60, 3) @ np.c_[np.eye(3), [2.0**-30, 2.0**-30, 0]]
    ),
    "duplicate of a power": lambda rng: make_powers(rng, 6)[:, [0, 1, 2, 3, 4, 5, 2]],
}


def make_problem(case_name, noise=0.1):
    rng = np.random.default_rng(0)
    X = TALL_CASES[case_name](rng)
    std = np.where(np.ptp(X, axis=0) > 0, X.std(axis=0), 1)
    return X, (X - X[0]) / std @ rng.normal(size=X.shape[1]) + 3 + noise * rng.normal(size=60)


def assert_matches(fit, X, y, expected, repeat_count=1, rtol=1e-11):
    coef, intercept, rss = expected
    std = X.std(axis=0)
    assert np.linalg.norm((fit.coef - coef) * std) <= rtol * np.linalg.norm(coef * std)
    assert np.linalg.norm(fit.coef - coef) <= 100 * rtol * np.linalg.norm(coef)
    assert_allclose(fit.intercept, intercept, rtol=rtol, atol=rtol * y.std())
    assert_allclose(fit.rss / repeat_count, rss, rtol=1e3 * rtol, atol=1e-24 * y.var())


@pytest.fixture
def pass_counts(monkeypatch):
    """Count the passes over X, by function name."""
    counts = Counter()
    for name in ("compute_moments", "compute_projected_scatter", "compute_residual_sums"):
        owner = equations if name == "compute_moments" else DesignMatrix
        original = getattr(owner, name)

        def count_call(*args, name=name, original=original, **kwargs):
            counts[name] += 1
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, count_call)
    return counts


def test_worked_example():
    X, y = [[0], [1], [1]], [0, 1, 2]
    for w0, w1 in [(0, 0), (1, 2), (-3, 0.5), (0, 1.5), (2, -1), (4, 4)]:
        error, (gradient_w1,), gradient_w0 = loss_gradient(X, y, [w1], w0)
        assert error == 2 * w1**2 + 3 * w0**2 - 6 * w1 - 6 * w0 + 4 * w1 * w0 + 5
        assert (gradient_w0, gradient_w1) == (4 * w1 + 6 * w0 - 6, 4 * w1 + 4 * w0 - 6)
    fit = linear_fit(X, y)
    assert_allclose([fit.intercept, *fit.coef, fit.rss], [0, 1.5, 0.5], rtol=0, atol=1e-15)


@pytest.mark.parametrize("name", NIST)
def test_nist(name, nist):
    case = nist("linear", name)
    x = np.array(case["x"])
    X = x ** np.arange(1, case["degree"] + 1) if x.shape[1] == 1 else x
    fit = linear_fit(X, case["y"], fit_intercept=case["intercept"])
    actual = np.r_[fit.intercept, fit.coef] if case["intercept"] else fit.coef
    assert_allclose(
        actual, case["certified_params"], rtol=10 ** (1 - min(case["digits_attainable"], 13))
    )


@pytest.mark.parametrize("case_name", TALL_CASES)
@pytest.mark.parametrize("variant", ["noisy", "perfect", "weighted", "ridge", "no intercept"])
def test_exact_at_small_and_large_n(case_name, variant):
    X, y = make_problem(case_name, noise=1e-9 if variant == "perfect" else 0.1)
    w = np.arange(60) % 7 / 4 if variant == "weighted" else None
    alpha, fit_intercept = 1e-3 * (variant == "ridge"), variant != "no intercept"
    expected = solve_exactly(X, y, alpha, w, fit_intercept)
    for repeat_count in (1, 1024):  # repeating the rows leaves the solution as it is
        i = np.random.default_rng(1).permutation(60 * repeat_count) % 60
        weights = None if w is None else w[i]
        fit = linear_fit(
            X[i],
            y[i],
            alpha=alpha * repeat_count,
            fit_intercept=fit_intercept,
            sample_weight=weights,
        )
        assert_matches(fit, X, y, expected, repeat_count)


@pytest.mark.parametrize(
    ("case_name", "projection_count", "refinement_count"),
    [
        ("plain", 0, 0),
        ("offsets", 0, 0),
        ("one-hot", 1, 0),
        ("condition 1e4", 1, 1),
        ("condition 1e7", 1, 1),
    ],
)
def test_pass_counts(case_name, projection_count, refinement_count, pass_counts):
    X, y = make_problem(case_name)
    linear_fit(np.tile(X, (500, 1)), np.tile(y, 500))
    assert pass_counts == Counter(
        compute_moments=1,
        compute_projected_scatter=projection_count,
        compute_residual_sums=refinement_count,
    )


@pytest.mark.parametrize("perturbation", [0, 2.0**-24])
def test_many_one_hot_columns_with_near_duplicates(perturbation):
    rng = np.random.default_rng(0)
    levels = [np.eye(40)[rng.permutation(4000) % 40] for _ in range(3)]
    x, other = make_integers(rng, 2, 4000)
    X, expected = np.c_[*levels, x, x + perturbation * other], make_integers(rng, 122)
    expected[:120] -= expected[:120].reshape(3, 40).mean(axis=1).repeat(40)  # minimum norm
    expected[120:] = (3, 1) if perturbation else (2, 2)
    fit = linear_fit(X, X @ expected)
    assert fit.rank == 118 + bool(perturbation)
    assert_allclose(fit.coef, expected, atol=1e-8 if perturbation else 1e-11)


def test_small_intercept_under_a_large_offset():
    rng = np.random.default_rng(0)
    X = 1e9 + make_integers(rng, 64, 2)
    y = X @ [0.25, 3] + 5
    assert_allclose(linear_fit(np.tile(X, (200, 1)), np.tile(y, 200)).intercept, 5, rtol=1e-10)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", [50, 100_000])
def test_dependence_up_to_rounding(dtype, n):
    rng = np.random.default_rng(0)
    celsius, other = rng.normal(20, 0.1, n), rng.normal(size=n)
    X = np.c_[celsius, celsius + 273.15, other].astype(dtype)
    fit = linear_fit(X, 2 * celsius + other + rng.normal(0, 1e-4, n))
    assert fit.rank == 2
    assert_allclose(fit.coef, 1, rtol=1e-3)


@pytest.mark.parametrize("condition", [1, 1e2, 1e4])
def test_large_float32(condition):
    rng = np.random.default_rng(0)
    X = make_conditioned(rng, 200, 24, condition).astype(np.float32)
    y = (X @ rng.normal(size=24) + rng.normal(0, 0.01, 200)).astype(np.float32)
    expected, actual = (
        linear_fit(X.astype(float), y),
        linear_fit(np.tile(X, (500, 1)), np.tile(y, 500)),
    )
    assert np.linalg.norm(actual.coef - expected.coef) <= 1e-5 * np.linalg.norm(expected.coef)
    assert_allclose(actual.rss / 500, expected.rss, rtol=1e-4)


@pytest.mark.parametrize("shape", [(1, 1), (1, 200), (5, 3), (3, 200)])
@pytest.mark.parametrize("options", [{}, {"alpha": 1}, {"positive": True}])
def test_constant_columns(shape, options):
    y = np.arange(shape[0]) + 2.0
    fit = linear_fit(np.full(shape, 0.1), y, **options)
    assert_array_equal(fit.coef, 0)
    assert_allclose([fit.intercept, fit.rss], [y.mean(), y.var() * len(y)], atol=1e-14)


@pytest.mark.parametrize("shape", [(40, 4), (6, 12), (6, 150)])
@pytest.mark.parametrize("x_scale", [1e-200, 1, 1e200])
@pytest.mark.parametrize("positive", [False, True])
def test_extreme_magnitudes(shape, x_scale, positive):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=shape), rng.normal(size=shape[0])
    X[:, 1] = 2 * X[:, 0]
    y_scale = 1e200 if x_scale == 1 else x_scale
    expected, actual = (
        linear_fit(X, y, positive=positive),
        linear_fit(X * x_scale, y * y_scale, positive=positive),
    )
    coef, intercept = actual.coef * (x_scale / y_scale), actual.intercept / y_scale
    assert_allclose(X @ coef + intercept, X @ expected.coef + expected.intercept, atol=1e-11)
    if not positive:  # whose solution is not unique here
        assert_allclose(coef, expected.coef, atol=1e-11)


def test_ridge_on_extreme_magnitudes():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30, 3)) * [1e-200, 1, 1e200], rng.normal(size=30)
    with mp.workdps(900):
        A = mp.matrix(X.tolist())
        expected = [float(value) for value in (A.T * A + 2 * mp.eye(3)) ** -1 * A.T * mp.matrix(y)]
    assert_allclose(linear_fit(X, y, alpha=2, fit_intercept=False).coef, expected, rtol=1e-12)


WIDE_CASES = {
    "plain": (lambda rng, d: rng.normal(size=(12, d)), 1e-12),
    "offsets": (lambda rng, d: rng.normal(size=(12, d)) + 1e9, 1e-12),
    "condition 1e4": (lambda rng, d: make_conditioned(rng, 12, d, 1e4), 1e-10),
    "condition 1e8": (lambda rng, d: make_conditioned(rng, 12, d, 1e8), 1e-6),
    "units": (lambda rng, d: rng.normal(size=(12, d)) * np.r_[1e10, 1e7, np.ones(d - 2)], 1e-10),
    "duplicate rows": (lambda rng, d: rng.normal(size=(6, d)).repeat(2, axis=0), 1e-10),
    "graded": (lambda rng, d: rng.normal(size=(12, d)) * 0.1 ** np.minimum(np.arange(d), 15), 1e-9),
    "rank 3": (lambda rng, d: make_integers(rng, 12, 3) @ make_integers(rng, 3, d) / 1024, 1e-9),
}


@pytest.mark.parametrize("case_name", WIDE_CASES)
@pytest.mark.parametrize("d", [20, 150])
@pytest.mark.parametrize("variant", ["noisy", "weighted", "ridge", "no intercept"])
def test_wide(case_name, d, variant):
    rng = np.random.default_rng(0)
    make_X, rtol = WIDE_CASES[case_name]
    X, y = make_X(rng, d), rng.normal(size=12)
    w = np.arange(12) % 5 / 4 if variant == "weighted" else None
    alpha, fit_intercept = 0.5 * (variant == "ridge"), variant != "no intercept"
    if case_name == "offsets" and not fit_intercept:
        rtol = 1e-5  # the condition number is then 1e9
    fit = linear_fit(X, y, alpha=alpha, fit_intercept=fit_intercept, sample_weight=w)
    coef, intercept, rss = solve_exactly(X, y, alpha, w, fit_intercept)
    assert np.linalg.norm(fit.coef - coef) <= rtol * np.linalg.norm(coef)
    assert_allclose([fit.intercept, fit.rss], [intercept, rss], rtol=100 * rtol, atol=rtol)


@pytest.mark.parametrize("shape", [(40, 6), (7, 12), (7, 140)])
@pytest.mark.parametrize("condition", [1e6, 1e7, 1e8, 1e10, 1e11])
@pytest.mark.parametrize("offset", [0, 3])
def test_small_ill_conditioned_fits_are_stable(shape, condition, offset):
    rng, (n, d) = np.random.default_rng(0), shape
    X, y = make_conditioned(rng, n, d, condition) + offset, rng.normal(size=n)
    fit, coef = linear_fit(X, y), solve_exactly(X, y)[0]
    assert fit.rank == min(n - 1, d)
    rtol = 1e-15 + (1e-15 * condition) ** 2 if n > d else 1e-15 * condition
    assert np.linalg.norm(fit.coef - coef) <= rtol * np.linalg.norm(coef)
    assert np.linalg.norm((X - X[0]) @ (fit.coef - coef)) <= 1e-14 * np.linalg.norm(coef)


@pytest.mark.parametrize("scale", [1e2, 1e5, 1e8])
@pytest.mark.parametrize("alpha", [0, 1e-8])
def test_wide_with_huge_duplicates_beside_tiny_columns(scale, alpha):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(12, 150)) / scale, rng.normal(size=12)
    X[:, 0] = X[:, 70] = rng.normal(size=12) * scale
    assert_allclose(linear_fit(X, y, alpha=alpha).coef, solve_exactly(X, y, alpha)[0], rtol=1e-9)


def test_wide_with_a_tiny_column_that_distinguishes_duplicate_rows():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(5, 200)).repeat(2, axis=0) * 1e4, rng.normal(size=10)
    X[:, 0] = rng.normal(size=10) * 1e-5
    assert_allclose(linear_fit(X, y).coef, solve_exactly(X, y)[0], rtol=1e-9)


@pytest.mark.parametrize("shape", [(50, 4), (9, 1100)])
@pytest.mark.parametrize("t", [3, 70])
@pytest.mark.parametrize("positive", [False, True])
def test_targets_are_independent(shape, t, positive):
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=shape), rng.normal(5, size=(shape[0], t))
    alpha = np.arange(t) // 2 % 3
    fit = linear_fit(X, Y, alpha=alpha, positive=positive)
    for k in (0, 1, 2, t - 1):
        single_target = linear_fit(X, Y[:, k], alpha=alpha[k], positive=positive)
        assert_allclose(fit.coef[k], single_target.coef, atol=1e-12)
        assert_allclose(
            [fit.intercept[k], fit.rss[k]], [single_target.intercept, single_target.rss], atol=1e-10
        )


@pytest.mark.parametrize("case_name", TALL_CASES)
@pytest.mark.parametrize("sign", [1, -1])
def test_positive_is_optimal(case_name, sign):
    X, y = make_problem(case_name)
    y = sign * y
    fit = linear_fit(X, y, positive=True)
    free_mask = fit.coef > 0
    assert fit.coef.min() >= 0
    if free_mask.any():
        assert_allclose(fit.coef[free_mask], solve_exactly(X[:, free_mask], y)[0], rtol=1e-10)
    for j in np.flatnonzero(~free_mask):  # increasing a zero coefficient cannot lower the error
        extended_mask = free_mask | (np.arange(len(free_mask)) == j)
        coef, _, rss = solve_exactly(X[:, extended_mask], y)
        assert coef[extended_mask[:j].sum()] <= 0 or rss >= fit.rss * (1 - 1e-10)


def test_positive_recovers_an_ill_conditioned_polynomial():
    x = np.arange(32, 64)[:, None] / 32
    X, expected = x ** np.arange(1, 9), np.array([1.0, 2, 3, 1, 2, 3, 1, 2])
    assert_allclose(linear_fit(X, X @ expected, positive=True).coef, expected, rtol=1e-11)


@pytest.mark.parametrize("shape", [(80, 30), (15, 40), (15, 200), (40, 900), (100, 140)])
@pytest.mark.parametrize("alpha", [0, 1e-12, 1e-4, 10])
def test_positive_against_nnls(shape, alpha):
    rng = np.random.default_rng(0)
    X, y = rng.uniform(size=shape), rng.normal(1, size=shape[0])
    stacked = np.r_[X, np.sqrt(alpha) * np.eye(shape[1])]
    expected = nnls(stacked, np.r_[y, np.zeros(shape[1])])[0]
    actual = linear_fit(X, y, alpha=alpha, fit_intercept=False, positive=True).coef
    assert_allclose(actual, expected, atol=1e-9)


@given(st.integers(0, 10**6), st.integers(1, 5), st.integers(0, 4))
def test_minimum_norm_in_any_units(seed, rank, extra):
    rng = np.random.default_rng(seed)
    mixing = np.c_[np.eye(rank), rng.integers(-1, 2, (rank, extra))]
    X = make_integers(rng, 20, rank) @ mixing * 2.0 ** rng.integers(-30, 30, rank + extra)
    y = rng.normal(size=20)
    fit = linear_fit(X, y)
    assert fit.rank == rank
    assert_matches(fit, X, y, solve_exactly(X, y))


@pytest.mark.parametrize("shape", [(9, 3), (4, 200)])
@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_input_is_named(shape, positive, value):
    X, y = np.random.default_rng(0).normal(size=shape), np.arange(shape[0]) * 1.0
    for row in (0, 2):
        invalid = X.copy()
        invalid[row, 1] = value
        with pytest.raises(ValueError, match=rf"X.*row {row}"):
            linear_fit(invalid, y, positive=positive)
        with pytest.raises(ValueError, match=rf"\by\b.*row {row}"):
            linear_fit(X, invalid[:, 1], positive=positive)


@pytest.mark.parametrize("alpha", [-1, np.nan, np.inf, "1", None, [1, 2], []])
def test_invalid_alpha_raises(alpha):
    with pytest.raises(ValueError, match="alpha"):
        linear_fit([[0], [1]], [0, 1], alpha=alpha)


@pytest.mark.parametrize(("common_scale", "noise"), [(0, 1), (3, 1), (0, 0), (30, 1e-6)])
def test_large_nonnegative_fit_avoids_uninterruptible_nnls(common_scale, noise, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(700, 500)) + common_scale * rng.normal(size=(700, 1))
    y = X @ np.maximum(rng.normal(size=500), 0) + noise * rng.normal(size=700)
    expected = nnls(X, y)[0]
    monkeypatch.delattr("scipy.optimize.nnls")
    assert_allclose(linear_fit(X, y, fit_intercept=False, positive=True).coef, expected, atol=1e-9)
