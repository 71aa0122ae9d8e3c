"""The `random_state` parameter."""

import numpy as np
from numpy.random.bit_generator import ISeedSequence
from sklearn import utils

from fastml._errors import make_parameter_error


class _ZeroSeedSequence(ISeedSequence):
    """Skips the state that ``RandomState(seed)`` generates and then overwrites, in 100 us."""

    def generate_state(self, n_words: int, dtype: object = np.uint32) -> list[int]:  # type: ignore[override]
        return [0] * n_words


def check_random_state(seed: object) -> np.random.RandomState:
    """Return the generator of `seed`, or raise InvalidParameterError."""
    try:
        if type(seed) is int:
            generator = np.random.RandomState(np.random.MT19937(_ZeroSeedSequence()))  # type: ignore[arg-type]
            generator.seed(seed)
            return generator
        return utils.check_random_state(seed)
    except ValueError:
        expected = "an integer from 0 to 2**32 - 1, a numpy.random.RandomState or None"
        raise make_parameter_error("random_state", expected, seed) from None
