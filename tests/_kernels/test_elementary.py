import mpmath
import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastml._kernels import elementary
from fastml._kernels.vector import get_lane_count, load, store

SPECIAL = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1e-310, 1e-42, 88.7, -100, 709.7, -740, 1e308]


def vectorize_function(function):
    @numba.njit
    def apply_function(x):
        out = np.empty_like(x)
        for i in range(0, len(x), get_lane_count(x)):
            store(out, i, function(load(x, i)))
        return out

    return apply_function


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for name in ("exp", "log", "tanh") for dtype in "df"]
    + [("sin", "d"), ("cos", "d")],
)
def test_error_is_within_a_few_ulps(name, dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    x = rng.choice([-1, 1], 2048) * 10 ** rng.uniform(-6, 1.9, 2048)
    special = np.array(SPECIAL)
    if name == "log":
        x = np.exp(x)
    if name in ("sin", "cos"):
        x[:512] = rng.integers(elementary.LARGEST_ANGLE // 2, size=512) * (np.pi / 2)
        x[512:1024] = rng.uniform(-1, 1, 512) * elementary.LARGEST_ANGLE
        special = special[:-1]
    x, function = x.astype(dtype), vectorize_function(getattr(elementary, name))
    with mpmath.workdps(40):
        exact_values = [float(getattr(mpmath, name)(value)) for value in x.tolist()]
    assert_allclose(function(x), exact_values, rtol=2.5 * info.eps)
    with np.errstate(all="ignore"):
        special = np.resize(special, 16).astype(dtype)
        expected = getattr(np, name)(special)
    assert_allclose(function(special), expected, 3 * info.eps, 2 * info.smallest_subnormal)
