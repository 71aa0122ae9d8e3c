"""The components that partial least squares and canonical correlation analysis share."""

from typing import NamedTuple

import numpy as np


class Components(NamedTuple):
    """The components of one standardized block, as columns.

    `rotations` map the block to its scores, `weights` map the deflated block to them, and
    `loadings` map the scores back.
    """

    weights: np.ndarray
    loadings: np.ndarray
    rotations: np.ndarray


class CrossDecomposition(NamedTuple):
    """The components of X and y. Those from index `component_count` are zero."""

    x: Components
    y: Components
    component_count: int


def check_component_count(n_components: int, *bounds: int) -> None:
    """Raise ValueError if `n_components` exceeds one of the `bounds` on the rank."""
    if n_components > min(bounds):
        raise ValueError(
            f"`n_components` upper bound is {min(bounds)}. Got {n_components} instead. "
            "Reduce `n_components`."
        )
