"""Validation of user input, and its conversion to matrices and batch sources."""

from fastml._matrix.memory import require_memory

from .aliases import ArrayLike, MatrixLike
from .inputs import as_matrix, as_targets, as_weights
from .labels import encode_labels

__all__ = [
    "ArrayLike",
    "MatrixLike",
    "as_matrix",
    "as_targets",
    "as_weights",
    "encode_labels",
    "require_memory",
]
