"""Factorizations, iterative refinement, eigensolvers, and the rules for rank and signs."""
