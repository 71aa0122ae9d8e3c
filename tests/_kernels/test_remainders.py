"""Every kernel at every remainder of rows and columns, against exact integer arithmetic."""

from fractions import Fraction

import numpy as np
import pytest
from forms import make_integer_matrix
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import isotonic_regression

import fastml
from fastml._data import as_matrix
from fastml.decomposition.ica.sums import Contrast, compute_contrast_sums
from fastml.manifold.mds.steps import RankedPairs, compute_metric_step
from fastml.pairwise import Metric, compute_pairwise_matrix, find_nearest_neighbors
from fastml.pairwise.centered import make_symmetric_operator

SHAPES = [
    *((n, d) for n in range(1, 70) for d in (1, 3, 6)),
    *((n, d) for d in range(1, 70) for n in (5, 67)),
    *((n, d) for n in (127, 128, 129, 255, 257, 511, 513, 1025) for d in (2, 9, 33)),
    *((300, d) for d in (95, 96, 97, 121, 130, 263)),
]
parametrize_layouts = pytest.mark.parametrize("order", "CF")
# A small, writable, C-contiguous array takes the fast path for small inputs.
parametrize_code_paths = pytest.mark.parametrize(
    ("order", "writable"), [("C", True), ("C", False), ("F", False)]
)


def generate_cases(order, writable=True):
    for n, d in SHAPES:
        values = make_integer_matrix(n, d + 2, seed=n + d)
        X = np.array(values[:, 2:], order=order)
        X.flags.writeable = writable
        yield X, values[:, 0].copy(), values[:, 1] + 1


@parametrize_code_paths
def test_gram(order, writable):
    for X, _, weights in generate_cases(order, writable):
        assert_array_equal(fastml.gram(X), X.T @ X)
        assert_array_equal(fastml.gram(X, sample_weight=weights), X.T * weights @ X)


@parametrize_layouts
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_single_precision_panels(order, dtype):
    for d in [*range(1, 20), 31, 50, 101]:
        X = make_integer_matrix(2**18 // d + d, d)
        labels, X_converted = np.arange(len(X)) % 3, X.astype(dtype, order=order)
        assert_array_equal(fastml.gram(X_converted), X.T @ X)
        within = sum(np.cov(X[labels == k].T, ddof=0) * sum(labels == k) for k in range(3))
        assert_allclose(
            fastml.scatter(X_converted, labels).within, np.atleast_2d(within), atol=1e-6
        )


@parametrize_layouts
def test_class_scatter(order):
    for X, y, weights in generate_cases(order):
        classes, codes = np.unique(y % 5, return_inverse=True)
        for w in (None, weights):
            membership = np.eye(len(classes))[codes].T * (1 if w is None else w)
            means = membership @ X / membership.sum(1, keepdims=True)
            actual, centered = fastml.scatter(X, y % 5, sample_weight=w), X - means[codes]
            assert_array_equal(actual.counts, membership.sum(1))
            assert_allclose(actual.means, means, atol=1e-13)
            assert_allclose(actual.within, centered.T * membership.sum(0) @ centered, atol=1e-8)


@parametrize_code_paths
def test_loss_gradient(order, writable):
    for X, y, weights in generate_cases(order, writable):
        coef = X[0] - 7
        for w in (None, weights):
            errors = X @ coef + 2 - y
            weighted = errors * (1 if w is None else w)
            loss, gradient, derivative = fastml.loss_gradient(X, y, coef, 2, sample_weight=w)
            assert (loss, derivative) == (weighted @ errors, 2 * weighted.sum())
            assert_array_equal(gradient, 2 * weighted @ X)


@parametrize_layouts
def test_projection(order):
    for i, (X, _, _) in enumerate(generate_cases(order)):
        for output_count in (1, 2 + i % 29):
            matrix = make_integer_matrix(X.shape[1], output_count) - 7
            actual = as_matrix(X).compute_product(matrix, shift=X[0], offset=matrix[0])
            assert_array_equal(actual, (X - X[0]) @ matrix + matrix[0])


@parametrize_layouts
def test_single_precision_projection(order):
    for output_count in range(2, 40):
        X, matrix = (
            make_integer_matrix(60 + output_count, 130 + output_count),
            make_integer_matrix(130 + output_count, output_count),
        )
        design_matrix, shift = as_matrix((X + 2**22).astype("f", order=order)), X[0] + 2**22 + 0.125
        actual = design_matrix.compute_product(matrix.astype("f"), shift=shift, dtype="f")
        assert_array_equal(actual, (X + 2**22 - shift) @ matrix)


@parametrize_layouts
def test_residual_sums(order):
    for X, y, weights in generate_cases(order):
        origin, coef = np.append(X[0], y[0]), X[-1:].T - 7
        design_matrix = as_matrix(X).concatenate_columns(as_matrix(y[:, None]))
        moment, residual_sum, squared = design_matrix.compute_residual_sums(
            weights, origin, coef, np.ones(1)
        )
        errors = y - y[0] - (X - X[0]) @ coef[:, 0] - 1
        assert_array_equal(moment[:, 0], (weights * errors) @ (X - X[0]))
        assert (residual_sum[0], squared[0]) == (weights @ errors, weights @ errors**2)


def test_residual_sums_are_accurate_under_cancellation():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(301, 5)) * 10.0 ** rng.integers(-3, 4, (301, 1))
    y = X @ rng.normal(size=5) + 1e-6 * rng.normal(size=301)
    coef = np.linalg.lstsq(X, y)[0]
    to_fractions = np.vectorize(Fraction)
    moment = to_fractions(X).T @ (to_fractions(y) - to_fractions(X) @ to_fractions(coef))
    design_matrix = as_matrix(X).concatenate_columns(as_matrix(y[:, None]))
    actual = design_matrix.compute_residual_sums(None, np.zeros(6), coef[:, None], np.zeros(1))[0][
        :, 0
    ]
    assert_allclose(actual, moment.astype(float), rtol=0, atol=1e-30 * (X**2).sum())


