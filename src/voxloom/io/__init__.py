"""Reading and writing point cloud files.

A format's module has `tables(source)`, which checks a file's header and says how to get its rows block by block,
and `write(target, clouds)`, which looks the clouds over to choose its fields and then appends them one by one.
`formats` lists those modules, and `request` has what they are given. The rest is shared between them:

- In `reading`, `scans` and `fields` make clouds of a table's named columns, and `unnamed` names those that lack one.
- In `writing`, `clouds` lets a writer make several passes, and `storage` fits a cloud's fields to a format's.
- `records` handles headers and binary rows, `numerals` numbers as text, and `lines` the text rows of PLY, PCD and PTX.
"""

from voxloom.io.reading import count_points, read, read_chunks, read_scans
from voxloom.io.scans import Scan
from voxloom.io.writing import write

__all__ = ["Scan", "count_points", "read", "read_chunks", "read_scans", "write"]
