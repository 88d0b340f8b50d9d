"""LAS and LAZ files, through laspy."""

from voxloom.io.las.reader import tables
from voxloom.io.las.writer import write

__all__ = ["tables", "write"]
