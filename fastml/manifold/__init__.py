"""Embeddings that preserve distances or neighborhoods."""
