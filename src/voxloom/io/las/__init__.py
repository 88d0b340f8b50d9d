"""LAS and LAZ files, through laspy."""

from voxloom.io.las.reader import read
from voxloom.io.las.writer import write

__all__ = ["read", "write"]
