"""Neighbor graphs: shortest paths, local weights and sparse factorization."""
