"""Stands in for the operators and layers of `open3d.ml`, in `torch` and `tf`."""
