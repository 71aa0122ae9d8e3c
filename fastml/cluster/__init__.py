"""Clustering by k-means."""

from .assignment import ClusterAssignment, compute_cluster_sums
from .kmeans import KMeansResult, fit_kmeans
from .seeding import sample_random_rows, seed_kmeans_plus_plus

__all__ = [
    "ClusterAssignment",
    "KMeansResult",
    "compute_cluster_sums",
    "fit_kmeans",
    "sample_random_rows",
    "seed_kmeans_plus_plus",
]
