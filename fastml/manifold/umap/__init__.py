"""UMAP: neighbor search, fuzzy graph, initialization and layout."""

from .combination import combine_graphs
from .density import DensitySettings
from .fit import embed_graph, embed_queries, extend_embedding, measure_radii
from .graph import FuzzyGraph, GraphSettings, Target, build_fuzzy_graph, link_queries
from .inverse import interpolate_points
from .layout import LayoutSettings, fit_similarity_curve
from .umato import HubSettings, embed_around_hubs

__all__ = [
    "DensitySettings",
    "FuzzyGraph",
    "GraphSettings",
    "HubSettings",
    "LayoutSettings",
    "Target",
    "build_fuzzy_graph",
    "combine_graphs",
    "embed_around_hubs",
    "embed_graph",
    "embed_queries",
    "extend_embedding",
    "fit_similarity_curve",
    "interpolate_points",
    "link_queries",
    "measure_radii",
]
