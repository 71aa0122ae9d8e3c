"""Nearest-center search, and the seeding and iterations of k-means."""
