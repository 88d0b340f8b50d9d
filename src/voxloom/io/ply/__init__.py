"""PLY files: text, or binary in either byte order."""

from voxloom.io.ply.reader import tables
from voxloom.io.ply.writer import write

__all__ = ["tables", "write"]
