"""E57 files of terrestrial scanners (ASTM E2807), through the libE57Format that pye57 wraps."""

from voxloom.io.e57.reader import tables
from voxloom.io.e57.writer import write

__all__ = ["tables", "write"]
