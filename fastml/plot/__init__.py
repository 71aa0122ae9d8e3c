"""Figures, each drawn on Matplotlib axes that it returns. They need the ``plot`` extra."""

from .biplots import biplot
from .components import loading_curves, loadings, scree
from .diagnostics import influence, qq
from .embeddings import embedding
from .fits import fitted_curve, residuals
from .paths import coefficient_path
from .searches import degree_errors, loss_history, selection_path

__all__ = [
    "biplot",
    "coefficient_path",
    "degree_errors",
    "embedding",
    "fitted_curve",
    "influence",
    "loading_curves",
    "loadings",
    "loss_history",
    "qq",
    "residuals",
    "scree",
    "selection_path",
]
