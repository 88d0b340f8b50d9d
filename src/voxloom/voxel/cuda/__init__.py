"""Triton kernels that sort points into voxels."""
