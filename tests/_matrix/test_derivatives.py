"""The fused passes of Newton's method against each loss's formulas, at every remainder size."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.metrics import mean_tweedie_deviance

from fastml._data import as_matrix
from fastml._kernels.optimize.deviances import MIN_FISHER_FRACTION
from fastml._matrix.derivatives import make_loss_derivatives
from fastml.objectives import HuberLoss, LogisticLoss, MultinomialLoss, make_tweedie_loss

TWEEDIE_LOSSES = [make_tweedie_loss(power) for power in (-1, 0, 1, 1.5, 2, 3)]
LOSSES = [*TWEEDIE_LOSSES, make_tweedie_loss(0, False), LogisticLoss(), HuberLoss(0.5)]
SHAPES = [(n, 1 + 7 * n % 19) for n in (*range(1, 35), 255, 257, 600)]


@pytest.mark.parametrize("loss", [*TWEEDIE_LOSSES, make_tweedie_loss(1.5, False)], ids=repr)
def test_tweedie_formulas(loss):
    y, predictor = np.array([0.5, 1.0, 4.0]), np.array([0.7, 1.5, 0.9])
    mean = loss.link.compute_mean(predictor)
    expected = mean_tweedie_deviance(y, mean, power=loss.power) / 2
    assert loss.compute_value(y, predictor).mean() == pytest.approx(expected)
    slope = (
        loss.compute_value(y, predictor + 1e-6) - loss.compute_value(y, predictor - 1e-6)
    ) / 2e-6
    gradient, hessian = loss.compute_gradient_hessian(y, predictor)
    assert_allclose(gradient, slope, rtol=1e-6)
    observed = (loss.compute_gradient_hessian(y, predictor + 1e-7)[0] - gradient) / 1e-7
    fisher = replace(loss, uses_fisher=True).compute_gradient_hessian(y, predictor)[1]
    assert_allclose(fisher, loss.compute_gradient_hessian(mean, predictor + 1e-7)[0] / 1e-7, 1e-5)
    assert_allclose(hessian, np.maximum(observed, MIN_FISHER_FRACTION * fisher), rtol=1e-5)


def make_rows(n, d, class_count=1):
    rng = np.random.default_rng(n)
    X, weights = rng.normal(size=(n, d)) + 3, rng.integers(0, 3, n) + (np.arange(n) == 0) * 0.5
    design = np.column_stack([X - X[0], np.ones(n)])
    return X, design, weights, rng.normal(size=(class_count, d + 1)) / d, rng


@pytest.mark.parametrize("loss", LOSSES, ids=repr)
@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, sparse.csr_array])
def test_sums_match_the_formulas(loss, convert):
    for n, d in SHAPES:
        X, design, weights, parameters, rng = make_rows(n, d)
        y = rng.integers(0, 2, n) + 0.5 * (getattr(loss, "power", 0) >= 2)
        offset, matrix = rng.normal(size=n), as_matrix(convert(X), sparse=True)
        derivatives = make_loss_derivatives(matrix, y, weights, offset, loss, X[0], True)
        predictor = design @ parameters[0] + offset
        gradients, curvatures = weights * loss.compute_gradient_hessian(y, predictor)
        sums = derivatives.evaluate_loss(parameters, n % 3 > 0)
        assert sums.loss == pytest.approx(weights @ loss.compute_value(y, predictor), rel=1e-11)
        assert_allclose(sums.gradient[0], gradients @ design, rtol=1e-9, atol=1e-10)
        hessian = design.T * curvatures @ design
        product = derivatives.multiply_hessian(parameters)
        assert_allclose(product, parameters @ hessian, rtol=1e-9, atol=1e-10)
        (term,) = derivatives.compute_hessian_terms()
        mean = term.means[0] - X[0]
        gram = term.within + term.counts * np.outer(mean, mean)
        assert_allclose(gram, hessian[:-1, :-1], rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("class_count", [3, 4, 8])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_multinomial_sums_match_the_formulas(class_count, convert):
    loss = MultinomialLoss(class_count)
    for n, d in SHAPES:
        X, design, weights, parameters, rng = make_rows(n, d, class_count)
        y = rng.integers(0, class_count, n) * 1.0
        matrix = as_matrix(convert(X), sparse=True)
        derivatives = make_loss_derivatives(matrix, y, weights, None, loss, X[0], True)
        scores, sums = design @ parameters.T, derivatives.evaluate_loss(parameters)
        gradients, p = loss.compute_gradient_hessian(y, scores)
        assert sums.loss == pytest.approx(weights @ loss.compute_value(y, scores), rel=1e-12)
        assert_allclose(sums.gradient, gradients.T * weights @ design, atol=1e-11)
        changes = p * scores - p * np.vecdot(p, scores)[:, None]
        expected = changes.T * weights @ design
        assert_allclose(derivatives.multiply_hessian(parameters), expected, atol=1e-11)
        expected = np.cov(X.T, aweights=weights * p[:, -2] * p[:, -1], ddof=0)
        term = derivatives.compute_hessian_terms()[-1]
        assert_allclose(term.within / term.counts, expected, atol=1e-11)


@pytest.mark.parametrize("margin", [-800.0, -40.0, 40.0, 300.0])
def test_log_loss_is_accurate_in_the_tails(margin):
    X, origin = as_matrix(np.ones((1, 1))), np.zeros(1)
    binary = make_loss_derivatives(X, np.ones(1), None, None, LogisticLoss(), origin, False)
    softmax = make_loss_derivatives(X, np.ones(1), None, None, MultinomialLoss(2), origin, False)
    for derivatives, parameters in (binary, [[margin, 0]]), (softmax, [[0, 0], [margin, 0]]):
        sums = derivatives.evaluate_loss(np.array(parameters, float))
        assert_allclose(sums.loss, np.logaddexp(0, -margin), rtol=1e-14)
        assert_allclose(sums.gradient[-1], -np.exp(-np.logaddexp(0, margin)), rtol=1e-13)
