"""Linear discriminant analysis."""

from .fit import lda
from .result import LDAResult

__all__ = ["LDAResult", "lda"]
