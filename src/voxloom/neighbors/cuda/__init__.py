"""Neighbour kernels for CUDA."""
