"""t-SNE: neighbor search, affinities, initialization and optimization."""

from .fit import TSNESettings, fit_tsne, transform_tsne
from .optimizer import TSNEResult, TSNESchedule

__all__ = ["TSNEResult", "TSNESchedule", "TSNESettings", "fit_tsne", "transform_tsne"]
