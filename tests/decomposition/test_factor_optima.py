"""Factor analysis and its rotations reach a maximum, not only a stationary point."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, optimize
from sklearn import datasets, decomposition

from fastml import FactorAnalysis
from fastml.decomposition.factor.rotation import find_rotation


def compute_criterion(loadings, method):
    squares = loadings**2
    return (squares.var(axis=0) if method == "varimax" else (squares**2).mean(axis=0)).sum()


@pytest.mark.parametrize("method", ["varimax", "quartimax", "promax", "oblimin"])
@pytest.mark.parametrize("factor_count", [2, 3, 4, 8])
def test_rotation_recovers_simple_structure_from_stationary_point(method, factor_count):
    expected = np.kron(np.eye(factor_count), np.full((3, 1), 0.8))
    mixing = linalg.helmert(3, full=True) if factor_count == 3 else linalg.hadamard(factor_count)
    loadings = expected @ mixing / np.linalg.norm(mixing[0])
    rotation = find_rotation(method, loadings, np.ones(len(loadings)))
    rotated = np.abs(loadings @ np.linalg.inv(rotation).T)
    assert_allclose(rotated[:, rotated[::3].argmax(axis=1)], expected, atol=1e-6)


@pytest.mark.parametrize("method", ["varimax", "quartimax"])
@pytest.mark.parametrize("factor_count", [2, 3, 5])
def test_rotation_matches_multistart_optimizer(method, factor_count):
    rng = np.random.default_rng(factor_count)
    loadings = rng.normal(size=(12, factor_count))
    upper = np.triu_indices(factor_count, 1)

    def compute_loss(angles):
        generator = np.zeros((factor_count, factor_count))
        generator[upper] = angles
        return -compute_criterion(loadings @ linalg.expm(generator - generator.T), method)

    starts = rng.normal(size=(4, len(upper[0])))
    expected = -min(optimize.minimize(compute_loss, start).fun for start in starts)
    rotation = find_rotation(method, loadings, np.ones(12))
    assert_allclose(rotation.T @ rotation, np.eye(factor_count), atol=1e-12)
    assert compute_criterion(loadings @ rotation, method) >= expected * (1 - 1e-9)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("shape", "seed"), [((150, 40), 0), ((150, 40), 1), ((40, 140), 2)])
def test_likelihood_of_smooth_curves_reaches_scikit_learn(shape, seed):
    rng = np.random.default_rng(seed)
    basis = np.cos(np.arange(14)[:, None] * np.linspace(0, np.pi, shape[1]))
    X = rng.normal(size=(shape[0], 14)) * 0.4 ** np.arange(14) @ basis
    X += 1e-4 * rng.normal(size=shape)
    peer = decomposition.FactorAnalysis(4, svd_method="lapack", max_iter=100).fit(X)
    assert FactorAnalysis(4).fit(X).loglike_[-1] >= peer.loglike_[-1] - 0.1


@pytest.mark.parametrize("rotation", [None, "promax"])
@pytest.mark.parametrize(("name", "factor_count"), [("iris", 1), ("iris", 2), ("diabetes", 4)])
def test_precision_inverts_covariance_in_heywood_case(name, factor_count, rotation):
    X = getattr(datasets, f"load_{name}")().data
    model = FactorAnalysis(factor_count, rotation=rotation).fit(X)
    assert (model.noise_variance_ / X.var(axis=0)).min() < 1e-6
    assert_allclose(model.get_precision() @ model.get_covariance(), np.eye(X.shape[1]), atol=1e-12)
