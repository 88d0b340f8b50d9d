"""Numba kernels for registration."""
