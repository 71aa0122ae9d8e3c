"""Data and schedulers for the tests of Dask sources."""

import numpy as np
import pytest

dask = pytest.importorskip("dask")


@pytest.fixture(scope="session")
def data():
    """Heavy-tailed X far from zero, a target, labels and weights, some of them zero."""
    rng = np.random.default_rng(0)
    X = rng.laplace(size=(600, 4)) @ rng.normal(size=(4, 4)) + 1e3
    y = X @ [1.0, -2.0, 3.0, 0.5] + rng.normal(size=600)
    labels = np.digitize(y, np.quantile(y, [0.3, 0.6]))
    return X, y, labels, rng.integers(0, 4, 600).astype(float)


@pytest.fixture
def forbid_compute():
    """A context in which any computation fails the test."""

    def fail_test(*_args, **_kwargs):
        pytest.fail("Dask was asked to compute.")

    return lambda: dask.config.set(scheduler=fail_test)
