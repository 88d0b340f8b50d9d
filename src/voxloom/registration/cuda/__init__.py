"""Triton kernels for registration."""
