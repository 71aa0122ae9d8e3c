"""The array formulas of each loss agree with finite differences and with the fused kernel."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastml import loss_gradient
from fastml.objectives import LOSSES, get_loss

y, predictor = np.random.default_rng(0).normal(size=(2, 50))


@pytest.mark.parametrize("name", LOSSES)
def test_derivatives_match_finite_differences(name):
    loss, step = get_loss(name, 0.7), 1e-4
    below, value, above = (loss.compute_value(y, predictor + k * step) for k in (-1, 0, 1))
    gradient, hessian = loss.compute_gradient_hessian(y, predictor)
    assert_allclose(gradient, (above - below) / (2 * step), atol=1e-9)
    assert_allclose(hessian, (above - 2 * value + below) / step**2, atol=1e-5)
    assert abs(gradient).max() <= loss.max_gradient


@pytest.mark.parametrize("name", LOSSES)
def test_formulas_match_the_kernel(name):
    loss = get_loss(name, 0.7)
    value, _, derivative = loss_gradient(predictor[:, None], y, [1.0], loss=name, epsilon=0.7)
    assert loss.compute_value(y, predictor).sum() == pytest.approx(value)
    assert loss.compute_gradient_hessian(y, predictor)[0].sum() == pytest.approx(derivative)
