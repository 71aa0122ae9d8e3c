"""The Gram matrix and the rank of the indicators of absorbed columns."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from fastml import _threading
from fastml._matrix import DenseMatrix
from fastml.solvers.effects import EffectSystem, LevelSlots, compute_rank, rank


def make_levels(*columns):
    labels, codes = zip(*(np.unique(c, return_inverse=True) for c in columns), strict=True)
    return LevelSlots.from_codes(codes, [*map(len, labels)])


def make_indicators(levels):
    k, n = levels.slots.shape
    return sparse.csr_array((np.ones(k * n), (np.tile(np.arange(n), k), levels.slots.ravel())))


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(("n", "counts"), [(3, (2,)), (500, (90, 9, 4)), (600_000, (5000, 300))])
def test_sums_match_indicator_products(n, counts, is_weighted):
    rng = np.random.default_rng(0)
    levels = LevelSlots.from_codes([rng.permutation(n) % count for count in counts], counts)
    weights, X = rng.random(n) + 1 if is_weighted else None, rng.random((n, 2))
    indicators = make_indicators(levels)
    weighted = indicators.T * (1.0 if weights is None else weights)
    gram, expected = levels.compute_gram(weights), (weighted @ indicators).tocsr()
    assert_allclose(gram.level_weights, expected.diagonal())
    for key, block in gram.pairs.items():
        expected_block = expected[tuple(slice(*levels.offsets[j : j + 2]) for j in key)]
        assert block.nnz == expected_block.nnz
        assert abs(block - expected_block).max() < 1e-9
    assert_allclose(
        levels.sum_columns(DenseMatrix([X]), -np.ones(2), weights)[0].T, weighted @ (X + 1)
    )


@_threading.limit_blas_threads()
def solve_effects(levels, weights, X):
    """Return the effects of each column of X, as rows."""
    sums, norms = levels.sum_columns(DenseMatrix([X]), np.zeros(X.shape[1]), weights)
    system, effects = EffectSystem(levels.compute_gram(weights)), np.zeros(sums.shape)
    assert not system.add_effects(sums, norms, np.arange(len(sums)), effects).any()
    return effects


@pytest.mark.parametrize(
    ("design", "column_count"),
    [("random", 1), ("random", 8), ("random", 11), ("direct", 9), ("chain", 9), ("large", 3)],
)
def test_columns_solved_together_satisfy_normal_equations(design, column_count):
    rng = np.random.default_rng(0)
    n = 120_000 if design == "large" else 3000
    if design == "chain":  # which needs the Laplacian factors
        levels = make_levels(np.arange(n) // 6, (np.arange(n) + 3) // 6, np.arange(n) % 5)
    else:
        counts = (300, 40, 9) if design == "direct" else (n // 10, 280, 200, 7)
        levels = make_levels(*rng.integers(counts, size=(n, len(counts))).T)
    X = rng.normal(size=(n, column_count)) * np.logspace(-30, 30, column_count)
    X[:, 1:2], weights, indicators = 0.0, rng.random(n) + 0.5, make_indicators(levels)
    effects = solve_effects(levels, weights, X)
    gradients = indicators.T @ (weights[:, None] * (X - indicators @ effects.T))
    assert (np.linalg.norm(gradients, axis=0) <= 1e-10 * np.linalg.norm(X, axis=0)).all()
    with _threading.limit_to_one_thread():
        assert_array_equal(solve_effects(levels, weights, X), effects)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.integers(3, 5), st.integers(1, 3), st.booleans())
def test_sampled_rank_matches_dense_rank(seed, column_count, component_count, has_cohort):
    rng = np.random.default_rng(seed)
    n = rng.integers(1, 90)
    columns = rng.integers(rng.integers(1, 9, column_count), size=(n, column_count)).T
    if has_cohort:
        columns[0] = columns[1] - columns[2]
    is_split = rng.random((column_count, 1)) < 0.7
    levels = make_levels(*columns + 100 * is_split * rng.integers(component_count, size=n))
    with mock.patch.multiple(rank, MAX_DENSE_LEVELS=0, MAX_DIRECT_LEVELS=0):
        expected = np.linalg.matrix_rank(make_indicators(levels).toarray())
        assert compute_rank(levels) == expected
        system = EffectSystem(levels.compute_gram(np.exp(6 * rng.normal(size=n))))
        assert compute_rank(levels, system, is_weighted=True) == expected


@pytest.mark.parametrize("design", ["random", "cohort", "gravity", "chain"])
def test_rank_of_three_large_columns(design):
    rng = np.random.default_rng(0)
    if design == "random":
        columns, dependency_count = rng.integers(1500, size=(3, 15_000)), 2
    elif design == "cohort":  # which has a linear trend besides the constants
        age, period = rng.integers(900, size=(2, 30_000))
        columns, dependency_count = (age, period, period - age), 3
    elif design == "gravity":
        exporter, importer, year = np.indices((40, 40, 20)).reshape(3, -1)
        columns = exporter * 20 + year, importer * 20 + year, exporter * 40 + importer
        dependency_count = 40 + 40 + 20 - 1
    else:  # also a cohort, where the first and the last row each have two levels of their own
        age, step = np.indices((550, 6)).reshape(2, -1)
        columns, dependency_count = (age, age + step, 2 * age + step), 5
    levels = make_levels(*columns)
    assert compute_rank(levels) == levels.offsets[-1] - dependency_count


def test_too_many_dependencies_warn():
    age, period, group = np.indices((5, 5, 120)).reshape(3, -1)
    levels = make_levels(*(column + 100 * group for column in (age, period, period - age)))
    assert compute_rank(levels) == levels.offsets[-1] - 3 * 120
    with (
        mock.patch.object(rank, "MAX_SAMPLED_DEPENDENCIES", 10),
        pytest.warns(UserWarning, match="10 or more dependencies"),
    ):
        assert compute_rank(levels) == levels.offsets[-1] - 2 * 120 - 10
