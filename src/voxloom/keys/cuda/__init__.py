"""Triton kernels for keys."""
