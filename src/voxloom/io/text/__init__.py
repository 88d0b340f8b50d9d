"""Tables of points as text: XYZ, PTS, CSV and their kin."""

from voxloom.io.text.reader import read
from voxloom.io.text.writer import write

__all__ = ["read", "write"]
