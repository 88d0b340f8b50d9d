"""Tables of points as text: XYZ, PTS, CSV and their kin."""

from voxloom.io.text.reader import tables
from voxloom.io.text.writer import write

__all__ = ["tables", "write"]
