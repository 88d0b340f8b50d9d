"""The primitives in Numba."""
