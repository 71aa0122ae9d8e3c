"""Principal components in the feature space of a kernel."""

from .fit import KernelMap, fit_kernel_pca
from .preimage import fit_preimage_weights, predict_preimages

__all__ = ["KernelMap", "fit_kernel_pca", "fit_preimage_weights", "predict_preimages"]
