"""Pairwise distances, nearest neighbors, and products with distance matrices."""
