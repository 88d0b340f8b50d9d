"""PCD files of the Point Cloud Library: text, binary, or compressed with LZF."""

from voxloom.io.pcd.reader import tables
from voxloom.io.pcd.writer import write

__all__ = ["tables", "write"]
