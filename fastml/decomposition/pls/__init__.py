"""Partial least squares and canonical correlation analysis, from a Gram factor of X and y."""
