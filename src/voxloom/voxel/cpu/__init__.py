"""Numba kernels that sort points into voxels."""
