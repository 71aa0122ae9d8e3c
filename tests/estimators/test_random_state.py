"""The `random_state` parameter gives NumPy's legacy streams."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastml.estimators._random_state import check_random_state


@pytest.mark.parametrize("seed", [0, 7, 2**32 - 1])
def test_integer_seed_gives_the_stream_of_numpy(seed):
    stored = pickle.dumps(check_random_state(seed))
    assert b"fastml" not in stored
    expected = np.random.RandomState(seed).normal(size=2000)
    assert_array_equal(check_random_state(seed).normal(size=2000), expected)
    assert_array_equal(pickle.loads(stored).normal(size=2000), expected)


@pytest.mark.parametrize("seed", [-1, 2**32, 2**70, "0"])
def test_invalid_seed_raises(seed):
    with pytest.raises(ValueError, match="'random_state' parameter"):
        check_random_state(seed)
