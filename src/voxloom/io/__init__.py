"""Reading and writing point cloud files.

A format's module has `tables(source)`, which checks a file's header and says how to get its rows block by block,
and `write(target, clouds)`, which looks the clouds over to choose its fields and then appends them one by one.
"""

from voxloom.io.reading import count_points, read, read_chunks, read_scans
from voxloom.io.scans import Scan
from voxloom.io.writing import write

__all__ = ["Scan", "count_points", "read", "read_chunks", "read_scans", "write"]