@pytest.mark.parametrize("use_float32", [False, True])
def test_contrast_sums(use_float32):
    for n, d in SHAPES:
        Z, W = (
            make_integer_matrix(n, d) / 8 - 1,
            (make_integer_matrix(d if n % 2 else 1, d, 1) / 8 - 1) / d**0.5,
        )
        y = W @ Z.T
        gaussian, tanh = np.exp(-y * y / 2), np.tanh(1.5 * y)
        for name, g, derivative in [
            ("logcosh", tanh, 1.5 * (1 - tanh**2)),
            ("exp", y * gaussian, (1 - y * y) * gaussian),
            ("cube", y**3, 3 * y * y),
        ]:
            actual = compute_contrast_sums(
                as_matrix(Z), W, Contrast(name, {"alpha": 1.5}), use_float32
            )
            expected = np.c_[g @ Z, derivative.sum(axis=1)]
            assert_allclose(actual / n, expected / n, atol=1e-5 if use_float32 else 1e-13)


def test_pairs():
    for n, d in SHAPES[9::3]:
        X, block = make_integer_matrix(n, d, seed=n), make_integer_matrix(n, d % 19 + 1)
        squared_norms = np.sum(X * X, axis=1)
        squared = squared_norms + squared_norms[:, None] - 2 * X @ X.T
        assert_array_equal(compute_pairwise_matrix(Metric("sqeuclidean"), X), squared)
        multiply = make_symmetric_operator(np.tril(squared), squared_norms, block.shape[1])
        assert_array_equal(multiply(block), -2 * X @ (X.T @ block))
        actual = find_nearest_neighbors(Metric(), X, min(n, 21), X)
        assert_array_equal(actual.distances, np.sqrt(np.sort(squared)[:, :21]))


def test_smacof_steps():
    for n in [*range(2, 26), 127, 800]:
        rng, lower = np.random.default_rng(n), np.tril_indices(n, -1)
        Y, targets = rng.normal(size=(n, 1 + n % 3)), np.zeros((n, n))
        Y -= Y.mean(axis=0)
        differences = Y[:, None] - Y
        distances = np.linalg.norm(differences, axis=2)
        targets[lower] = distances[lower] + rng.random(len(lower[0]))
        order, fitted = tuple(i[targets[lower].argsort()] for i in lower), np.zeros((n, n))
        disparities = isotonic_regression(distances[order]).x
        fitted[order] = disparities / np.sqrt(np.mean(disparities**2))
        for step, expected_distances in (
            (compute_metric_step(targets, Y), targets),
            (RankedPairs(targets).compute_step(Y), fitted),
        ):
            ratios = (expected_distances + expected_distances.T) / (distances + np.eye(n))
            assert_allclose(
                step.next_points, np.einsum("ij,ijk->ik", ratios, differences) / n, atol=1e-11
            )
            assert_allclose(step.stress, np.sum((expected_distances - distances)[lower] ** 2))
