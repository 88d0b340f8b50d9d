"""Reading and writing point cloud files."""

from voxloom.io.files import read, write

__all__ = ["read", "write"]
