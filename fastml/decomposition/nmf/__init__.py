"""Nonnegative matrix factorization."""
