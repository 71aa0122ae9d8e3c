"""Polynomial regression in a well-conditioned basis, and the choice of its degree."""
