"""Numba kernels: the only package that imports Numba. Kernels do not validate their input."""
