"""Neighbour kernels for the CPU."""
