"""Independent component analysis."""

from .fit import ICAResult, fit_ica
from .sums import Contrast

__all__ = ["Contrast", "ICAResult", "fit_ica"]
