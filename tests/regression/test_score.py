import numpy as np
import pytest
from scipy.linalg.blas import dnrm2
from sklearn.metrics import r2_score

from fastml.regression import score


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_r_squared_of_vectors_longer_than_the_blas_limit(monkeypatch, scale):
    def compute_short_norm(vector):
        assert len(vector) <= 7
        return dnrm2(vector)

    monkeypatch.setattr(score, "_MAX_BLAS_LENGTH", 7)
    monkeypatch.setattr(score, "dnrm2", compute_short_norm)
    y, predicted = np.random.default_rng(0).normal(size=(2, 101, 2))
    assert score.compute_r_squared(y * scale, predicted * scale) == pytest.approx(
        r2_score(y, predicted)
    )


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("is_weighted", [False, True])
def test_r_squared_of_targets_in_several_tasks(order, is_weighted):
    rng = np.random.default_rng(0)
    y = rng.normal(size=(9_000, 19)) + np.arange(19)
    y[:, 10] = 0.1
    predicted = np.array(y + rng.normal(size=y.shape) * np.linspace(0, 1, 19), order=order)
    weights = rng.random(len(y)) if is_weighted else None
    scores = r2_score(y, predicted, sample_weight=weights, multioutput="raw_values")
    scores[10] = 0.0  # the constant target, whose mean scikit-learn rounds
    assert score.compute_r_squared(y, predicted, weights) == pytest.approx(scores.mean(), rel=1e-12)
    y[5, 17] = np.nan
    with pytest.raises(ValueError, match=r"NaN.*17"):
        score.compute_r_squared(y, predicted, weights)
