"""Splitting data into batches, and comparing the fits."""

import numpy as np
from numpy.testing import assert_allclose


def assert_same_fit(model, expected, rtol=1e-8):
    for name, value in vars(expected).items():
        is_skipped = name in ("basis_", "loglike_", "n_iter_") or not name.endswith("_")
        if not is_skipped and np.asarray(value).dtype.kind in "if":
            atol = rtol * np.abs(value).max(initial=0)
            assert_allclose(getattr(model, name), value, rtol=0, atol=atol, err_msg=name)


def split_batches(boundaries, *arrays):
    return list(zip(*(np.split(array, boundaries) for array in arrays), strict=True))
