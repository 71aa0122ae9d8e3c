"""Principal component analysis."""

from .fit import pca
from .result import PCAResult

__all__ = ["PCAResult", "pca"]
