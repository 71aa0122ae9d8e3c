import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from fastml import loss_gradient

DEFINITIONS = {
    "squared_error": lambda r, e: r**2,
    "huber": lambda r, e: np.where(r <= e, r**2 / 2, e * (r - e / 2)),
    "epsilon_insensitive": lambda r, e: np.maximum(r - e, 0),
    "squared_epsilon_insensitive": lambda r, e: np.maximum(r - e, 0) ** 2,
}
rng = np.random.default_rng(0)
X, y, weights = rng.normal(size=(101, 5)), rng.normal(size=101), rng.random(101)


@pytest.mark.parametrize("loss", DEFINITIONS)
@pytest.mark.parametrize("weights", [None, weights])
def test_loss_and_gradient_match_the_definition(loss, weights):
    def compute_loss(point):
        losses = DEFINITIONS[loss](abs(y - X @ point[:5] - point[5]), 0.7)
        return losses.sum() if weights is None else weights @ losses

    point = np.linspace(-0.5, 0.5, 6)
    value, *gradient = loss_gradient(
        X, y, point[:5], point[5], loss=loss, epsilon=0.7, sample_weight=weights
    )
    finite_differences = [
        (compute_loss(point + step) - compute_loss(point - step)) / 2e-6
        for step in 1e-6 * np.eye(6)
    ]
    assert_allclose(value, compute_loss(point), rtol=1e-14)
    assert_allclose(np.append(*gradient), finite_differences, rtol=1e-6)


@pytest.mark.parametrize("loss", DEFINITIONS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nonfinite_target_raises(loss, value):
    with pytest.raises(ValueError, match="y, row 50"):
        loss_gradient(X, np.where(np.arange(101) == 50, value, y), X[0], loss=loss)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": "hinge"}, "'loss' parameter must be"),
        ({"epsilon": -1}, "epsilon"),
        ({"coef": [1, 2]}, "shape"),
        ({"coef": [np.nan] * 5}, "finite"),
        ({"coef": [1e200] * 5}, "overflows"),
        ({"y": y[1:]}, "y has 100"),
        ({"y": X}, "one target"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        loss_gradient(**{"X": X, "y": y, "coef": X[0], **changes})


@pytest.mark.parametrize("loss", DEFINITIONS)
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_row_of_weight_zero_may_overflow(loss, form):
    padded, padded_weights, coef = (
        np.vstack([X, np.full(5, 1e200)]),
        np.append(weights, 0),
        np.ones(5),
    )
    actual = loss_gradient(
        form(padded), np.append(y, 0), coef, loss=loss, sample_weight=padded_weights
    )
    expected = loss_gradient(X, y, coef, loss=loss, sample_weight=weights)
    assert_allclose(np.hstack(actual), np.hstack(expected))
