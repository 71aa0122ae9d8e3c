"""Gradients and update steps of MDS and t-SNE."""
