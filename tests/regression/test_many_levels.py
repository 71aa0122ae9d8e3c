"""Inference with an eliminated categorical column equals that of the one-hot expansion."""

from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastml import LinearRegression
from fastml._data import as_matrix
from fastml._matrix import CategoricalMatrix, make_matrix
from fastml.regression.inference.many_levels import ManyLevelsFit
from fastml.solvers import LinearProblem

N, LEVELS = 300, 21
RNG = np.random.default_rng(0)
CODES = RNG.permutation(N) % (LEVELS - 1)  # the last level is empty
NUMBERS = RNG.normal([50, 0], size=(N, 2))
Y = RNG.normal(size=(N, 2)) * (1 + NUMBERS[:, 1:] ** 2) + CODES[:, None] % 5
WEIGHTS = RNG.integers(0, 4, N) * 1.0
OTHER_COLUMNS = {
    "none": [],
    "crossed": [NUMBERS, CategoricalMatrix(RNG.integers(0, 4, N), 4, reference=0)],
    "nested": [CategoricalMatrix(CODES % 3, 3, reference=0), NUMBERS],
}


def make_problem(others, reference, weights, fit_intercept):
    X = make_matrix([*OTHER_COLUMNS[others], CategoricalMatrix(CODES, LEVELS, reference=reference)])
    return LinearProblem(X, as_matrix(Y), weights, np.zeros(2), fit_intercept)


@pytest.mark.parametrize("others", OTHER_COLUMNS)
@pytest.mark.parametrize("reference", [None, 1])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("weight_type", [None, "precision", "frequency"])
@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0", "HC1", "HC2", "HC3"])
def test_summary_matches_the_expansion(others, reference, fit_intercept, weight_type, cov_type):
    if others == "nested" and reference and not fit_intercept:
        reference = 3  # whose nested level has no column, so that no constant is spanned
    weights = WEIGHTS if weight_type else None
    problem = make_problem(others, reference, weights, fit_intercept)
    A, names = problem.X.copy_matrix().toarray(), [f"x{j}" for j in range(problem.shape[1])]
    model = LinearRegression(fit_intercept=fit_intercept).fit(A, Y, weights)
    expected = asdict(model.summary(A, Y, weights, cov_type=cov_type, weight_type=weight_type))
    fit = ManyLevelsFit(problem, weight_type)
    fit.require_same_coef(model.coef_.T)
    for name, actual in asdict(fit.build_summary(names, 0.95, cov_type, False)).items():
        if name in ("_terms", "_factors"):  # they would need a levels x levels matrix
            assert actual is None
        elif name.startswith("f_") and cov_type != "nonrobust":
            assert np.isnan(actual).all()
        elif np.asarray(actual).dtype.kind == "f":
            assert_allclose(actual, expected[name], rtol=1e-8, atol=1e-11, err_msg=name)
        else:
            assert_array_equal(actual, expected[name], name)


def test_other_coefficients_are_rejected():
    fit = ManyLevelsFit(make_problem("crossed", 0, None, True), None)
    with pytest.raises(ValueError, match="that were given to fit"):
        fit.require_same_coef(1.1 * fit.solution.coef)


def test_estimator_summarizes_30_000_levels():
    rng, n = np.random.default_rng(0), 90_000
    table = pd.DataFrame({"x": rng.normal(size=n), "firm": pd.Categorical(np.arange(n) // 3)})
    table["y"] = 2 * table.x + rng.normal(size=n // 3).repeat(3) + rng.normal(size=n)
    summary = LinearRegression().fit(table, "y").summary(table, "y")
    within = table[["x", "y"]] - table.groupby("firm").transform("mean")
    slope = within.x @ within.y / (within.x @ within.x)
    variance = np.sum((within.y - slope * within.x) ** 2) / (n - 30_001) / (within.x @ within.x)
    assert (summary.names[:3], summary.df_resid) == (["intercept", "x", "firm[1]"], n - 30_001)
    assert_allclose([summary.coef[1], summary.std_errors[1]], [slope, variance**0.5], rtol=1e-11)
